"""The fleet report for a terminal or a mail. Long lists are cut here; the JSON and the page have them whole."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pytest_accelsmoke.fleet.causes import Cause
from pytest_accelsmoke.fleet.collect import GROUP_WORDS
from pytest_accelsmoke.fleet.outliers import Distribution
from pytest_accelsmoke.fleet.summary import Summary
from pytest_accelsmoke.nodeset import fold
from pytest_accelsmoke.text import counted, one_line

MAX_CASES = 5
MAX_ROWS = 40
MAX_MESSAGE = 300


def fleet_text(summary: Summary) -> str:
    sections = {
        "Hosts": _table(_host_rows(summary)),
        "Findings": [line for cause in summary.causes for line in _cause_lines(cause)],
        "Versions that differ": _table(_drift_rows(summary)),
        "Since the previous run": _change_lines(summary),
        "Rates": _rate_lines([each for each in summary.distributions if each.unit]),
        "Other metrics": _other_metric_lines([each for each in summary.distributions if not each.unit]),
        "Drills, not counted": _cut(_table([[each.host, each.record.summary] for each in summary.fleet.drills])),
        "Not read, since only *.json files are": _cut([one_line(str(path)) for path in summary.fleet.skipped]),
        "For the scheduler": _table(
            [row for row in (["drain", summary.drain], ["exclude", summary.exclude]) if row[1]]
        ),
    }
    blocks = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
    return "\n\n".join([*blocks, headline(summary)])


def headline(summary: Summary) -> str:
    counts = [f"{count} {GROUP_WORDS[group]}" for group, count in summary.counts.items() if count]
    parts = [f"accelsmoke: fleet of {counted(len(summary.fleet.hosts), 'host')}", ", ".join(counts)]
    if summary.outliers:
        parts.append(counted(len(summary.outliers), "outlier"))
    if summary.fleet.drills:
        parts.append(counted(len(summary.fleet.drills), "drill"))
    return "  ".join(filter(None, parts))


def _host_rows(summary: Summary) -> list[list[str]]:
    return [
        [GROUP_WORDS[group], str(count), fold(each.host for each in summary.fleet.hosts if each.group == group)]
        for group, count in summary.counts.items()
        if count
    ]


def _cause_lines(cause: Cause) -> Iterator[str]:
    first, hosts = cause.finding, cause.hosts
    where = f"{counted(len(hosts), 'host')}: {one_line(fold(hosts))}"
    yield f"{first.severity.upper()} {one_line(first.code)} ({first.blame}) on {where}"
    hosts_by_case: defaultdict[str, list[str]] = defaultdict(list)
    for host, finding in cause.cases:
        hosts_by_case[f"{finding.device or ''} {finding.message}"].append(host)
    cases = [f"{one_line(fold(names), 60)}  {one_line(case, MAX_MESSAGE)}" for case, names in hosts_by_case.items()]
    yield from (f"     {line}" for line in _cut(cases, MAX_CASES))
    if first.fix:
        yield f"     fix: {one_line(first.fix, MAX_MESSAGE)}"


def _drift_rows(summary: Summary) -> list[list[str]]:
    return [
        [drift.accel, drift.component, version, fold(hosts)]
        for drift in summary.drift
        for version, hosts in drift.hosts_by_version.items()
    ]


def _change_lines(summary: Summary) -> list[str]:
    if summary.changes is None:
        return []
    rows = [[change.subject, f"{change.before} -> {change.after}", fold(change.hosts)] for change in summary.changes]
    return _cut(_table(rows)) or ["nothing changed"]


def _rate_lines(rates: list[Distribution]) -> list[str]:
    rows = [
        [
            rate.metric.model or "unknown model",
            f"{rate.metric.check} {rate.metric.name}",
            rate.metric.level,
            str(len(rate.sorted_values)),
            *(f"{value:.4g}" for value in (rate.sorted_values[0], rate.median, rate.sorted_values[-1])),
            rate.unit or "",
            "not judged" if rate.floor is None else str(len(rate.outliers)),
        ]
        for rate in rates
    ]
    header = ["model", "rate", "level", "values", "min", "median", "max", "unit", "outliers"]
    return _cut(_table([header, *rows])) if rows else []


def _other_metric_lines(metrics: list[Distribution]) -> list[str]:
    by_name: defaultdict[str, list[Distribution]] = defaultdict(list)
    for distribution in metrics:
        by_name[distribution.metric.name].append(distribution)
    rows = []
    for name, group in sorted(by_name.items()):
        low, high = min(each.sorted_values[0] for each in group), max(each.sorted_values[-1] for each in group)
        checks = ", ".join(sorted({each.metric.check for each in group}))
        rows.append([name, f"{low:.4g} to {high:.4g}", one_line(checks, 70)])
    return _cut(_table(rows))


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned columns. The last is never cut, since it may be a node set to paste."""
    cells = [[*(one_line(cell, 70) for cell in row[:-1]), one_line(row[-1])] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _cut(lines: list[str], limit: int = MAX_ROWS) -> list[str]:
    return lines if len(lines) <= limit + 1 else [*lines[:limit], f"... and {len(lines) - limit} more"]
