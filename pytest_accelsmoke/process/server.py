"""The inside of a worker process: it runs the calls that it is sent, and forks further workers."""

import contextlib
import faulthandler
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from pytest_accelsmoke.analysis.observations import Waits
from pytest_accelsmoke.process.channel import Call, Channel, Fork, Raised, Returned, Step

STACK_SIGNAL = signal.SIGUSR1
_PR_SET_PDEATHSIG = 1

# Per thread, since XLA runs several ranks in one process.
_current = threading.local()
inherited_descriptors: list[int] = []


def current_channel() -> Channel:
    channel: Channel = _current.channel
    return channel


def step(name: str, waits: Waits = "other", restarts_clock: bool = False) -> None:
    """Say what comes next, so that a hang or a crash in it can be named."""
    if hasattr(_current, "channel"):
        current_channel().send(Step(name, waits, restarts_clock))


def serve(channel: Channel) -> None:
    """Answer requests until the engine closes the channel or dies."""
    _current.channel = channel
    while True:
        try:
            request = channel.receive()
        except EOFError:
            return
        try:
            if isinstance(request, Call):
                channel.send(Returned(request.function(*request.arguments)))
            else:
                channel.send(Returned(_fork(request, channel)))
        except BaseException as error:
            # SystemExit too: a library that calls sys.exit must not end the worker unexplained.
            with contextlib.suppress(OSError):
                channel.send(describe(error))


def serve_in_thread() -> None:
    """Serve the descriptor that came with this call."""
    channel = Channel(socket.socket(fileno=current_channel().descriptors[0]))
    threading.Thread(target=serve, args=(channel,), daemon=True).start()


def describe(error: BaseException) -> Raised:
    text = "".join(traceback.format_exception_only(error)).strip()
    kinds = tuple(kind.__name__ for kind in type(error).__mro__)
    is_ours = type(error).__module__.startswith("pytest_accelsmoke.")
    details = {"message": str(error), **(vars(error) if is_ours else {})}
    return Raised(kinds, text, "".join(traceback.format_exception(error)), details)


def set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def exit_status(pid: int, patience: float) -> int | None:
    """Reap a child: its exit code, or minus the signal that ended it. None if it is still there."""
    deadline = time.monotonic() + patience
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.002)


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(ImportError):
            import ctypes

            ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _fork(request: Fork, parent_channel: Channel) -> int:
    descriptors = parent_channel.descriptors
    parent = os.getpid()
    pid = os.fork()
    if pid == 0:
        parent_channel.close()
        _become_worker(request, descriptors, parent)
    for descriptor in descriptors:
        os.close(descriptor)
    return pid


def _become_worker(request: Fork, descriptors: list[int], parent: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            inherited_descriptors[:] = descriptors[1:]
            _redirect_output(request.log_stem)
            set_variables(request.variables)
            serve(Channel(socket.socket(fileno=descriptors[0])))
    finally:
        # A normal exit takes most of a second with torch loaded, and runs vendors' exit handlers, which can hang.
        os._exit(0)


def _redirect_output(log_stem: str) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    with contextlib.suppress(OSError):  # A full disk costs the logs, not the run.
        output = os.open(Path(f"{log_stem}.out"), flags)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        stacks = os.open(Path(f"{log_stem}.stack"), flags)
        faulthandler.enable(stacks)
        faulthandler.register(STACK_SIGNAL, stacks)
