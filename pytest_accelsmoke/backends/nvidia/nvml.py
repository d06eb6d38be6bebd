"""The one guard around pynvml: old bindings, old drivers and refused queries all become an NvmlError."""

import contextlib
import ctypes
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_accelsmoke.host.pci import normal_address

# NVML's return codes and enumerations are fixed by its ABI, while old bindings lack the names of the newer ones.
INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, LIBRARY_NOT_FOUND, FUNCTION_NOT_FOUND = 2, 3, 4, 12, 13
CORRUPTED_INFOROM, GPU_IS_LOST, RESET_REQUIRED, VERSION_MISMATCH = 14, 15, 16, 18
PASSED_THROUGH, VIRTUAL_GPU = 1, 2
_MOST_NVLINKS = 36
# The member of a field's union that holds its value, by the field's type.
_VALUE_MEMBERS = {0: "dVal", 1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal", 5: "siVal", 6: "usVal"}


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

    @property
    def is_denied(self) -> bool:
        return self.error is not None and self.error.code == NO_PERMISSION

    def is_broken(self, has_real_bus: bool) -> bool:
        if self.error is None or self.error.code in (NO_PERMISSION, NOT_SUPPORTED, FUNCTION_NOT_FOUND):
            return False
        # Away from a real PCI bus NVML is only partly there, and its vaguer errors prove nothing.
        return self.error.code in (GPU_IS_LOST, RESET_REQUIRED) or has_real_bus


class Fabric(NamedTuple):
    """A GPU's registration with its NVSwitch fabric. The state is 0 where there is none."""

    state: int
    status: int
    health_mask: int
    # The driver's own verdict, from driver 580. It is 0 where there is none.
    summary: int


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
        except getattr(self._bindings, "NVMLLibraryMismatchError", ()):
            raise NvmlError(FUNCTION_NOT_FOUND, "the driver is older than nvidia-ml-py") from None
        except UnicodeDecodeError:  # Driver 555 under WSL gives garbage for a GPU's name.
            raise NvmlError(NOT_SUPPORTED, "the driver's answer is no text") from None
        return answer.decode(errors="replace") if isinstance(answer, bytes) else answer

    def maybe(self, function: str, *arguments: Any) -> Any:
        """The answer, or None if there is none."""
        try:
            return self.ask(function, *arguments)
        except NvmlError:
            return None

    def gpus(self) -> list[Gpu]:
        return [self._gpu(index) for index in range(self.ask("nvmlDeviceGetCount"))]

    def fields(self, gpu: Gpu, wanted: Sequence[int | tuple[int, int]]) -> list[int | None]:
        """Return the value of each field, or None where the driver has none. A pair is a field and a link."""
        try:
            answers = self.ask("nvmlDeviceGetFieldValues", gpu.handle, list(wanted))
        except TypeError:
            raise NvmlError(FUNCTION_NOT_FOUND, "nvidia-ml-py is too old") from None  # It takes no pairs.
        for answer in answers:
            if answer.nvmlReturn in (GPU_IS_LOST, RESET_REQUIRED):
                raise _translated(self._bindings.NVMLError(answer.nvmlReturn))
        return [None if one.nvmlReturn else int(getattr(one.value, _VALUE_MEMBERS[one.valueType])) for one in answers]

    def is_guest(self, gpu: Gpu) -> bool:
        return self.maybe("nvmlDeviceGetVirtualizationMode", gpu.handle) in (PASSED_THROUGH, VIRTUAL_GPU)

    def is_virtual(self, gpu: Gpu) -> bool:
        """Whether it is a vGPU, which may take turns on its card with those of other guests."""
        return bool(self.maybe("nvmlDeviceGetVirtualizationMode", gpu.handle) == VIRTUAL_GPU)

    def utilization(self, handle: Any) -> int | None:
        """Return the percentage of the last second or so in which a kernel ran."""
        rates = self.maybe("nvmlDeviceGetUtilizationRates", handle)
        return None if rates is None else int(rates.gpu)

    def used_memory(self, handle: Any, with_reserved: bool) -> int | None:
        """Return the bytes in use. Drivers and bindings before 510 cannot leave out what the driver reserves."""
        try:
            version = () if with_reserved else (self._lookup("nvmlMemory_v2"),)
            return int(self.ask("nvmlDeviceGetMemoryInfo", handle, *version).used)
        except NvmlError:
            return None

    def sram_threshold_exceeded(self, gpu: Gpu) -> bool:
        status = self._fill("nvmlDeviceGetSramEccErrorStatus", gpu, "c_nvmlEccSramErrorStatus_v1_t")
        return bool(status.bThresholdExceeded)

    def fabric(self, gpu: Gpu) -> Fabric:
        """Ask with the newest structure that both the bindings and the driver know."""
        for structure in ("c_nvmlGpuFabricInfo_v3_t", "c_nvmlGpuFabricInfoV_t"):
            with contextlib.suppress(NvmlError):
                info = self._fill("nvmlDeviceGetGpuFabricInfoV", gpu, structure)
                break
        else:
            info = self._fill("nvmlDeviceGetGpuFabricInfo", gpu, "c_nvmlGpuFabricInfo_t")
        return Fabric(info.state, info.status, getattr(info, "healthMask", 0), getattr(info, "healthSummary", 0))

    def nvlinks(self, gpu: Gpu) -> dict[int, bool]:
        """Return whether each of the GPU's links is up. One that sleeps to save power is."""
        links = {}
        for link in range(_MOST_NVLINKS):
            try:
                links[link] = bool(self.ask("nvmlDeviceGetNvLinkState", gpu.handle, link))
            except NvmlError as error:
                if error.code not in (INVALID_ARGUMENT, NOT_SUPPORTED):
                    raise
        return links

    def clock_events(self, gpu: Gpu) -> int:
        try:
            return int(self.ask("nvmlDeviceGetCurrentClocksEventReasons", gpu.handle))
        except NvmlError:
            return int(self.ask("nvmlDeviceGetCurrentClocksThrottleReasons", gpu.handle))

    def _lookup(self, name: str) -> Any:
        found = getattr(self._bindings, name, None)
        if found is None:
            raise NvmlError(FUNCTION_NOT_FOUND, "nvidia-ml-py is too old")
        return found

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
