"""Which of NVML's GPUs is which of torch's. The two number them differently, so an index alone proves nothing."""

from collections.abc import Mapping

from pytest_accelsmoke.backends.nvidia.bus import bound_addresses
from pytest_accelsmoke.backends.nvidia.nvml import Gpu
from pytest_accelsmoke.host.pci import normal_address
from pytest_accelsmoke.host.visibility import Selection, select
from pytest_accelsmoke.results import Device

VISIBILITY_VARIABLE = "CUDA_VISIBLE_DEVICES"


def selection(gpus: list[Gpu], environ: Mapping[str, str]) -> Selection:
    return select(VISIBILITY_VARIABLE, environ, [[gpu.uuid or "", *gpu.slices] for gpu in gpus])


def find_gpu(device: Device, gpus: list[Gpu], environ: Mapping[str, str]) -> Gpu | None:
    for gpu in gpus:
        if device.uuid and _bare(device.uuid) in map(_bare, [gpu.uuid or "", *gpu.slices]):
            return gpu
    if address := normal_address(device.pci):
        return next((gpu for gpu in gpus if gpu.pci == address), None)
    # A MIG instance may be hidden from NVML; any other UUID that NVML lacks is a GPU that it cannot see.
    if device.uuid and not any(gpu.has_mig for gpu in gpus):
        return None
    return _resolve_as_cuda(device.index, gpus, environ)


def find_slice(device: Device, gpu: Gpu, environ: Mapping[str, str]) -> str | None:
    """The UUID of the device's MIG instance."""
    entries = environ.get(VISIBILITY_VARIABLE, "").split(",")
    named = [device.uuid or "", *entries[device.index :], *entries]
    matches = [uuid for name in named for uuid in gpu.slices if _bare(name) == _bare(uuid)]
    return next(iter(matches or (gpu.slices if len(gpu.slices) == 1 else ())), None)


def physical_index(gpu: Gpu) -> int:
    """Its number in nvidia-smi on the host. Inside a container or a job, NVML counts only the GPUs that were given."""
    addresses = bound_addresses()
    return addresses.index(gpu.pci) if gpu.pci in addresses else gpu.index


def locate_lost(gpus: list[Gpu]) -> None:
    """Give the GPUs that no longer tell their address the ones that are left on the bus, if the numbers agree."""
    silent = [gpu for gpu in gpus if gpu.pci is None]
    if not any(gpu.error for gpu in silent):
        return
    left = [address for address in bound_addresses() if all(gpu.pci != address for gpu in gpus)]
    if len(left) == len(silent):
        for gpu, address in zip(silent, left, strict=True):
            gpu.pci = address


def _bare(uuid: str) -> str:
    """torch leaves out the prefix."""
    return uuid.strip().lower().removeprefix("gpu-").removeprefix("mig-")


def _resolve_as_cuda(index: int, gpus: list[Gpu], environ: Mapping[str, str]) -> Gpu | None:
    ordered = sorted(gpus, key=lambda gpu: gpu.pci or "")
    entries = environ.get(VISIBILITY_VARIABLE, "").split(",")
    is_named = index < len(entries) and entries[index].startswith(("GPU-", "MIG-"))
    # By default CUDA puts the fastest first and orders equals by address. It does not tell which is the fastest.
    is_bus_order = environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.name for gpu in gpus}) == 1
    is_plain = all(gpu.pci and not gpu.error and not gpu.has_mig for gpu in gpus)
    if not (is_named or len(gpus) == 1 or (is_bus_order and is_plain)):
        return None
    chosen = selection(ordered, environ).chosen
    return ordered[chosen[index]] if index < len(chosen) else None
