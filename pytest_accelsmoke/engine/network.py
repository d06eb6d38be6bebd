"""The earlier looks with which the network's ports are compared: the node's last record, and the start of the run."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.host.network.inspection import EarlierLook, inspect_ports
from pytest_accelsmoke.host.network.ports import read_ports
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.process.tree import ProcessTree
from pytest_accelsmoke.process.worker import WorkerError
from pytest_accelsmoke.record_file import LAST_RECORD_VARIABLE, read_record, start_time
from pytest_accelsmoke.results import Inspection, Record
from pytest_accelsmoke.settings import Settings
from pytest_accelsmoke.text import one_line

CHECK = "resources"


def last_look(settings: Settings, baseline: Record | None) -> EarlierLook:
    """Return the ports as this host's newest record has them. Call it before this run replaces that record."""
    looks = [
        EarlierLook(check.metrics, max(0.0, time.time() - started - record.seconds))
        for record in _records(settings, baseline)
        if record.host == settings.host and (started := start_time(record))
        for check in record.checks
        if check.id == CHECK
    ]
    return min((look for look in looks if look.has_ports), key=lambda look: look.seconds, default=EarlierLook())


def look_again(tree: ProcessTree, backend: Backend, settings: Settings, first: Result, seconds: float) -> Result:
    """Return the first result of the check with what has changed since, which a worker reads: firmware can hang."""
    start = EarlierLook(first.metrics, seconds, is_of_this_run=True)
    if not start.has_ports:
        return first
    worker = tree.plain_worker()
    try:
        changes = worker.call(_inspect_ports, backend, start, limit=settings.check_limit(False))
    except WorkerError as error:
        changes = Inspection(not_checked=[f"the network's ports after the run: {one_line(str(error), 200)}"])
    finally:
        worker.kill()
    both = Survey([*first.findings], [*first.not_checked], {**first.stack}, {**first.metrics}).include(changes)
    return replace(Result.of(both, first.seconds), limit=first.limit)


def _records(settings: Settings, baseline: Record | None) -> Iterator[Record]:
    yield from filter(None, [baseline])
    for name in filter(None, [settings.json, *os.environ.get(LAST_RECORD_VARIABLE, "").split(os.pathsep)]):
        with contextlib.suppress(InputError, OSError):
            if Path(name).is_file():
                yield read_record(Path(name))


def _inspect_ports(backend: Backend, start: EarlierLook) -> Inspection:
    return inspect_ports(read_ports(), backend.needs(), os.environ, start)
