"""The findings for a hang, whether a log or the flight recorder shows it. None of them blames a node."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pytest_accelsmoke.results import Finding

CODES = ("rank-stalled", "collective-mismatch", "collective-deadlock", "ranks-out-of-step", "collective-unfinished")
_MOST_RANGES = 8
_MOST_CALLS = 4
_STALLED_FIX = (
    "Read the end of that rank's log, and get its stack with `py-spy dump --pid PID`: a stack in the job's code or its"
    " data loader means the job. If the rank is dead or stands in a device call, run `accelsmoke check` on its node."
)
_ORDER_FIX = (
    "Make every rank call the same collectives in the same order: give each the same number of batches"
    " (`drop_last=True`, or DDP's `join()`), and keep collectives out of branches that depend on the rank or the data."
    " `TORCH_DISTRIBUTED_DEBUG=DETAIL` stops at the first call that differs."
)


class Hang(NamedTuple):
    finding: Finding
    ranks: list[int]
    why: str


def ranks_text(ranks: Iterable[int]) -> str:
    """Return "rank 3" or "ranks 0-7, 12"."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    parts = [f"{first}" if first == last else f"{first}-{last}" for first, last in runs[:_MOST_RANGES]]
    more = f" and others, {len(ordered)} in all" if len(runs) > _MOST_RANGES else ""
    return f"rank{'' if len(ordered) == 1 else 's'} {', '.join(parts)}{more}"


def stalled(ranks: Iterable[int], seen: str) -> Hang:
    ranks = sorted(ranks)
    message = f"the other ranks wait for {ranks_text(ranks)}: {seen}"
    why = "A collective ends only when every rank of its group has reached it."
    return Hang(Finding("rank-stalled", "fail", "unknown", message, _STALLED_FIX, "inspect"), ranks, why)


def mismatch(place: str, calls: Mapping[str, list[int]]) -> Hang:
    """Ranks made different calls at one place in a group's order."""
    listed = "; ".join(f"{call} on {ranks_text(ranks)}" for call, ranks in _largest_first(calls)[:_MOST_CALLS])
    message = f"the ranks called different collectives: {place} is {listed}"
    why = "This is a bug in the program, and no node's fault. Uneven numbers of batches are its commonest cause."
    return Hang(
        Finding("collective-mismatch", "fail", "environment", message, _ORDER_FIX, "configure"), _odd(calls), why
    )


def deadlock(waits: Mapping[str, list[int]]) -> Hang:
    """Ranks wait for each other, in different groups."""
    listed = "; ".join(f"{ranks_text(ranks)} in {place}" for place, ranks in _largest_first(waits)[:_MOST_CALLS])
    message = f"the program deadlocks: each waits for the other, {listed}"
    why = "The ranks take their groups in different orders. This is a bug in the program, and no node's fault."
    return Hang(
        Finding("collective-deadlock", "fail", "environment", message, _ORDER_FIX, "configure"), _odd(waits), why
    )


def out_of_step(places: Mapping[int, list[int]]) -> Hang:
    """Ranks timed out at different sequence numbers."""
    listed = "; ".join(
        f"{ranks_text(places[number])} in collective {number}" for number in sorted(places)[:_MOST_CALLS]
    )
    why = (
        "Mostly the program took another path on some ranks, as for a batch with no image."
        " A network fault can also stop one rank a step before the others; NCCL or `dmesg` then reports it."
    )
    finding = Finding(
        "ranks-out-of-step",
        "fail",
        "unknown",
        f"the ranks timed out in different collectives: {listed}",
        _ORDER_FIX,
        "inspect",
    )
    return Hang(finding, _odd({str(number): ranks for number, ranks in places.items()}), why)


def unfinished(place: str) -> Hang:
    """Every rank has entered a collective, and none has finished it."""
    fix = (
        "If the job was still running, dump again: equal numbers then mean a hang. Look for a link error with"
        " `NCCL_DEBUG=WARN`, and test the nodes together with `accelsmoke check`."
    )
    why = "No rank is behind, which leaves the network, a device, or the library itself."
    message = f"all ranks wait in one collective: none has finished {place}"
    return Hang(Finding("collective-unfinished", "fail", "unknown", message, fix, "inspect"), [], why)


def _largest_first(groups: Mapping[str, list[int]]) -> list[tuple[str, list[int]]]:
    return sorted(groups.items(), key=lambda item: (-len(item[1]), min(item[1])))


def _odd(groups: Mapping[str, list[int]]) -> list[int]:
    """The ranks outside the largest group, or all if no group is the largest."""
    ordered = [ranks for _, ranks in _largest_first(groups)]
    has_majority = len(ordered) > 1 and len(ordered[0]) > len(ordered[1])
    return sorted({rank for ranks in ordered[has_majority:] for rank in ranks})
