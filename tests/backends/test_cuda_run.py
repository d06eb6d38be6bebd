"""What only a GPU does, with NVML faked beside it."""

import pytest

from tests.backends.stand_ins import GPU, Node
from tests.simulators.machine import gpu_address, gpu_uuid

EXCLUSIVE_PROCESS = 3


def test_auto_finds_the_gpus_and_the_line_gives_the_physical_index(tmp_path):
    node = Node(tmp_path, "cuda", count=4)
    run = node.check(accel="auto", CUDA_VISIBLE_DEVICES="3", SIMULATED_FAULT="nan:mm@3")

    assert (run.record["accel"], run.blamed()) == ("cuda", {("wrong-result", "cuda:0", "hardware")}), run
    (device,) = run.record["devices"]
    assert (device["physical_index"], device["uuid"], device["pci"]) == (3, gpu_uuid(3), gpu_address(3))
    assert "physical 3" in run.line


def test_the_tf32_overrides_are_named_and_the_hardware_is_still_judged_in_fp32(tmp_path):
    overrides = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1", "NVIDIA_TF32_OVERRIDE": "1"}
    run = Node(tmp_path, "cuda", count=1).check(**overrides)

    assert (run.exit_code, run.verdict) == (0, "degraded"), run
    assert {(finding["blame"], finding["fix"]) for finding in run.findings("warn", "note")} == {
        ("environment", f"unset {name}") for name in overrides
    }
    assert run.check("matmul-fp32", "cuda:0")["metrics"]["relative_error"] < 1e-6


def test_a_mig_instance_is_ready(tmp_path):
    node, instance = Node(tmp_path, "cuda"), gpu_uuid(0).replace("GPU", "MIG")
    node.machine.set_nvml(gpus=[GPU | {"mig_mode": [1, 1], "slices": [{"uuid": instance}], "uuid": gpu_uuid(9)}, GPU])
    run = node.check(CUDA_VISIBLE_DEVICES=instance)

    assert (run.verdict, len(run.record["devices"])) == ("ready", 1), run
    assert any("MIG" in finding["message"] for finding in run.findings("note"))


def test_a_gpu_that_another_process_keeps_is_inconclusive(tmp_path):
    node = Node(tmp_path, "cuda")
    node.machine.add_process(4242, "trainer")
    node.machine.set_nvml(gpus=[GPU, GPU | {"compute_mode": EXCLUSIVE_PROCESS, "processes": [4242]}])
    busy = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
    run = node.check(SIMULATED_FAULT="error:start@1", SIMULATED_ERROR=busy)

    assert (run.exit_code, run.verdict) == (2, "inconclusive"), run
    (finding,) = run.findings()
    assert (finding["device"], finding["blame"]) == ("cuda:1", "busy")
    assert "4242" in finding["message"]
    assert "matmul-fp32" in run.ids("passed", "cuda:0")


def test_a_shared_gpu_is_checked_lightly(tmp_path):
    node = Node(tmp_path, "cuda", count=1)
    node.machine.add_process(4242, "trainer").set_nvml(gpus=[GPU | {"processes": [4242]}])
    run = node.check(level="standard")

    assert run.verdict == "ready", run
    assert any("4242" in finding["message"] for finding in run.findings("note"))
    assert "corruption-fp32" in run.ids("passed", "cuda:0")
    assert {"memory", "matmul-rate-fp32"} <= run.ids("skipped", "cuda:0")


def test_a_hung_nvml_call_still_ends_in_a_verdict(tmp_path):
    node = Node(tmp_path, "cuda", count=1)
    node.machine.set_nvml(gpus=[GPU], hang=["nvmlDeviceGetRemappedRows"])
    run = node.check("--accel-timeout=3")

    assert (run.verdict, run.blamed()) == ("not_ready", {("hang", "cuda:0", "system")}), run
    assert run.check("health", "cuda:0")["outcome"] == "failed"


@pytest.mark.parametrize(("limit", "blame"), [("--accel-deadline=24", "unknown"), ("--accel-timeout=3", "system")])
def test_a_wedged_driver_is_a_hang_and_drains_unless_its_limit_was_cut_short(tmp_path, limit, blame):
    node = Node(tmp_path, "cuda", count=1)
    node.machine.set_nvml(gpus=[GPU], hang=["nvmlInit"])
    run = node.check(limit, fault="torch.cuda.init = hang")

    assert (run.verdict, run.blamed()) == ("not_ready", {("hang", None, blame)}), run
