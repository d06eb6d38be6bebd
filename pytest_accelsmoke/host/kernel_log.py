"""The kernel's log, as /dev/kmsg gives it."""

import os
import re
from typing import NamedTuple

from pytest_accelsmoke.host import system

# Priority, sequence number, microseconds since boot, flags, and the text with \x0a for line ends.
_RECORD = re.compile(r"^\d+,(\d+),(\d+),[^;\n]*;(.*)$", re.MULTILINE)


class Entry(NamedTuple):
    sequence: int
    age_seconds: float
    text: str


class KernelLogError(Exception):
    """The log cannot be read, or its lines cannot be dated."""


def read_entries() -> list[Entry]:
    """Return all that the kernel's ring holds, oldest first. Reading it takes nothing away from other readers."""
    try:
        records = [(int(sequence), int(stamp) / 1e6, text) for sequence, stamp, text in _RECORD.findall(_read())]
    except OSError as error:
        raise KernelLogError(f"the kernel log cannot be read ({error.strerror})") from None
    uptime = system.search("/proc/uptime", r"^(\d+)")
    if not records or uptime is None:
        raise KernelLogError("the kernel log is empty, or its age is unknown")
    now = max(int(uptime), records[-1][1])
    return [Entry(sequence, now - seconds, text) for sequence, seconds, text in records]


def _read() -> str:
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
