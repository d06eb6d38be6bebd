"""The TPU chips on the PCI bus, found without libtpu."""

from dataclasses import dataclass
from itertools import groupby

from pytest_accelsmoke.host import pci, system

_GOOGLE = 0x1AE0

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
    # How many PCI functions it has on the bus.
    functions: int = 1

    @property
    def node(self) -> str | None:
        return self.nodes[0] if self.nodes else None


def tpu_chips() -> list[TpuChip]:
    chips: list[TpuChip] = []
    for _, group in groupby(_tpu_functions(), key=_chip_address):
        functions = list(group)
        generation, gibibytes, devices = _tpu_model(functions[0])
        nodes = (_tpu_node(function, position=len(chips)) for function in functions)
        memory = gibibytes * 2**30 or None
        chips.append(
            TpuChip(generation, functions[0].address, tuple(filter(None, nodes)), memory, devices, len(functions))
        )
    # Google's tpu-info numbers the chips by their nodes, which need not follow their addresses.
    return sorted(chips, key=lambda chip: (len(chip.nodes[0]), chip.nodes[0])) if all(c.nodes for c in chips) else chips


def _tpu_functions() -> list[pci.Function]:
    """A host has chips of one model, so a device that only looks like a newer one counts where there is no other."""
    functions = list(pci.functions(_GOOGLE))
    known = [one for one in functions if one.model in (*_TPU_MODELS, _TPU_V2_OR_V3, _TPU_UNNAMED)]
    classes = (pci.ACCELERATOR_CLASS, pci.UNASSIGNED_CLASS)
    return known or [one for one in functions if one.base_class in classes and one.driver == "vfio-pci"]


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
