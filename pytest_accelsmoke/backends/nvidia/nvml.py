"""The one guard around pynvml: old bindings, old drivers and refused queries all become an NvmlError."""

import ctypes
import warnings
from dataclasses import dataclass, field
from typing import Any

from pytest_accelsmoke.host.pci import normal_address

# NVML's return codes and enumerations are fixed by its ABI, while old bindings lack the names of the newer ones.
NOT_SUPPORTED, NO_PERMISSION, LIBRARY_NOT_FOUND, FUNCTION_NOT_FOUND = 3, 4, 12, 13
GPU_IS_LOST, RESET_REQUIRED, VERSION_MISMATCH = 15, 16, 18
_FABRIC_COMPLETED = 3
_MOST_NVLINKS = 36
RECOVERY_ACTION_FIELD = 230


class NvmlError(Exception):
    def __init__(self, code: int, reason: str) -> None:
        super().__init__(reason)
        self.code = code


@dataclass
class Gpu:
    index: int
    handle: Any = None
    # Why the driver counts this GPU but gives no access to it.
    error: NvmlError | None = None
    uuid: str | None = None
    pci: str | None = None
    name: str | None = None
    has_mig: bool = False
    # The handles of its MIG instances, by UUID.
    slices: dict[str, Any] = field(default_factory=dict)


class Nvml:
    """A started NVML. It is never shut down, since its worker leaves without clean-up."""

    def __init__(self) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                import pynvml
        except Exception as error:  # The oldest bindings do not even compile.
            raise NvmlError(LIBRARY_NOT_FOUND, f"nvidia-ml-py cannot be imported ({error})") from None
        self._bindings = pynvml
        self.ask("nvmlInit")

    def ask(self, function: str, *arguments: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                answer = self._lookup(function)(*arguments)
        except self._bindings.NVMLError as error:
            raise _translated(error) from None
        return answer.decode(errors="replace") if isinstance(answer, bytes) else answer

    def maybe(self, function: str, *arguments: Any) -> Any:
        """The answer, or None if there is none."""
        try:
            return self.ask(function, *arguments)
        except NvmlError:
            return None

    def gpus(self) -> list[Gpu]:
        return [self._gpu(index) for index in range(self.ask("nvmlDeviceGetCount"))]

    def recovery_action(self, gpu: Gpu) -> int:
        [answer] = self.ask("nvmlDeviceGetFieldValues", gpu.handle, [RECOVERY_ACTION_FIELD])
        if answer.nvmlReturn:
            raise _translated(self._bindings.NVMLError(answer.nvmlReturn))
        return int(answer.value.uiVal)

    def sram_threshold_exceeded(self, gpu: Gpu) -> bool:
        status = self._fill("nvmlDeviceGetSramEccErrorStatus", gpu, "c_nvmlEccSramErrorStatus_v1_t")
        return bool(status.bThresholdExceeded)

    def fabric_problem(self, gpu: Gpu) -> str | None:
        """What keeps the GPU out of its NVSwitch fabric. None if it has joined, or there is no fabric."""
        try:
            info = self._fill("nvmlDeviceGetGpuFabricInfoV", gpu, "c_nvmlGpuFabricInfoV_t")
        except NvmlError:
            info = self._fill("nvmlDeviceGetGpuFabricInfo", gpu, "c_nvmlGpuFabricInfo_t")
        if info.state == _FABRIC_COMPLETED:
            has_failed = info.status not in (0, NOT_SUPPORTED)
            return f"registration ended with status {info.status}, expected success" if has_failed else None
        return {1: "registration has not started", 2: "registration is still in progress"}.get(info.state)

    def active_nvlinks(self, gpu: Gpu) -> int | None:
        states = [self.maybe("nvmlDeviceGetNvLinkState", gpu.handle, link) for link in range(_MOST_NVLINKS)]
        answered = [state for state in states if state is not None]
        return answered.count(1) if answered else None

    def clock_events(self, gpu: Gpu) -> int:
        try:
            return int(self.ask("nvmlDeviceGetCurrentClocksEventReasons", gpu.handle))
        except NvmlError:
            return int(self.ask("nvmlDeviceGetCurrentClocksThrottleReasons", gpu.handle))

    def _lookup(self, name: str) -> Any:
        if not hasattr(self._bindings, name):
            raise NvmlError(FUNCTION_NOT_FOUND, "nvidia-ml-py is too old")
        return getattr(self._bindings, name)

    def _fill(self, function: str, gpu: Gpu, structure: str) -> Any:
        answer = self._lookup(structure)()
        self.ask(function, gpu.handle, ctypes.byref(answer))
        return answer

    def _gpu(self, index: int) -> Gpu:
        gpu = Gpu(index)
        try:
            gpu.handle = self.ask("nvmlDeviceGetHandleByIndex", index)
            gpu.uuid = self.ask("nvmlDeviceGetUUID", gpu.handle)
        except NvmlError as error:
            gpu.error = error
        if gpu.handle is None:
            return gpu
        if info := self.maybe("nvmlDeviceGetPciInfo", gpu.handle):
            gpu.pci = normal_address(info.busId.decode() if isinstance(info.busId, bytes) else info.busId)
        gpu.name = self.maybe("nvmlDeviceGetName", gpu.handle)
        gpu.has_mig = (self.maybe("nvmlDeviceGetMigMode", gpu.handle) or [0])[0] == 1
        for slot in range((self.maybe("nvmlDeviceGetMaxMigDeviceCount", gpu.handle) or 0) if gpu.has_mig else 0):
            instance = self.maybe("nvmlDeviceGetMigDeviceHandleByIndex", gpu.handle, slot)
            if instance is not None and (uuid := self.maybe("nvmlDeviceGetUUID", instance)):
                gpu.slices[uuid] = instance
        return gpu


def _translated(error: Any) -> NvmlError:
    return NvmlError(getattr(error, "value", 0), str(error))
