"""The fleet's findings: the hosts' own, grouped by cause, and those that only a comparison of hosts shows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pytest_accelsmoke.fleet.collect import Fleet, HostResult
from pytest_accelsmoke.fleet.measurements import node_model
from pytest_accelsmoke.fleet.outliers import Outlier, rate_unit
from pytest_accelsmoke.results import DRAIN_BLAMES, SEVERITY_ORDER, Finding
from pytest_accelsmoke.text import counted

HostFinding = tuple[str, Finding]


@dataclass
class Cause:
    """All findings with one code, severity and blame. The first stands for the rest."""

    cases: list[HostFinding] = field(default_factory=list)

    @property
    def finding(self) -> Finding:
        return self.cases[0][1]

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(host for host, _ in self.cases))


@dataclass
class Drift:
    """A component of which hosts of one kind have several versions. The commonest comes first."""

    accel: str
    component: str
    hosts_by_version: dict[str, list[str]]


def group_by_cause(findings: Iterable[HostFinding]) -> list[Cause]:
    """The most important first: by severity, then the node's own faults, then by the number of hosts."""
    causes: defaultdict[tuple[str, str, str], Cause] = defaultdict(Cause)
    for host, finding in findings:
        causes[finding.code, finding.severity, finding.blame].cases.append((host, finding))
    return sorted(
        causes.values(),
        key=lambda cause: (
            SEVERITY_ORDER[cause.finding.severity],
            cause.finding.blame not in DRAIN_BLAMES,
            -len(cause.hosts),
        ),
    )


def own_findings(results: Iterable[HostResult]) -> Iterator[HostFinding]:
    for result in results:
        for finding in result.record.findings:
            yield result.host, finding
        if not result.passed and not any(finding.severity == "fail" for finding in result.record.findings):
            message = f"the record names no cause: {result.record.summary or 'it has no summary either'}"
            yield result.host, Finding("no-cause", "fail", "unknown", message, "Check the host again.", "retry")


def slow_devices(outliers: Iterable[Outlier]) -> Iterator[HostFinding]:
    fix = "Check it again while it is idle. If it stays slow, look at its cooling, power limit and link."
    for outlier in outliers:
        metric = outlier.metric
        message = (
            f"{outlier.shortfall:.0%} slower than its peers: {metric.check} {metric.name} is {outlier.value:.4g} "
            f"{rate_unit(metric.name)}, and the median of {metric.model} is {outlier.median:.4g}"
        )
        yield outlier.host, Finding("slow-outlier", "warn", "unknown", message, fix, "inspect", outlier.device)


def find_drift(results: Iterable[HostResult]) -> list[Drift]:
    components: defaultdict[tuple[str, str], defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        for component, version in result.record.stack.items():
            components[result.record.accel, component][version].append(result.host)
    return [
        Drift(accel, component, dict(sorted(versions.items(), key=lambda entry: -len(entry[1]))))
        for (accel, component), versions in sorted(components.items())
        if len(versions) > 1
    ]


def drifted_hosts(drifts: Iterable[Drift]) -> Iterator[HostFinding]:
    fix = "Install the same versions on all hosts that share jobs."
    for drift in drifts:
        (usual, peers), *others = drift.hosts_by_version.items()
        for version, hosts in others:
            message = (
                f"{drift.component} differs from its peers: {version}, but {usual} on {counted(len(peers), 'host')}"
            )
            finding = Finding("version-drift", "warn", "environment", message, fix, "configure")
            yield from ((host, finding) for host in hosts)


def hosts_with_fewer_devices(results: Iterable[HostResult]) -> Iterator[HostFinding]:
    fix = "Look for a device that has left the bus. Set expect= or --accel-expect, and the check itself will fail."
    by_model: defaultdict[tuple[str, str], list[HostResult]] = defaultdict(list)
    for result in results:
        if result.record.devices:
            by_model[result.record.accel, node_model(result.record)].append(result)
    for (accel, model), peers in by_model.items():
        counts = Counter(len(peer.record.devices) for peer in peers)
        _, usual = max((hosts, count) for count, hosts in counts.items())
        for peer in peers:
            if (count := len(peer.record.devices)) < usual:
                message = f"fewer devices than its peers: {count}, where hosts with {model or accel} have {usual}"
                yield peer.host, Finding("fewer-devices", "warn", "unknown", message, fix, "inspect")


def superseded_records(fleet: Fleet) -> Iterator[HostFinding]:
    fix = "For many nights, use `accelsmoke history`. If these are different machines, name each with --accel-host."
    for result in fleet.superseded:
        message = f"another record of this host counts instead: {result.file} said {result.record.verdict}"
        yield result.host, Finding("superseded-record", "note", "data", message, fix, "none")
