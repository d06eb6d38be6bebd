"""Gives the job each signal exactly once.

The job shares the wrapper's process group, so Ctrl-C or `scancel` reaches it directly, and a signal from Kubernetes or
`kill` does not. A second SIGINT or SIGTERM often cuts a checkpoint short. To tell the two cases apart, an idle `cat`
stands in the group: a signal that ends it has reached the job too.
"""

import contextlib
import os
import resource
import signal
import subprocess

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
_WITNESS_SECONDS = 0.2


class Forwarder:
    def __init__(self) -> None:
        # The last signal with which somebody asked the job to end.
        self.ending: int | None = None
        self._received: list[int] = []
        self._witness = _start_witness()
        self.wakeups, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._earlier_waker = signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        # One that is ignored, as under nohup, stays so for the job.
        handled = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
        self._earlier = {number: signal.signal(number, self._receive) for number in (*handled, signal.SIGCHLD)}

    def forward(self, job: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.wakeups, 4096)
        while self._received:
            number = self._received.pop(0)
            with contextlib.suppress(ProcessLookupError):
                if not self._reached_the_group(number) or os.getpgid(job.pid) != os.getpgrp():
                    job.send_signal(number)

    def close(self) -> None:
        if not self._earlier:
            return
        while self._earlier:
            signal.signal(*self._earlier.popitem())
        signal.set_wakeup_fd(self._earlier_waker)
        os.close(self.wakeups)
        os.close(self._waker)
        self._end_witness()

    def _receive(self, number: int, _: object) -> None:
        if number != signal.SIGCHLD:
            self._received.append(number)
        if number in _ENDING:
            self.ending = number

    def _reached_the_group(self, number: int) -> bool:
        if self._witness is None:
            return False
        try:
            status = self._witness.wait(_WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        self._end_witness()
        self._witness = _start_witness()
        return status == -number

    def _end_witness(self) -> None:
        if self._witness:
            self._witness.kill()
            self._witness.communicate()


def _start_witness() -> subprocess.Popen[bytes] | None:
    try:
        witness = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        resource.prlimit(witness.pid, resource.RLIMIT_CORE, (0, 0))
    return witness
