"""A worker as the engine sees it. The clock runs here, where no driver call can stop it."""

import contextlib
import itertools
import logging
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pytest_accelsmoke.analysis.observations import Waits
from pytest_accelsmoke.process import server
from pytest_accelsmoke.process.channel import Call, Channel, Fork, Partial, Pulse, Raised, Returned, Step
from pytest_accelsmoke.process.table import cpu_seconds, process_fields, waits_for_a_file

T = TypeVar("T")

_POLL_SECONDS = 0.1
_LOG_TAIL_BYTES = 64 * 1024
_MAJOR_FAULTS_FIELD = 9
_BUSY_SHARE_OF_A_CORE = 0.03
_serial_numbers = itertools.count()
_log = logging.getLogger(__name__)


class WorkerError(Exception):
    """A call gave no value. `step` is the last one that the worker announced."""

    def __init__(self, worker: "Worker", text: str, traceback: str) -> None:
        super().__init__(text)
        self.pid, self.step, self.waits = worker.pid, worker.step, worker.waits
        self.moment = time.monotonic()
        self.traceback = traceback
        self.output = worker.recent_output()


class WorkerRaised(WorkerError):
    def __init__(self, worker: "Worker", raised: Raised) -> None:
        super().__init__(worker, raised.text, raised.traceback)
        self.kinds = raised.kinds
        self.details = raised.details


class WorkerDied(WorkerError):
    # Its exit code, or minus the signal that ended it. None where no parent of ours could tell.
    status: int | None = None


class WorkerHung(WorkerError):
    limit = 0.0
    # It was using the processor, as a compiler does; or a signal had suspended it.
    was_busy = was_stopped = False


class Worker:
    def __init__(self, channel: Channel, pid: int, log_stem: Path, parent: "Worker | None" = None) -> None:
        self.pid = pid
        self.log_stem = log_stem
        self.alive = True
        self.status: int | None = None
        self.step = ""
        self.waits: Waits = "other"
        self.steps_taken = 0
        self.collectives_started = 0
        self.last_heard = time.monotonic()
        self.on_partial: Callable[[Any], None] | None = None
        self.channel = channel
        self._parent = parent
        self._calling = threading.Lock()
        self._output_start = 0
        # A child of the worker may keep the channel open, so the end of the channel does not tell of every death.
        self._exit_descriptor: int | None = None
        with contextlib.suppress(AttributeError, OSError):
            self._exit_descriptor = os.pidfd_open(pid)

    def __del__(self) -> None:
        self.channel.close()
        if self._exit_descriptor is not None:
            os.close(self._exit_descriptor)

    def call(self, function: Callable[..., T], *arguments: Any, limit: float | None = None) -> T:
        """Run `function` in the worker. Past `limit` seconds, WorkerHung is raised; the caller then kills it."""
        try:
            value: T = self._request(Call(function, arguments), (), limit)
        except WorkerError as error:
            _log.debug("PID %d: %s\n%s%s", self.pid, error, error.traceback, error.output)
            raise
        return value

    def fork(self, variables: Mapping[str, str | None] | None = None, keep: Sequence[int] = ()) -> "Worker":
        """A child of this worker. It finds the descriptors `keep` in `serving.inherited_descriptors`."""
        ours, theirs = socket.socketpair()
        log_stem = self.log_stem.with_name(f"worker-{next(_serial_numbers)}")
        with theirs:
            channel = Channel(ours)
            try:
                pid = self._request(Fork(str(log_stem), dict(variables or {})), [theirs.fileno(), *keep], None)
            except WorkerError:
                channel.close()
                raise
        return Worker(channel, pid, log_stem, self)

    def thread(self, limit: float | None = None) -> "Worker":
        """A new thread of this worker, which takes calls of its own. Killing either kills both."""
        ours, theirs = socket.socketpair()
        with theirs:
            thread = Worker(Channel(ours), self.pid, self.log_stem, self._parent)
            self._request(Call(server.serve_in_thread, ()), [theirs.fileno()], limit)
        return thread

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            for send in (os.killpg, os.kill):
                with contextlib.suppress(OSError):
                    send(self.pid, signal.SIGKILL)

    def wait_until_gone(self, patience: float) -> None:
        """Wait for a killed worker, which holds its device until then."""
        poller = select.poll()
        poller.register(self.channel if self._exit_descriptor is None else self._exit_descriptor, select.POLLIN)
        poller.poll(patience * 1000)

    def hang_up(self) -> None:
        self.alive = False
        self.channel.close()

    def recent_output(self) -> str:
        return read_tail(self.log_stem.with_suffix(".out"), self._output_start)

    def _request(self, request: Call | Fork, descriptors: Sequence[int], limit: float | None) -> Any:
        with self._calling:
            self.step, self.waits, self.steps_taken, self.last_heard = "", "other", 0, time.monotonic()
            with contextlib.suppress(OSError):
                self._output_start = self.log_stem.with_suffix(".out").stat().st_size
            try:
                self.channel.send(request, descriptors)
                return self._await_answer(limit)
            except (EOFError, OSError):
                raise self._died() from None

    def _await_answer(self, limit: float | None) -> Any:
        poller = select.poll()
        poller.register(self.channel, select.POLLIN)
        if self._exit_descriptor is not None:
            poller.register(self._exit_descriptor, select.POLLIN)
        spent, page_ins, cpu_at_half_time = 0.0, self._page_ins(), None
        while limit is None or spent < limit:
            if limit is not None and spent > limit / 2 and cpu_at_half_time is None:
                cpu_at_half_time = cpu_seconds(self.pid)
            began = time.monotonic()
            ready = dict(poller.poll(_POLL_SECONDS * 1000))
            # Capped, so that time in which the whole job was suspended is no hang.
            waited = min(time.monotonic() - began, 5 * _POLL_SECONDS)
            waited = 0.0 if self.waits == "import" else waited
            if not ready:
                # Loading a vendor's kernels from a cold disk is an import by another name.
                before, page_ins = page_ins, self._page_ins()
                spent += waited if page_ins == before else 0.0
                continue
            if self.channel.fileno() not in ready:
                raise EOFError
            message = self.channel.receive()
            self.last_heard = time.monotonic()
            if isinstance(message, Returned):
                return message.value
            if isinstance(message, Raised):
                raise WorkerRaised(self, message)
            self._note_progress(message)
            restarts_clock = isinstance(message, Partial) or (isinstance(message, Step) and message.restarts_clock)
            spent = 0.0 if restarts_clock else spent + waited
        was_stopped = process_fields(self.pid)[:1] in ([b"T"], [b"t"])
        was_busy = cpu_seconds(self.pid) - (cpu_at_half_time or 0) > _BUSY_SHARE_OF_A_CORE * limit / 2
        reads_a_file = waits_for_a_file(self.pid)
        hung = WorkerHung(self, f"no answer within {limit:g} s", self._stacks_now())
        if reads_a_file or "<frozen importlib" in hung.traceback:
            hung.waits = "other"
        hung.limit, hung.was_busy, hung.was_stopped = limit, was_busy, was_stopped
        raise hung

    def _note_progress(self, message: Step | Partial | Pulse) -> None:
        if isinstance(message, Pulse):
            self.collectives_started = message.collectives_started
        elif isinstance(message, Step):
            _log.debug("PID %d: %s", self.pid, message.name or "goes on")
            self.step, self.waits = message.name, message.waits
            self.steps_taken += 1
        elif self.on_partial:
            self.on_partial(message.value)

    def _page_ins(self) -> list[bytes]:
        return process_fields(self.pid)[_MAJOR_FAULTS_FIELD : _MAJOR_FAULTS_FIELD + 1]

    def _stacks_now(self) -> str:
        with contextlib.suppress(OSError):
            os.kill(self.pid, server.STACK_SIGNAL)
        time.sleep(_POLL_SECONDS)
        return read_tail(self.log_stem.with_suffix(".stack"))

    def _died(self) -> WorkerDied:
        status = None
        if self.alive and self._parent is not None and self._parent.alive:
            with contextlib.suppress(WorkerError):
                status = self._parent.call(server.exit_status, self.pid, 1.0)
        if status is None and self.alive and self._parent is not None and self._parent.status == -signal.SIGKILL:
            status = -signal.SIGKILL  # A worker dies with its parent.
        if status is None:
            self.kill()
        self.status = self.status if status is None else status
        self.alive = False
        died = WorkerDied(self, _ending(self.status), read_tail(self.log_stem.with_suffix(".stack")))
        died.status = self.status
        return died


def _ending(status: int | None) -> str:
    if status is None:
        return "the worker ended without a result"
    if status >= 0:
        return f"the worker exited with code {status} and no result"
    try:
        return f"the worker was killed by {signal.Signals(-status).name} ({signal.strsignal(-status)})"
    except ValueError:
        return f"the worker was killed by signal {-status}"


def read_tail(path: Path, start: int = 0) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(start, path.stat().st_size - _LOG_TAIL_BYTES))
            return file.read(_LOG_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""
