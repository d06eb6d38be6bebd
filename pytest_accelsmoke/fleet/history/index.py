"""Finds the records under some folders, and keeps their runs in SQLite so that each file is read only once.

The index is a cache. The result is the same without it, and only the files that are named now count.
"""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pytest_accelsmoke import __version__
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.fleet.history.runs import Column, DeviceIdentity, Run, reduce_record
from pytest_accelsmoke.fleet.measurements import Metric, read_all
from pytest_accelsmoke.results import Finding

_APPLICATION_ID = b"ACSM"
_APPLICATION_ID_OFFSET = 68
# Part of each file's stamp, so that an upgrade reads the files again. The number counts changes of `Run`.
_FORMAT = f"{__version__}/1"
_FILES_PER_COMMIT = 2000
_SCHEMA = f"""
    PRAGMA application_id = {int.from_bytes(_APPLICATION_ID, "big")};
    CREATE TABLE IF NOT EXISTS lists (id INTEGER PRIMARY KEY, json TEXT UNIQUE);
    CREATE TABLE IF NOT EXISTS files (
        path BLOB PRIMARY KEY, stamp TEXT,
        host BLOB, time REAL, verdict TEXT, devices INTEGER, failures INTEGER, columns INTEGER, numbers BLOB
    );
"""

_Row = tuple[Any, ...]


@dataclass
class Archive:
    """What lay under the folders. The runs are in order of time, and leave out drills and copies."""

    runs: list[Run] = field(default_factory=list)
    drills: int = 0
    newly_read: int = 0
    unreadable: list[str] = field(default_factory=list)
    index_problem: str | None = None


def default_index() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111  It never raises.
    return Path(cache_home, "accelsmoke", "history.sqlite")


def load_archive(paths: list[Path], index: Path | None) -> Archive:
    """Read the records under `paths`, at any depth. An index that cannot be used costs time and nothing else."""
    roots = [os.path.realpath(path) for path in paths]
    stamps = dict(_walk(paths))
    problem = None
    if index is not None:
        try:
            _refuse_foreign_file(index)
            index.parent.mkdir(parents=True, exist_ok=True)
            return _load(index, roots, stamps)
        except (OSError, sqlite3.Error) as error:
            problem = f"the index {index} cannot be used: {error}"
    archive = _load(":memory:", roots, stamps)
    archive.index_problem = problem
    return archive


def _refuse_foreign_file(index: Path) -> None:
    if index.is_file() and index.stat().st_size:
        with index.open("rb") as file:
            if not file.read(_APPLICATION_ID_OFFSET + len(_APPLICATION_ID)).endswith(_APPLICATION_ID):
                raise OSError("it is damaged or is some other file, so it was left as it is")


def _walk(paths: Iterable[Path]) -> Iterator[tuple[bytes, str]]:
    """Yield the path of each record, and a stamp that changes with the file. Each folder is entered once."""
    seen = set()
    waiting = [os.fsencode(os.path.realpath(path)) for path in paths]
    try:
        while waiting:
            path = waiting.pop()
            if not os.path.isdir(path):  # noqa: PTH112
                yield path, _stamp(os.stat(path))  # noqa: PTH116
            elif path not in seen:
                seen.add(path)
                # Hidden files are drafts that are still being written, or a file manager's.
                for entry in [entry for entry in os.scandir(path) if not entry.name.startswith(b".")]:
                    if entry.is_dir():
                        waiting.append(os.path.realpath(entry.path))
                    elif entry.name.lower().endswith(b".json") and entry.is_file():
                        yield entry.path, _stamp(entry.stat())
    except OSError as error:
        raise InputError(f"cannot read {os.fsdecode(error.filename)}: {error.strerror}") from None


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_mtime_ns} {status.st_ctime_ns} {status.st_size} {_FORMAT}"


def _load(index: Path | str, roots: list[str], stamps: dict[bytes, str]) -> Archive:
    archive = Archive()
    with closing(sqlite3.connect(index, timeout=60)) as database:
        database.executescript(_SCHEMA)
        rows, gone = {}, []
        folders = tuple(os.fsencode(root.rstrip("/") + "/") for root in roots)
        for row in database.execute("SELECT * FROM files"):
            if stamps.get(row[0]) == row[1]:
                rows[row[0]] = row
            elif row[0].startswith(folders):
                gone.append(row[:1])
        with database:
            database.executemany("DELETE FROM files WHERE path = ?", gone)
        unread = {path: stamp for path, stamp in sorted(stamps.items()) if path not in rows}
        archive.newly_read = len(unread)
        all_rows = [*rows.values(), *_read_into(database, unread, archive.unreadable)]
        archive.drills = sum(row[2] is None for row in all_rows)
        # A set, since a record that was copied to a second folder is still one run.
        distinct = {row[2:] for row in all_rows if row[2] is not None}
        archive.runs = _runs(distinct, dict(database.execute("SELECT id, json FROM lists")))
    return archive


def _read_into(database: sqlite3.Connection, stamps: dict[bytes, str], unreadable: list[str]) -> list[_Row]:
    """Read these files and store their rows. An unusable file gets none, so that it is tried again."""

    def list_id(value: object) -> int:
        text = json.dumps(value, default=vars)
        database.execute("INSERT OR IGNORE INTO lists (json) VALUES (?)", (text,))
        return int(database.execute("SELECT id FROM lists WHERE json = ?", (text,)).fetchone()[0])

    shared_id = cache(list_id)
    rows: list[_Row] = []
    contents = read_all([Path(os.fsdecode(path)) for path in stamps])
    for (path, stamp), content in zip(stamps.items(), contents, strict=True):
        if isinstance(content, InputError):
            unreadable.append(str(content))
            continue
        row: _Row = (path, stamp, *[None] * 7)
        if not content.record.drill:
            run = reduce_record(content, int(stamp.partition(" ")[0]) / 1e9)
            lists = (
                shared_id(run.devices),
                (list_id if run.failures else shared_id)(run.failures),
                shared_id(run.columns),
            )
            row = (path, stamp, run.host.encode(errors="backslashreplace"), run.time, run.verdict, *lists, run.values)
        database.execute("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        rows.append(row)
        if len(rows) % _FILES_PER_COMMIT == 0:
            database.commit()
    database.commit()
    return rows


def _runs(rows: Iterable[_Row], lists: dict[int, str]) -> list[Run]:
    """Return the rows as runs, in order of time. Runs share each list that they have in common."""

    @cache
    def devices(number: int) -> tuple[DeviceIdentity, ...]:
        return tuple(DeviceIdentity(*fields) for fields in json.loads(lists[number]))

    @cache
    def failures(number: int) -> tuple[Finding, ...]:
        return tuple(Finding(**fields) for fields in json.loads(lists[number]))

    @cache
    def columns(number: int) -> tuple[Column, ...]:
        return tuple(Column(Metric(*metric), tuple(ids)) for metric, ids in json.loads(lists[number]))

    return [
        Run(host.decode(), time, verdict, devices(devices_id), failures(failures_id), columns(columns_id), values)
        for host, time, verdict, devices_id, failures_id, columns_id, values in sorted(
            rows, key=lambda row: (row[1], row[0], row[2], row[6])
        )
    ]
