"""The boundary: the real bindings, old ones, none at all, and the readings of a real H200."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from pytest_accelsmoke.backends import nvidia
from pytest_accelsmoke.backends.nvidia import nvml, recovery, rules
from pytest_accelsmoke.results import Device
from tests.host.findings import brief
from tests.host.looking import open_monitor
from tests.host.replay import replay
from tests.shared_data import shared_data

GPU = Device("cuda:0", "NVIDIA H200")
SOURCE = "".join(path.read_text() for path in Path(nvidia.__file__).parent.glob("*.py"))
USED_NAMES = sorted(set(re.findall(r'"((?:c_)?nvml[A-Z]\w+)"', SOURCE)))


def look_at_everything(device=GPU):
    monitor = open_monitor("cuda")
    monitor.facts(device)
    at_rest = monitor.health(device)
    return at_rest, monitor.health_under_load(device, list(filter(None, [monitor.sample(device)] * 3)))


def test_every_name_exists_in_the_real_bindings_and_in_the_fake(fake_nvml):
    assert len(USED_NAMES) > 30
    assert set(USED_NAMES) <= set(fake_nvml.NAMES) <= set(dir(pynvml))


def test_numbers_are_those_of_the_real_bindings():
    ours = {
        "ERROR_NOT_SUPPORTED": nvml.NOT_SUPPORTED,
        "ERROR_NO_PERMISSION": nvml.NO_PERMISSION,
        "ERROR_LIBRARY_NOT_FOUND": nvml.LIBRARY_NOT_FOUND,
        "ERROR_FUNCTION_NOT_FOUND": nvml.FUNCTION_NOT_FOUND,
        "ERROR_GPU_IS_LOST": nvml.GPU_IS_LOST,
        "ERROR_RESET_REQUIRED": nvml.RESET_REQUIRED,
        "ERROR_LIB_RM_VERSION_MISMATCH": nvml.VERSION_MISMATCH,
        "FI_DEV_GET_GPU_RECOVERY_ACTION": recovery.ACTION_FIELD,
        "FI_DEV_RESET_STATUS": recovery.RESET_FIELD,
        "FI_DEV_DRAIN_AND_RESET_STATUS": recovery.DRAIN_FIELD,
        "ERROR_INVALID_ARGUMENT": nvml.INVALID_ARGUMENT,
        "ERROR_CORRUPTED_INFOROM": nvml.CORRUPTED_INFOROM,
        "GPU_VIRTUALIZATION_MODE_PASSTHROUGH": nvml.PASSED_THROUGH,
        "GPU_VIRTUALIZATION_MODE_VGPU": nvml.VIRTUAL_GPU,
        "MEMORY_ERROR_TYPE_UNCORRECTED": rules.UNCORRECTED,
        "VOLATILE_ECC": rules.VOLATILE,
        "COMPUTEMODE_PROHIBITED": rules.COMPUTE_PROHIBITED,
        "COMPUTEMODE_EXCLUSIVE_PROCESS": rules.COMPUTE_EXCLUSIVE,
    }
    assert ours == {name: getattr(pynvml, f"NVML_{name}") for name in ours}


@pytest.fixture
def driver(machine, monkeypatch):
    """Below the real bindings, each C function succeeds and leaves its outputs at zero; but there is one GPU."""
    driver = SimpleNamespace(asked=set(), lacks=None, gpu_name=b"")

    def c_function(name):
        driver.asked.add(name)
        if name == driver.lacks:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

        def call(*arguments):
            ctypes.CDLL(None).getpid(*arguments)  # Raises if an argument has no C form.
            if name.startswith("nvmlDeviceGetCount"):
                arguments[0]._obj.value = 1
            if name == "nvmlDeviceGetRetiredPages":
                arguments[2]._obj.value = 0  # It holds the size of the caller's buffer.
            if name == "nvmlDeviceGetName":
                arguments[1].value = driver.gpu_name
            return 0

        return call

    monkeypatch.setitem(sys.modules, "pynvml", pynvml)
    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", c_function)
    return driver


@pytest.mark.parametrize("name", [b"NVIDIA H200", b"\xf8\x95"])
def test_real_bindings_accept_our_arguments_and_give_the_fields_that_we_read(driver, name):
    driver.gpu_name = name
    at_rest, loaded = look_at_everything()
    assert at_rest.findings == loaded.findings == []
    assert [text.partition(":")[0] for text in at_rest.not_checked] == ["NVLink state", "Xids"]


def test_driver_below_the_real_bindings_may_lack_any_function(driver):
    look_at_everything()
    assert "nvmlDeviceGetComputeRunningProcesses_v3" in driver.asked
    for name in sorted(driver.asked):
        driver.lacks = name
        at_rest, loaded = look_at_everything()
        assert at_rest.findings == (loaded.findings if loaded else []) == []


def test_bindings_may_lack_any_name(machine):
    machine.add_gpus(1)
    for name in USED_NAMES:
        machine.set_nvml(absent=[name])
        at_rest, loaded = look_at_everything()
        assert at_rest.findings == (loaded.findings if loaded else []) == []


def test_old_bindings_still_find_faults_through_the_older_calls(machine):
    absent = ["nvmlDeviceGetGpuFabricInfoV", "nvmlDeviceGetCurrentClocksEventReasons", "c_nvmlEccSramErrorStatus_v1_t"]
    machine.add_gpus(1).set_nvml(gpus=[{"fabric": [2, 0], "clock_events": 0x40}], absent=absent)
    at_rest, loaded = look_at_everything()
    assert brief(at_rest) + brief(loaded) == ["fabric-not-ready warn system", "thermal-slowdown warn hardware"]
    assert "SRAM errors: nvidia-ml-py is too old" in at_rest.not_checked


@pytest.mark.parametrize("error", ["LIBRARY_NOT_FOUND", "NO_PERMISSION", "DRIVER_NOT_LOADED"])
def test_nvml_that_does_not_start_is_not_checked(machine, error):
    machine.set_nvml(errors={"nvmlInit": error})
    at_rest, _ = look_at_everything()
    assert (at_rest.findings, len(at_rest.not_checked)) == ([], 1)


def test_missing_bindings_are_not_checked(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert "cannot be imported" in open_monitor("cuda").health(GPU).not_checked[0]


def test_rocm_never_asks_nvml(machine, site):
    machine.set_nvml(gpus=[{"recovery_action": 1}])
    site.add_torch(hip="6.4")
    at_rest, _ = look_at_everything()
    assert (at_rest.findings, len(at_rest.not_checked)) == ([], 1)


def test_fake_can_hang(machine):
    machine.set_nvml(hang=["nvmlDeviceGetCount"])
    script = "import pynvml; pynvml.nvmlInit(); print(flush=True); pynvml.nvmlDeviceGetCount()"
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.2)
        finally:
            process.kill()


def test_real_healthy_h200_gives_no_warning():
    result = replay(shared_data("nvidia-smi-h200.xml"))
    assert result.findings == []
    assert [text.partition(":")[0] for text in result.not_checked] == ["retired pages", "fabric state", "NVLink state"]
