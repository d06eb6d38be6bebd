"""Processes that start a vendor's runtime together, and then run every check: each device's own, and the group's."""

import logging
import threading
import time
from dataclasses import dataclass, field

from pytest_accelsmoke.engine import observation
from pytest_accelsmoke.engine.loader import Loader
from pytest_accelsmoke.process.threads import Task
from pytest_accelsmoke.process.worker import Worker, WorkerError, WorkerHung
from pytest_accelsmoke.worker import calls

SECONDS_TO_RELEASE_A_DEVICE = 10.0
# Before each new try. A driver takes a moment to free the devices of an owner that has just been killed.
_PAUSES_WHILE_BUSY = (1.0, 3.0)
_log = logging.getLogger(__name__)


@dataclass
class RankProcesses:
    workers: list[Worker]
    # The rank of each device. A runtime numbers them by where they lie, not in the host's order.
    numbers: list[int]
    _broken_at: float | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def are_whole(self) -> bool:
        return self._broken_at is None

    def lose(self, worker: Worker, error: WorkerError | None = None) -> bool:
        """Note that a worker is about to be killed. Returns whether its error may only follow from an earlier loss."""
        if worker not in self.workers:
            return False
        with self._lock:
            if self._broken_at is None:
                self._broken_at = time.monotonic()
                return False
        # Ranks that hang side by side reach their limits one after the other.
        return not isinstance(error, WorkerHung) or error.moment - error.limit / 2 > self._broken_at


def start_together(loader: Loader, limit: float) -> RankProcesses:
    """Raises the error that came first, of whichever process: the others are then only waiting for that one."""
    for pause in _PAUSES_WHILE_BUSY:
        try:
            return _start(loader, limit)
        except WorkerError as error:
            cause = observation.root_cause(error, loader.tree.scratch)
            if cause is None or cause.blame != "busy":
                raise
        time.sleep(pause)
    return _start(loader, limit)


def end(workers: list[Worker]) -> None:
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.wait_until_gone(SECONDS_TO_RELEASE_A_DEVICE)


def _start(loader: Loader, limit: float) -> RankProcesses:
    workers = [loader.worker_for_checks(variables) for variables in loader.backend.rank_variables()]
    _log.debug("starting the runtime in PID %s", ", ".join(str(worker.pid) for worker in workers))
    errors: list[WorkerError] = []

    def start(process: int) -> list[int]:
        try:
            return workers[process].call(calls.start_as_rank, loader.backend, process, len(workers), limit=limit)
        except WorkerError as error:
            errors.append(error)
            return []

    tasks = [Task(start, process) for process in range(len(workers))]
    while not errors and not all(task.wait(0.02) for task in tasks):
        pass
    if not errors:
        return RankProcesses(workers, [number for task in tasks for number in task.result()])
    end(workers)
    raise errors[0]
