"""The kernel's count of the processes that it has killed for memory in this control group."""

import contextlib
import re
from pathlib import Path


def memory_kills() -> int:
    """Return the count, or 0 where it cannot be read."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            root, name = ("memory", "memory.oom_control") if controllers else ("", "memory.events")
            # Inside a container, its own group is mounted as the root.
            for folder in (Path("/sys/fs/cgroup", root, group.lstrip("/")), Path("/sys/fs/cgroup", root)):
                if (folder / name).exists() and (match := re.search(r"oom_kill (\d+)", (folder / name).read_text())):
                    return int(match[1])
    return 0
