"""The fleet report as data. The terminal, the JSON and the page are views of it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from pytest_accelsmoke.fleet.causes import (
    Cause,
    Drift,
    drifted_hosts,
    find_drift,
    group_by_cause,
    hosts_with_fewer_devices,
    own_findings,
    slow_devices,
    superseded_records,
)
from pytest_accelsmoke.fleet.changes import Change, Snapshot, changes_between
from pytest_accelsmoke.fleet.collect import GROUP_WORDS, Fleet, HostResult
from pytest_accelsmoke.fleet.drain import drain_causes
from pytest_accelsmoke.fleet.hosts import is_host_name
from pytest_accelsmoke.fleet.outliers import Distribution, Outlier, distributions
from pytest_accelsmoke.nodeset import fold
from pytest_accelsmoke.results import VERDICT_WORDS, Finding, Verdict

EXIT_STATUS: dict[Verdict, int] = {"ready": 0, "degraded": 0, "not_ready": 1, "inconclusive": 2}


@dataclass
class Summary:
    fleet: Fleet
    # Each host's own findings, then those from its peers.
    findings: dict[str, list[Finding]]
    causes: list[Cause]
    drift: list[Drift]
    distributions: list[Distribution]
    outliers: list[Outlier]
    # None if there was no previous run to compare with.
    changes: list[Change] | None = None

    @property
    def verdict(self) -> Verdict:
        return worst_verdict(self.fleet.hosts)

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(result.group for result in self.fleet.hosts)
        return {group: counts[group] for group in GROUP_WORDS}

    @cached_property
    def to_drain(self) -> list[HostResult]:
        return [result for result in self.fleet.hosts if drain_causes(result.record)]

    @property
    def drain(self) -> str:
        return _node_set(self.to_drain)

    @property
    def exclude(self) -> str:
        return _node_set(result for result in self.fleet.hosts if not result.passed)

    def snapshot(self) -> Snapshot:
        codes = {
            host: {finding.code for finding in findings if finding.severity != "note"}
            for host, findings in self.findings.items()
        }
        return Snapshot(self.fleet.hosts, codes, self.distributions)


def summarise(fleet: Fleet, previous: Fleet | None = None) -> Summary:
    spread = distributions(fleet.hosts)
    outliers = sorted(chain.from_iterable(each.outliers for each in spread), key=lambda outlier: -outlier.shortfall)
    drift = find_drift(fleet.hosts)
    found = [
        *own_findings(fleet.hosts),
        *hosts_with_fewer_devices(fleet.hosts),
        *slow_devices(outliers),
        *drifted_hosts(drift),
        *superseded_records(fleet),
    ]
    by_host: dict[str, list[Finding]] = {result.host.lower(): [] for result in fleet.hosts}
    for host, finding in found:
        by_host[host.lower()].append(finding)
    findings = {result.host: by_host[result.host.lower()] for result in fleet.hosts}
    summary = Summary(fleet, findings, group_by_cause(found), drift, spread, outliers)
    if previous is not None:
        summary.changes = changes_between(summarise(previous).snapshot(), summary.snapshot())
    return summary


def worst_verdict(results: Iterable[HostResult]) -> Verdict:
    """With no host at all, nothing is known to be ready."""
    verdicts = {result.record.verdict for result in results}
    return next((verdict for verdict in VERDICT_WORDS if verdict in verdicts), "inconclusive")


def _node_set(results: Iterable[HostResult]) -> str:
    """This gets pasted into a shell, and a record may hold any text as its host."""
    return fold(result.host for result in results if result.is_host and is_host_name(result.host))
