"""Healthy TPU hosts, as clouds and schedulers hand them out."""

import fcntl
import subprocess
import sys

import pytest

from tests.heavy.tpu.host import FEW_CHECKS, Host
from tests.running import environment

SOUND_LINKS = "tray1.chip0.ici0.int: 0;tray1.chip1.ici0.int: 0"
HOST_OF_A_SLICE = {
    "TPU_ACCELERATOR_TYPE": "v6e-16",
    "TPU_HOST_BOUNDS": "2,2,1",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
    "TPU_WORKER_HOSTNAMES": "a.invalid,b.invalid,c.invalid,d.invalid",
    "TPU_WORKER_ID": 2,
    "LIBTPU_INIT_ARGS": "--xla_tpu_use_enhanced_launch_barrier=true",
}


def assert_ready(run, devices):
    assert (run.verdict, run.findings()) == ("ready", []), run
    assert f"tpu {devices}/{devices} devices" in run.line
    for index in range(devices):
        assert run.ids("passed", f"tpu:{index}") >= {"matmul-fp32", "collectives"}, run


@pytest.mark.parametrize(("runtime", "starts"), [("torch_xla", 1), ("torch_tpu", 2)])
def test_host_of_a_slice(tmp_path, runtime, starts):
    host = Host(tmp_path, runtime)
    run = host.check(*FEW_CHECKS, SIMULATED_LINKS=SOUND_LINKS, **HOST_OF_A_SLICE)
    assert_ready(run, 4)
    assert host.starts() == sorted([0, 1, 2, 3] * starts)
    assert run.check("health", "tpu:3")["metrics"] == {"ici_links": 2, "ici_worst_score": 0}
    assert not [line for line in run.record["not_checked"] if "health" in line]
    assert ("tpu-launch-barrier", None, "environment") in run.blamed("note")


@pytest.mark.parametrize(("chips", "generation"), [(1, "v6e"), (8, "v6e"), (4, "7x")])
def test_whole_host(tmp_path, chips, generation):
    host = Host(tmp_path, chips=chips, generation=generation)
    assert_ready(host.check(*FEW_CHECKS), host.devices)
    assert host.starts() == list(range(host.devices))


@pytest.mark.parametrize(
    ("runtime", "given", "bounds"),
    [("torch_xla", [2, 3], "1,2,1"), ("torch_xla", [3], "1,1,1"), ("torch_tpu", [3], "1,1,1")],
)
def test_part_of_a_host_beside_a_job_as_ray_gives_it(tmp_path, runtime, given, bounds):
    host = Host(tmp_path, runtime)
    host.machine.add_process(4242, "ray::Worker", holds=["/dev/vfio/10"])
    ray = {"TPU_VISIBLE_CHIPS": ",".join(map(str, given)), "TPU_CHIPS_PER_HOST_BOUNDS": bounds}
    with (tmp_path / "port-8476").open("w") as port:
        fcntl.flock(port, fcntl.LOCK_EX)
        run = host.check(*FEW_CHECKS, **ray)
    assert_ready(run, len(given))
    assert set(host.starts()) == set(given)
    assert [device["physical_index"] for device in run.record["devices"]] == given


def test_two_chips_of_which_torch_tpu_forms_no_group(tmp_path):
    run = Host(tmp_path, "torch_tpu").check(*FEW_CHECKS, TPU_VISIBLE_CHIPS="2,3", TPU_CHIPS_PER_HOST_BOUNDS="1,2,1")
    assert (run.verdict, run.check("collectives", "tpu:0")["outcome"]) == ("ready", "skipped"), run


def test_container_with_a_part_of_a_host(tmp_path):
    host = Host(tmp_path, chips=8)
    host.machine.make_container().remove(*(f"/dev/vfio/{group}" for group in range(10, 16)))
    assert_ready(host.check(*FEW_CHECKS, SIMULATED_DEVICES=2), 2)


def test_memory_that_runs_out_early_ends_the_sweep_and_nothing_else(tmp_path):
    host = Host(tmp_path, chips=2)
    run = host.check("-k", "memory or ddp or copy-rate", level="standard", SIMULATED_UNUSABLE_MB=16)
    assert (run.verdict, host.starts()) == ("ready", [0, 1]), run
    assert ("memory-short", "tpu:1", "busy") in run.blamed("note")
    assert "through the host" in run.check("peer-copy-rate", "tpu:0")["detail"]


def test_deep_level_splits_a_model_over_two_chips(tmp_path):
    run = Host(tmp_path, chips=2).check("-k", "model-parallel", level="deep")
    assert "model-parallel" in run.ids("passed", "tpu:1"), run


def test_chips_that_their_last_owner_frees_late(tmp_path):
    busy = "1:1:open(/dev/vfio/1): Device or resource busy"
    assert_ready(Host(tmp_path, chips=2).check(*FEW_CHECKS, SIMULATED_START_FAULT=busy), 2)


def test_monitoring_library_that_crashes_condemns_nothing(tmp_path):
    run = Host(tmp_path, chips=2).check(*FEW_CHECKS, SIMULATED_LINKS="crash")
    assert_ready(run, 2)
    assert any("SIGABRT" in line for line in run.record["not_checked"])


def test_sites_tests_find_every_chip_free_after_a_run_on_one(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "test_site.py").write_text(
        "import torch\ndef test_sum(accel_device):\n    assert torch.ones(2, device=accel_device).sum().cpu() == 2\n"
    )
    run = Host(tmp_path, chips=2).check("--accel-devices=1", "--accel-checks=site", "-k", "matmul-fp32 or test_sum")
    assert (run.verdict, len(run.ids("passed", "tpu:1"))) == ("ready", 2), run


def test_users_ranks_answer_in_the_order_of_their_ranks(tmp_path):
    host = Host(tmp_path, chips=2)
    (tmp_path / "test_own.py").write_text(
        "def test_ranks(accel_ranks):\n    assert accel_ranks(lambda rank: rank) == [0, 1]\n"
    )
    command = [sys.executable, "-m", "pytest", "--accel=tpu", "test_own.py"]
    variables = environment(host.variables(), host.python_path)
    output = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True).stdout
    assert "1 passed" in output, output
