"""A finding of the history, with what a page needs to plot it."""

from dataclasses import dataclass, field
from datetime import datetime, timezone

from pytest_accelsmoke.fleet.history.tracks import Track
from pytest_accelsmoke.results import Finding

_LATEST_TIME = 253402300799  # The end of the year 9999.


@dataclass
class Series:
    """Values over time. Without a unit they are outcomes: 1 for a failure, 0 for a pass."""

    title: str
    times: list[float]
    values: list[float]
    unit: str | None = None


@dataclass
class HistoryFinding:
    finding: Finding
    # None for a finding about a group of hosts, or about the records themselves.
    track: Track | None = None
    series: Series | None = None
    # Orders findings of one code: the number of failures, or the share of a rate that was lost.
    weight: float = 0.0
    hosts: list[str] = field(default_factory=list)


def date_text(time: float) -> str:
    return datetime.fromtimestamp(min(max(time, 0), _LATEST_TIME), timezone.utc).date().isoformat()
