"""Tells when a job has made no progress for too long."""

import os
import time

from pytest_accelsmoke.process.table import descendants, process_fields
from pytest_accelsmoke.wrapper.output import Output
from pytest_accelsmoke.wrapper.ranks import Ranks

_LOOKS_PER_LIMIT = 8
_LONGEST_INTERVAL = 10
# An idle launcher uses less of a core than this.
_BUSY_SHARE = 0.05
_HAS_COLLECTIVES = b"last_enqueued_collective"


class StallWatch:
    """Progress is output, or a collective. Until the first collective it is also CPU time, since a job starts silently.

    After that, CPU time says nothing: NCCL spins while it waits.
    """

    def __init__(self, limit: float, job: int, output: Output, ranks: Ranks) -> None:
        self.interval = min(limit / _LOOKS_PER_LIMIT, _LONGEST_INTERVAL)
        self._limit, self._job, self._output, self._ranks = limit, job, output, ranks
        self._looked = time.monotonic()
        self._idle_seconds = 0.0
        self._printed = output.activity()
        self._counters: list[bytes] = []
        self._cpu_seconds: dict[int, float] = {}

    def is_stalled(self) -> bool:
        elapsed = time.monotonic() - self._looked
        if elapsed < self.interval:
            return False
        self._looked += elapsed
        # Time in which the wrapper itself was stopped, as by Ctrl-Z or a suspended Slurm job, does not count.
        self._idle_seconds = (
            0 if self._has_progressed(elapsed) else self._idle_seconds + min(elapsed, 2 * self.interval)
        )
        return self._idle_seconds >= self._limit

    def _has_progressed(self, elapsed: float) -> bool:
        printed, self._printed = self._printed, self._output.activity()
        if printed != self._printed:
            return True
        counters, self._counters = self._counters, self._ranks.progress()
        if counters != self._counters:
            return True
        return not any(_HAS_COLLECTIVES in rank for rank in counters) and self._cpu_used() > _BUSY_SHARE * elapsed

    def _cpu_used(self) -> float:
        """The most CPU time that one of the job's processes has used since the last call."""
        earlier, self._cpu_seconds = self._cpu_seconds, {}
        for pid in (self._job, *descendants(self._job)):
            if fields := process_fields(pid):
                self._cpu_seconds[pid] = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        return max((seconds - earlier.get(pid, 0) for pid, seconds in self._cpu_seconds.items()), default=0)
