"""The first thing a run does: have torch imported, while pytest is still starting."""

import os
import signal
import threading
import time
from typing import Any

from pytest_accelsmoke.backends.base import Unusable
from pytest_accelsmoke.backends.registry import backend_for
from pytest_accelsmoke.engine.failures import internal_error
from pytest_accelsmoke.engine.loader import Loader, Runtime
from pytest_accelsmoke.engine.variables import worker_variables
from pytest_accelsmoke.process.supervisor import STOP_SIGNALS
from pytest_accelsmoke.results import Finding

_SECONDS_TO_OBEY = 20.0
_INTERRUPTED_EXIT = 2


class Startup:
    def __init__(self, kind: str) -> None:
        self.began = time.monotonic()
        self.asked_kind = self.kind = kind
        self.runtime = Runtime()
        # One of these two is set.
        self.loader: Loader | None = None
        self.refusal: Finding | None = None
        try:
            backend = backend_for(kind)
            self.kind = backend.kind
            backend.preflight()
            self.loader = Loader(self.runtime, backend, worker_variables(backend, self.runtime.scratch))
        except Unusable as unusable:
            self.refusal = unusable.finding
        except Exception as error:
            # A traceback would exit 1, which schedulers read as NOT READY.
            self.refusal = internal_error(error)

    def close(self) -> None:
        self.runtime.close()


class Signals:
    """Notes Ctrl-C and SIGTERM for the run's own loop. An exception could strike while the verdict is being written."""

    def __init__(self) -> None:
        self.received: str | None = None
        self._previous: dict[int, Any] = {}
        # For a main thread that is stuck itself, as in writing the record to a dead mount.
        self._last_resort = threading.Timer(_SECONDS_TO_OBEY, os._exit, [_INTERRUPTED_EXIT])
        self._last_resort.daemon = True
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                    self._previous[number] = signal.signal(number, self._note)

    def restore(self) -> None:
        self._last_resort.cancel()
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received = signal.Signals(number).name
            self._last_resort.start()
