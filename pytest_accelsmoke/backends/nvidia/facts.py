"""What NVML knows of a GPU before the checks: its names, its peak rates, and who else is using it."""

import os

from pytest_accelsmoke.backends.nvidia import identity, load, rules
from pytest_accelsmoke.backends.nvidia.nvml import Gpu, Nvml
from pytest_accelsmoke.host import numa, pci, system
from pytest_accelsmoke.host.readings import DeviceFacts, Holder
from pytest_accelsmoke.results import Device
from pytest_accelsmoke.text import size_text

# A desktop, or what the driver reserves, takes less than the first. A CUDA context takes more than the second.
_IDLE_BYTES, _CONTEXT_BYTES = 1 << 30, 256 << 20
_IDLE_PERCENT = 10
# PCIe generations, by the whole GT/s that sysfs gives.
_GENERATIONS = {"2": 1, "5": 2, "8": 3, "16": 4, "32": 5, "64": 6}


def read_facts(nvml: Nvml, gpu: Gpu, device: Device) -> DeviceFacts:
    facts = DeviceFacts(identity.physical_index(gpu), gpu.pci, gpu.uuid, is_slice=gpu.has_mig)
    if gpu.handle is None:
        return facts
    serial = nvml.maybe("nvmlDeviceGetSerial", gpu.handle) or ""
    # Zeros would make all such boards one and the same in a fleet's history.
    facts.serial = serial if serial.strip("0") else None
    facts.firmware = nvml.maybe("nvmlDeviceGetVbiosVersion", gpu.handle) or None
    if numa.has_several_sockets():
        facts = numa.with_socket(facts)
    else:
        facts.may_be_far = nvml.is_guest(gpu)  # Its host may have sockets that it is not told of.
    if gpu.has_mig:
        # The processes of the whole GPU would include those on other instances.
        if instance := identity.find_slice(device, gpu, os.environ):
            facts.holders = _holders(nvml, gpu.slices[instance])
            facts.unlisted_use = _use(nvml, gpu.slices[instance])
        return facts
    facts.holders, facts.unlisted_use = _holders(nvml, gpu.handle), _use(nvml, gpu.handle)
    # In exclusive mode an MPS server owns the GPU, and shares it out.
    has_mps = any((holder.name or "").startswith("nvidia-cuda-mps") for holder in facts.holders)
    facts.exclusive = nvml.maybe("nvmlDeviceGetComputeMode", gpu.handle) == rules.COMPUTE_EXCLUSIVE and not has_mps
    if nvml.is_virtual(gpu):
        return facts  # It reports the peaks of the whole card.
    bits = nvml.maybe("nvmlDeviceGetMemoryBusWidth", gpu.handle)
    megahertz = nvml.maybe("nvmlDeviceGetMaxClockInfo", gpu.handle, load.MEMORY_CLOCK)
    if bits and megahertz:
        facts.memory_peak_gbps = bits / 8 * megahertz * 2 / 1000  # Two transfers in each cycle.
    if link := best_link(nvml, gpu):
        facts.link_peak_gbps = link.gbps
    return facts


def best_link(nvml: Nvml, gpu: Gpu) -> load.Link | None:
    """None also for a Grace superchip, whose data goes over its chip-to-chip link."""
    generation = nvml.maybe("nvmlDeviceGetMaxPcieLinkGeneration", gpu.handle)
    width = nvml.maybe("nvmlDeviceGetMaxPcieLinkWidth", gpu.handle)
    if not generation or not width or _is_superchip(nvml, gpu.handle):
        return None
    # NVML's best link can be more than the slot has, and more than the card's own lanes.
    for folder in (f"{pci.DEVICES}/{gpu.pci}", f"{pci.DEVICES}/{gpu.pci}/..") if gpu.pci else ():
        speed = system.search(f"{folder}/max_link_speed", r"^(\d+)")
        generation = min(generation, _GENERATIONS.get(speed or "", generation))
        width = min(width, system.read_number(f"{folder}/max_link_width") or width)
    return load.Link(generation, width)


def _holders(nvml: Nvml, handle: object) -> list[Holder]:
    processes = nvml.maybe("nvmlDeviceGetComputeRunningProcesses", handle) or []
    return [Holder(pid, _holder_name(pid)) for pid in dict.fromkeys(process.pid for process in processes)]


def _holder_name(pid: int) -> str | None:
    """NVML may give the host's PIDs, which inside a container are those of other processes."""
    if system.in_container() and not any(path.startswith("/dev/nvidia") for path in system.open_files(pid)):
        return None
    return system.process_name(pid)


def _use(nvml: Nvml, handle: object) -> str | None:
    """Return the sign of a neighbour. The driver does not list the processes of other containers."""
    used = nvml.used_memory(handle, with_reserved=False)
    if used is None:
        used = nvml.used_memory(handle, with_reserved=True) or 0
        return f"{size_text(used)} of its memory is in use" if used > _IDLE_BYTES else None
    # Utilisation alone is no sign: it is high while a driver that has just started scrubs the memory.
    if used < _CONTEXT_BYTES:
        return None
    sign = f"{size_text(used)} of its memory is in use"
    if (percent := nvml.utilization(handle) or 0) >= _IDLE_PERCENT:
        return f"it is {percent}% busy, and {sign}"
    # A superchip's memory is the kernel's to manage, and stays in use as a cache after a process has ended.
    return sign if system.in_container() or (used > _IDLE_BYTES and not _is_superchip(nvml, handle)) else None


def _is_superchip(nvml: Nvml, handle: object) -> bool:
    chip_to_chip = nvml.maybe("nvmlDeviceGetC2cModeInfoV1", handle)
    return bool(chip_to_chip and chip_to_chip.isC2cEnabled)
