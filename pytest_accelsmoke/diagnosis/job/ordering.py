"""Puts a job's failures in order: the first real one, then what followed from it."""

import re
from dataclasses import replace
from enum import IntEnum

from pytest_accelsmoke.diagnosis.exception_matcher import describe
from pytest_accelsmoke.diagnosis.job.model import Event, Job
from pytest_accelsmoke.diagnosis.job.phrases import is_compiler_error, says_build_failed
from pytest_accelsmoke.diagnosis.job.prefixes import Origin

TIMEOUTS = ("collective-timeout", "nccl-watchdog-stuck", "hccl-wait-timeout")
# How a scheduler ends a job that hangs.
_ENDINGS = ("process-killed", "job-time-limit", "job-unkillable")
# Error lines this close together are one message.
_MESSAGE_LINES = 3
# A traceback and the rest of a compiler's output stand between its error and the exception.
_BUILD_LINES = 200
_ABOUT_A_DEVICE = re.compile(r"(?i)cuda|gpu|nvidia|nvml|nccl|device|driver|cpu|triton|half|bf16|platform|accelerator")


class Tier(IntEnum):
    NODE = 0
    FAILURE = 1
    # A known cause that was printed as a warning, or as a line that is no exception.
    WARNING = 2
    # What the order of the ranks' timeouts shows.
    INFERRED = 3
    SYMPTOM = 4
    AFTERMATH = 5
    # An error line that is no exception, and that the catalogue does not know.
    COMPLAINT = 6
    WRAPPER = 7
    NOTE = 8


def in_order(job: Job, failures: list[Event]) -> list[tuple[Tier, Event]]:
    events = _by_time(job, _with_compiler_errors(failures))
    ranked: list[tuple[Tier, Event]] = []
    history = _History(job)
    for event in events:
        tier = history.tier_of(event)
        if tier == Tier.SYMPTOM and event.cause and event.cause.follows_peer:
            event = replace(event, cause=replace(event.cause, role="symptom", blame="unknown"))
        history.add(tier, event)
        ranked.append((tier, event))
    ranked = _with_idle_warnings_last(ranked)
    ranked.sort(key=lambda pair: (pair[0], _says_less(*pair)))
    return _without_idle_complaints(_with_deciding_cause_first(job, ranked))


def _says_less(tier: Tier, event: Event) -> bool:
    """Whether an event goes after the others of its tier."""
    if tier == Tier.WRAPPER:
        # A library's exception at least names the call that failed, which a launcher's report does not.
        return event.cause is not None and event.cause.code == "rank-failed"
    # A kernel's report with several causes has no place in the job's order, and must not hide the job's own error.
    return tier == Tier.FAILURE and event.from_kernel and event.role == "broad"


def _with_compiler_errors(events: list[Event]) -> list[Event]:
    """Let a failed build show the compiler's first error, which stands before the exception or among its details."""
    errors = [event for event in events if event.cause is None and is_compiler_error(event.text)]

    def told(event: Event) -> Event:
        if event.role not in (None, "broad") or not says_build_failed(event.message or event.text):
            return event
        before = (e.text for e in errors if e.log is event.log and 0 < event.line - e.line <= _BUILD_LINES)
        reason = next(filter(is_compiler_error, event.details), None) or next(before, None)
        if reason is None:
            return event
        details = (event.text, *(detail for detail in event.details if detail != reason))
        return replace(event, text=reason, message=reason, details=details[:3])

    shown = {event: told(event) for event in events}
    taken = {new.text for event, new in shown.items() if new is not event}
    return [new for event, new in shown.items() if event.text not in taken]


class _History:
    """What had gone wrong before an event."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._has_own_failure = False
        self._suffering: set[tuple[int, int | None]] = set()
        self._logs_with_timeouts: set[int] = set()

    def add(self, tier: Tier, event: Event) -> None:
        if tier == Tier.FAILURE and (event.role == "root" or event.cause is None):
            self._has_own_failure = True
        if event.role == "symptom" and event.level != "warning":
            self._suffering.add((event.log.index, self._job.rank_of(event.origin)))
        if event.cause and event.cause.code in TIMEOUTS:
            self._logs_with_timeouts.add(event.log.index)

    def tier_of(self, event: Event) -> Tier:
        cause = event.cause
        after_timeout = event.log.index in self._logs_with_timeouts
        if cause is None:
            if event.form == "message":
                return Tier.WARNING if _names_its_cause(event) else Tier.COMPLAINT
            rank = self._job.rank_of(event.origin)
            # An uncaught exception of a rank that waited for nobody is a cause, wherever its lines ended up.
            stands_alone = event.form == "uncaught" and rank is not None
            followed = (event.log.index, rank) in self._suffering and not (rank is None and event.form == "uncaught")
            return Tier.AFTERMATH if followed or (after_timeout and not stands_alone) else Tier.FAILURE
        if cause.role in ("symptom", "wrapper", "note"):
            return {"symptom": Tier.SYMPTOM, "wrapper": Tier.WRAPPER, "note": Tier.NOTE}[cause.role]
        if cause.follows_peer and self._has_own_failure:
            return Tier.SYMPTOM
        if cause.blames_node:
            return Tier.NODE if event.from_kernel or not self._has_own_failure else Tier.FAILURE
        if cause.code in _ENDINGS and after_timeout:
            return Tier.AFTERMATH
        # A driver's warning at start-up is why no device is found later.
        return Tier.WARNING if event.level in ("info", "warning") and cause.area != "drivers" else Tier.FAILURE


def _names_its_cause(event: Event) -> bool:
    """Whether an error line has a definite cause, and no work followed it, as when native code aborts."""
    if event.level == "info" or any(line > event.line for line in event.log.notices):
        return False
    return (cause := describe(event)) is not None and cause.role == "root"


def _with_idle_warnings_last(ranked: list[tuple[Tier, Event]]) -> list[tuple[Tier, Event]]:
    """A warning about the driver explains only a later error that is about a device."""
    errors = [event for tier, event in ranked if tier == Tier.FAILURE and event.level not in ("info", "warning")]
    if not errors or any(event.from_kernel or _ABOUT_A_DEVICE.search(event.text) for event in errors):
        return ranked
    return [
        (Tier.WARNING if tier == Tier.FAILURE and event.cause and event.level in ("info", "warning") else tier, event)
        for tier, event in ranked
    ]


def _by_time(job: Job, events: list[Event]) -> list[Event]:
    """Each log in its own order. Logs are merged by their clocks, or else the rank that failed first leads."""
    first_failed = next((job.rank_of(log.exits[0].origin) for log in job.logs if log.exits), None)
    leaders: dict[int, Event] = {}
    for event in events:
        if event.role in ("root", "broad") or (event.cause is None and event.form != "message"):
            leaders.setdefault(event.log.index, event)
    clocks = all(event.time for event in leaders.values())

    def place(event: Event) -> tuple[object, ...]:
        leader = leaders.get(event.log.index)
        if leader is None:
            return (2, event.log.index, event.line)
        # A launcher's own log only reports what happened in the others.
        reports = bool(leader.log.exits) and leader.form == "message"
        is_first = first_failed is not None and job.rank_of(leader.origin) == first_failed
        return (reports, leader.time if clocks else not is_first, not is_first, event.log.index, event.line)

    return _by_stamps(sorted(events, key=place))


def _by_stamps(events: list[Event]) -> list[Event]:
    """Ranks' lines arrive out of order, so those that carry a time change places with each other."""
    stamped = [event for event in events if event.stamped and event.origin != Origin()]
    if len({event.log for event in stamped}) != 1:
        return events
    order, moved = iter(sorted(stamped, key=lambda event: event.time or (0, 0, 0.0))), set(stamped)
    return [next(order) if event in moved else event for event in events]


def _with_deciding_cause_first(job: Job, ranked: list[tuple[Tier, Event]]) -> list[tuple[Tier, Event]]:
    """If the first failure has several causes, put first the message that decides between them."""
    if not ranked or ranked[0][0] != Tier.FAILURE or ranked[0][1].role != "broad":
        return ranked
    first = ranked[0][1]
    rank = job.rank_of(first.origin)
    candidates = [pair for pair in ranked if pair[0] in (Tier.FAILURE, Tier.WARNING) and pair[1].cause]
    deciding = [pair for pair in candidates if pair[1].role == "root"] + [p for p in candidates if p[1].from_kernel]
    # A dead peer's own error decides too, though it was printed later.
    if first.cause and first.cause.follows_peer:
        others = [p for p in ranked if p[0] == Tier.FAILURE and not (p[1].cause and p[1].cause.follows_peer)]
        deciding, rank = deciding + others, None
    for pair in deciding:
        if rank is None or job.rank_of(pair[1].origin) in (None, rank):
            tier, event = pair
            if job.rank_of(event.origin) is None and rank is not None:
                event = replace(event, origin=first.origin)
            return [(tier, event), *(other for other in ranked if other is not pair)]
    return ranked


def _without_idle_complaints(ranked: list[tuple[Tier, Event]]) -> list[tuple[Tier, Event]]:
    """Keep one unknown error line, and only if nothing says more: the start of the last such message."""
    complaints = [event for tier, event in ranked if tier == Tier.COMPLAINT]
    others = [pair for pair in ranked if pair[0] != Tier.COMPLAINT]
    if not complaints or any(tier < Tier.COMPLAINT and not _only_ends_the_job(event) for tier, event in others):
        return others
    # What a script prints after the launcher's report says less than what came before it.
    reports = {event.log: event.line for _, event in sorted(others, key=lambda pair: -pair[1].line)}
    earlier = [event for event in complaints if event.line < reports.get(event.log, 0)]
    if not earlier and any(tier < Tier.COMPLAINT for tier, _ in others):
        return others
    complaints = earlier or complaints
    complaints = [event for event in complaints if event.level != "info"] or complaints
    chosen = complaints.pop()
    while complaints and complaints[-1].log is chosen.log and chosen.line - complaints[-1].line <= _MESSAGE_LINES:
        chosen = replace(complaints.pop(), details=(chosen.text, *chosen.details)[:3])
    return [(Tier.COMPLAINT, chosen), *others]


def _only_ends_the_job(event: Event) -> bool:
    return event.cause is not None and event.cause.code in ("job-cancelled", "job-terminated")
