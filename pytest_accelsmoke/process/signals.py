"""The signals that end a run, noted for its own loop."""

import contextlib
import os
import signal
import threading
from typing import Any

# Schedulers warn of a time limit with SIGUSR1, SIGUSR2 or SIGALRM, whose default is to kill without a word.
STOP_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
)
_SECONDS_TO_OBEY = 20.0
_INTERRUPTED_EXIT = 2


class Signals:
    """Notes the first stop signal. An exception instead could strike while the verdict is being written."""

    def __init__(self) -> None:
        self.received: str | None = None
        self._previous: dict[int, Any] = {}
        # For a main thread that is stuck itself, as in writing the record to a dead mount.
        self._last_resort = threading.Timer(_SECONDS_TO_OBEY, os._exit, [_INTERRUPTED_EXIT])
        self._last_resort.daemon = True
        if threading.current_thread() is threading.main_thread():
            for number in (*STOP_SIGNALS, signal.SIGXCPU):
                # One that is ignored, as under nohup, stays so.
                if number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(number) != signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._note)

    def restore(self) -> None:
        self._last_resort.cancel()
        while self._previous:
            number, handler = self._previous.popitem()
            # A scheduler repeats its signal, which must not replace the exit code of a run that has obeyed it.
            is_obeyed = number != signal.SIGINT and signal.Signals(number).name == self.received
            signal.signal(number, signal.SIG_IGN if is_obeyed else handler or signal.SIG_DFL)

    def _note(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received = signal.Signals(number).name
            with contextlib.suppress(RuntimeError):  # The job may have no thread to spare.
                self._last_resort.start()
