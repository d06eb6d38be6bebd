"""How much of two dumps was really compared, and whether that is enough to pass."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_accelsmoke.operations.names import PRODUCT_KINDS, family_of
from pytest_accelsmoke.precision.dump import Operand, Operation
from pytest_accelsmoke.precision.findings import OperationFinding, Place, remark
from pytest_accelsmoke.text import counted

# Of the model's operations: the share of the smaller dump that must line up, and the share of each dump whose results
# must reach a comparison.
_LEAST_LINED_UP = 0.25
_LEAST_COMPARED = 0.5
_SET_UP_KINDS = ("creation", "random", "copy", "collective")
_INITIALISERS = {"aten.uniform_.default", "aten.normal_.default"}


@dataclass(slots=True)
class _Entry:
    place: Place
    # The part of the run that it stands for; empty if it only makes or moves a tensor.
    part: str
    is_paired: bool
    is_compared: bool
    producers: list[int] = field(default_factory=list)


class RankCoverage:
    """Follows one rank. An operation without a partner is compared once a result that depends on it is."""

    def __init__(self) -> None:
        self.entries: tuple[dict[int, _Entry], dict[int, _Entry]] = {}, {}
        self.first_nan: Place | None = None
        # How many steps both dumps have, and how many each has.
        self.shared_steps = 0
        self.steps = [0, 0]
        self.is_cut_off = False

    def count_step(self, in_first: bool, in_second: bool) -> None:
        self.shared_steps += in_first and in_second
        self.steps[0] += in_first
        self.steps[1] += in_second

    def add(self, side: int, operation: Operation, *, is_paired: bool, is_compared: bool) -> None:
        entry = _Entry(operation.place, _part_of(operation), is_paired, is_compared)
        entry = self.entries[side].setdefault(operation.place.number, entry)
        if not is_paired:
            entry.producers += [operand.producer for operand in operation.inputs if operand.producer is not None]

    def add_pair(self, a: Operation, b: Operation, *, is_measured: bool) -> None:
        if self.first_nan is None and _gives_nan(a) and _gives_nan(b) and a.place.site.module:
            self.first_nan = a.place
        for side, operation in enumerate((a, b)):
            self.add(side, operation, is_paired=True, is_compared=is_measured and any(map(has_numbers, a.outputs)))

    def note_compared(self, side: int, number: int | None) -> None:
        """Mark an operation without a partner, and those that led to it."""
        waiting = [] if number is None else [number]
        while waiting:
            entry = self.entries[side].get(waiting.pop())
            if entry is not None and not (entry.is_compared or entry.is_paired):
                entry.is_compared = True
                waiting += entry.producers


def has_numbers(operand: Operand) -> bool:
    return operand.summary is not None and operand.summary.nan < operand.elements


def shortfall(ranks: list[RankCoverage], *, same_scope: bool) -> str | None:
    """Say why too little was compared for a pass, if so. The model's forward pass decides, where there is one."""
    shared = sum(rank.shared_steps for rank in ranks)
    # A run that was meant to be shorter is compared as far as it goes. One that died early proves little.
    due = sum(max(rank.steps) if rank.is_cut_off else min(rank.steps) for rank in ranks)
    if shared < _LEAST_LINED_UP * due:
        return f"only {shared} of {due} steps are in both dumps"
    sides = [[entry for rank in ranks for entry in rank.entries[side].values()] for side in (0, 1)]
    parts = Counter(entry.part for side in sides for entry in side)
    part = next((part for part in ("model", "forward", "backward", "optimizer") if parts[part]), "")
    sides = [[entry for entry in side if entry.part == part] for side in sides]
    what = "operations of the model" if part == "model" else "operations"
    smaller = min(sides, key=len) or max(sides, key=len)
    lined_up = sum(entry.is_paired for entry in smaller)
    if lined_up < _LEAST_LINED_UP * len(smaller) and not _is_one_layer(smaller):
        return f"only {lined_up} of {len(smaller)} {what} line up"
    for side in sides if same_scope else [smaller]:
        compared = sum(entry.is_compared for entry in side)
        if compared < _LEAST_COMPARED * len(side):
            return f"only {compared} of {len(side)} {what} gave numbers that could be compared"
    return None


def only_made_weights(ranks: list[RankCoverage]) -> bool:
    """Whether both runs initialised weights and computed nothing. A cast computes, since it rounds."""
    entries = [entry for rank in ranks for side in rank.entries for entry in side.values()]
    if any(entry.part or entry.place.site.module for entry in entries):
        return False
    names = {entry.place.op for entry in entries}
    return bool(names & _INITIALISERS) and "to" not in map(family_of, names)


def remarks_on(ranks: list[RankCoverage]) -> Iterator[OperationFinding]:
    """Warn of what a pass does not cover."""
    entries = [entry for rank in ranks for side in rank.entries for entry in side.values()]
    if unchecked := [entry for entry in entries if entry.part and not entry.is_paired and not entry.is_compared]:
        message = (
            f"not compared: {counted(len(unchecked), 'operation')} in one dump only, whose results reach nothing that "
            f"both have; the first is {unchecked[0].place}"
        )
        yield remark("not-compared", "warn", message)
    if place := next((rank.first_nan for rank in ranks if rank.first_nan), None):
        message = f"not compared: the elements that are NaN in both runs, first in {place}"
        yield remark("not-compared", "warn", message, "Run the script with --overflow.")


def _is_one_layer(entries: list[_Entry]) -> bool:
    """Whether it is one module, which two back ends may compute with no operation in common."""
    return bool(entries[0].place.site.module) and len({entry.place.site.module for entry in entries}) == 1


def _part_of(operation: Operation) -> str:
    if operation.kind in _SET_UP_KINDS or not operation.outputs:
        return ""
    place = operation.place
    return (
        "model" if place.phase == "forward" and (place.site.module or operation.kind in PRODUCT_KINDS) else place.phase
    )


def _gives_nan(operation: Operation) -> bool:
    return operation.place.phase == "forward" and any(out.summary and out.summary.nan for out in operation.outputs)
