"""The log of --accel-log: every step of every worker, with its time."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from pytest_accelsmoke import __version__
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.text import strip_colours

_logger = logging.getLogger("pytest_accelsmoke")
# A program's own handlers would print our steps.
_logger.propagate = False


class _Log(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return strip_colours(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk costs the log, and prints no traceback."""


@contextlib.contextmanager
def logging_to(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = _Log(path, "w", "utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    _logger.addHandler(handler)
    _logger.setLevel(logging.DEBUG)
    _logger.debug("accelsmoke %s on Python %s", __version__, sys.version.split()[0])
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()
