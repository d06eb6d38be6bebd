"""Keeps two workers of xdist off one device."""

import contextlib
import fcntl
from collections.abc import Iterable, Iterator
from pathlib import Path

import pytest


@contextlib.contextmanager
def holding(config: pytest.Config, names: Iterable[str]) -> Iterator[None]:
    """Locks on files, which a crashed worker gives up by itself. Taken in one order, so they cannot deadlock."""
    with contextlib.ExitStack() as locks:
        if hasattr(config, "workerinput") and config.getoption("basetemp", None):
            # xdist gives each worker a folder below the session's own.
            session_folder = Path(config.getoption("basetemp")).parent
            session_folder.mkdir(parents=True, exist_ok=True)
            for name in sorted(names):
                file = locks.enter_context((session_folder / f"accelsmoke-{name}.lock").open("w"))
                fcntl.flock(file, fcntl.LOCK_EX)
                # Explicitly, since a process that the test forked would keep it past the closing.
                locks.callback(fcntl.flock, file, fcntl.LOCK_UN)
        yield
