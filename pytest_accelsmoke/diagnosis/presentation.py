"""An entry as text and as JSON, for `explain` and `run`."""

from dataclasses import asdict

from pytest_accelsmoke.diagnosis.entries import Entry
from pytest_accelsmoke.diagnosis.hangs.findings import ranks_text
from pytest_accelsmoke.text import counted, one_line

_LINE_CHARACTERS = 400


def as_json(entry: Entry) -> dict[str, object]:
    fields = asdict(entry)
    fields["frame"] = entry.frame._asdict() if entry.frame else None
    return {**fields.pop("finding"), **fields}


def place_text(entry: Entry) -> str:
    """Return "ranks 8-9 on gpu07", or as much of it as is known."""
    parts = [ranks_text(entry.ranks) if entry.ranks else "", ", ".join(entry.hosts)]
    return one_line(" on ".join(filter(None, parts)))


def entry_lines(entry: Entry, name_file: bool) -> list[str]:
    finding = entry.finding
    place = f"line {entry.line}" + (f" of {entry.file}" if name_file else "")
    fields = [
        *(("detail", detail) for detail in entry.details),
        ("where", place_text(entry)),
        ("code", one_line(str(entry.frame), _LINE_CHARACTERS) if entry.frame else ""),
        ("fix", finding.fix),
        ("why", entry.why),
        ("seen", f"{counted(entry.count, 'time')}, first on {place}" if entry.line else ""),
        ("source", entry.source or ""),
    ]
    head = f"{finding.severity.upper()} {one_line(finding.message)} [{finding.code}, {finding.blame}]"
    return [head, *(f"     {label}: {one_line(text)}" for label, text in fields if text)]
