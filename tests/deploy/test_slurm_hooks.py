import os
import subprocess

import pytest

from pytest_accelsmoke.backends.amd import topology
from tests.deploy.site import GPU_VARIABLES, failure
from tests.fleet.records import finding, record
from tests.simulators import amdgpu
from tests.simulators.machine import Machine

READY = record("n1")
BUSY = record("n1", "inconclusive", findings=[finding("busy", "busy")])


@pytest.mark.parametrize("blame", ["hardware", "system"])
def test_the_prolog_drains_for_a_fault_of_the_node(site, blame):
    assert site.prolog(failure(blame)).returncode == 1
    assert site.reason == f"wrong-result@cuda:3 {failure(blame)['summary']}"


@pytest.mark.parametrize(
    "result",
    [READY, record("n1", "degraded", findings=[finding(severity="warn")]), failure("environment"), BUSY, None],
    ids=["ready", "degraded", "bad image", "busy", "no record"],
)
def test_the_prolog_lets_everything_else_through(site, result):
    done = site.prolog(result)
    assert (done.returncode, site.reason) == (0, "none")
    assert done.stdout.startswith("accelsmoke: ")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ACCELSMOKE_PYTHON=/absent/python", "Python cannot run accelsmoke"),
        ("ACCELSMOKE_PYTHON=false", "Python cannot run accelsmoke"),
        ("ACCELSMOKE_ACTIVATE='source /absent'", "activation command"),
        ("ACCELSMOKE_SECONDS=1 ACCELSMOKE_ACTIVATE='sleep 60'", "did not end in time"),
        ("ACCELSMOKE_OPTIONS='unclosed", "cannot use the site file"),
        ("ACCELSMOKE_OPTIONS = --accel=cpu", "cannot use the site file"),
        ("exit 10", "Python cannot run accelsmoke"),
    ],
)
def test_a_broken_site_drains_nothing_and_says_so(site, line, cause):
    site.configure(line)
    done = site.prolog(failure("hardware"))
    assert (done.returncode, site.reason) == (0, "none")
    assert done.stdout.startswith("accelsmoke: INCONCLUSIVE")
    assert cause in done.stdout


def test_the_prolog_checks_only_the_jobs_devices(site):
    site.configure("ACCELSMOKE_OPTIONS='--accel-expect 8 --accel-prometheus=x'", "export CUDA_VISIBLE_DEVICES=0")
    site.prolog(READY, gpus="2,5")
    assert site.call["env"]["CUDA_VISIBLE_DEVICES"] == site.call["env"]["ASCEND_RT_VISIBLE_DEVICES"] == "2,5"
    assert site.call["options"][:2] == ["--accel-level=quick", "--accel-expect=2"]


@pytest.mark.parametrize("kind", ["auto", "ROCm"])
def test_the_prolog_masks_amd_gpus_once(site, tmp_path, monkeypatch, kind):
    site.configure(f"ACCELSMOKE_OPTIONS=--accel={kind}", "export HIP_VISIBLE_DEVICES=7")
    site.run("slurm/prolog", READY, **dict.fromkeys([*GPU_VARIABLES, "ROCR_VISIBLE_DEVICES"], "2,5"))
    gpus = amdgpu.add_gpus(Machine(tmp_path / "machine"), 8)
    monkeypatch.setenv("ACCELSMOKE_HOST_ROOT", str(tmp_path / "machine"))
    visible, _ = topology.apply_masks(topology.read_topology().usable, site.call["env"])
    assert [agent.pci for agent in visible] == [gpus[2].address, gpus[5].address]
    assert not [option for option in site.call["options"] if option.startswith("--accel-devices")]


def test_a_kind_with_no_mask_is_given_the_jobs_devices_as_an_option(site):
    site.configure("ACCELSMOKE_OPTIONS=--accel=TPU")
    site.prolog(READY, gpus="2,5")
    assert "--accel-devices=2,5" in site.call["options"]


def test_a_job_with_no_gpu_is_checked_only_on_a_node_that_is_all_its_own(site):
    assert (site.prolog(failure("hardware"), gpus=None).returncode, site.call) == (0, None)
    site.configure("ACCELSMOKE_WHOLE_NODE=True")
    assert site.prolog(failure("hardware"), gpus=None).returncode == 1


def test_the_prolog_stops_the_job_even_if_slurm_cannot_be_asked(site):
    (site.folder / "reason").unlink()
    done = site.prolog(failure("hardware"))
    assert done.returncode == 1
    assert "sinfo failed" in done.stderr
    assert not (site.folder / "reason").exists()


@pytest.mark.parametrize(
    "streams", [">&- 2>&- <&-", ">/dev/full 2>/dev/full", "2>&1"], ids=["closed", "full", "no reader"]
)
@pytest.mark.parametrize("result", [READY, failure("hardware")], ids=["ready", "faulty"])
def test_broken_streams_and_a_broken_state_folder_change_no_outcome(site, streams, result):
    site.configure("ACCELSMOKE_STATE=/dev/null/state", "echo reading the site file")
    site.return_from_check(result)
    reader, writer = os.pipe()
    os.close(reader)
    variables = {**site.variables, "SLURM_JOB_GPUS": "3"}
    done = subprocess.run(
        ["/bin/bash", "-c", f'exec "$0" {streams}', site.folder / "slurm/prolog"], env=variables, stdout=writer
    )
    os.close(writer)
    assert done.returncode == (site.reason != "none") == (result is not READY)


@pytest.mark.parametrize("damage", ["#!/absent/bash\n", "#!/bin/bash\nkill -9 $$\n", "#!/bin/bash\nif then\n"])
def test_a_damaged_hook_drains_nothing(site, damage):
    (site.folder / "accelsmoke-hook").write_text(damage)
    assert site.prolog(None).returncode == 0


def test_the_epilog_checks_only_after_a_job_that_failed(site):
    job = {"SLURM_JOB_GPUS": "3", "SLURM_JOB_EXIT_CODE": "0"}
    done = site.run("slurm/epilog", failure("hardware"), **job, SLURM_JOB_DERIVED_EC="0")
    assert (done.returncode, done.stdout, site.call) == (0, "", None)
    assert site.run("slurm/epilog", failure("hardware"), **job, SLURM_JOB_DERIVED_EC="256").returncode == 1
    assert site.call["env"]["CUDA_VISIBLE_DEVICES"] == "3"
    assert site.reason.startswith("wrong-result@cuda:3 ")


def test_the_entry_point_of_older_hooks_still_drains(site):
    hook = site.folder / "accelsmoke-hook"
    hook.write_text(hook.read_text().replace("-m pytest_accelsmoke.schedulers.hook", "-m pytest_accelsmoke.fleet.hook"))
    assert site.prolog(failure("hardware")).returncode == 1


def test_the_health_check_is_quick_and_leaves_time_for_slurms_commands(site):
    site.configure("ACCELSMOKE_OPTIONS='--accel-level deep --accel-deadline=900'", "ACCELSMOKE_SECONDS=900")
    site.health_check(READY)
    last = dict(option.split("=") for option in site.call["options"])
    assert (last["--accel-level"], last["--accel-host"]) == ("quick", "n1")
    assert 30 < float(last["--accel-deadline"]) <= 45


@pytest.mark.parametrize(
    "reason", ["PSU swap", "accelsmoke: flagged it, keep for RMA", failure("system")["summary"] + " - ticket 12"]
)
def test_an_administrators_reason_is_neither_replaced_nor_lifted(site, reason):
    site.reason = reason
    for result in (failure("hardware"), READY):
        site.health_check(result)
        assert site.reason == reason


@pytest.mark.parametrize(
    ("faults", "comes_back"),
    [
        ([failure("system")], True),
        ([failure("hardware", drill=True)], True),
        ([failure("hardware")], False),
        ([failure("system", "hardware")], False),
        ([failure("system"), failure("hardware")], False),
        ([failure("hardware"), failure("system"), failure("hardware", drill=True)], False),
    ],
    ids=["system", "drill", "hardware", "hardware behind system", "hardware after system", "others after hardware"],
)
def test_a_node_comes_back_unless_its_hardware_really_failed(site, faults, comes_back):
    for fault in faults:
        site.health_check(fault)
        assert site.reason != "none"
    site.health_check(READY)
    assert (site.reason == "none") == comes_back


def test_a_host_named_drill_is_no_drill(site):
    site.reason = reason = failure("hardware")["summary"].replace("n1", "drill")
    site.health_check(READY)
    assert site.reason == reason


@pytest.mark.parametrize("result", [BUSY, failure("environment"), record("n1", partial=True), record("n1", drill=True)])
def test_only_a_whole_real_pass_brings_a_node_back(site, result):
    site.reason = reason = failure("system")["summary"]
    site.health_check(result)
    assert site.reason == reason
