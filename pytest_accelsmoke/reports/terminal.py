"""The summary of one record: a grid of checks by device, the findings with their fixes, and the verdict line."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import Protocol

from pytest_accelsmoke.metrics import judged_rates, metric_of
from pytest_accelsmoke.results import CheckResult, Device, Finding, Record
from pytest_accelsmoke.text import one_line
from pytest_accelsmoke.verdict import device_label

_MOST_COLUMNS, _MOST_FINDINGS, _MOST_OMISSIONS = 16, 10, 6
_MOST_NAMES = 4
_VERDICT_COLOURS = {"ready": "green", "degraded": "yellow", "inconclusive": "yellow", "not_ready": "red"}
_SEVERITY_COLOURS = {"fail": "red", "warn": "yellow", "note": "cyan"}
_ANSI_CODES = {"bold": 1, "red": 31, "green": 32, "yellow": 33, "cyan": 36}


class Painter(Protocol):
    """pytest's TerminalWriter, which leaves text plain unless it goes to a terminal."""

    def markup(self, text: str, **markup: bool) -> str: ...


class TerminalPainter:
    """The same, for a command that does not load pytest."""

    def markup(self, text: str, **markup: bool) -> str:
        is_plain = not sys.stdout.isatty() or os.environ.get("TERM") == "dumb"
        if os.environ.get("NO_COLOR") or (is_plain and not os.environ.get("FORCE_COLOR")):
            return text
        return "".join(f"\x1b[{_ANSI_CODES[name]}m" for name in markup) + f"{text}\x1b[0m"


class ProgressLine:
    """Shows text after a terminal's cursor and moves back, so that others write on as if it were not there."""

    def __init__(self) -> None:
        self._shown = ""

    def show(self, text: str) -> None:
        if text != self._shown and sys.stdout.isatty():
            self._shown = text
            # Save the cursor, erase, write with wrapping off, and restore.
            sys.stdout.write(f"\x1b7\x1b[K\x1b[?7l {text}\x1b[?7h\x1b8")
            sys.stdout.flush()


def summary_lines(
    record: Record, painter: Painter, with_grid: bool = True, everything: bool = False, group_line: str | None = None
) -> Iterator[str]:
    if with_grid:
        yield from _grid(record, painter)
    yield from _omissions(record, everything)
    yield from _findings(record, painter, everything)
    yield from filter(None, [group_line])
    yield painter.markup(record.summary, bold=True, **{_VERDICT_COLOURS[record.verdict]: True})


def _grid(record: Record, painter: Painter) -> Iterator[str]:
    rows: dict[str, dict[str | None, CheckResult]] = {}
    for check in record.checks:
        if check.device is not None:
            rows.setdefault(check.id, {})[check.device] = check
    if rows:
        yield from _device_rows(record, rows, painter)
    cells = [f"{one_line(check.id, 60)} {_cell(check, 0, painter)}" for check in record.checks if check.device is None]
    for start in range(0, len(cells), 4):
        yield ("node: " if start == 0 else "      ") + ", ".join(cells[start : start + 4])


def _device_rows(record: Record, rows: dict[str, dict[str | None, CheckResult]], painter: Painter) -> Iterator[str]:
    shown = sorted(record.devices, key=lambda device: device.verdict == "ready")[:_MOST_COLUMNS]
    shown.sort(key=lambda device: device.index)
    headings = [device.id if len(shown) <= _MOST_COLUMNS // 2 else str(device.index) for device in shown]
    width = max(5, *map(len, headings)) + 1
    labels = {name: _row_label(name, row.values()) for name, row in rows.items()}
    label_width = max(map(len, labels.values()))
    hidden = len(record.devices) - len(shown)
    yield (
        " " * label_width
        + "".join(text.rjust(width + 1) for text in headings)
        + (f"  and {hidden} more" * bool(hidden))
    )
    for name, row in rows.items():
        yield " ".join(
            [labels[name].ljust(label_width), *(_cell(row.get(device.id), width, painter) for device in shown)]
        )


def _row_label(name: str, checks: Iterable[CheckResult]) -> str:
    unit = next((metric_of(metric).unit for check in checks for metric in judged_rates(check.metrics)), None)
    return f"{one_line(name, 50)}, {unit}" if unit else one_line(name, 50)


def _cell(check: CheckResult | None, width: int, painter: Painter) -> str:
    if check is None or check.outcome == "skipped":
        return "-".rjust(width)
    if check.outcome == "failed":
        return painter.markup("FAIL".rjust(width), red=True, bold=True)
    rate = next(iter(judged_rates(check.metrics).values()), None)
    text = "ok" if rate is None else f"{rate:.0f}" if rate >= 100 else f"{rate:.1f}" if rate >= 1 else f"{rate:.3f}"
    return painter.markup(text.rjust(width), green=True)


def _omissions(record: Record, everything: bool) -> Iterator[str]:
    by_reason: dict[str, dict[str, None]] = {}
    for check in record.checks:
        if check.outcome == "skipped":
            reason = check.detail or "skipped"
            by_reason.setdefault(reason if reason.startswith("not run") else f"skipped: {reason}", {})[check.id] = None
    lines = [f"{reason} ({_some(list(names), everything)})" for reason, names in by_reason.items()]
    lines += [f"not checked: {text}" for text in record.not_checked]
    shown = lines if everything else lines[:_MOST_OMISSIONS]
    yield from (one_line(line, 200) for line in shown)
    if len(shown) < len(lines):
        yield f"and {len(lines) - len(shown)} more that were not checked; -v lists them"


def _findings(record: Record, painter: Painter, everything: bool) -> Iterator[str]:
    alike: dict[tuple[str, ...], list[Finding]] = {}
    for finding in record.findings:
        # Findings of the node that share a code are different facts; those of devices are one fault, shared.
        key = finding.code, finding.severity, finding.blame, finding.headline if finding.device else finding.message
        alike.setdefault(key, []).append(finding)
    shown = list(alike.values())[: None if everything else _MOST_FINDINGS]
    for findings in shown:
        first = findings[0]
        where = _where({finding.device for finding in findings}, record.devices, everything)
        label = painter.markup(first.severity.upper(), bold=True, **{_SEVERITY_COLOURS[first.severity]: True})
        # A figure or a command that is one device's must not pass for that of all.
        message, fix = first.message, f"fix: {first.fix}"
        if any(other.message != first.message for other in findings):
            message = f"{first.headline}: each differently; on {first.device}, {first.message.partition(': ')[2]}"
        if any(other.fix != first.fix for other in findings):
            fix = f"fix for {first.device}: {first.fix}"
        evidence = f", evidence {first.evidence}" if first.evidence else ""
        yield f"{label} {where}{one_line(message, 700)} [{first.code}, blame {first.blame}{evidence}]"
        if first.fix:
            yield f"     {one_line(fix)}"
    if len(shown) < len(alike):
        yield f"and {len(alike) - len(shown)} more findings; -v and --accel-json list them"


def _where(ids: set[str | None], devices: list[Device], everything: bool) -> str:
    affected = [device for device in devices if device.id in ids]
    if len(affected) == 1 and affected[0].pci:
        return f"{device_label(affected[0])} at {affected[0].pci} "
    if len(affected) == len(devices) > 2:
        return f"on all {len(devices)} devices, "
    return f"{_some([device_label(device) for device in affected], everything)} " if affected else ""


def _some(names: list[str], everything: bool) -> str:
    if everything or len(names) <= _MOST_NAMES:
        return ", ".join(names)
    return f"{', '.join(names[: _MOST_NAMES - 1])} and {len(names) - _MOST_NAMES + 1} more"
