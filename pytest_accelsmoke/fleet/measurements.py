"""Reads a result file into a record without its checks, and one array of all that the checks measured.

The checks are most of a record, and a fleet has millions. Hosts are alike, so they share one `Layout` of the array.
"""

import contextlib
import importlib
import json
import math
import multiprocessing
import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.util import find_spec
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.record_file import MAX_RECORD_BYTES, parse_record, read_record
from pytest_accelsmoke.results import Outcome, Record

# The `fleet` extra brings a parser that is several times faster.
_loads = importlib.import_module("orjson" if find_spec("orjson") else "json").loads

FILES_PER_TASK = 200
MAX_PROCESSES = 8

# A check's id, device and outcome, then the names of its metrics.
_CheckShape = tuple[Any, ...]
_heading, _metrics = itemgetter("id", "device", "outcome"), itemgetter("metrics")


class Metric(NamedTuple):
    """Values with the same key can be compared. For a value of the whole node, `model` is like `8 x NVIDIA H200`."""

    model: str
    check: str
    name: str
    level: str


class Span(NamedTuple):
    """The part of the array that holds one metric, with a value for each of `devices`."""

    metric: Metric
    devices: tuple[str | None, ...]
    start: int

    @property
    def stop(self) -> int:
        return self.start + len(self.devices)


@dataclass(frozen=True, eq=False)
class Layout:
    spans: tuple[Span, ...]
    # For each place in the array, which of the record's values goes there.
    sources: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        # Equal layouts that come from several processes become one object again.
        return _shared_layout, (self.spans, self.sources)


@lru_cache(maxsize=256)
def _shared_layout(spans: tuple[Span, ...], sources: tuple[int, ...]) -> Layout:
    return Layout(spans, sources)


class Measurements(NamedTuple):
    record: Record
    layout: Layout
    values: "array[float]"


def read_all(files: Sequence[Path]) -> Iterator[Measurements | InputError]:
    """Yield the content of each file, or why it is unusable. Many files are read by several processes."""
    done = 0
    workers = min(os.cpu_count() or 1, len(files) // FILES_PER_TASK, MAX_PROCESSES)
    if workers > 1:
        # A login node may refuse more processes, or kill them. This one then reads the rest.
        with contextlib.suppress(OSError, NotImplementedError, BrokenExecutor):
            pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
            try:
                for result in pool.map(_read_or_explain, files, chunksize=FILES_PER_TASK):
                    yield result
                    done += 1
            finally:
                pool.shutdown(cancel_futures=True)
    yield from map(_read_or_explain, files[done:])


def _read_or_explain(file: Path) -> Measurements | InputError:
    try:
        return _read(file)
    except InputError as error:
        return error


def _read(file: Path) -> Measurements:
    try:
        return _read_usual(file)
    except (OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, InputError):
        # The full reader mends what can be mended, and names the cause of the rest.
        record = read_record(file)
        shapes = tuple((check.id, check.device, check.outcome, *check.metrics) for check in record.checks)
        return _arranged(record, shapes, [value for check in record.checks for value in check.metrics.values()])


def node_model(record: Record) -> str:
    """Return the commonest device model of a host, or an empty string if it names none."""
    models = Counter(device.name for device in record.devices)
    return max(models, key=models.__getitem__, default="")


def _read_usual(file: Path) -> Measurements:
    """Read a record as this tool writes it, without making an object for each check. Raises on anything else."""
    if file.stat().st_size > MAX_RECORD_BYTES or not file.is_file():
        raise ValueError
    fields = _loads(file.read_bytes())
    checks = fields.pop("checks")
    metrics = list(map(_metrics, checks))
    values = list(chain.from_iterable(map(dict.values, metrics)))
    if type(checks) is not list or not math.isfinite(sum(values)) or bool in set(map(type, values)):
        raise ValueError
    shapes = tuple(map(tuple.__add__, map(_heading, checks), map(tuple, metrics)))
    return _arranged(parse_record(json.dumps(fields), str(file)), shapes, values)


def _arranged(record: Record, shapes: tuple[_CheckShape, ...], values: list[float]) -> Measurements:
    models: list[tuple[str | None, str]] = [(device.id, device.name) for device in record.devices]
    if model := node_model(record):
        models.append((None, f"{len(record.devices)} x {model}"))
    layout = _layout(record.level, tuple(models), shapes)
    arranged = array("d", [values[source] for source in layout.sources])
    return Measurements(replace(record, checks=[], variables={}), layout, arranged)


@lru_cache(maxsize=256)
def _layout(level: str, models: tuple[tuple[str | None, str], ...], shapes: tuple[_CheckShape, ...]) -> Layout:
    model_of = dict(models)
    positions: defaultdict[Metric, dict[str | None, int]] = defaultdict(dict)
    start = 0
    for check, device, outcome, *names in shapes:
        if not (check and isinstance(check, str) and isinstance(device, str | None) and outcome in get_args(Outcome)):
            raise ValueError
        if outcome != "skipped":
            for position, name in enumerate(names, start):
                positions[Metric(model_of.get(device, ""), check, name, level)][device] = position
        start += len(names)
    spans, sources = [], list[int]()
    for metric, by_device in positions.items():
        spans.append(Span(metric, tuple(by_device), len(sources)))
        sources += by_device.values()
    return _shared_layout(tuple(spans), tuple(sources))
