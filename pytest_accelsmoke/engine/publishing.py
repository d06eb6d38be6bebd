"""Decides a record's verdict, and writes the record where the user asked for it."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_accelsmoke.errors import USAGE_EXIT, InputError
from pytest_accelsmoke.files import write_atomically
from pytest_accelsmoke.record_file import record_json
from pytest_accelsmoke.results import Finding, Record
from pytest_accelsmoke.settings import Settings
from pytest_accelsmoke.text import one_line
from pytest_accelsmoke.verdict import decide, verdict_line


@dataclass(frozen=True)
class Conclusion:
    record: Record
    exit_code: int
    # Why a file that was asked for is missing.
    errors: list[str] = field(default_factory=list)
    # On node 0 of a group, the verdict on all of its nodes.
    group_line: str | None = None


def concluded(record: Record, settings: Settings, remarks: list[str], runtime: str | None) -> tuple[Record, int]:
    """The record with its verdict and summary, and the exit code."""
    decision = decide(record, settings.strict)
    expected = None if settings.devices else settings.expect
    record = replace(record, verdict=decision.verdict, findings=decision.findings, devices=decision.devices)
    return replace(record, summary=verdict_line(record, remarks, runtime, expected)), decision.exit_code


def publish_start(record: Record, settings: Settings) -> None:
    """So that a run which is killed cannot leave the last run's READY standing."""
    message = "the run has not finished: it is still going, or it was killed"
    unfinished = Finding("interrupted", "fail", "unknown", message, "Wait for it, or run it again.", "retry")
    record, _ = concluded(replace(record, findings=[unfinished]), settings, [], None)
    # A stream cannot be replaced later. Metrics are left as they are, or every run would make the alerts flap.
    if settings.json is not None and (os.path.isfile(settings.json) or not os.path.exists(settings.json)):  # noqa: PTH110, PTH113
        try:
            write_atomically(settings.json, record_json(record))
        except InputError:
            with contextlib.suppress(OSError):  # On a full disk the old record can still be removed.
                settings.json.unlink()
            raise
    for path in filter(None, (settings.json, settings.prometheus)):
        if os.path.isdir(path):  # noqa: PTH112
            raise InputError(f"cannot write {path}: it is a folder")


def publish(record: Record, exit_code: int, settings: Settings) -> Conclusion:
    """Write the files that were asked for. One that cannot be written turns exit 0 into exit 4."""
    outputs: list[tuple[Path | None, Callable[[Record], str]]] = [
        (settings.json, record_json),
        (settings.prometheus, _prometheus_text),
    ]
    errors = []
    for path, render in outputs:
        try:
            if path is not None:
                write_atomically(path, render(record))
        except InputError as error:
            errors.append(one_line(str(error)))
    return Conclusion(record, exit_code or (USAGE_EXIT if errors else 0), errors)


def _prometheus_text(record: Record) -> str:
    from pytest_accelsmoke.reports.prometheus import prometheus_text

    return prometheus_text(record)
