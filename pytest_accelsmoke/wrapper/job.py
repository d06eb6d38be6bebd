"""Starts the job and stays with it to its end. Whatever fails in here, the job runs on."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.process.table import descendants, process_fields
from pytest_accelsmoke.text import one_line
from pytest_accelsmoke.wrapper.evidence import Evidence
from pytest_accelsmoke.wrapper.memory import memory_kills
from pytest_accelsmoke.wrapper.output import Output
from pytest_accelsmoke.wrapper.ranks import Ranks
from pytest_accelsmoke.wrapper.signals import Forwarder
from pytest_accelsmoke.wrapper.stall import StallWatch
from pytest_accelsmoke.wrapper.waiting import wait_until

_PEER_SECONDS = 3.0
_TERMINATION_SECONDS = 15
_FLUSH_SECONDS = 5


@dataclass(frozen=True)
class Ending:
    # As `subprocess` gives it: negative for a signal.
    status: int
    # The limit, if the wrapper ended the job for making no progress.
    stalled_for: float | None = None
    # Whether somebody asked the job to end.
    was_cancelled: bool = False
    memory_kills: int = 0

    @property
    def failed(self) -> bool:
        return self.stalled_for is not None or (self.status != 0 and not self.was_cancelled)


def warn(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr is not None:
            print(f"accelsmoke: warning: {one_line(text)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def never_fatal(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"could not {what}: {error}")


def run_job(
    command: Sequence[str], variables: Mapping[str, str], stdout: int, stall: float | None, evidence: Evidence
) -> Ending:
    """Run the job. If it fails or stalls, its evidence is saved."""
    with contextlib.ExitStack() as cleanup:
        watched: tuple[Output, Ranks] | None = None
        with never_fatal("watch the job, which runs all the same"):
            folder = Path(tempfile.mkdtemp(prefix="accelsmoke-run-"))
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            ranks = cleanup.enter_context(contextlib.closing(Ranks(folder)))
            watched = Output(folder, stdout), ranks
        forwarder = cleanup.enter_context(contextlib.closing(Forwarder()))
        if watched is None:
            process = _start(command, variables, stdout, 2)
            return Ending(_wait(process, forwarder), was_cancelled=forwarder.ending is not None)
        output, ranks = watched
        kills = memory_kills()
        try:
            process = _start(command, ranks.variables(variables), output.stdout, output.stderr)
        finally:
            output.hand_over()
        watch = _Watch(process, forwarder, output, ranks, evidence)
        with never_fatal("watch the job any longer"):
            watch.until_end_or_stall(stall)
        status = _wait(process, forwarder)
        ending = Ending(
            status, stall if watch.has_stalled else None, forwarder.ending is not None, memory_kills() - kills
        )
        # From here on, a signal ends the wrapper.
        forwarder.close()
        output.flush()
        with never_fatal("keep the job's evidence"):
            watch.settle(ending)
        return ending


def _start(command: Sequence[str], variables: Mapping[str, str], stdout: int, stderr: int) -> subprocess.Popen[bytes]:
    try:
        # A launcher may have passed descriptors on, as PMI does.
        return subprocess.Popen(
            command,
            env=variables,
            stdout=None if stdout == 1 else stdout,
            stderr=None if stderr == 2 else stderr,
            close_fds=False,
        )
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None


def _wait(process: subprocess.Popen[bytes], forwarder: Forwarder) -> int:
    while process.poll() is None:
        select.select([forwarder.wakeups], [], [], _PEER_SECONDS)
        forwarder.forward(process)
    return process.returncode


class _Watch:
    def __init__(
        self, process: subprocess.Popen[bytes], forwarder: Forwarder, output: Output, ranks: Ranks, evidence: Evidence
    ) -> None:
        self.has_stalled = False
        self._process, self._forwarder = process, forwarder
        self._output, self._ranks, self._evidence = output, ranks, evidence
        self._has_saved = False

    def until_end_or_stall(self, limit: float | None) -> None:
        stall = None if limit is None else StallWatch(limit, self._process.pid, self._output, self._ranks)
        next_look = time.monotonic() + _PEER_SECONDS
        while self._process.poll() is None:
            wakeups = [self._forwarder.wakeups, self._ranks.wakeups]
            ready = select.select(wakeups, [], [], min(stall.interval, _PEER_SECONDS) if stall else _PEER_SECONDS)[0]
            self._forwarder.forward(self._process)
            if self._ranks.wakeups in ready:
                self._ranks.serve_failing_ranks()
            if stall and self._forwarder.ending is None and stall.is_stalled() and self._process.poll() is None:
                self._end_stalled_job()
                return
            if not self._has_saved and time.monotonic() > next_look:
                next_look = time.monotonic() + _PEER_SECONDS
                if self._evidence.is_wanted():
                    self._ranks.collect()
                    self._save(has_ended=False)

    def settle(self, ending: Ending) -> None:
        if ending.failed and not self.has_stalled:
            self._save(has_ended=True)
        elif self._has_saved and ending.status == 0 and not self.has_stalled:
            self._evidence.discard()

    def _end_stalled_job(self) -> None:
        self.has_stalled = True
        # Before the job is ended, since what it prints then is no cause.
        with never_fatal("keep the job's evidence"):
            self._ranks.collect()
            self._ranks.collect_others(self._process.pid)
            self._output.flush(_FLUSH_SECONDS)
            self._save(has_ended=True)
        _terminate(self._process)

    def _save(self, has_ended: bool) -> None:
        self._has_saved = True
        self._evidence.save(self._output, self._ranks, has_ended)


def _terminate(process: subprocess.Popen[bytes]) -> None:
    """End the job and all that it started. A launcher's ranks are in sessions of their own."""
    # By start time too, since a number may be given to another process meanwhile.
    members = {pid: process_fields(pid)[19:20] for pid in descendants(process.pid)}

    def living() -> list[int]:
        states = {pid: process_fields(pid) for pid in members}
        return [pid for pid, fields in states.items() if fields and fields[0] != b"Z" and fields[19:20] == members[pid]]

    for number in (signal.SIGTERM, signal.SIGKILL):
        process.send_signal(number)
        for pid in living():
            with contextlib.suppress(OSError):
                os.kill(pid, number)
        wait_until(lambda: process.poll() is not None and not living(), _TERMINATION_SECONDS, 0.1)
