"""Traces a difference back to the operation that rounded to fewer bits in one run than in the other.

A rounding that is within its dtype's tolerance can still be fatal: the cosine of an angle of 2000 in bfloat16 has no
correct digit. The cosine only shows the loss.
"""

from collections.abc import Iterable
from typing import NamedTuple

from pytest_accelsmoke.operations.tolerances import tolerance_of
from pytest_accelsmoke.precision.compare.verdicts import Row
from pytest_accelsmoke.precision.dump import Operand, Operation
from pytest_accelsmoke.precision.findings import Place

# The bits of a significand, with its hidden one.
_BITS = {"float32": 24, "float16": 11, "bfloat16": 8, "float8_e4m3fn": 4, "float8_e5m2": 3}


class Narrowing(NamedTuple):
    row: Row
    # In the dump that has the fewer bits.
    place: Place
    dump: str
    dtype: str
    peak: float
    # It rounded whole numbers, such as positions, that the dtype cannot tell apart.
    merges_integers: bool = False
    # The values came rounded from outside the recording.
    is_inherited: bool = False

    @property
    def spacing(self) -> float:
        """The largest relative gap between two neighbouring numbers of the dtype."""
        return 2.0 ** (1 - _BITS[self.dtype])


def narrowing_of_lone(row: Row, operation: Operation) -> Narrowing | None:
    """Return the rounding of an operation that only one dump has, if it gives fewer bits than it takes."""
    dtype = _precision(operation)
    widths = [tolerance_of([operand.dtype]) for operand in operation.inputs]
    if dtype not in _BITS or not widths or max(widths) >= tolerance_of([dtype]) or _is_exact_cast(operation):
        return None
    return _narrowing(row, operation, row.only_in, dtype)


def _narrowing_of_pair(row: Row, a: Operation, b: Operation) -> Narrowing | None:
    """Return the rounding of the side that computes in the coarser dtype, if one does."""
    sides = (a, "A"), (b, "B")
    (wide, _), (narrow, dump) = sorted(sides, key=lambda side: tolerance_of([_precision(side[0])]))
    dtype = _precision(narrow)
    if dtype not in _BITS or tolerance_of([_precision(wide)]) in (0, tolerance_of([dtype])):
        return None
    return _narrowing(row, narrow, dump, dtype)


def narrowing_after(row: Row, a: Operation, b: Operation, upstream: Narrowing | None) -> Narrowing | None:
    """Return the narrowing that a pair's results carry. Going on in the narrow dtype is no new one."""
    own = _narrowing_of_pair(row, a, b)
    if own is None:
        is_narrow_in_both = (
            upstream and a.outputs and b.outputs and a.outputs[0].dtype == b.outputs[0].dtype == upstream.dtype
        )
        return None if is_narrow_in_both else upstream
    was_narrow = any(operand.dtype == own.dtype for operand in (a if own.dump == "A" else b).inputs)
    return upstream if upstream and was_narrow and not own.merges_integers else likeliest([upstream, own])


def narrowing_of_input(row: Row, a: Operation, b: Operation) -> Narrowing | None:
    """Return the rounding of an input that no recorded operation made, and that one run holds in fewer bits."""
    for x, y in zip(a.inputs, b.inputs, strict=False):
        for narrow, wide, operation, dump in ((x, y, a, "A"), (y, x, b, "B")):
            is_narrower = 0 < tolerance_of([wide.dtype]) < tolerance_of([narrow.dtype])
            if is_narrower and narrow.producer is None and narrow.summary and narrow.dtype in _BITS:
                return Narrowing(row, operation.place, dump, narrow.dtype, narrow.summary.peak, is_inherited=True)
    return None


def likeliest(narrowings: Iterable[Narrowing | None]) -> Narrowing | None:
    """Choose among those that led to one result: one that merged whole numbers, or else the latest."""
    known = filter(None, narrowings)
    return max(known, key=lambda one: (one.merges_integers, not one.is_inherited, one.place.number), default=None)


def _narrowing(row: Row, operation: Operation, dump: str, dtype: str) -> Narrowing:
    peak = max((output.summary.peak for output in operation.outputs if output.summary), default=0.0)
    counts = "arange" in operation.place.op or any(map(_is_integer, operation.inputs))
    return Narrowing(row, operation.place, dump, dtype, peak, merges_integers=counts and peak > 2 ** _BITS[dtype])


def _precision(operation: Operation) -> str:
    return operation.rounding or (operation.outputs[0].dtype if operation.outputs else "")


def _is_integer(operand: Operand) -> bool:
    return "int" in operand.dtype


def _is_exact_cast(operation: Operation) -> bool:
    return operation.kind == "copy" and operation.inputs[0].summary == operation.outputs[0].summary
