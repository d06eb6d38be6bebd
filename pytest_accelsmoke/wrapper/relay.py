"""Copies a job's output to where it was going, and keeps its end in a file. It is run as a program of its own.

    python -I -S relay.py LOG CONTROL SOURCE:TARGET...

It outlives the wrapper and ignores signals, so that the job never loses its output. A byte on CONTROL is answered once
all that the job has written so far is passed on.
"""

import contextlib
import fcntl
import os
import select
import signal
import sys
import termios

# The log starts anew at this size, and the one before is kept.
LOG_BYTES = 16 * 1024 * 1024
_READ_BYTES = 64 * 1024
_READS_PER_FLUSH = 64
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class Relay:
    def __init__(self, log: str, targets: dict[int, int]) -> None:
        self._path = log
        self._log = os.open(log, _APPEND, 0o600)
        self._targets = targets
        # Only whole lines are logged, or stdout and stderr would cut into each other.
        self._unfinished = dict.fromkeys(targets, b"")

    def run(self, control: int) -> None:
        controls = [control]
        while self._targets:
            for source in select.select([*self._targets, *controls], [], [])[0]:
                if source in self._targets:
                    self._copy(source)
                elif source == control and not self._answer(control):
                    controls = []

    def copy_window_size(self, *_: object) -> None:
        for source, target in self._targets.items():
            with contextlib.suppress(OSError):
                fcntl.ioctl(source, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))

    def _answer(self, control: int) -> bool:
        try:
            if not os.read(control, 1):
                return False
            for _ in range(_READS_PER_FLUSH):
                for source in select.select(list(self._targets), [], [], 0)[0]:
                    self._copy(source)
            os.write(control, b"!")
        except OSError:
            return False
        return True

    def _copy(self, source: int) -> None:
        try:
            data = os.read(source, _READ_BYTES)
            self._keep(source, data)
            _write_all(self._targets[source], data)
        except OSError:
            # The job has closed its terminal, or the reader has gone and the job is to learn so.
            data = b""
        if not data:
            self._keep(source, b"\n" * bool(self._unfinished[source]))
            os.close(source)
            del self._targets[source]

    def _keep(self, source: int, data: bytes) -> None:
        text = self._unfinished[source] + data
        end = len(text) if len(text) > _READ_BYTES else max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        self._unfinished[source] = text[end:]
        with contextlib.suppress(OSError):
            # Its time tells the wrapper that the job still prints.
            os.write(self._log, text[:end]) if end else os.utime(self._log)
            if os.lseek(self._log, 0, os.SEEK_CUR) > LOG_BYTES:
                os.replace(self._path, f"{self._path}.earlier")  # noqa: PTH105
                earlier, self._log = self._log, os.open(self._path, _APPEND, 0o600)
                os.close(earlier)


def _write_all(target: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(target, data) :]
        except BlockingIOError:
            select.select([], [target], [])


def main(log: str, control: str, *pairs: str) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGTTOU"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    relay = Relay(log, {int(source): int(target) for source, target in (pair.split(":") for pair in pairs)})
    signal.signal(signal.SIGWINCH, relay.copy_window_size)
    os.write(int(control), b"!")
    relay.run(int(control))


if __name__ == "__main__":
    main(*sys.argv[1:])
