"""The limits that a scheduler or a container has put on this job."""

import os
import re
import resource
from pathlib import PurePosixPath

from pytest_accelsmoke.host import system
from pytest_accelsmoke.process.table import thread_count

# For each version of cgroups: its line in /proc/self/cgroup, its mount, and the files of the limit and the usage.
_CGROUPS = (
    (r"^0::(.*)", "/sys/fs/cgroup", "memory.max", "memory.current"),
    (r"^\d+:memory:(.*)", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)
# With fewer threads to spare than this, a vendor's library may fail to start its own.
_SPARE_THREADS = 256
# Below these, a runtime may crash with no message. A GPU's driver reserves far more address space than it uses.
_ROOMY = {
    "-v": (resource.RLIMIT_AS, 256 << 30),
    "-d": (resource.RLIMIT_DATA, 16 << 30),
    "-n": (resource.RLIMIT_NOFILE, 256),
    "-s": (resource.RLIMIT_STACK, 2 << 20),
}


def tight_limit() -> str | None:
    """Name a limit of this job that is low enough to make a healthy device's worker fail."""
    low = (f"ulimit {flag}" for flag, (kind, roomy) in _ROOMY.items() if 0 <= resource.getrlimit(kind)[0] < roomy)
    return next(low, None) or thread_limit(_SPARE_THREADS)


def thread_limit(spare: int) -> str | None:
    """Name the limit on threads that leaves this job fewer than `spare` more."""
    most = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if os.getuid() and 0 <= most < thread_count(os.getuid()) + spare:
        return "ulimit -u"
    for folder in _cgroup_folders(*_CGROUPS[0][:2]) + _cgroup_folders(r"^\d+:pids:(.*)", "/sys/fs/cgroup/pids"):
        limit, usage = (system.read_number(f"{folder}/pids.{name}") for name in ("max", "current"))
        if limit is not None and limit < (usage or 0) + spare:
            return "the cgroup's pids.max"
    return None


def cgroup_oom_kills() -> int:
    """How many processes of our own cgroup the kernel has killed for lack of memory."""
    kills = 0
    for (pattern, mount, *_), events in zip(_CGROUPS, ("memory.events", "memory.oom_control"), strict=True):
        own = system.search("/proc/self/cgroup", pattern) or "/"
        kills += int(system.search(f"{mount}{own.rstrip('/')}/{events}", r"^oom_kill (\d+)") or 0)
    return kills


def cgroup_headrooms() -> list[int]:
    """What is left under each memory limit from our cgroup upwards. The page cache gives way, so it counts as free."""
    headrooms = []
    for pattern, mount, limit_file, usage_file in _CGROUPS:
        for folder in _cgroup_folders(pattern, mount):
            limit, usage = (system.read_number(f"{folder}/{name}") for name in (limit_file, usage_file))
            if limit is None or usage is None:
                continue
            # In version 1 the later "total_" lines include the groups below.
            cache = dict(re.findall(r"^(?:total_)?(\w*active_file) (\d+)", system.read(f"{folder}/memory.stat"), re.M))
            headrooms.append(max(0, limit - usage + sum(map(int, cache.values()))))
    return headrooms


def _cgroup_folders(pattern: str, mount: str) -> list[str]:
    own = PurePosixPath(system.search("/proc/self/cgroup", pattern) or "/")
    return [f"{mount}{group}" for group in (own, *own.parents)]
