"""What only a GPU does, with NVML faked beside it."""

import os

import pytest

from pytest_accelsmoke.backends.nvidia.backend import CudaBackend
from pytest_accelsmoke.engine.group_checks import peer_set
from pytest_accelsmoke.results import Device
from tests.backends.stand_ins import GPU, Node
from tests.running import run_check
from tests.simulators.machine import NVML_FOLDER, gpu_address, gpu_uuid

EXCLUSIVE_PROCESS = 3
TWO_PEERS = """
from pytest_accelsmoke.backends.nvidia.backend import CudaBackend

CudaBackend.peer_limit = (2, CudaBackend.peer_limit[1])
"""
# torch enables peer access at the first copy between two GPUs.
NO_PEERS_LEFT = """
@wrap(torch.Tensor, "to")
def fault(sound, tensor, *args, **kwargs):
    result = sound(tensor, *args, **kwargs)
    if tensor.is_cuda and result.is_cuda and tensor.device != result.device:
        raise RuntimeError("CUDA error: peer mapping resources exhausted")
    return result
"""
NO_PEERS_FOR_ALL_TO_ALL = """
@wrap(torch.distributed, "all_to_all_single")
def fault(sound, *args):
    raise RuntimeError("NCCL error\\nLast error:\\nCuda failure 'peer mapping resources exhausted'")
"""
CUDNN_WITHOUT_VOLTA = """
@wrap(torch.backends.cudnn, "version")
def fault(sound):
    raise RuntimeError("cuDNN version 91100 is not compatible with devices with SM < 7.5.")
"""
ERRORS_ON_THE_WIRE = """
@wrap(torch.cuda, "set_device")
def fault(sound, index):
    with open("{path}", "w") as file:
        file.write("90")
    return sound(index)
"""
NOTING_CORES = """
@wrap(torch.Tensor, "pin_memory")
def fault(sound, tensor):
    with open("{path}", "w") as file:
        file.write(str(os.sched_getaffinity(0)))
    return sound(tensor)
"""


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


def test_more_gpus_than_one_can_have_peers_are_paired_within_sets(tmp_path):
    """The simulator has at most 8 devices, so here the limit is 2."""
    (tmp_path / "sitecustomize.py").write_text(TWO_PEERS)
    variables = Node(tmp_path, "cuda", count=4).machine.variables() | {"SIMULATED_DEVICES": 4}
    path = [tmp_path, NVML_FOLDER, NVML_FOLDER.with_name("cuda")]
    options = ["--accel=cuda", "--accel-level=quick", "-k", "model-parallel"]
    run = run_check(tmp_path, *options, variables=variables, python_path=path)

    partners = [run.check("model-parallel", f"cuda:{index}")["detail"] for index in range(4)]
    assert partners == [f"with cuda:{index}" for index in (1, 0, 3, 2)], run


@pytest.mark.parametrize(("count", "sizes"), [(8, [8]), (9, [5, 4]), (10, [5, 5]), (16, [8, 8]), (17, [6, 6, 5])])
def test_sets_of_peers_are_even_and_hold_at_most_eight(count, sizes):
    gpus = [Device(f"cuda:{index}", "NVIDIA L40S") for index in range(count)]
    sets = {tuple(peer.id for peer in peer_set(CudaBackend(), gpus, gpu)): None for gpu in gpus}
    assert list(map(len, sets)) == sizes


def test_peers_that_others_have_used_up_and_an_old_gpus_cudnn_get_the_right_advice(tmp_path):
    fault = NO_PEERS_LEFT + CUDNN_WITHOUT_VOLTA
    run = Node(tmp_path, "cuda").check("-k", "round-trip or model-parallel", fault=fault)

    (finding,) = run.findings()
    assert (finding["code"], "LD_LIBRARY_PATH" in finding["fix"]) == ("cudnn-mismatch", False), run
    assert "model-parallel" in run.ids("skipped", "cuda:0")
    assert any("8 peers" in line for line in run.record["not_checked"])


def test_all_to_all_among_more_gpus_than_can_be_peers_is_no_alarm(tmp_path):
    chosen, node = "round-trip or all-to-all or send-recv", Node(tmp_path, "cuda")
    run = node.check("-k", chosen, level="standard", fault=NO_PEERS_FOR_ALL_TO_ALL, SIMULATED_MEMORY_MB=512)

    assert run.record["verdict"] == "ready", run
    assert "all-to-all: the 8 peers that a device can have are used up" in run.record["not_checked"]
    assert "send-recv" in run.ids("passed", "cuda:1")


def test_an_integrated_gpu_sweeps_a_part_and_host_copies_run_on_its_own_socket(tmp_path):
    node, core = Node(tmp_path, "cuda", count=1), max(os.sched_getaffinity(0))
    folder = f"/sys/bus/pci/devices/{gpu_address(0)}"
    node.machine.write("/sys/devices/system/node/has_cpu", "0-1")
    node.machine.write(f"{folder}/numa_node", 1).write(f"{folder}/local_cpulist", core)
    fault = NOTING_CORES.format(path=tmp_path / "cores")
    run = node.check(
        "--accel-ignore=slow", "-k", "memory or host-copy", level="standard", fault=fault, SIMULATED_CHIP="GB10"
    )

    assert run.verdict == "ready", run
    assert 12 << 20 < run.check("memory", "cuda:0")["metrics"]["swept_bytes"] <= 16 << 20
    assert any("the host's too" in line for line in run.record["not_checked"])
    assert (tmp_path / "cores").read_text() == str({core})


def test_two_mig_instances_are_as_many_as_a_prolog_expects(tmp_path):
    node, instances = Node(tmp_path, "cuda", count=1), [gpu_uuid(n).replace("GPU", "MIG") for n in range(2)]
    node.machine.set_nvml(gpus=[GPU | {"mig_mode": [1, 1], "slices": [{"uuid": uuid} for uuid in instances]}])
    run = node.check("--accel-expect=2", "-k", "round-trip", CUDA_VISIBLE_DEVICES=",".join(instances))

    assert run.verdict == "ready", run
    assert any(line.startswith("1 of 2 devices") for line in run.record["not_checked"])


def test_ports_are_compared_with_the_start_of_the_run_and_with_the_last_record(tmp_path):
    node = Node(tmp_path, "cuda", count=1)
    counter = "/sys/class/infiniband/mlx5_0/ports/1/counters/symbol_error"
    node.machine.add_infiniband("mlx5_0").add_infiniband("mlx5_1").write(counter, 7)
    run = node.check("-k", "round-trip or resources", fault=ERRORS_ON_THE_WIRE.format(path=node.machine.path(counter)))
    assert run.blamed() == {("ib-port-errors", None, "hardware")}, run

    node.machine.add_infiniband("mlx5_1", "1: DOWN", "3: Disabled")
    run = node.check("-k", "round-trip")
    assert (run.verdict, run.blamed()) == ("not_ready", {("ib-port-down", None, "hardware")}), run
