"""The recent Xids in the kernel log, for one GPU at a time."""

import os
import re

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.diagnosis.xids import Xid, parse_xid
from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.pci import normal_address
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted

# A log outlives its fault. A hardware Xid counts by itself while fresh, and later unless the driver calls the GPU well.
_FRESH_SECONDS, _RECENT_SECONDS = 10 * 60, 2 * 60 * 60
_FALLEN_OFF_XID = 79
# A line of /dev/kmsg: priority, sequence number, microseconds since boot, flags, and the text with \x0a for line ends.
_RECORD = re.compile(r"^\d+,(\d+),(\d+),[^;\n]*;(.*)$", re.MULTILINE)
_FALLEN_OFF = re.compile(r"GPU (?:at )?([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}).*fallen off the bus")


class KernelLog:
    def __init__(self) -> None:
        self._last_sequence: dict[str, int] = {}

    def inspect(self, address: str | None, is_recovered: bool) -> Survey:
        """The Xids of a GPU that no earlier call has reported. `is_recovered`: the driver asks for no recovery."""
        if address is None:
            return Survey(not_checked=["Xids: the GPU's PCI address is unknown"])
        try:
            records = [(int(sequence), int(stamp) / 1e6, text) for sequence, stamp, text in _RECORD.findall(_read())]
        except OSError as error:
            return Survey(not_checked=[f"Xids: the kernel log cannot be read ({error.strerror})"])
        uptime = system.search("/proc/uptime", r"^(\d+)")
        if not records or uptime is None:
            return Survey(not_checked=["Xids: the kernel log is empty, or its age is unknown"])

        now = max(int(uptime), records[-1][1])
        seen = self._last_sequence.get(address, -1)
        self._last_sequence[address] = records[-1][0]
        by_meaning: dict[tuple[int, str], list[tuple[Xid, float]]] = {}
        for sequence, seconds, text in records:
            xid = _parse(text) if sequence > seen and now - seconds <= _RECENT_SECONDS else None
            if xid and normal_address(xid.pci) == address:
                by_meaning.setdefault((xid.number, xid.rule.meaning), []).append((xid, now - seconds))
        return Survey([_judge(*repeats[-1], len(repeats), is_recovered) for repeats in by_meaning.values()])


def _read() -> str:
    """All that the kernel's ring holds. Reading it takes nothing away from other readers."""
    descriptor = os.open(system.locate("/dev/kmsg"), os.O_RDONLY | os.O_NONBLOCK)
    chunks = []
    try:
        while True:
            try:
                chunk = os.read(descriptor, 65536)
            except BrokenPipeError:
                continue  # The ring overtook us; the next read starts at its oldest record.
            except BlockingIOError:
                break
            if not chunk:
                break
            chunks.append(chunk)
    finally:
        os.close(descriptor)
    return b"".join(chunks).decode(errors="replace")


def _parse(text: str) -> Xid | None:
    if "NVRM" not in text:
        return None
    # A lost GPU may be logged without any Xid.
    fallen = _FALLEN_OFF.search(text)
    return Xid(_FALLEN_OFF_XID, fallen[1], text) if fallen else parse_xid(text)


def _judge(xid: Xid, age: float, count: int, is_recovered: bool) -> Finding:
    rule = xid.rule
    message = f"Xid {xid.number}, {rule.meaning}: logged {counted(count, 'time')}, last {age / 60:.0f} min ago"
    if rule.kind != "hardware":
        return Finding(xid.code, "note", "unknown", message, rule.fix, "none")
    if is_recovered and age > _FRESH_SECONDS:
        message += "; the driver now asks for no recovery"
        return reported(xid.code, "warn", "hardware", message, rule.fix, "inspect")
    return reported(xid.code, "fail", "hardware", message, rule.fix, rule.action)
