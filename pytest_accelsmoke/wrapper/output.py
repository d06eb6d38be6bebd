"""Lets the job write as it would without the wrapper, and gives a copy of the end of what it wrote.

A file is handed to the job as it is, and read back. For a pipe the job gets a pipe, and for a terminal a terminal, from
which `relay.py` copies.
"""

import contextlib
import fcntl
import os
import socket
import stat
import subprocess
import sys
import termios
from pathlib import Path

from pytest_accelsmoke.wrapper import relay

_START_SECONDS = 60


class Output:
    def __init__(self, folder: Path, stdout: int) -> None:
        """`stdout` is the descriptor to which the job's standard output is to go."""
        self._log = folder / "output"
        # Where the job's text starts in each file.
        self._files: dict[int, int] = {}
        self._relay: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._writers: list[int] = []
        sources: dict[int, int] = {}
        self.stdout = self._tap(stdout, sources)
        # One pipe for one destination keeps the two streams in order.
        self.stderr = self._tap(2, sources) if not os.path.sameopenfile(stdout, 2) else self.stdout
        if self.stderr == stdout:
            self.stderr = 2
        if sources:
            self._start_relay(sources)

    def hand_over(self) -> None:
        """Close this process's ends, once the job has its own."""
        while self._writers:
            os.close(self._writers.pop())

    def activity(self) -> object:
        """A value that changes whenever the job prints."""
        marks = [os.fstat(descriptor).st_size for descriptor in self._files]
        with contextlib.suppress(OSError):
            status = self._log.stat()
            marks += [status.st_mtime_ns, status.st_size]
        return marks

    def flush(self, timeout: float | None = None) -> None:
        """Wait until all that the job has written so far has arrived."""
        if self._control is None or self._relay is None:
            return
        with contextlib.suppress(OSError):
            self._control.settimeout(timeout)
            self._control.send(b"?", socket.MSG_NOSIGNAL)
            self._control.recv(1)
        # It stays for as long as a process that the job left behind holds the output.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._relay.wait(0.2)

    def copy_to(self, path: Path) -> None:
        parts = [(f"/proc/self/fd/{descriptor}", start) for descriptor, start in self._files.items()]
        with path.open("wb") as copy:
            for name, start in [*parts, (f"{self._log}.earlier", 0), (str(self._log), 0)]:
                with contextlib.suppress(OSError), Path(name).open("rb") as file:
                    end = file.seek(0, os.SEEK_END)
                    file.seek(max(start, end - 2 * relay.LOG_BYTES))
                    copy.write(file.read(2 * relay.LOG_BYTES))

    def _tap(self, target: int, sources: dict[int, int]) -> int:
        status = os.fstat(target)
        if stat.S_ISREG(status.st_mode):
            self._files[target] = status.st_size
            return target
        source, writer = _terminal_like(target) if os.isatty(target) else os.pipe()
        sources[source] = target
        self._writers.append(writer)
        return writer

    def _start_relay(self, sources: dict[int, int]) -> None:
        self._control, theirs = socket.socketpair()
        pairs = [f"{source}:{target}" for source, target in sources.items()]
        command = [sys.executable, "-I", "-S", relay.__file__, str(self._log), str(theirs.fileno()), *pairs]
        with theirs:
            self._relay = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno(), *sources])
        for source in sources:
            os.close(source)
        self._control.settimeout(_START_SECONDS)
        if not self._control.recv(1):
            self.hand_over()
            raise OSError("the process that copies the output did not start")


def _terminal_like(target: int) -> tuple[int, int]:
    source, writer = os.openpty()
    settings = termios.tcgetattr(target)
    # The real terminal turns the line ends.
    settings[1] &= ~termios.OPOST
    termios.tcsetattr(writer, termios.TCSANOW, settings)
    fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))
    return source, writer
