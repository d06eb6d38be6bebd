"""What the ranks' timeouts show when they are compared: different collectives, or a rank that never arrived."""

import re
from collections import defaultdict

from pytest_accelsmoke.diagnosis.hangs import findings
from pytest_accelsmoke.diagnosis.hangs.findings import Hang
from pytest_accelsmoke.diagnosis.job.launchers import MOST_RANKS
from pytest_accelsmoke.diagnosis.job.model import Event, Job

# Ranks of one group take different parts in these.
_UNEVEN = ("SEND", "RECV", "COALESCED")
_SAME_SIZE = ("ALLREDUCE", "BROADCAST", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_NAMED = re.compile(r"Ranks? (\d{1,7}(?:, \d{1,7})*) failed to pass monitoredBarrier")


def compare_timeouts(job: Job, symptoms: list[Event]) -> Hang | None:
    """Compare the ranks that timed out, given the symptoms that all ranks showed."""
    for event in symptoms:
        if named := _NAMED.search(event.text):
            ranks = [int(rank) for rank in named[1].split(", ")]
            return findings.stalled(ranks, "the others waited in a monitored barrier")
    return _mismatch(job) or _silent(job, symptoms) or _out_of_step(job)


def hung_at_start(job: Job) -> bool:
    """Whether every rank that timed out did so in its first collective, before the job had made a step."""
    numbers = {timeout.number for timeout in job.timeouts.values()}
    return bool(numbers) and max(numbers) <= 1 and not any(log.progress for log in job.logs)


def _mismatch(job: Job) -> Hang | None:
    calls: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, timeout in job.timeouts.items():
        # A watchdog does not name its group. Ranks that keep their own numbers in it share the whole job's.
        if timeout.in_world_order and timeout.operation not in _UNEVEN:
            size = f" of {timeout.elements} elements" if timeout.elements and timeout.operation in _SAME_SIZE else ""
            calls[timeout.number][timeout.operation + size].append(rank)
    for number in sorted(calls):
        if len(calls[number]) > 1:
            return findings.mismatch(f"collective {number}", calls[number])
    return None


def _silent(job: Job, symptoms: list[Event]) -> Hang | None:
    def ranks_with(*codes: str) -> set[int]:
        ranks = (job.rank_of(event.origin) for event in symptoms if event.cause and event.cause.code in codes)
        return {rank for rank in ranks if rank is not None and rank < MOST_RANKS}

    waiting = ranks_with("collective-timeout", "hccl-wait-timeout")
    if not waiting or not all(timeout.in_world_order or rank in job.ranks for rank, timeout in job.timeouts.items()):
        return None
    errors = [event for event in symptoms if event.form != "message"]
    waiting |= {rank for event in errors if (rank := job.rank_of(event.origin)) is not None and rank < MOST_RANKS}
    of_files = {rank for log in job.logs if (rank := job.rank_of(log.origin)) is not None and rank < MOST_RANKS}
    seen = job.ranks | of_files
    size = max(job.world_size, max(waiting | seen) + 1)
    silent = sorted(set(range(size)) - waiting)
    if not silent or len(silent) > len(waiting) or (len(waiting) == 1 and not job.world_size and silent[0] not in seen):
        return None
    # A launcher ends its other ranks once one has timed out. So many silent ranks mean something only as a whole node.
    whole_node = (
        silent[-1] - silent[0] + 1 == len(silent) and len(silent) in (4, 8, 16) and silent[0] % len(silent) == 0
    )
    if len(silent) > max(1, size // 8) and not whole_node:
        return None
    return findings.stalled(silent, f"no timeout came from there, and one came from all {len(waiting)} others")


def _out_of_step(job: Job) -> Hang | None:
    places: dict[int, list[int]] = defaultdict(list)
    for rank, timeout in job.timeouts.items():
        if not timeout.in_world_order or timeout.operation in _UNEVEN:
            return None
        places[timeout.number].append(rank)
    return findings.out_of_step(places) if len(places) > 1 else None
