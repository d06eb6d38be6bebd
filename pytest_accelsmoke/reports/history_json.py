"""The history as one JSON object."""

from typing import Any

from pytest_accelsmoke.fleet.history.findings import HistoryFinding, date_text
from pytest_accelsmoke.fleet.history.summary import History
from pytest_accelsmoke.fleet.hosts import is_host_name
from pytest_accelsmoke.nodeset import fold


def history_json(history: History) -> dict[str, Any]:
    archive, to_pull = history.archive, history.to_pull
    return {
        "findings": [_finding(found) for found in history.findings],
        "nodes": [
            {"rank": rank, "host": host, "codes": list(dict.fromkeys(found.finding.code for found in findings))}
            for rank, (host, findings) in enumerate(to_pull.items(), 1)
        ],
        "pull": fold(filter(is_host_name, to_pull)),
        "hosts": history.hosts,
        "devices": history.devices,
        "runs": len(archive.runs),
        "first": date_text(archive.runs[0].time),
        "last": date_text(archive.runs[-1].time),
        "drills": archive.drills,
        "newly_read": archive.newly_read,
        "unreadable": archive.unreadable,
    }


def _finding(found: HistoryFinding) -> dict[str, Any]:
    device = found.track and found.track.device
    return {
        **vars(found.finding),
        "host": found.track and found.track.host,
        "hosts": found.hosts,
        **{name: getattr(device, name, None) for name in ("uuid", "serial", "pci")},
    }
