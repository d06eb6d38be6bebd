"""The part of a host's chips that this job was given."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_accelsmoke.backends.tpu.chips import TpuChip, tpu_chips
from pytest_accelsmoke.backends.tpu.packages import uses_torch_tpu
from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.visibility import Selection, select

# By the number of chips. No host has another number, and libtpu makes a slice of no other.
SHAPES = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}


@dataclass(frozen=True)
class Slot:
    """What one rank's process takes: a chip, or one half of a 7x."""

    # What TPU_VISIBLE_CHIPS calls it.
    number: int
    chip: TpuChip
    node: str


@dataclass(frozen=True)
class Share:
    on_bus: list[TpuChip]
    # Those whose device nodes we may open.
    usable: list[TpuChip]
    selection: Selection
    slots: list[Slot]

    @property
    def generation(self) -> str:
        return self.on_bus[0].generation if self.on_bus else "unknown"

    @property
    def chip_count(self) -> int:
        return len({slot.chip for slot in self.slots})

    @property
    def is_whole_host(self) -> bool:
        return len(self.slots) == sum(chip.functions for chip in self.on_bus)


def job_share(environ: Mapping[str, str]) -> Share:
    chips = tpu_chips()
    usable = [chip for chip in chips if chip.nodes and all(map(system.can_open, chip.nodes))]
    places = [(chip, node) for chip in usable for node in chip.nodes]
    variable = _visibility_variable(environ)
    is_listed, has_all = bool(environ.get(variable)), len(usable) == len(chips)
    selection = select(variable, environ if is_listed and has_all else {}, [()] * len(places))
    positions: Sequence[int] = selection.chosen
    numbers = positions
    if is_listed and not has_all:
        # It is not known how libtpu numbers the chips of a container that has only some, so the list is taken as it is.
        numbers = [int(word) for word in re.findall("[0-9]{1,9}", environ[variable])][: len(places)]
        positions = numbers if max(numbers, default=0) < len(places) else range(len(numbers))
    slots = [Slot(number, *places[position]) for number, position in zip(numbers, positions, strict=True)]
    return Share(chips, usable, selection, slots)


def bounds_size(bounds: str, dimensions: int = 4) -> int | None:
    """Multiply the first `dimensions` of bounds such as `2,2,1`. A fourth counts a 7x's halves. None if malformed."""
    if not re.fullmatch(r"[1-9][0-9]{0,3}(,[1-9][0-9]{0,3}){2,3}", bounds.replace(" ", "")):
        return None
    return math.prod(int(word) for word in bounds.split(",")[:dimensions])


def _visibility_variable(environ: Mapping[str, str]) -> str:
    """Where both are set, libtpu heeds the first, and TorchTPU overwrites it with the second."""
    names = [name for name in ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES") if environ.get(name)]
    return names[1] if len(names) == 2 and uses_torch_tpu() else next(iter(names), "TPU_VISIBLE_CHIPS")
