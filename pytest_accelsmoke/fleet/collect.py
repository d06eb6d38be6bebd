"""Reads a fleet's result files, keeping of each record only what the report needs."""

import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.fleet.measurements import Layout, read_all
from pytest_accelsmoke.fleet.placeholder import placeholder_record
from pytest_accelsmoke.nodeset import natural_order
from pytest_accelsmoke.record_file import start_time
from pytest_accelsmoke.results import VERDICT_WORDS, Record

PASSING = ("ready", "degraded")
GROUP_WORDS: dict[str, str] = {
    "not_ready": "NOT READY",
    "inconclusive": "INCONCLUSIVE",
    "busy": "busy",
    "partial": "partial",
    "degraded": "DEGRADED",
    "ready": "READY",
}
_NOTHING_MEASURED = Layout((), ())


@dataclass
class HostResult:
    """A record without its checks, which are most of its size, and with what they measured."""

    record: Record
    file: Path | None = None
    layout: Layout = _NOTHING_MEASURED
    values: "array[float]" = field(default_factory=lambda: array("d"))
    # False for an unreadable file, whose name may be anything.
    is_host: bool = True

    @property
    def host(self) -> str:
        return self.record.host

    @property
    def passed(self) -> bool:
        return self.record.verdict in PASSING

    @property
    def group(self) -> str:
        """Under which of GROUP_WORDS it is counted."""
        if self.record.verdict == "inconclusive" and any(found.blame == "busy" for found in self.record.findings):
            return "busy"
        return "partial" if self.passed and self.record.partial else self.record.verdict


@dataclass
class Fleet:
    hosts: list[HostResult] = field(default_factory=list)
    drills: list[HostResult] = field(default_factory=list)
    # Older records of hosts that have a newer one.
    superseded: list[HostResult] = field(default_factory=list)
    # What lay in the folders but is not a *.json file.
    skipped: list[Path] = field(default_factory=list)


def collect(paths: Iterable[Path], expected: Iterable[str] = (), max_age: float | None = None) -> Fleet:
    """One result for each host that has a file under `paths` or is `expected`."""
    fleet = Fleet()
    by_host: defaultdict[str, list[HostResult]] = defaultdict(list)
    unreadable = []
    files = _result_files(paths, fleet.skipped)
    for file, content in zip(files, read_all(files), strict=True):
        if isinstance(content, InputError):
            record = placeholder_record(file.stem, "unreadable-record", f"unreadable result file: {content}")
            unreadable.append(HostResult(record, file, is_host=False))
        else:
            result = HostResult(content.record, file, content.layout, content.values)
            (fleet.drills if result.record.drill else by_host[result.host.lower()]).append(result)
    for results in by_host.values():
        newest, *older = sorted(results, key=_newest_then_worst)
        fleet.hosts.append(newest if max_age is None else _unless_stale(newest, max_age))
        fleet.superseded += older
    taken = set(by_host)
    for result in unreadable:
        if result.host.lower() in taken:
            result.record.host = str(result.file)
        taken.add(result.host.lower())
    fleet.hosts += unreadable
    fleet.hosts += _missing(fleet, expected)
    for results in (fleet.hosts, fleet.drills):
        results.sort(key=lambda result: natural_order(result.host))
    return fleet


def _result_files(paths: Iterable[Path], skipped: list[Path]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        try:
            path.stat()
            if not path.is_dir():
                files.setdefault(path.resolve(), path)
                continue
            folder = path.resolve()
            # Hidden files are drafts that are still being written, or a file manager's.
            for entry in sorted(entry for entry in path.iterdir() if not entry.name.startswith(".")):
                if entry.suffix.lower() == ".json" and (entry.is_file() or not entry.exists()):
                    files.setdefault(folder / entry.name, entry)
                else:
                    skipped.append(entry)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
    return list(files.values())


def _newest_then_worst(result: HostResult) -> tuple[float, int]:
    return -(start_time(result.record) or 0), list(VERDICT_WORDS).index(result.record.verdict)


def _unless_stale(result: HostResult, max_age: float) -> HostResult:
    started = start_time(result.record)
    age = None if started is None else time.time() - started
    if age is None:
        seen = "has no start time"
    elif age > max_age:
        seen = f"is {_duration(age)} old, past the limit of {_duration(max_age)}"
    elif -age > max(max_age, 3600):
        seen = f"is dated {_duration(-age)} ahead, so a clock is wrong"
    else:
        return result
    message = f"stale record: {result.file} {seen}; it said {VERDICT_WORDS[result.record.verdict]}"
    record = replace(placeholder_record(result.host, "stale-record", message), started=result.record.started)
    return HostResult(record, result.file)


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def _missing(fleet: Fleet, expected: Iterable[str]) -> list[HostResult]:
    """A name with no domain matches the same name in any domain, but one record stands for one host only."""
    names = {host: host.lower() for host in expected}
    domains = Counter(name.partition(".")[0] for name in set(names.values()) if "." in name)
    by_name = {result.host.lower(): result for result in fleet.hosts}
    by_short_name = {name.partition(".")[0]: result for name, result in by_name.items()}
    drilled = {result.host.lower() for result in fleet.drills}
    missing = []
    for host, name in names.items():
        short_name = name.partition(".")[0]
        without_domain = by_name.get(short_name) if domains[short_name] == 1 else None
        if result := by_name.get(name) or by_short_name.get(name) or without_domain:
            result.is_host = True
        else:
            seen = "it has only a drill's" if name in drilled else "the host is expected, but no file names it"
            missing.append(HostResult(placeholder_record(host, "missing-record", f"no record: {seen}")))
    return missing
