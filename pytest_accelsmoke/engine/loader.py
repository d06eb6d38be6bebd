"""The process tree of one run: the keeper, the process that imports torch once, and workers forked from it."""

import contextlib
import copy
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.process import supervisor
from pytest_accelsmoke.process.channel import Channel
from pytest_accelsmoke.process.threads import Task
from pytest_accelsmoke.process.worker import Worker, WorkerError
from pytest_accelsmoke.worker import loading

_ROOM_FOR_SCRATCH = 16 << 20
_KEEPER_PROGRAM = (
    "import sys; descriptor, scratch, *sys.path[:] = sys.argv[1:]; del sys.argv[1:];"
    "from pytest_accelsmoke.process.supervisor import main; main(int(descriptor), scratch)"
)


class Runtime:
    def __init__(self) -> None:
        self.scratch = _make_scratch()
        ours, theirs = socket.socketpair()
        search_path = [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _KEEPER_PROGRAM, str(theirs.fileno()), str(self.scratch), *search_path],
                # Slurm waits for whoever holds our output, and vendor libraries would print there.
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._keeper = Worker(Channel(ours), self._process.pid, self.scratch / "keeper")
        self.workers: list[Worker] = []

    def plain_worker(self, variables: Mapping[str, str | None] | None = None, keep: Sequence[int] = ()) -> Worker:
        """A worker that has imported nothing."""
        return self.fork(self._keeper, variables, keep)

    def fork(self, parent: Worker, variables: Mapping[str, str | None] | None, keep: Sequence[int] = ()) -> Worker:
        worker = parent.fork(variables, keep)
        self.workers.append(worker)
        return worker

    def close(self, patience: float = 5.0) -> list[int]:
        """End every process and remove the scratch folder. Returns the PIDs that could not be killed."""
        if not self._keeper.alive:
            return []
        survivors: list[int] = []
        for worker in self.workers:
            worker.kill()
        with contextlib.suppress(WorkerError):
            survivors = self._keeper.call(supervisor.end_workers, patience, limit=patience + 0.3)
        self._keeper.hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.4 if patience < 2 else patience)
        return survivors


class Loader:
    """Hands out workers in which the back end is loaded. Where it can, it imports once and forks."""

    def __init__(self, runtime: Runtime, backend: Backend, variables: Mapping[str, str | None]) -> None:
        self.runtime = runtime
        self.backend = backend
        self.variables = dict(variables)
        self._forks = backend.forks_after_load
        self._parent = Task(self._load_parent) if self._forks else None
        self._preloading: Task[None] | None = None
        self._changes: dict[str, str | None] = {}

    def with_variables(self, variables: Mapping[str, str | None]) -> "Loader":
        """For workers with other variables. A sole owner's library reads them on import, so it is imported anew."""
        if self.backend.sole_owner:
            return Loader(self.runtime, self.backend, variables)
        other = copy.copy(self)
        other._changes = {**{name: os.environ.get(name) for name in self.variables}, **variables}
        return other

    def worker(self, variables: Mapping[str, str | None] | None = None, keep: Sequence[int] = ()) -> Worker:
        """A worker with the back end loaded. Imports have no limit but the run's deadline."""
        variables = {**self._changes, **(variables or {})}
        if self._parent is not None and self._forks:
            worker = self.runtime.fork(self._parent.result(), variables, keep)
            if not worker.call(self.backend.inherited_device_state):
                return worker
            # Something in the user's environment started the vendor's runtime during the imports.
            worker.kill()
            self._forks = False
        return self._load(self.runtime.plain_worker({**self.variables, **variables}, keep))

    def worker_for_checks(self, variables: Mapping[str, str | None] | None = None, keep: Sequence[int] = ()) -> Worker:
        if self._preloading is not None:
            self._preloading.result()
        worker = self.worker(variables, keep)
        worker.call(loading.load_checks)
        return worker

    def preload_checks(self) -> None:
        """Begin the imports that discovery does not need, so that they overlap with it."""
        if self._parent is not None and self._forks:
            self._preloading = Task(self._parent.result().call, loading.load_checks)

    def _load_parent(self) -> Worker:
        return self._load(self.runtime.plain_worker(self.variables))

    def _load(self, worker: Worker) -> Worker:
        worker.call(loading.load_backend, self.backend, self.runtime.scratch)
        return worker


def _make_scratch() -> Path:
    """A full or read-only temporary folder is a finding about the node, and must not stop the run."""
    for parent in (os.environ.get("TMPDIR"), "/tmp", "/dev/shm", "/var/tmp"):
        with contextlib.suppress(OSError):
            if parent and (room := os.statvfs(parent)).f_bavail * room.f_frsize >= _ROOM_FOR_SCRATCH:
                return Path(tempfile.mkdtemp(prefix="accelsmoke-", dir=parent)).absolute()
    raise InputError("no temporary folder can be written (tried TMPDIR, /tmp, /dev/shm, /var/tmp): set TMPDIR")
