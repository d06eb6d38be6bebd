"""Decides a record's verdict, and writes the record where the user asked for it."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import write_atomically
from pytest_accelsmoke.record_file import record_json
from pytest_accelsmoke.reports.prometheus import prometheus_text
from pytest_accelsmoke.results import Finding, Record
from pytest_accelsmoke.settings import Settings
from pytest_accelsmoke.text import one_line
from pytest_accelsmoke.verdict import decide, verdict_line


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
    if settings.json is not None and (settings.json.is_file() or not settings.json.exists()):
        write_atomically(settings.json, record_json(record))
    for path in filter(None, (settings.json, settings.prometheus)):
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")


def publish(record: Record, settings: Settings) -> bool:
    """Whether every file was written. A failure must not cost the verdict line too."""
    outputs: list[tuple[Path | None, Callable[[Record], str]]] = [
        (settings.json, record_json),
        (settings.prometheus, prometheus_text),
    ]
    all_written = True
    for path, render in outputs:
        try:
            if path is not None:
                write_atomically(path, render(record))
        except InputError as error:
            print(f"ERROR: {one_line(str(error))}", file=sys.stderr)
            all_written = False
    return all_written
