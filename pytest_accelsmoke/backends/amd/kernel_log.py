"""What the amdgpu driver has written to the kernel log about each GPU."""

import re
from dataclasses import dataclass

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends.amd.rules import REPLACE, reset_fix
from pytest_accelsmoke.host.kernel_log import Entry, KernelLogError, read_entries
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import one_line

_RESET_SECONDS, _FRESH_SECONDS, _RECENT_SECONDS = 2 * 60, 10 * 60, 2 * 60 * 60
_ADDRESS = re.compile(r"\b[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b")
_PATTERNS = {
    # The first is logged once, as it happens. The second is logged at every boot after it.
    "worn": r"Saved bad pages \d+ reaches threshold|RAS records:\d+ exceed threshold",
    "dead": r"GPU reset\(\d+\) failed|ASIC reset failed|Fatal error during GPU init|device lost from bus",
    # The totals are printed again with every later error.
    "uncorrectable": r"\b[1-9]\d* (?:new )?uncorrectable hardware errors detected in (?!total)"
    r"|uncorrectable hardware error ?\(ERREVENT_ATHUB_INTERRUPT\)",
    "poison": r"[Pp]oison is consumed|RAS poison consumption",
    "hang": r"GPU reset begin|qcm fence wait loop timeout",
    "page_fault": r"no-retry page fault",
    "recovery": r"GPU reset\(\d+\) succeeded|Initialized amdgpu ",
}
_EVENT = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PATTERNS.items()))


@dataclass(frozen=True)
class Event:
    kind: str
    # Some lines of older drivers name no GPU.
    address: str | None
    entry: Entry


def read_events() -> list[Event]:
    """Return the driver's events, oldest first. Raises KernelLogError."""
    events = []
    for entry in read_entries():
        if "amdgpu" in entry.text and (match := _EVENT.search(entry.text)):
            address = _ADDRESS.search(entry.text)
            events.append(Event(str(match.lastgroup), address and address[0], entry))
    return events


def is_resetting(address: str) -> bool:
    try:
        events = [event for event in read_events() if event.address == address]
    except KernelLogError:
        return False
    outcomes = [event for event in events if event.kind in ("hang", "dead", "recovery")]
    return bool(outcomes) and outcomes[-1].kind == "hang" and outcomes[-1].entry.age_seconds < _RESET_SECONDS


def judge_events(events: list[Event], address: str | None, since: int | None = None) -> list[Finding]:
    """Judge the last event of each kind on one GPU, or of those that name none.

    With `since`, only later sequence numbers count, and they have happened during the run.
    """
    last = {event.kind: event for event in events if event.address == address}
    recoveries = (event for event in events if event.kind == "recovery" and address in (event.address, None))
    recovered_at = max((event.entry.sequence for event in recoveries), default=-1)
    findings = (
        _judge(event, is_recovered=since is None and recovered_at > event.entry.sequence)
        for event in last.values()
        if since is None or event.entry.sequence > since
    )
    return list(filter(None, findings))


def _judge(event: Event, is_recovered: bool) -> Finding | None:
    age, fix = event.entry.age_seconds, reset_fix(event.address)
    seen = f"the kernel logged, {age / 60:.0f} min ago: {one_line(event.entry.text, 160)}"
    if event.kind == "worn":
        return reported("pages-retired", "fail", "hardware", f"too much memory is bad: {seen}", REPLACE, "inspect")
    if event.kind == "dead" and not is_recovered:
        message = f"the driver has given the GPU up: {seen}"
        fix = "Power-cycle the node. Replace the GPU if it returns."
        return reported("gpu-recovery-needed", "fail", "hardware", message, fix, "reboot")
    if age > _RECENT_SECONDS:
        return None
    if event.kind == "uncorrectable":
        message = f"an uncorrectable error: {seen}"
        if is_recovered and age > _FRESH_SECONDS:
            return reported("ecc-uncorrected", "warn", "hardware", f"{message}; it was reset since", fix, "inspect")
        return reported("ecc-uncorrected", "fail", "hardware", message, fix, "reset")
    if event.kind == "poison":
        return reported("ecc-uncorrected", "warn", "hardware", f"a process read damaged memory: {seen}", fix, "inspect")
    # A job's own kernel can cause the last two, on every node that it runs on.
    if event.kind == "hang":
        message, fix = f"the GPU hung: {seen}", "If it returns with other jobs, upgrade the driver or replace the GPU."
        if is_recovered:
            return Finding("gpu-reset", "note", "unknown", f"{message}; it was reset since", fix, "none")
        return Finding("gpu-reset", "warn", "unknown", message, fix, "inspect")
    if event.kind == "page_fault":
        message = f"a job touched memory that was not its own: {seen}"
        return Finding("gpu-page-fault", "note", "unknown", message, "Mostly a bug in that job's kernel.", "none")
    return None
