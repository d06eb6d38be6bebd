"""The history as data: its findings, and the nodes to pull. The text, the JSON and the page are views of it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_accelsmoke.fleet.history.failures import failure_timelines, moved_devices, repeated_failures
from pytest_accelsmoke.fleet.history.findings import HistoryFinding
from pytest_accelsmoke.fleet.history.index import Archive
from pytest_accelsmoke.fleet.history.labels import Labels, find_clusters
from pytest_accelsmoke.fleet.history.tracks import follow
from pytest_accelsmoke.fleet.history.trends import find_trends
from pytest_accelsmoke.nodeset import natural_order
from pytest_accelsmoke.results import SEVERITY_ORDER, Finding
from pytest_accelsmoke.text import counted

_CODE_ORDER = {code: rank for rank, code in enumerate(("repeat-offender", "flapping", "device-moved", "fault-cluster"))}


@dataclass
class History:
    archive: Archive
    hosts: int
    devices: int
    # The most important first.
    findings: list[HistoryFinding]

    @property
    def to_pull(self) -> dict[str, list[HistoryFinding]]:
        """The findings of each node that has a failure or a warning, the worst node first."""
        by_host = defaultdict(list)
        for found in self.findings:
            if found.track and found.finding.severity != "note":
                by_host[found.track.host].append(found)
        return by_host


def summarise_history(archive: Archive, labels: Labels | None = None) -> History:
    stays, tracks = follow(archive.runs)
    timelines = failure_timelines(stays)
    trends = find_trends(stays, tracks)
    declining = {found.track for found in trends if found.track}
    findings = [*repeated_failures(timelines), *moved_devices(timelines, declining), *trends]
    hosts = sorted((track.host for track in tracks if track.device is None), key=natural_order)
    if labels:
        faulty = {run.host.lower() for outcomes in timelines.values() for run, failure in outcomes if failure}
        findings += find_clusters(labels, hosts, faulty | {track.host.lower() for track in declining})
    findings = [*map(_as_last_seen, findings), *_archive_notes(archive)]
    return History(archive, len(hosts), len(tracks) - len(hosts), sorted(findings, key=_importance))


def _as_last_seen(found: HistoryFinding) -> HistoryFinding:
    """Name the device as its present host does. One that was replaced is no reason to pull that host."""
    if found.track is None:
        return found
    finding = replace(found.finding, device=found.track.device and found.track.device.id)
    if found.track.is_replaced:
        message = f"{finding.message}; another device has since taken its slot"
        finding = replace(finding, severity="note", message=message, fix="Keep it out of the spares.", action="none")
    return replace(found, finding=finding, hosts=[found.track.host])


def _archive_notes(archive: Archive) -> Iterator[HistoryFinding]:
    if archive.unreadable:
        message = f"{counted(len(archive.unreadable), 'file')} could not be read: {archive.unreadable[0]}"
        fix = "Move files that are not whole records out of the results."
        yield HistoryFinding(Finding("unreadable-record", "note", "data", message, fix, "inspect"))
    if archive.index_problem:
        fix = "Delete the index, or name another with --index. Until then, every record is read each time."
        yield HistoryFinding(Finding("index-unusable", "note", "data", archive.index_problem, fix, "configure"))


def _importance(found: HistoryFinding) -> tuple[object, ...]:
    finding = found.finding
    rank = _CODE_ORDER.get(finding.code, len(_CODE_ORDER))
    return SEVERITY_ORDER[finding.severity], rank, finding.code, -found.weight, found.hosts[:1], finding.device or ""
