"""The three judges: from the traces of devices of one model to the operation that went wrong, and on which device.

A *look* is one pass of every sibling, by device id. After anything suspicious the engine takes a second, closer look.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_accelsmoke.analysis.trace import Entry, Trace
from pytest_accelsmoke.results import Evidence

Look = Mapping[str, Trace]
# What the same call has in common on every device, and how many such calls came before it.
_Place = tuple[object, int]
_Table = dict[_Place, dict[str, Entry]]

# A sibling does an operation well if it uses no more than this share of the tolerance.
_WELL = 0.5
_MANY_ELEMENTS = 32


@dataclass(frozen=True)
class Fault:
    """An operation that one device got wrong."""

    device: str
    entry: Entry
    judge: Literal["vote", "repeat", "reference"]
    seen: str
    # None if nothing shows that the device is at fault, rather than the software.
    evidence: Evidence | None


@dataclass(frozen=True)
class Tie:
    """An operation on which devices differ, with nothing to say which is right."""

    entry: Entry
    camps: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Ruling:
    # For each device at most one: the first, since what follows it may only be its effect.
    faults: list[Fault]
    tie: Tie | None
    # Operations that most devices do not repeat. That is the kernel's nature, and not the fault of each.
    erratic: list[str]


def is_suspicious(look: Look) -> bool:
    """Whether a second look is needed."""
    traces = look.values()
    if any(trace.error or any(entry.odd_repeats or entry.is_wrong for entry in trace.entries) for trace in traces):
        return True
    if any(len(_camps(row)) > 1 for row in _table(look).values()):
        return True
    # A device that computes its digests wrongly seems to have had other inputs.
    return any(trace.is_indirect for trace in traces) and len({_inputs(trace) for trace in traces}) > 1


def rule(looks: Sequence[Look], suspects: Collection[str] = ()) -> Ruling:
    """Judge all looks at one set of siblings. The last names the operation best, so it comes first.

    `suspects` are the devices that gave wrong values in another check, and so lose a tie.
    """
    tables = [_table(look) for look in looks]
    direct = [
        table for look, table in zip(looks, tables, strict=True) if not any(one.is_indirect for one in look.values())
    ]
    erratic = _erratic(looks, tables)
    faults: dict[str, Fault] = {}
    ties: list[Tie] = []
    for look, table in reversed(list(zip(looks, tables, strict=True))):
        found: dict[tuple[str, _Place], Fault] = {}
        for place, row in table.items():
            elsewhere = [other.get(place, {}) for other in direct if other is not table]
            for outcome in _judged(row, elsewhere, erratic):
                if isinstance(outcome, Tie):
                    ties.append(outcome)
                else:
                    found.setdefault((outcome.device, place), outcome)
        for device, trace in look.items() if found else ():
            own = [found[device, place] for place, _ in _places(trace) if (device, place) in found]
            earlier = [faults[device]] if device in faults else []
            if candidates := earlier + own:
                faults[device] = next((fault for fault in candidates if fault.evidence), candidates[0])
    for tie in ties:
        trusted = [device for camp in tie.camps for device in camp if device not in suspects]
        for camp in tie.camps if trusted else ():
            for device in camp if set(camp) <= set(suspects) else ():
                seen = f"its bits differ from those of {', '.join(trusted)}, and it gave wrong values in another check"
                if device not in faults or not faults[device].evidence:
                    faults[device] = Fault(device, tie.entry, "vote", seen, "contrast")
    blamed = {device for device, fault in faults.items() if fault.evidence}
    unexplained = (tie for tie in ties if not any(blamed.issuperset(camp) for camp in tie.camps))
    return Ruling([faults[device] for device in looks[0] if device in faults], next(unexplained, None), sorted(erratic))


@dataclass(frozen=True)
class Coverage:
    """How many of one device's operations each judge saw."""

    operations: int
    voted: int
    repeated: int
    referenced: int
    # The operators of which no call was seen by any.
    unjudged: list[str]


def coverage(look: Look) -> dict[str, Coverage]:
    """A call counts as compared with float64 also where that was done for a sibling with the same bits."""
    table, found = _table(look), {}
    for device, trace in look.items():
        voted = repeated = referenced = 0
        judged = set()
        for place, entry in _places(trace):
            peers = table[place].values() if entry.inputs is not None else [entry]
            is_referenced = any(peer.error is not None and peer.outputs == entry.outputs for peer in peers)
            voted += len(peers) > 1
            repeated += entry.repeats > 0
            referenced += is_referenced
            if len(peers) > 1 or entry.repeats or is_referenced:
                judged.add(entry.operation)
        unjudged = sorted({entry.operation for entry in trace.entries} - judged)
        found[device] = Coverage(len(trace.entries), voted, repeated, referenced, unjudged)
    return found


def _places(trace: Trace) -> Iterator[tuple[_Place, Entry]]:
    before: Counter[object] = Counter()
    for entry in trace.entries:
        like = entry.inputs, entry.operation, entry.dtype, entry.shape, entry.part
        yield (like, before[like]), entry
        before[like] += 1


def _table(look: Look) -> _Table:
    table: _Table = defaultdict(dict)
    for device, trace in look.items():
        for place, entry in _places(trace):
            table[place][device] = entry
    return table


def _inputs(trace: Trace) -> tuple[int | None, ...]:
    return tuple(entry.inputs for entry in trace.entries)


def _camps(row: Mapping[str, Entry]) -> list[tuple[str, ...]]:
    """The devices with equal bits, the largest camp first."""
    camps: dict[int | None, list[str]] = defaultdict(list)
    for device, entry in row.items():
        camps[entry.outputs].append(device)
    return sorted(map(tuple, camps.values()), key=len, reverse=True)


def _erratic(looks: Sequence[Look], tables: Sequence[_Table]) -> set[str]:
    unsteady: dict[str, set[str]] = defaultdict(set)
    for table in tables:
        for row in table.values():
            all_differ = len(row) > 2 and len(_camps(row)) == len(row)
            for device, entry in row.items():
                if entry.odd_repeats or all_differ:
                    unsteady[entry.operation].add(device)
    return {operation for operation, devices in unsteady.items() if len(devices) > max(1, len(looks[0]) / 2)}


def _judged(
    row: Mapping[str, Entry], elsewhere: Sequence[Mapping[str, Entry]], erratic: set[str]
) -> Iterator[Fault | Tie]:
    """What one call shows. `elsewhere` holds the same call in the other looks."""
    entry = next(iter(row.values()))
    if entry.inputs is not None and entry.operation not in erratic:
        changed = {
            device
            for device, own in row.items()
            if any(device in other and other[device].outputs != own.outputs for other in elsewhere)
        }
        for device, own in row.items():
            if own.odd_repeats:
                seen = f"{own.odd_repeats} of {own.repeats} repeats on the same inputs gave other bits"
                yield Fault(device, own, "repeat", seen, "unrepeatable")
            elif device in changed and (own.is_wrong if len(row) == 1 else len(changed) == 1):
                yield Fault(device, own, "repeat", "a second pass gave other bits from the same inputs", "unrepeatable")
        steady = {device: own for device, own in row.items() if not own.odd_repeats}
        if len(changed) != 1:
            yield from _voted(steady)
    yield from _referenced(row)


def _voted(row: Mapping[str, Entry]) -> Iterator[Fault | Tie]:
    camps = _camps(row)
    if len(camps) < 2:
        return
    right, reason = _right_camp(row, camps)
    if not right:
        yield Tie(row[camps[0][0]], tuple(camps))
    for device, entry in row.items():
        if right and device not in right:
            seen = f"its bits differ from those of {', '.join(right)}, from the same inputs"
            seen += f"; {entry.mismatch}" if entry.is_wrong else reason
            yield Fault(device, entry, "vote", seen, "contrast")


def _right_camp(row: Mapping[str, Entry], camps: list[tuple[str, ...]]) -> tuple[tuple[str, ...], str]:
    """The reference decides where it can, even against a majority. Empty if nothing does."""
    errors = {camp: next((row[one].error for one in camp if row[one].error is not None), None) for camp in camps}
    within = [camp for camp, error in errors.items() if error is not None and error <= 1]
    if len(within) == 1 and None not in errors.values():
        return within[0], ""
    if len(camps[0]) > len(row) / 2:
        return camps[0], ""
    # One of two healthy roundings may be the nearer by chance, but not in every element.
    exact = [camp for camp, error in errors.items() if error == 0]
    if len(exact) == 1 and None not in errors.values() and math.prod(row[exact[0][0]].shape) >= _MANY_ELEMENTS:
        return exact[0], "; theirs are the float64 result, correctly rounded"
    return (), ""


def _referenced(row: Mapping[str, Entry]) -> Iterator[Fault]:
    for device, entry in row.items():
        if not entry.is_wrong or not entry.trusts_reference:
            continue
        well = [other for other, own in row.items() if own.error is not None and own.error <= _WELL]
        if well:
            yield Fault(device, entry, "reference", f"{entry.mismatch}; {', '.join(well)} did it right", "contrast")
        else:
            is_alone = len(row) == 1
            seen = entry.mismatch + ("" if is_alone else "; no sibling is known to do it better")
            yield Fault(device, entry, "reference", seen, "exact" if entry.is_exact and is_alone else None)
