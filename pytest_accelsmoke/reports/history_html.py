"""The history as one page with plots. It has no script, and needs no network."""

from html import escape
from string import Template

from pytest_accelsmoke.fleet.history.findings import HistoryFinding, Series, date_text
from pytest_accelsmoke.fleet.history.summary import History
from pytest_accelsmoke.fleet.hosts import is_host_name
from pytest_accelsmoke.nodeset import fold
from pytest_accelsmoke.reports.fleet_html import page_asset
from pytest_accelsmoke.reports.history_text import device_text, headline, other_findings
from pytest_accelsmoke.text import counted

MAX_PLOTTED_NODES = 200

_WIDTH, _LEFT, _TOP, _BASE = 420, 40, 16, 76


def history_html(history: History) -> str:
    runs, to_pull = history.archive.runs, history.to_pull
    period = runs[0].time, runs[-1].time
    nodes = [
        f'<section class="node"><h2>{rank}. {escape(host)}</h2>'
        + "".join(_finding(found, period if rank <= MAX_PLOTTED_NODES else None) for found in findings)
        + "</section>"
        for rank, (host, findings) in enumerate(to_pull.items(), 1)
    ]
    others = "".join(_finding(found, period, fold(found.hosts)) for found in other_findings(history))
    node_set = f"<code>{escape(fold(filter(is_host_name, to_pull)))}</code>"
    return Template(page_asset("history.html")).substitute(
        title=escape(headline(history)),
        style=page_asset("report.css"),
        heading=f"History: {counted(len(to_pull), 'node')} to pull",
        about=f"{counted(len(runs), 'run')} of {counted(history.hosts, 'host')}, "
        f"from {date_text(period[0])} to {date_text(period[1])}",
        pull=f'<div class="command">{node_set}</div>' if to_pull else "<p>No device keeps failing or is declining.</p>",
        others=others and f'<section id="others"><h2>Patterns and notes</h2>{others}</section>',
        nodes="".join(nodes),
    )


def _finding(found: HistoryFinding, period: tuple[float, float] | None, hosts: str = "") -> str:
    finding = found.finding
    plot = _plot(found.series, period) if found.series and period else ""
    return (
        f'<div class="trend"><div><p><span class="badge {finding.severity}">{finding.severity.upper()}</span>'
        f"<b>{finding.code}</b> {escape(hosts)} {escape(device_text(found))}</p><p>{escape(finding.message)}</p>"
        f'<p class="quiet">Fix: {escape(finding.fix)}</p></div>{plot}</div>'
    )


def _plot(series: Series, period: tuple[float, float]) -> str:
    """All plots share the time axis, so that faults which began together line up."""
    start, end = period
    places = [_LEFT + round((time - start) / (end - start or 1) * (_WIDTH - _LEFT - 4)) for time in series.times]
    labels = [
        _label(_LEFT, 10, "start", f"{series.title}, {series.unit}" if series.unit else series.title),
        _label(_LEFT, _BASE + 14, "start", date_text(start)),
        _label(_WIDTH, _BASE + 14, "end", date_text(end)),
    ]
    marks = _line(places, series.values) if series.unit else _ticks(places, series.values)
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_BASE + 18}" role="img" aria-label="{escape(series.title)} over time">'
        f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{_BASE}" y2="{_BASE}"/>{marks}{"".join(labels)}</svg>'
    )


def _line(places: list[int], values: list[float]) -> str:
    low, high = min(values), max(values)
    heights = [round(_BASE - 3 - (value - low) / (high - low or 1) * (_BASE - _TOP - 6)) for value in values]
    points = " ".join(dict.fromkeys(f"{x},{y}" for x, y in zip(places, heights, strict=True)))
    scale = _label(_LEFT - 4, _TOP + 7, "end", f"{high:.4g}") + _label(_LEFT - 4, _BASE, "end", f"{low:.4g}")
    return f'<polyline points="{points}"/>{scale}'


def _ticks(places: list[int], failures: list[float]) -> str:
    """A short tick for a pass, and a tall one for a failure."""
    ticks = []
    for failed, x in sorted(set(zip(failures, places, strict=True))):
        kind, top = ("failed", _TOP + 3) if failed else ("passed", _BASE - 10)
        ticks.append(f'<rect class="{kind}" x="{x}" y="{top}" width="3" height="{_BASE - top}"/>')
    return "".join(ticks) + _label(_LEFT - 4, _TOP + 10, "end", "failed") + _label(_LEFT - 4, _BASE, "end", "passed")


def _label(x: int, y: int, anchor: str, text: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
