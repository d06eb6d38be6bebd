"""The findings of a comparison that name an operation."""

import math

from pytest_accelsmoke.precision.compare.distance import Distance
from pytest_accelsmoke.precision.compare.narrowing import Narrowing
from pytest_accelsmoke.precision.dump import Operand, Operation
from pytest_accelsmoke.precision.findings import OperationFinding, Place, finding_at
from pytest_accelsmoke.results import Severity


def operation_finding(
    a: Operation, b: Operation, apart: Distance, dtype: str, tolerance: float, narrowing: Narrowing | None
) -> OperationFinding:
    if a.random or b.random:
        fix = (
            "Record both runs with --seed. Each kind of device has a generator of its own, so across devices draw "
            "the numbers on the host and turn dropout off."
        )
        seen = "the two runs drew other random numbers"
        return finding_at(a.place, "random-differs", "random values differ", seen, fix, action="configure")
    agreement = "its inputs agree and its outputs do not" if a.inputs else "it made other values"
    seen = f"{agreement} ({_size(apart)}; {dtype} allows {tolerance:.3g})"
    if a.place.op == b.place.op and a.scalars != b.scalars:
        seen += f"; its scalar arguments are {a.scalars} against {b.scalars}"
    if narrowing and not narrowing.is_inherited:
        seen += f"; it may only magnify the rounding to {narrowing.dtype} by {_brief(narrowing.place)}"
    fix = "Run the script with --reference=cpu on each device to learn which side is wrong."
    finding = finding_at(a.place._replace(device=b.place.device), "differs", "results differ", seen, fix)
    finding.stack = a.stack
    return finding


def narrowing_finding(narrowing: Narrowing, shown_by: Place, apart: Distance, severity: Severity) -> OperationFinding:
    verb = "was given, from outside the recording," if narrowing.is_inherited else "rounded"
    seen = (
        f"in dump {narrowing.dump} it {verb} values of up to {narrowing.peak:.4g} "
        f"{'in' if narrowing.is_inherited else 'to'} the precision of {narrowing.dtype}"
    )
    if narrowing.merges_integers:
        seen += f", which cannot tell {2 / narrowing.spacing:.0f} from {2 / narrowing.spacing + 1:.0f}"
    size = _size(apart) if apart.from_values else f"{_size(apart)} in the summaries, which hide most of it"
    seen += f"; {_brief(shown_by)} magnifies that rounding ({size})"
    fix = "Keep these values in float32, outside autocast, up to the operation that magnifies their rounding."
    return finding_at(narrowing.place, "precision-lost", "precision lost", seen, fix, severity=severity)


def unmatched_finding(place: Place, only_in: str, counterpart: Place | None, apart: Distance) -> OperationFinding:
    how = f"dump B has {counterpart.op} in its place" if counterpart else f"only dump {only_in} has this operation"
    seen = f"{how}, and from agreeing inputs the result differs ({_size(apart)})"
    fix = "Compare the code of this module in the two runs, then check it with --reference=cpu."
    return finding_at(place, "differs", "results differ", seen, fix)


def input_finding(place: Place, operand: Operand, apart: Distance) -> OperationFinding:
    seen = f"no recorded operation explains its {operand.dtype} input of shape {list(operand.shape)} ({_size(apart)})"
    fix = "Give both runs the same data and weights (--seed), or record more operations, steps and ranks."
    return finding_at(place, "inputs-differ", "inputs differ", seen, fix, blame="data")


def _brief(place: Place) -> str:
    return f"{place.op} at {place.site.source}" if place.site.source else place.op


def _size(apart: Distance) -> str:
    if math.isinf(apart.error):
        return "NaN or infinity on one side only"
    size = f"relative error {apart.error:.3g}"
    if apart.from_values:
        size += f", cosine {apart.cosine:.6f}, largest absolute error {apart.max_absolute:.3g}"
    return size
