"""The parts of the Ascend back end that need no device."""

import os

import pytest

from pytest_accelsmoke.backends.ascend.backend import NpuBackend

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
