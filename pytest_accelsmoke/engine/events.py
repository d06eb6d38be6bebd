"""How the engine's threads hand over their results. Only the thread that owns the run keeps them."""

import logging
import queue
from collections.abc import Callable

from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.checks.suite import Job

# A later result for a job replaces the earlier one. With None, the result's findings belong to no one check.
Report = Callable[[Job | None, Result], None]

_log = logging.getLogger(__name__)


class Inbox:
    def __init__(self) -> None:
        # Not a SimpleQueue, whose `get` can lose its timeout and block for ever on Python 3.10.
        self._queue: queue.Queue[tuple[Job | None, Result]] = queue.Queue()
        self.results: dict[Job, Result] = {}
        self.others: list[Result] = []

    def report(self, job: Job | None, result: Result) -> None:
        """Hand over a result, from any thread."""
        if job is not None:
            _log.debug("%s on %s: %s after %.3f s", job.id, job.device or "the node", result.outcome, result.seconds)
        self._queue.put((job, result))

    def receive(self, wait: float) -> None:
        """Keep what has been handed over, waiting this long for the first of it."""
        while True:
            try:
                job, result = self._queue.get(timeout=wait)
            except queue.Empty:
                return
            wait = 0
            if job is None:
                self.others.append(result)
            else:
                self.results[job] = result
