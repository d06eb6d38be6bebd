"""Pairs the operations of one step of two dumps.

Back ends may name, order and split operations differently. Two operations can pair if they are of one family, in the
same module and phase, and give a result of the same size. Among several such, the values of their inputs decide.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import PurePath

from pytest_accelsmoke.operations.names import family_of
from pytest_accelsmoke.operations.tolerances import tolerance_of
from pytest_accelsmoke.precision.compare.distance import summary_distance
from pytest_accelsmoke.precision.dump import Operand, Operation

Pair = tuple[Operation | None, Operation | None]

# How many candidates are tried for one operation, which keeps the time linear.
_WINDOW = 64
_MUCH_BETTER = 4
# Stands for an infinite mismatch in a sum.
_FAR = 1e12


def align(first: list[Operation], second: list[Operation]) -> Iterator[Pair]:
    """In the order of the first dump. An operation without a partner comes with None, before whatever reads it."""
    partners = _partners(first, second)
    paired = set(partners.values())
    reached = 0
    for at, operation in enumerate(first):
        partner = partners.get(at)
        if partner is None:
            yield operation, None
            continue
        yield from ((None, second[lone]) for lone in range(reached, partner) if lone not in paired)
        reached = max(reached, partner)
        yield operation, second[partner]
    yield from ((None, second[lone]) for lone in range(reached, len(second)) if lone not in paired)


def pair_operands(first: list[Operand], second: list[Operand], *, in_order: bool) -> list[tuple[Operand, Operand]]:
    """Two kernels for one operation may take their tensors in another order, and return more or fewer."""
    if in_order and len(first) == len(second):
        return [(a, b) for a, b in zip(first, second, strict=True) if a.elements == b.elements]
    if len(first) > len(second):
        return [(a, b) for b, a in pair_operands(second, first, in_order=False)]
    pairs, left = [], list(second)
    for a in first:
        candidates = islice((b for b in left if b.elements == a.elements and _is_float(a) == _is_float(b)), _WINDOW)
        if (best := min(candidates, key=lambda b: _summary_error(a, b), default=None)) is not None:
            left.remove(best)
            pairs.append((a, best))
    return pairs


def module_of(operation: Operation) -> str:
    """Its path without the model's class, which the two scripts may call differently."""
    return operation.place.site.module.partition(".")[2]


def _key(operation: Operation) -> tuple[str, str, str, int]:
    operands = operation.outputs or operation.inputs
    place = operation.place
    return place.phase, module_of(operation), family_of(place.op), operands[0].elements if operands else 0


def _detail(operation: Operation) -> tuple[str, tuple[int, ...]]:
    return operation.scalars, tuple(operand.elements for operand in operation.inputs)


def _partners(first: list[Operation], second: list[Operation]) -> dict[int, int]:
    """Positions in `first`, and those of their partners in `second`."""
    keys = dict(enumerate(map(_key, first))), dict(enumerate(map(_key, second)))
    if keys[0] == keys[1]:
        return {at: at for at in keys[0]}
    partners: dict[int, int] = {}
    for ours, theirs in _grouped(*keys):
        for alike in _grouped({at: _detail(first[at]) for at in ours}, {at: _detail(second[at]) for at in theirs}):
            if len(alike[0]) == len(alike[1]):
                partners.update(_as_many({at: first[at] for at in alike[0]}, {at: second[at] for at in alike[1]}))
        taken = {partners.get(at) for at in ours}
        rest = {at: first[at] for at in ours if at not in partners}
        partners.update(_by_values(rest, {at: second[at] for at in theirs if at not in taken}))
    return _without_regrouped_sums(_without_lookalikes(partners, first, second), first, second)


def _as_many(ours: dict[int, Operation], theirs: dict[int, Operation]) -> dict[int, int]:
    """Calls that look alike pair in order however far they have drifted, unless another order fits much better."""
    in_order = dict(zip(ours, theirs, strict=True))
    misfit = sum(min(_mismatch(ours[at], theirs[other]), _FAR) for at, other in in_order.items())
    if misfit <= 1 or len(ours) == 1:
        return in_order
    nearest, left = {}, dict(theirs)
    for at, a in ours.items():
        mismatch, nearest[at] = _nearest(a, left)
        del left[nearest[at]]
        misfit -= _MUCH_BETTER * min(mismatch, _FAR)
    return nearest if misfit > 0 else in_order


def _without_lookalikes(partners: dict[int, int], first: list[Operation], second: list[Operation]) -> dict[int, int]:
    """Within one call that both sides split in their own way, two `add`s are the same only if their inputs agree."""
    paired = set(partners.values())
    split_first = {_call_of(operation) for at, operation in enumerate(first) if at not in partners}
    split_second = {_call_of(operation) for at, operation in enumerate(second) if at not in paired}
    return {
        at: other
        for at, other in partners.items()
        if _call_of(first[at]) not in split_first
        or _call_of(second[other]) not in split_second
        or not first[at].outputs
        or first[at].place.phase == "optimizer"
        or _mismatch(first[at], second[other]) <= 1
    }


def _without_regrouped_sums(
    partners: dict[int, int], first: list[Operation], second: list[Operation]
) -> dict[int, int]:
    """A cast that only one side has makes autograd add up the gradients of a tensor in other groups."""
    paired = set(partners.values())
    lone = [op for at, op in enumerate(first) if at not in partners] + [
        op for at, op in enumerate(second) if at not in paired
    ]
    casting = {module_of(op) for op in lone if op.place.phase == "backward" and op.kind == "copy"}
    return {
        at: other
        for at, other in partners.items()
        if (first[at].place.phase, family_of(first[at].place.op)) != ("backward", "add")
        or module_of(first[at]) not in casting
        or _mismatch(first[at], second[other]) <= _MUCH_BETTER
    }


def _call_of(operation: Operation) -> Hashable:
    return operation.place.phase, operation.place.site


def _nearest(a: Operation, theirs: dict[int, Operation]) -> tuple[float, int]:
    candidates = ((_mismatch(a, b), other) for other, b in islice(theirs.items(), _WINDOW))
    return min(candidates, default=(math.inf, 0))


def _grouped(*keys: Mapping[int, Hashable]) -> Iterable[tuple[list[int], list[int]]]:
    groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, keyed in enumerate(keys):
        for at, key in keyed.items():
            groups[key][side].append(at)
    return groups.values()


def _by_values(ours: dict[int, Operation], theirs: dict[int, Operation]) -> Iterator[tuple[int, int]]:
    rest = {}
    for at, a in ours.items():
        mismatch, partner = _nearest(a, theirs)
        if mismatch <= 1:
            del theirs[partner]
            yield at, partner
        else:
            rest[at] = a
    # The rest differ in their inputs. They pair if their number, or else their line, says that they are the same.
    same_number = len(rest) == len(theirs)
    for at, a in rest.items():
        for other, b in islice(theirs.items(), _WINDOW):
            if _same_operands(a, b) and (same_number or _same_line(a, b)):
                del theirs[other]
                yield at, other
                break


def _mismatch(a: Operation, b: Operation) -> float:
    """The error between their inputs, in tolerances."""
    same_name = a.place.op == b.place.op
    if not _same_operands(a, b) or (a.scalars != b.scalars and (same_name or a.kind == "elementwise")):
        return math.inf
    pairs = pair_operands(a.inputs, b.inputs, in_order=same_name)
    errors = (_summary_error(x, y) / (tolerance_of([x.dtype, y.dtype], x.elements) or 1e-9) for x, y in pairs)
    return max(errors, default=math.inf if a.inputs and b.inputs else 0.0)


def _summary_error(a: Operand, b: Operand) -> float:
    distance = summary_distance(a, b)
    return 0.0 if distance is None else distance.error


def _same_operands(a: Operation, b: Operation) -> bool:
    """Vendors' kernels for a layer differ in what they take, but `mul` of two tensors is never `mul` of one."""
    return (a.place.op != b.place.op and a.kind != "elementwise") or _detail(a)[1] == _detail(b)[1]


def _same_line(a: Operation, b: Operation) -> bool:
    lines = {(PurePath(op.place.site.source).name, PurePath(op.place.site.within).name) for op in (a, b)}
    return len(lines) == 1 and a.scalars == b.scalars


def _is_float(operand: Operand) -> bool:
    return tolerance_of([operand.dtype]) > 0
