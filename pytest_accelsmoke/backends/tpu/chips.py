"""Which accelerators the machine has, found without any vendor's library."""

from dataclasses import dataclass
from itertools import groupby

from pytest_accelsmoke.host import pci, system
from pytest_accelsmoke.host.installed import is_rocm

_NVIDIA, _AMD, _GOOGLE, _HUAWEI = 0x10DE, 0x1002, 0x1AE0, 0x19E5
# MI50 to MI250, which call themselves display controllers. Later ones have the accelerator class.
_OLDER_INSTINCTS = {0x66A1, 0x738C, 0x738E, 0x7408, 0x740C, 0x740F, 0x7410}

# By PCI device id: the generation, GiB of HBM for each device, and devices on each chip.
_TPU_MODELS = {
    0x005E: ("v4", 32, 1),
    0x0062: ("v5p", 95, 1),
    0x0063: ("v5e", 16, 1),
    0x006F: ("v6e", 32, 1),
    0x0076: ("7x", 96, 2),
}
_TPU_V2_OR_V3 = 0x0027
_TPU_SUBSYSTEMS = {0x004E: ("v2", 8, 2), 0x004F: ("v3", 16, 2)}
_TPU_UNNAMED = 0x0056


@dataclass(frozen=True)
class TpuChip:
    # "unknown" for a chip that is newer than the table.
    generation: str
    pci: str
    # The device nodes that exist here: none for a chip that a container was not given, two for a 7x.
    nodes: tuple[str, ...]
    # The HBM of each of its devices.
    memory_bytes: int | None
    devices_per_chip: int

    @property
    def node(self) -> str | None:
        return self.nodes[0] if self.nodes else None


def present_kind() -> str | None:
    """The kind of accelerator that the machine has. One that has device nodes here comes before one that has none."""
    chips = tpu_chips()
    reachable = {
        "tpu": any(chip.nodes for chip in chips),
        "npu": bool(system.device_nodes("davinci")),
        "cuda": bool(system.device_nodes("nvidia")) or has_gpu_off_the_bus(),
    }
    on_bus = {"tpu": bool(chips), "npu": bool(ascend_chips()), "cuda": bool(nvidia_gpus() or amd_gpus())}
    return next((kind for layer in (reachable, on_bus) for kind, found in layer.items() if found), None)


def nvidia_gpus() -> list[pci.Function]:
    """Without the virtual functions into which a host of virtual machines splits them."""
    displays = (function for function in pci.functions(_NVIDIA) if function.base_class == pci.DISPLAY_CLASS)
    return [function for function in displays if not system.exists(f"{function.folder}/physfn")]


def is_jetson() -> bool:
    return any(map(system.exists, ("/etc/nv_tegra_release", "/dev/nvhost-gpu", "/dev/nvgpu")))


def has_gpu_off_the_bus() -> bool:
    """WSL and Jetson reach an NVIDIA GPU without the usual PCI function and device nodes."""
    return is_jetson() or (system.exists("/dev/dxg") and system.exists("/usr/lib/wsl/lib/libcuda.so.1"))


def amd_gpus() -> list[pci.Function]:
    """Instinct cards; and Radeons if torch is a ROCm build, since most of those only drive a screen."""
    return [
        function
        for function in pci.functions(_AMD)
        if function.base_class == pci.ACCELERATOR_CLASS
        or (function.base_class == pci.DISPLAY_CLASS and (function.model in _OLDER_INSTINCTS or is_rocm()))
    ]


def has_only_amd_gpus() -> bool:
    return bool(amd_gpus()) and not (nvidia_gpus() or system.device_nodes("nvidia") or has_gpu_off_the_bus())


def ascend_chips() -> list[pci.Function]:
    return [function for function in pci.functions(_HUAWEI) if function.base_class == pci.ACCELERATOR_CLASS]


def tpu_chips() -> list[TpuChip]:
    chips: list[TpuChip] = []
    for _, group in groupby(filter(_is_tpu, pci.functions(_GOOGLE)), key=_chip_address):
        functions = list(group)
        generation, gibibytes, devices = _tpu_model(functions[0])
        nodes = (_tpu_node(function, position=len(chips)) for function in functions)
        chips.append(
            TpuChip(generation, functions[0].address, tuple(filter(None, nodes)), gibibytes * 2**30 or None, devices)
        )
    return chips


def _is_tpu(function: pci.Function) -> bool:
    if function.model in (*_TPU_MODELS, _TPU_V2_OR_V3, _TPU_UNNAMED):
        return True
    return function.base_class in (pci.ACCELERATOR_CLASS, pci.UNASSIGNED_CLASS) and function.driver == "vfio-pci"


def _tpu_model(function: pci.Function) -> tuple[str, int, int]:
    unknown = ("unknown", 0, 1)
    if function.model == _TPU_V2_OR_V3:
        return _TPU_SUBSYSTEMS.get(system.read_number(f"{function.folder}/subsystem_device") or 0, unknown)
    return _TPU_MODELS.get(function.model, unknown)


def _chip_address(function: pci.Function) -> str:
    """The same for both functions of a 7x chip."""
    return function.address.partition(".")[0] if _tpu_model(function)[0] == "7x" else function.address


def _tpu_node(function: pci.Function, position: int) -> str | None:
    group = system.link_target(f"{function.folder}/iommu_group").rpartition("/")[2]
    accel = system.entries(f"{function.folder}/accel") or [f"accel{position}"]
    candidates = [f"/dev/vfio/{group}"] if group else []
    return next(filter(system.exists, [*candidates, f"/dev/{accel[0]}"]), None)
