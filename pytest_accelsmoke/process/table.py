"""The process table, from /proc."""

import contextlib
import os
import re
from pathlib import Path

_FILE_SYSTEM_WAITS = re.compile("nfs|^rpc_|ptlrpc|ceph|fuse|request_wait_answer|folio_wait|wait_on_page|filemap")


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


def cpu_seconds(pid: int) -> float:
    """The processor time that a process and its descendants, living or reaped, have used."""
    ticks = sum(int(field) for member in (pid, *descendants(pid)) for field in process_fields(member)[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def thread_count(user: int) -> int:
    """How many threads count against this user's `ulimit -u`."""
    count = 0
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            count += int(process_fields(int(entry.name))[17]) if entry.stat().st_uid == user else 0
    return count


def waits_for_a_file(pid: int) -> bool:
    """Whether the process sleeps in a file system, as it does while it loads a library from a hung mount."""
    try:
        return bool(_FILE_SYSTEM_WAITS.search(Path(f"/proc/{pid}/wchan").read_text()))
    except OSError:
        return False
