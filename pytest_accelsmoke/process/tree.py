"""The processes of one run: a supervisor in a new interpreter, and the workers that descend from it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_accelsmoke.files import working_folder
from pytest_accelsmoke.process import supervisor
from pytest_accelsmoke.process.channel import Channel
from pytest_accelsmoke.process.signals import STOP_SIGNALS
from pytest_accelsmoke.process.worker import Worker, WorkerError

_ROOM_FOR_SCRATCH = 16 << 20
# It takes our search path, less a working folder that only `python -m` or `-c` put there: a `random.py` or a
# `torch.py` in it is not the job's. This package comes from where we found it, which may be that very folder.
_SUPERVISOR_PROGRAM = """
import sys
scratch, home, here, *inherited = sys.argv[1:]
del sys.argv[1:]
search_path = [entry for entry in inherited if entry != here or entry in sys.path]
sys.path[:] = [home]
import pytest_accelsmoke
sys.path[:] = search_path
from pytest_accelsmoke.process.supervisor import main
main(scratch)
"""


class ProcessTree:
    def __init__(self) -> None:
        self.scratch = _make_scratch()
        here = working_folder()
        search_path = [str((here or Path("/")) / entry) for entry in sys.path if here or entry]
        arguments = [self.scratch, Path(__file__).parents[2], here or "", *search_path]
        # Held back until the supervisor has its handlers, since schedulers signal every process of a job.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _SUPERVISOR_PROGRAM, *map(str, arguments)],
                    stdin=theirs.fileno(),
                    # Slurm waits for whoever holds our output, and vendor libraries would print there.
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd=None if here else self.scratch,
                    start_new_session=True,
                )
        except OSError:
            self.scratch.rmdir()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._supervisor = Worker(Channel(ours), self._process.pid, self.scratch / "supervisor")
        self.workers: list[Worker] = []

    def plain_worker(self, variables: Mapping[str, str | None] | None = None, keep: Sequence[int] = ()) -> Worker:
        """A worker that has imported nothing."""
        return self.fork(self._supervisor, variables, keep)

    def fork(self, parent: Worker, variables: Mapping[str, str | None] | None, keep: Sequence[int] = ()) -> Worker:
        worker = parent.fork(variables, keep)
        self.workers.append(worker)
        return worker

    def close(self, patience: float = 5.0) -> list[int]:
        """End every process and remove the scratch folder. Returns the PIDs that could not be killed."""
        if not self._supervisor.alive:
            return []
        survivors: list[int] = []
        for worker in self.workers:
            worker.kill()
        with contextlib.suppress(WorkerError):
            survivors = self._supervisor.call(supervisor.end_workers, patience, limit=patience + 0.3)
        self._supervisor.hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.4 if patience < 2 else patience)
        return survivors


def _make_scratch() -> Path:
    """A full or read-only temporary folder is a finding about the node, and must not stop the run."""
    for parent in (os.environ.get("TMPDIR"), "/tmp", "/dev/shm", "/var/tmp"):
        with contextlib.suppress(OSError):
            if parent and (room := os.statvfs(parent)).f_bavail * room.f_frsize >= _ROOM_FOR_SCRATCH:
                return Path(tempfile.mkdtemp(prefix="accelsmoke-", dir=parent)).absolute()
    raise OSError("no temporary folder can be written (tried TMPDIR, /tmp, /dev/shm, /var/tmp): set TMPDIR")
