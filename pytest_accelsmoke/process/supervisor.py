"""The ancestor of all workers. It loads no torch, so it outlives any of them, and cleans up even after a SIGKILL."""

import contextlib
import gc
import os
import resource
import shutil
import signal
import socket
import time

from pytest_accelsmoke.process import server
from pytest_accelsmoke.process.channel import Channel
from pytest_accelsmoke.process.signals import STOP_SIGNALS
from pytest_accelsmoke.process.table import descendants

_PR_SET_CHILD_SUBREAPER = 36


def main(scratch: str) -> None:
    """Serve the socket that is this process's stdin."""
    descriptor = os.dup(0)
    os.dup2(1, 0)
    # Collections during `import torch` find nothing, and in a forked worker they would copy every page.
    gc.disable()
    # Slurm and systemd signal a whole job. A worker that died of that would look like a crash of its device.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    server.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    try:
        server.serve(Channel(socket.socket(fileno=descriptor)))
        end_workers(1.0)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def end_workers(patience: float) -> list[int]:
    """Kill and reap every descendant. Returns those that are still there after `patience` seconds."""
    deadline = time.monotonic() + patience
    while _reap_children():
        alive = descendants(os.getpid())
        if time.monotonic() >= deadline:
            return alive
        for pid in alive:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    return []


def _reap_children() -> bool:
    """Whether any child remains. Orphans become ours, so with no child there is no descendant."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
