"""The readiness run on a simulated ROCm."""

from pathlib import Path

from tests.backends.stand_ins import HERE
from tests.running import run_check
from tests.simulators import amdgpu
from tests.simulators.machine import TORCH_FOLDER, Machine


def test_a_gpu_whose_memory_has_failed_is_named_through_the_jobs_mask(tmp_path):
    machine = Machine(tmp_path / "machine")
    machine.write(f"{TORCH_FOLDER}/version.py", "__version__ = '2.13.0+rocm6.4'\nhip = '6.4.43482'")
    amdgpu.add_gpus(machine, 4)[3].set_bad_pages("F")
    simulation = {"SIMULATED_DEVICES": 4, "SIMULATED_MEMORY_MB": 64, "ROCR_VISIBLE_DEVICES": "2,3"}

    run = run_check(
        tmp_path,
        "--accel=rocm",
        "--accel-level=quick",
        variables=machine.variables() | simulation,
        python_path=[Path(amdgpu.__file__).parent / "rocm", HERE / "small_sizes"],
    )

    assert run.blamed() == {("page-retirement-failed", "cuda:1", "hardware")}, run
    devices = [(one["verdict"], one["physical_index"], one["serial"]) for one in run.record["devices"]]
    assert devices == [("ready", 2, "692402"), ("not_ready", 3, "692403")]
    assert (run.record["accel"], run.check("health", "cuda:1")["metrics"]["retired_pages"]) == ("cuda", 1)
