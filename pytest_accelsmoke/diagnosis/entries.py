"""Turns the events of a job into findings, with one entry for all the ranks that show the same error."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from pytest_accelsmoke.diagnosis.catalogue import Role
from pytest_accelsmoke.diagnosis.exception_matcher import describe
from pytest_accelsmoke.diagnosis.hangs.findings import Hang
from pytest_accelsmoke.diagnosis.job.model import Event, Frame, Job
from pytest_accelsmoke.diagnosis.job.ordering import Tier, in_order
from pytest_accelsmoke.diagnosis.job.prefixes import Origin, parse_line
from pytest_accelsmoke.diagnosis.job.survival import split_survived
from pytest_accelsmoke.diagnosis.job.timeouts import compare_timeouts, hung_at_start
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import one_line

UNKNOWN_CODE = "unknown-error"
_UNKNOWN_FIX = "Read the log just above that line. `accelsmoke check` tells whether the node is at fault."
_RAISED_FIX = "Start at that line of the job: nothing in this error points to the node."
_FIRST_COLLECTIVE_WHY = (
    "No collective had finished yet, which points at the links or the set-up more than at a slow rank."
)
_FIRST_COLLECTIVE_FIX = (
    "It was the first collective. On one node, try `NCCL_P2P_DISABLE=1`: if that cures it, turn off PCIe ACS or the"
    " IOMMU. Across nodes, set `NCCL_SOCKET_IFNAME` and try `NCCL_IB_DISABLE=1`. Call `torch.cuda.set_device` first;"
    " `accelsmoke check` tests the links. If one rank was still loading or preparing data, raise `timeout` in"
    " `init_process_group`."
)
_MOST_UNKNOWN = 3
_MOST_SURVIVED = 20
_SIGTERM = -15


@dataclass(frozen=True)
class Entry:
    """A finding, with where its cause is, where it was first seen and how often."""

    finding: Finding
    role: Role
    file: str
    # 0 for a dump.
    line: int
    count: int = 1
    why: str = ""
    source: str | None = None
    # Where the cause is. A symptom has none, since it only shows who else suffered.
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    frame: Frame | None = None
    details: tuple[str, ...] = ()

    @property
    def names_a_cause(self) -> bool:
        return self.role != "wrapper" and self.finding.code != UNKNOWN_CODE


def entries_of(
    job: Job, counts: Mapping[tuple[str, Role], int], from_dumps: Entry | None
) -> tuple[list[Entry], list[Entry]]:
    """Return the job's failures, the most important first, and the errors that it survived."""
    failures, survived = split_survived(job)
    ranked = in_order(job, failures)
    tiers = {_kind(event): tier for tier, event in reversed(ranked)}
    groups = _grouped(event for _, event in ranked)
    entries = [(tiers[kind], _entry(job, events, counts, tiers[kind])) for kind, events in groups.items()]
    if entries and entries[0][1].role != "symptom":
        entries[0] = entries[0][0], _placed_by_launcher(job, entries[0][1], next(iter(groups.values()))[0])

    has_cause = any(tier <= Tier.FAILURE for tier, _ in entries)
    symptoms = [event for tier, event in ranked if tier == Tier.SYMPTOM]
    hang = from_dumps
    if hang is None and not has_cause and symptoms and (compared := compare_timeouts(job, symptoms)):
        hang = hang_entry(job, compared, symptoms[0].log.name, symptoms[0].line)
    if hang and all(entry.finding.code != hang.finding.code for _, entry in entries):
        entries.insert(sum(tier <= Tier.FAILURE for tier, _ in entries), (Tier.INFERRED, hang))
    elif hang and from_dumps:
        # Only the dumps know who differs; the log's line comes from whoever noticed.
        entries = [(tier, hang if entry.finding.code == hang.finding.code else entry) for tier, entry in entries]

    passed = [events for kind, events in _grouped(survived).items() if kind not in groups]
    notes = [_as_survived(_entry(job, events, counts, Tier.NOTE)) for events in passed[:_MOST_SURVIVED]]
    firsts = {(events[0].log.name, events[0].line): events[0] for events in groups.values()}
    shown = [_described(entry, firsts.get((entry.file, entry.line))) for entry in _worth_showing(entries)]
    return shown, notes


def hang_entry(job: Job, hang: Hang, file: str, line: int) -> Entry:
    role: Role = "root" if hang.finding.blame == "environment" else "broad"
    hosts = _hosts(job, (Origin(rank) for rank in hang.ranks))
    return Entry(hang.finding, role, file, line, why=hang.why, ranks=tuple(hang.ranks), hosts=hosts)


def _kind(event: Event) -> tuple[str, str]:
    if event.cause:
        return event.cause.code, event.cause.role
    # The same exception on several ranks differs in its numbers and paths.
    return UNKNOWN_CODE, re.sub(r"\d+|/\S+", "", parse_line(event.text).body)[:80]


def _grouped(events: Iterable[Event]) -> dict[tuple[str, str], list[Event]]:
    groups: dict[tuple[str, str], list[Event]] = {}
    for event in events:
        groups.setdefault(_kind(event), []).append(event)
    return groups


def _entry(job: Job, events: list[Event], counts: Mapping[tuple[str, Role], int], tier: Tier) -> Entry:
    first, cause = events[0], events[0].cause
    count = sum(event.count for event in events)
    told = next((event for event in events if event.frame and event.origin.rank in (None, first.origin.rank)), first)
    if cause:
        count = max(count, counts.get((cause.code, cause.role), 0))
        entry = Entry(cause.finding(first.text), cause.role, first.log.name, first.line, count, cause.why, cause.source)
        if cause.code == "collective-timeout" and hung_at_start(job):
            entry = replace(entry, finding=replace(entry.finding, fix=_FIRST_COLLECTIVE_FIX), why=_FIRST_COLLECTIVE_WHY)
    else:
        role: Role = "symptom" if tier == Tier.AFTERMATH else "broad"
        why = "The catalogue has no entry for this error."
        entry = Entry(_unknown(first), role, first.log.name, first.line, count, why)
    entry = replace(entry, frame=told.frame, details=first.details or told.details)
    if entry.role == "symptom" or tier == Tier.AFTERMATH:
        return entry
    ranks = {job.rank_of(event.origin) for event in events}
    hosts = _hosts(job, (event.origin for event in events))
    return replace(entry, ranks=tuple(sorted(rank for rank in ranks if rank is not None)), hosts=hosts)


def _unknown(event: Event) -> Finding:
    if event.frame is None or event.form == "message":
        return Finding(UNKNOWN_CODE, "fail", "unknown", f"unknown error: {event.text}", _UNKNOWN_FIX, "inspect")
    message = f"the job raised an error: {event.text} (at {one_line(str(event.frame), 300)})"
    # torch raises RuntimeError for whatever a device reports.
    may_be_device = re.search(r"RuntimeError|AcceleratorError|Dist\w+Error|OSError: \[", event.text)
    return Finding(UNKNOWN_CODE, "fail", "unknown", message, _UNKNOWN_FIX if may_be_device else _RAISED_FIX, "inspect")


def _described(entry: Entry, event: Event | None) -> Entry:
    """Give an entry the closer cause and the cure that its kind of exception has."""
    is_own = event is not None and entry.finding.code == _kind(event)[0] and entry.role != "symptom"
    cause = describe(event) if event and is_own else None
    if event is None or cause is None:
        return entry
    place = f" (at {one_line(str(entry.frame), 300)})" if entry.frame else ""
    finding = cause.finding(event.text + place)
    return replace(entry, finding=finding, role=cause.role, why=cause.why, source=cause.source)


def _hosts(job: Job, origins: Iterable[Origin]) -> tuple[str, ...]:
    return tuple(sorted({host for origin in origins if (host := job.host_of(origin))}))


def _placed_by_launcher(job: Job, entry: Entry, event: Event) -> Entry:
    """Give the leading failure the process that its launcher reported next, where its own lines name none."""
    if (entry.ranks and entry.hosts) or event.from_kernel or entry.finding.code == "node-failure":
        return entry
    exits = [exit for exit in event.log.exits if exit.line >= event.line and exit.status != _SIGTERM]
    exits = [exit for exit in exits if event.origin.task in (None, exit.origin.task)]
    if not exits:
        return entry
    hosts = _hosts(job, (exit.origin for exit in exits))
    if entry.ranks:
        # With one host in all reports, a rank that failed before them ran there.
        is_alone = len(hosts) == 1 and all(exit.origin.rank in (None, exit.origin.local_rank) for exit in exits)
        same_ranks = job.has_launcher and max(entry.ranks) < 8 and job.world_size <= 8
        return replace(entry, hosts=hosts) if is_alone and same_ranks else entry
    failed = exits[:1]
    if not any(other.role == "symptom" for other in event.log.events):
        failed = [exit for exit in exits if exit.status == exits[0].status and exit.origin.rank is not None] or failed
    if entry.hosts and _hosts(job, (exit.origin for exit in failed)) != entry.hosts:
        return entry
    ranks = {job.rank_of(exit.origin) for exit in failed} if not entry.hosts else set()
    placed = _hosts(job, (exit.origin for exit in failed)) or (hosts if len(hosts) == 1 else ())
    return replace(entry, ranks=tuple(sorted(rank for rank in ranks if rank is not None)), hosts=placed)


def _as_survived(entry: Entry) -> Entry:
    seen = entry.finding
    return replace(entry, role="note", finding=Finding(seen.code, "note", "unknown", seen.message, seen.fix, "none"))


def _worth_showing(entries: list[tuple[Tier, Entry]]) -> list[Entry]:
    """Leave out the launchers' reports once a cause is named, and the unknown errors that only followed it."""
    shown: list[Entry] = []
    has_cause = False
    for _, entry in entries:
        is_unknown = entry.finding.code == UNKNOWN_CODE
        # Another rank's own exception, or one that the leading line may not have caused.
        stands_alone = entry.frame and entry.role == "broad" and (entry.ranks or not (shown and shown[0].frame))
        if has_cause and (entry.role == "wrapper" or (is_unknown and not stands_alone)):
            continue
        unknown_before = sum(other.finding.code == UNKNOWN_CODE for other in shown)
        if is_unknown and unknown_before >= (1 if entry.role == "symptom" else _MOST_UNKNOWN):
            continue
        has_cause = has_cause or (entry.role in ("root", "broad") and (not is_unknown or entry.frame is not None))
        shown.append(entry)
    return shown
