"""The history for a terminal or a mail. A long list is cut here; the JSON has it whole."""

from collections.abc import Iterator

from pytest_accelsmoke.fleet.history.findings import HistoryFinding, date_text
from pytest_accelsmoke.fleet.history.summary import History
from pytest_accelsmoke.fleet.hosts import is_host_name
from pytest_accelsmoke.nodeset import fold
from pytest_accelsmoke.text import counted, one_line

MAX_ENTRIES = 40


def history_text(history: History) -> str:
    to_pull, others = history.to_pull, other_findings(history)
    nodes = [
        "\n".join([f"  {rank}. {one_line(host)}", *(f"     {line}" for found in findings for line in _lines(found))])
        for rank, (host, findings) in enumerate(to_pull.items(), 1)
    ]
    sections = {
        "Nodes to pull, the worst first": _cut(nodes),
        "Other findings": _cut(["\n".join(f"  {line}" for line in _lines(found, True)) for found in others]),
        "For the scheduler": [f"  pull  {node_set}"] if (node_set := fold(filter(is_host_name, to_pull))) else [],
    }
    return "\n\n".join([*("\n".join([title, *lines]) for title, lines in sections.items() if lines), headline(history)])


def headline(history: History) -> str:
    runs = history.archive.runs
    return (
        f"accelsmoke: history of {counted(history.hosts, 'host')}  {counted(len(runs), 'run')} from "
        f"{date_text(runs[0].time)} to {date_text(runs[-1].time)}  {counted(len(history.to_pull), 'node')} to pull"
    )


def other_findings(history: History) -> list[HistoryFinding]:
    """Return the findings that are not listed under a node to pull."""
    return [found for found in history.findings if not found.track or found.finding.severity == "note"]


def device_text(found: HistoryFinding) -> str:
    device = found.track and found.track.device
    return (
        ", ".join(filter(None, [device.id, device.uuid, device.serial and f"serial {device.serial}"])) if device else ""
    )


def _lines(found: HistoryFinding, with_hosts: bool = False) -> Iterator[str]:
    finding = found.finding
    yield one_line(f"{finding.severity.upper()} {finding.code} {fold(found.hosts) * with_hosts} {device_text(found)}")
    yield f"     {one_line(finding.message, 300)}"
    yield f"     fix: {one_line(finding.fix)}"


def _cut(entries: list[str]) -> list[str]:
    hidden = len(entries) - MAX_ENTRIES
    return entries if hidden <= 0 else [*entries[:MAX_ENTRIES], f"  ... and {hidden} more"]
