"""The parts of the TorchTPU back end that need no device."""

from pathlib import Path

import pytest

from pytest_accelsmoke.backends.base import Unusable
from pytest_accelsmoke.backends.registry import backend_for
from pytest_accelsmoke.backends.tpu import torchtpu
from pytest_accelsmoke.backends.tpu.packages import uses_torch_tpu
from tests.simulators.machine import Machine


def test_it_serves_tpu_only_where_it_is_installed(monkeypatch):
    assert not isinstance(backend_for("tpu"), torchtpu.TorchTpuBackend)
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "simulators" / "tpu")
    assert isinstance(backend_for("tpu"), torchtpu.TorchTpuBackend)


def test_another_vendors_package_of_that_name_is_not_taken_for_it(monkeypatch, tmp_path):
    folder = tmp_path / "torch_tpu-2.1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: torch_tpu\nVersion: 2.1.0\n")
    (folder / "entry_points.txt").write_text("[torch.backends]\ntorch_tpu = torch_tpu:_autoload\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert not uses_torch_tpu()


def test_it_is_not_imported_on_a_machine_with_no_chip(monkeypatch, tmp_path):
    monkeypatch.setenv("ACCELSMOKE_HOST_ROOT", str(Machine(tmp_path / "machine").root))
    with pytest.raises(Unusable, match="no TPU"):
        torchtpu.TorchTpuBackend().preflight()


def test_a_worker_gets_only_a_chip_that_the_job_was_given(monkeypatch):
    monkeypatch.setenv("TPU_VISIBLE_DEVICES", "2,3")
    variables = torchtpu.TorchTpuBackend().worker_variables(1, 2)
    assert (variables["TPU_VISIBLE_DEVICES"], variables["TPU_VISIBLE_CHIPS"]) == ("3", "3")


def test_a_host_that_is_checked_alone_forgets_its_slice(monkeypatch, tmp_path):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "one,two")
    monkeypatch.setenv("TORCH_TPU_TOPOLOGY", "2,4,1")
    monkeypatch.setenv("ACCELSMOKE_HOST_ROOT", str(Machine(tmp_path / "machine").add_tpus(4).root))

    alone = torchtpu.TorchTpuBackend().variables(tmp_path, alone=True)
    together = torchtpu.TorchTpuBackend().variables(tmp_path, alone=False)

    assert (alone["TPU_WORKER_HOSTNAMES"], alone["TORCH_TPU_TOPOLOGY"]) == ("localhost", None)
    assert not {"TPU_WORKER_HOSTNAMES", "TORCH_TPU_TOPOLOGY"} & set(together)


@pytest.mark.parametrize("alone", [True, False])
def test_its_ranks_share_no_file_with_a_job_or_an_earlier_group(monkeypatch, tmp_path, alone):
    monkeypatch.setenv("TORCH_TPU_DEVICES_PER_HOST", "4")
    monkeypatch.setenv("TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", "/job/cache")
    variables = torchtpu.TorchTpuBackend().variables(tmp_path, alone)
    assert variables["TORCH_TPU_TIER2_COMPILATION_CACHE"] == "disabled"
    assert variables["TORCH_TPU_DEVICES_PER_HOST"] is variables["TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"] is None


@pytest.mark.parametrize(("setting", "waits"), [("0", []), ("1", ["tpu:0"])])
def test_a_timed_operation_is_run_even_where_the_job_defers_them(monkeypatch, setting, waits):
    monkeypatch.setenv("TORCH_TPU_DEFER_AND_FUSE", setting)
    backend, seen = torchtpu.TorchTpuBackend(), []
    backend.synchronize = seen.append
    backend.dispatch("tpu:0")
    assert seen == waits
