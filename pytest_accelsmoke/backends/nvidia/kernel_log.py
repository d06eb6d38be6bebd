"""The recent Xids of each GPU in the kernel log, and the SXids of the NVSwitches."""

import re
from collections.abc import Callable
from typing import NamedTuple

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.diagnosis.xids import RECOVERY_XID, Xid, XidRule, parse_xid
from pytest_accelsmoke.host.kernel_log import Entry, KernelLogError, read_entries
from pytest_accelsmoke.host.pci import normal_address
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted

# A log outlives its fault. A hardware Xid counts by itself while fresh, and later unless the driver calls the GPU well.
_FRESH_SECONDS, _RECENT_SECONDS = 10 * 60, 2 * 60 * 60
_FALLEN_OFF_XID = 79
_FALLEN_OFF = re.compile(r"GPU (?:at )?([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}).*fallen off the bus")
# Lines of Severity and Data follow under the same number.
_SXID = re.compile(r"SXid \(PCI:[^)]*\): (\d+), (Fatal|Non-fatal)\b")
_SWITCH_FIX = "Drain the node and reboot it; send `nvidia-bug-report.sh` to the vendor if it returns."
_SXID_RULES = {
    "Fatal": ("nvswitch-fatal", XidRule("hardware", "fatal NVSwitch error", "reboot", _SWITCH_FIX)),
    "Non-fatal": ("nvswitch-error", XidRule("note", "non-fatal NVSwitch error", "none", "Nothing, unless jobs fail.")),
}
_SWITCHES = "switches"


class _Event(NamedTuple):
    sequence: int
    age: float
    # A GPU's address, or _SWITCHES.
    source: str | None
    code: str
    name: str
    rule: XidRule
    # The driver has been loaded again since, which starts every GPU afresh.
    is_before_reload: bool


class KernelLog:
    def __init__(self) -> None:
        self._last_sequence: dict[str, int] = {}
        self._events: list[_Event] = []
        # The GPUs that have been judged on those events.
        self._served: set[str] = set()

    def inspect(
        self, address: str | None, is_recovered: Callable[[], bool], are_all_recovered: Callable[[], bool]
    ) -> tuple[Survey, list[Finding]]:
        """Return the Xids of a GPU and the SXids of the node that no earlier call has reported.

        The two functions say whether the driver asks for no recovery, of this GPU and of all.
        """
        if address is None:
            return Survey(not_checked=["Xids: the GPU's PCI address is unknown"]), []
        # Each line costs a system call, so one reading serves a round of all GPUs.
        if not self._served or address in self._served:
            try:
                self._events, self._served = _recent_events(read_entries()), set()
            except KernelLogError as error:
                return Survey(not_checked=[f"Xids: {error}"]), []
        self._served.add(address)
        return Survey(self._judge_new(address, is_recovered)), self._judge_new(_SWITCHES, are_all_recovered)

    def _judge_new(self, source: str, is_recovered: Callable[[], bool]) -> list[Finding]:
        by_meaning: dict[tuple[str, str], list[_Event]] = {}
        for event in self._events:
            if event.source == source and event.sequence > self._last_sequence.get(source, -1):
                self._last_sequence[source] = event.sequence
                # Each change of the recovery action replaces the one before.
                meaning = "" if event.code == f"xid-{RECOVERY_XID}" else event.rule.meaning
                by_meaning.setdefault((event.name, meaning), []).append(event)
        return [_judge(repeats[-1], len(repeats), is_recovered) for repeats in by_meaning.values()]


def _recent_events(entries: list[Entry]) -> list[_Event]:
    recent = [entry for entry in entries if entry.age_seconds <= _RECENT_SECONDS]
    reload = max((sequence for sequence, _, text in recent if "NVRM: loading NVIDIA" in text), default=-1)
    events = []
    for sequence, age, text in recent:
        if sxid := _SXID.search(text):
            code, rule = _SXID_RULES[sxid[2]]
            events.append(_Event(sequence, age, _SWITCHES, code, f"SXid {sxid[1]}", rule, sequence < reload))
        elif xid := _parse(text):
            source, name = normal_address(xid.pci), f"Xid {xid.number}"
            events.append(_Event(sequence, age, source, xid.code, name, xid.rule, sequence < reload))
    return events


def _parse(text: str) -> Xid | None:
    if "NVRM" not in text:
        return None
    # A lost GPU may be logged without any Xid.
    fallen = _FALLEN_OFF.search(text)
    return Xid(_FALLEN_OFF_XID, fallen[1], text) if fallen else parse_xid(text)


def _judge(event: _Event, count: int, is_recovered: Callable[[], bool]) -> Finding:
    rule = event.rule
    message = f"{event.name}, {rule.meaning}: logged {counted(count, 'time')}, last {event.age / 60:.0f} min ago"
    if rule.kind != "hardware":
        return Finding(event.code, "note", "unknown", message, rule.fix, "none")
    if event.is_before_reload:
        message += "; the driver has been loaded again since"
    elif event.age > _FRESH_SECONDS and is_recovered():
        message += "; the driver now asks for no recovery"
    else:
        return reported(event.code, "fail", "hardware", message, rule.fix, rule.action)
    return reported(event.code, "warn", "hardware", message, rule.fix, "inspect")
