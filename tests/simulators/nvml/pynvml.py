"""A stand-in for nvidia-ml-py. Put this folder on PYTHONPATH, and name a JSON file in FAKE_NVML.

The file is read at each call, so a test can change the machine in mid-run. Every key is optional:

    {"driver": "580.178.04",
     "gpus": [{}, {"remapped_rows": [0, 1, 1, 0], "errors": {"nvmlDeviceGetMigMode": "NO_PERMISSION"}}],
     "errors": {"nvmlInit": "DRIVER_NOT_LOADED"},
     "hang": ["nvmlDeviceGetRemappedRows"],
     "absent": ["nvmlDeviceGetGpuFabricInfoV"]}

A GPU is a healthy H200 under load, with its memory free, but for the readings that it lists (see HEALTHY); null
means Not Supported.
`errors` and `hang` name calls, or "*" for all, at the top or for one GPU. `absent` names what an older release lacks.
"""

import ctypes
import functools
import json
import os
import time
import uuid
from types import SimpleNamespace

HEALTHY = {
    "name": "NVIDIA H200",
    "serial": None,
    "vbios": "96.00.A5.00.03",
    "virtualization": 0,  # 1: passed through to a virtual machine.
    "recovery_action": 0,  # From driver 570.
    "reset_required": None,  # This and the next are what driver 560 has instead.
    "drain_and_reset": None,
    "repair_pending": [0, 0],  # Channel, TPC.
    "unrepairable": 0,
    "ecc_mode": [1, 1],  # Current, pending.
    "default_ecc_mode": 1,
    "remapped_rows": [0, 0, 0, 0],  # Correctable, uncorrectable, pending, failed.
    "retired_pages": None,
    "retirement_pending": None,
    "ecc_corrected": 0,
    "ecc_uncorrected": 0,
    "ecc_uncorrected_lifetime": 0,
    "sram_threshold_exceeded": 0,
    "inforom_checksum": 7,
    "fabric": [0, 0],  # State, status, and maybe the health mask and its summary.
    "nvlinks": None,  # The state of each link.
    "fields": {},  # Other values of nvmlDeviceGetFieldValues, by id: one number, or one for each link.
    "used_mib": 0,
    "reserved_mib": 614,
    "utilization": 100,
    "max_clock_mhz": 1980,
    "default_clock_mhz": None,
    "power_limit_mw": 700_000,
    "default_power_limit_mw": 700_000,
    "power_mw": 690_000,
    "temperature": 61,
    "clock_mhz": 1470,
    "memory_clock_mhz": 3201,
    "bus_width": 6016,
    "clock_events": 0x4,
    "link_generation": 5,
    "max_link_generation": 5,
    "link_width": 16,
    "max_link_width": 16,
    "replays": 0,
    "chip_to_chip": 0,
    "compute_mode": 0,
    "mig_mode": [0, 0],  # Current, pending.
    "slices": [],  # Each with a "uuid" and maybe "processes" and "used_mib".
    "processes": [],
}
_ERRORS = {
    "UNINITIALIZED": (1, "Uninitialized"),
    "INVALID_ARGUMENT": (2, "Invalid Argument"),
    "NOT_SUPPORTED": (3, "Not Supported"),
    "NO_PERMISSION": (4, "Insufficient Permissions"),
    "NOT_FOUND": (6, "Not Found"),
    "DRIVER_NOT_LOADED": (9, "Driver Not Loaded"),
    "LIBRARY_NOT_FOUND": (12, "NVML Shared Library Not Found"),
    "FUNCTION_NOT_FOUND": (13, "Function Not Found"),
    "CORRUPTED_INFOROM": (14, "Corrupted infoROM"),
    "GPU_IS_LOST": (15, "GPU is lost"),
    "RESET_REQUIRED": (16, "GPU requires restart"),
    "LIB_RM_VERSION_MISMATCH": (18, "RM has detected an NVML/RM version mismatch."),
    "UNKNOWN": (999, "Unknown Error"),
}


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__(dict(_ERRORS.values())[value])
        self.value = value


class _Fabric(ctypes.Structure):
    _fields_ = (("state", ctypes.c_uint), ("status", ctypes.c_uint))


class _FabricWithHealth(ctypes.Structure):
    _fields_ = (*_Fabric._fields_, ("healthMask", ctypes.c_uint))


class _FabricWithSummary(ctypes.Structure):
    _fields_ = (*_FabricWithHealth._fields_, ("healthSummary", ctypes.c_uint8))


class _Value(ctypes.Union):
    _fields_ = (("uiVal", ctypes.c_uint), ("ullVal", ctypes.c_ulonglong))


class _Sram(ctypes.Structure):
    _fields_ = (("bThresholdExceeded", ctypes.c_uint),)


class _Readings(dict):
    def __getitem__(self, key):
        if self.get(key) is None:
            _fail("NOT_SUPPORTED")
        return self.get(key)


def _fail(error):
    raise NVMLError(_ERRORS[error][0])


def _machine():
    if "FAKE_NVML" not in os.environ:
        return {"errors": {"*": "LIBRARY_NOT_FOUND"}}
    with open(os.environ["FAKE_NVML"], "rb", buffering=0) as file:  # noqa: PTH123
        return _parsed(file.read())


@functools.lru_cache(maxsize=1)
def _parsed(content):
    return {"driver": "580.178.04", "gpus": [{}]} | json.loads(content)


def _readings(machine, handle):
    index, instance = handle
    identity = {"uuid": f"GPU-{uuid.UUID(int=index + 1)}", "pci": f"00000000:{0x10 + index:02X}:00.0"}
    gpu = HEALTHY | identity | machine["gpus"][index]
    if instance is not None:
        gpu = {"processes": [], "used_mib": 12, "reserved_mib": 0} | gpu["slices"][instance]
    return _Readings(gpu, index=index)


def _misbehave(part, name):
    while {name, "*"} & set(part.get("hang", ())):
        time.sleep(60)
    errors = part.get("errors", {})
    if error := errors.get(name, errors.get("*")):
        _fail(error)


def _reading(key):
    return lambda gpu, *_: gpu[key]


def _ecc_errors(gpu, error_type, counter_type):
    if error_type == 0:
        return gpu["ecc_corrected"]
    return gpu["ecc_uncorrected_lifetime" if counter_type else "ecc_uncorrected"]


def _field_value(gpu, field):
    number, link = field if isinstance(field, tuple) else (field, 0)
    name = {226: "reset_required", 227: "drain_and_reset", 230: "recovery_action"}.get(number)
    value = gpu.get(name) if name else gpu["fields"].get(str(number))
    if isinstance(value, list):
        value = value[link] if link < len(value) else None
    # The union's unused half is not promised to be zero.
    union = _Value(ullVal=(value or 0) | (0xBAD << 32 if name else 0))
    return SimpleNamespace(nvmlReturn=3 if value is None else 0, valueType=1 if name else 3, value=union)


def _memory(gpu, version=None):
    """The first version counts what the driver has reserved as used."""
    return SimpleNamespace(used=(gpu["used_mib"] + (0 if version else gpu["reserved_mib"])) << 20)


def _fill_fabric(gpu, reference):
    for (name, _), value in zip(reference._obj._fields_, gpu["fabric"], strict=False):
        setattr(reference._obj, name, value)


def _fill_sram(gpu, reference):
    reference._obj.bThresholdExceeded = gpu["sram_threshold_exceeded"]


def _nvlink_state(gpu, link):
    return gpu["nvlinks"][link] if link < len(gpu["nvlinks"]) else _fail("INVALID_ARGUMENT")


def _slice_handle(gpu, slot):
    return (gpu["index"], slot) if slot < len(gpu["slices"]) else _fail("NOT_FOUND")


_SYSTEM_CALLS = {
    "nvmlInit": lambda machine: None,
    "nvmlShutdown": lambda machine: None,
    "nvmlSystemGetDriverVersion": lambda machine: machine["driver"],
    "nvmlDeviceGetCount": lambda machine: len(machine["gpus"]),
}
_DEVICE_CALLS = {
    "nvmlDeviceGetHandleByIndex": lambda gpu: (gpu["index"], None),
    "nvmlDeviceGetUUID": _reading("uuid"),
    "nvmlDeviceGetName": _reading("name"),
    "nvmlDeviceGetPciInfo": lambda gpu: SimpleNamespace(busId=gpu["pci"]),
    "nvmlDeviceGetFieldValues": lambda gpu, fields: [_field_value(gpu, field) for field in fields],
    "nvmlDeviceGetSerial": _reading("serial"),
    "nvmlDeviceGetVbiosVersion": _reading("vbios"),
    "nvmlDeviceGetVirtualizationMode": _reading("virtualization"),
    "nvmlDeviceGetRepairStatus": _reading("repair_pending"),
    "nvmlDeviceGetUnrepairableMemoryFlag_v1": _reading("unrepairable"),
    "nvmlDeviceGetInforomConfigurationChecksum": _reading("inforom_checksum"),
    "nvmlDeviceGetEccMode": _reading("ecc_mode"),
    "nvmlDeviceGetDefaultEccMode": lambda gpu: [gpu["default_ecc_mode"]],
    "nvmlDeviceGetMemoryInfo": _memory,
    "nvmlDeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=gpu["utilization"]),
    "nvmlDeviceGetDefaultApplicationsClock": _reading("default_clock_mhz"),
    "nvmlDeviceGetRemappedRows": _reading("remapped_rows"),
    "nvmlDeviceGetRetiredPagesPendingStatus": _reading("retirement_pending"),
    "nvmlDeviceGetRetiredPages": lambda gpu, cause: list(range(gpu["retired_pages"] * cause)),
    "nvmlDeviceGetTotalEccErrors": _ecc_errors,
    "nvmlDeviceGetSramEccErrorStatus": _fill_sram,
    "nvmlDeviceGetGpuFabricInfo": _fill_fabric,
    "nvmlDeviceGetGpuFabricInfoV": _fill_fabric,
    "nvmlDeviceGetNvLinkState": _nvlink_state,
    "nvmlDeviceGetPowerManagementLimit": _reading("power_limit_mw"),
    "nvmlDeviceGetPowerManagementDefaultLimit": _reading("default_power_limit_mw"),
    "nvmlDeviceGetPowerUsage": _reading("power_mw"),
    "nvmlDeviceGetTemperature": _reading("temperature"),
    "nvmlDeviceGetClockInfo": lambda gpu, clock: gpu["memory_clock_mhz" if clock == 2 else "clock_mhz"],
    "nvmlDeviceGetMaxClockInfo": lambda gpu, clock: gpu["memory_clock_mhz"] if clock == 2 else gpu["max_clock_mhz"],
    "nvmlDeviceGetMemoryBusWidth": _reading("bus_width"),
    "nvmlDeviceGetCurrentClocksEventReasons": _reading("clock_events"),
    "nvmlDeviceGetCurrentClocksThrottleReasons": _reading("clock_events"),
    "nvmlDeviceGetCurrPcieLinkGeneration": _reading("link_generation"),
    "nvmlDeviceGetMaxPcieLinkGeneration": _reading("max_link_generation"),
    "nvmlDeviceGetCurrPcieLinkWidth": _reading("link_width"),
    "nvmlDeviceGetMaxPcieLinkWidth": _reading("max_link_width"),
    "nvmlDeviceGetPcieReplayCounter": _reading("replays"),
    "nvmlDeviceGetC2cModeInfoV1": lambda gpu: SimpleNamespace(isC2cEnabled=gpu["chip_to_chip"]),
    "nvmlDeviceGetComputeMode": _reading("compute_mode"),
    "nvmlDeviceGetMigMode": _reading("mig_mode"),
    "nvmlDeviceGetMaxMigDeviceCount": lambda gpu: 7,
    "nvmlDeviceGetMigDeviceHandleByIndex": _slice_handle,
    "nvmlDeviceGetComputeRunningProcesses": lambda gpu: [SimpleNamespace(pid=pid) for pid in gpu["processes"]],
}
_STRUCTURES = {
    "c_nvmlGpuFabricInfo_t": _Fabric,
    "c_nvmlGpuFabricInfoV_t": _FabricWithHealth,
    "c_nvmlGpuFabricInfo_v3_t": _FabricWithSummary,
    "c_nvmlEccSramErrorStatus_v1_t": _Sram,
    "nvmlMemory_v2": 0x02000028,
}
NAMES = (*_SYSTEM_CALLS, *_DEVICE_CALLS, *_STRUCTURES)


def __getattr__(name):
    if name not in NAMES or name in _machine().get("absent", ()):
        raise AttributeError(f"module 'pynvml' has no attribute {name!r}")

    def call(*arguments):
        machine = _machine()
        _misbehave(machine, name)
        if name in _SYSTEM_CALLS:
            return _SYSTEM_CALLS[name](machine, *arguments)
        handle, *rest = arguments
        gpu = _readings(machine, (handle, None) if name == "nvmlDeviceGetHandleByIndex" else handle)
        _misbehave(gpu, name)
        return _DEVICE_CALLS[name](gpu, *rest)

    return _STRUCTURES.get(name, call)
