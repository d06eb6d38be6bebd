"""Picks the source of health readings for a back end."""

import os

from pytest_accelsmoke.backends.ascend.monitor import AscendMonitor
from pytest_accelsmoke.backends.nvidia.monitor import NvidiaMonitor
from pytest_accelsmoke.backends.nvidia.nvml import NvmlError
from pytest_accelsmoke.backends.tpu.layers import TpuMonitor, serves_xla
from pytest_accelsmoke.host.installed import is_rocm
from pytest_accelsmoke.host.readings import DeviceFacts, Monitor
from pytest_accelsmoke.results import Device, Inspection


class _Unavailable(Monitor):
    def __init__(self, reason: str) -> None:
        self._reason = reason

    def facts(self, device: Device) -> DeviceFacts:
        return DeviceFacts(is_slice="MIG" in device.name)

    def health(self, device: Device) -> Inspection:
        return Inspection(not_checked=[f"GPU health: {self._reason}"])


def open_monitor(kind: str) -> Monitor:
    if kind == "cuda":
        try:
            return _Unavailable("AMD GPUs have no health rules here") if is_rocm() else NvidiaMonitor()
        except NvmlError as error:
            return _Unavailable(str(error))
    if kind == "npu":
        return AscendMonitor()
    return TpuMonitor() if kind == "tpu" or (kind == "xla" and serves_xla(os.environ)) else Monitor()
