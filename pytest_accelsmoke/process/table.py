"""The process table, from /proc."""

import contextlib
import os
from pathlib import Path


def descendants(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    with contextlib.suppress(OSError):
        # In a PID namespace without a /proc of its own, the numbers there are other processes'.
        if Path("/proc/self").readlink().name != str(os.getpid()):
            return []
        for entry in Path("/proc").iterdir():
            if entry.name.isdigit() and (fields := process_fields(int(entry.name))):
                children.setdefault(int(fields[1]), []).append(int(entry.name))
    found = list(children.get(pid, ()))
    for member in found:
        found.extend(children.get(member, ()))
    return found


def process_fields(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the name: state, parent, ... Empty if the process has gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []
