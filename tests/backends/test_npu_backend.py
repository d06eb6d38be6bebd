"""The parts of the Ascend back end that need no device."""

import os
from types import SimpleNamespace

import pytest

from pytest_accelsmoke.backends.ascend.backend import NpuBackend
from pytest_accelsmoke.backends.ascend.hccl import lacking_collectives
from pytest_accelsmoke.backends.ascend.packages import compiles_convolutions
from pytest_accelsmoke.checks.memory_test import MemoryTest
from pytest_accelsmoke.operations.determinism import group_of
from pytest_accelsmoke.operations.names import family_of
from pytest_accelsmoke.results import Device
from tests.simulators.machine import Machine

FALLBACK = (
    "[W VariableFallbackKernel.cpp:230] Warning: CAUTION: The operator '{}' is not currently supported on the NPU "
    "backend and will fall back to run on the CPU. This may have performance implications.\n"
)


@pytest.fixture
def write_to_stderr(tmp_path):
    """Makes stderr a named file, as it is in a worker, for as long as a block runs."""

    def run(before, during):
        saved = os.dup(2)
        try:
            with (tmp_path / "worker.out").open("wb") as log:
                os.dup2(log.fileno(), 2)
                os.write(2, before)
                with NpuBackend().host_fallbacks() as operators:
                    os.write(2, during)
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        return operators

    return run


def test_only_the_fallbacks_of_the_block_are_named(write_to_stderr):
    during = FALLBACK.format("aten::isin.Tensor_Tensor_out").encode() * 2 + b"\xff noise\n"
    assert write_to_stderr(FALLBACK.format("aten::earlier").encode(), during) == ["aten::isin.Tensor_Tensor_out"]


def test_other_cautions_are_no_fallback(write_to_stderr):
    caution = b"CAUTION: The operator aten::npu_quant does not support this parameter, which is ignored.\n"
    assert write_to_stderr(b"", caution + b"Fall back to aclrtGetMemInfo.\n") == []


def test_a_jobs_ports_are_kept_and_its_logs_and_rank_table_are_not(monkeypatch, tmp_path):
    monkeypatch.setenv("HCCL_HOST_SOCKET_PORT_RANGE", "61000-61050")
    monkeypatch.setenv("ASCEND_PROCESS_LOG_PATH", "/job/logs")
    monkeypatch.setenv("RANK_TABLE_FILE", "/job/ranks.json")

    alone = NpuBackend().variables(tmp_path, alone=True)

    assert "HCCL_HOST_SOCKET_PORT_RANGE" not in alone
    assert alone["HCCL_NPU_SOCKET_PORT_RANGE"] == "auto"
    assert alone["ASCEND_PROCESS_LOG_PATH"].startswith(str(tmp_path))
    assert alone["RANK_TABLE_FILE"] is None
    assert "RANK_TABLE_FILE" not in NpuBackend().variables(tmp_path, alone=False)


@pytest.mark.parametrize(
    ("chip", "physical", "shared", "expected"),
    [
        ("Ascend910B", "01234567", "", "01234567"),
        ("Ascend910ProB", "0124567", "", "4567"),
        ("Ascend910A", "012", "", "01"),
        ("Ascend910A", "345", "", "45"),
        ("Ascend910A", "34", "", "3"),
        ("Ascend910A", "0123", "0", "12"),
        ("Ascend910A", "0", "0", ""),
        ("Ascend310P3", "012", "1", "02"),
        ("Ascend910B3", "0124567", "1", "0124567"),
        ("Ascend910B2C", "0123456789abcdef", "", "0123456789abcdef"),
        ("Ascend910B2C", "012456789abcdef", "", "012456789acdef"),
        ("Ascend910B2C", "6789a", "", "89a"),
    ],
)
def test_the_largest_group_that_hccl_allows(chip, physical, shared, expected):
    devices = [Device(f"npu:{index}", chip, physical_index=int(digit, 16)) for index, digit in enumerate(physical)]
    group = NpuBackend().largest_group(devices, {f"npu:{digit}" for digit in shared})
    assert "".join(f"{device.physical_index:x}" for device in group) == expected


@pytest.mark.parametrize(
    ("version", "compiles"),
    [("2.9.0", True), ("2.7.1.post2", True), ("2.5.1rc1", True), ("2.7.1.post4", False), ("2.15.0+git1", False)],
)
def test_older_releases_compile_an_a2s_first_convolution(version, compiles):
    assert compiles_convolutions(version) == compiles


def test_the_memory_test_inverts_without_the_control_processor():
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if args and args[0] is test.blocks[0]:
                operators.append(str(operator))
            return operator(*args, **kwargs or {})

    operators, progress = [], []
    device = SimpleNamespace(put=torch.clone, fetch=torch.clone, synchronize=int, still_working=progress.append)
    test = MemoryTest(device, 2 << 20)
    test.fill()
    before = test.blocks[0].clone()
    with Noting():
        test.invert()
    assert operators == ["aten.bitwise_xor_.Tensor"]
    assert torch.equal(test.blocks[0], ~before)
    assert progress[-1].startswith("inverting")


@pytest.mark.parametrize(
    ("chip", "count", "expected"),
    [
        ("Ascend310P3", 4, {"broadcast", "ddp", "send-recv"}),
        ("Ascend310P3", 8, {"broadcast", "ddp", "send-recv", "all-to-all"}),
        ("Ascend910B", 8, {"all-to-all"}),
        ("Ascend910B3", 8, set()),
        ("Ascend910B2C", 16, {"send-recv"}),
        ("Ascend910_9382", 16, set()),
    ],
)
def test_the_collectives_that_hccl_lacks(chip, count, expected):
    assert set(lacking_collectives(chip, count)) == expected


@pytest.mark.parametrize(("level", "codes"), [("2", []), ("", []), ("3", ["variable-invalid"])])
def test_the_task_queue_is_off_and_a_level_that_would_kill_the_job_is_named(tmp_path, level, codes):
    assert NpuBackend().variables(tmp_path, alone=True)["TASK_QUEUE_ENABLE"] == "0"
    assert [one.code for one in NpuBackend().inspect_variables({"TASK_QUEUE_ENABLE": level}).findings] == codes


@pytest.mark.parametrize(("model", "ports"), [(0xD500, None), (0xD801, None), (0xD802, "auto")])
def test_only_chips_from_the_a2_on_are_given_free_ports(monkeypatch, tmp_path, model, ports):
    monkeypatch.setenv("ACCELSMOKE_HOST_ROOT", str(Machine(tmp_path / "machine").add_npus(1, model=model).root))
    assert NpuBackend().variables(tmp_path, alone=True).get("HCCL_NPU_SOCKET_PORT_RANGE") == ports


def test_its_undivided_matmul_is_judged_as_a_product():
    assert group_of(family_of("aten.matmul.default"), "matmul") == "products"
