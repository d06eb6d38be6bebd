"""`accelsmoke health` and the hooks on a made-up NVIDIA node."""

import json

from pytest_accelsmoke.schedulers.hook import main as hook
from tests.running import CHECK, run_check
from tests.simulators.machine import gpu_address

DEAD = {"state": "1: DOWN", "physical": "3: Disabled"}


def test_health_shows_a_lost_gpu_a_hidden_neighbour_and_a_rail_that_died_since_its_last_record(machine, tmp_path):
    def health():
        return run_check(tmp_path, "--accel=cuda", command=[*CHECK[:-1], "health"])

    machine.add_gpus(2).add_infiniband("mlx5_0").add_infiniband("mlx5_1")
    assert health().exit_code == 0
    machine.add_infiniband("mlx5_1", **DEAD).set_nvml(gpus=[{"used_mib": 9000}, {"errors": {"*": "GPU_IS_LOST"}}])
    run = health()

    assert run.blamed() >= {("device-lost", "cuda:1", "hardware"), ("ib-port-down", None, "hardware")}, run
    assert ("device-shared", "cuda:0", "busy") in run.blamed("note")
    assert [device["pci"] for device in run.record["devices"]] == [gpu_address(0), gpu_address(1)]


def test_hook_compares_the_ports_with_the_records_that_it_keeps(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELSMOKE_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("ACCELSMOKE_PASSIVE_ONLY", "1")
    machine.add_gpus(1).add_infiniband("mlx5_0").add_infiniband("mlx5_1")
    hook("periodic", 120, ["--accel=cuda"])
    machine.add_infiniband("mlx5_1", **DEAD)
    hook("periodic", 120, ["--accel=cuda"])

    [failed] = (tmp_path / "state").rglob("*-failed.json")
    assert json.loads(failed.read_text())["findings"][0]["code"] == "ib-port-down"
