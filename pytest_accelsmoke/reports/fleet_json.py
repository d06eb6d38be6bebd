"""The fleet report as one JSON object."""

from typing import Any

from pytest_accelsmoke.fleet.causes import Cause, Drift
from pytest_accelsmoke.fleet.collect import HostResult
from pytest_accelsmoke.fleet.drain import cause_label, device_of, drain_causes, drain_commands
from pytest_accelsmoke.fleet.hosts import is_host_name
from pytest_accelsmoke.fleet.outliers import Distribution, Outlier
from pytest_accelsmoke.fleet.summary import Summary
from pytest_accelsmoke.nodeset import fold
from pytest_accelsmoke.results import Finding, Record

_Object = dict[str, Any]


def fleet_json(summary: Summary) -> _Object:
    fleet, changes = summary.fleet, summary.changes
    return {
        "verdict": summary.verdict,
        "counts": summary.counts,
        "drain": summary.drain,
        "exclude": summary.exclude,
        "to_drain": [_to_drain(result) for result in summary.to_drain],
        "findings": [_cause(cause) for cause in summary.causes],
        "outliers": [_outlier(outlier) for outlier in summary.outliers],
        "drift": [_drift(drift) for drift in summary.drift],
        "changes": None
        if changes is None
        else [{**vars(change), "node_set": fold(change.hosts)} for change in changes],
        "metrics": [_metric(distribution) for distribution in summary.distributions],
        "hosts": [_host(result, summary.findings[result.host]) for result in fleet.hosts],
        "drills": [_host(result, result.record.findings) for result in fleet.drills],
        "skipped": [str(path) for path in fleet.skipped],
    }


def _to_drain(result: HostResult) -> _Object:
    record, causes = result.record, drain_causes(result.record)
    # A record may hold any text as its host, and these get pasted into a shell.
    commands = drain_commands([record.host], cause_label(causes[0])) if is_host_name(record.host) else None
    return {"host": record.host, "causes": [_located(record, finding) for finding in causes], "commands": commands}


def _located(record: Record, finding: Finding) -> _Object:
    device = device_of(record, finding)
    return {**vars(finding), **{name: getattr(device, name, None) for name in ("uuid", "serial", "pci")}}


def _cause(cause: Cause) -> _Object:
    return {**vars(cause.finding), "hosts": cause.hosts, "node_set": fold(cause.hosts)}


def _drift(drift: Drift) -> _Object:
    node_sets = {version: fold(hosts) for version, hosts in drift.hosts_by_version.items()}
    return {"accel": drift.accel, "component": drift.component, "node_sets": node_sets}


def _outlier(outlier: Outlier) -> _Object:
    return {
        "host": outlier.host,
        "device": outlier.device,
        "check": outlier.metric.check,
        "metric": outlier.metric.name,
        "model": outlier.metric.model,
        "level": outlier.metric.level,
        "value": outlier.value,
        "median": outlier.median,
        "shortfall": round(outlier.shortfall, 4),
    }


def _metric(distribution: Distribution) -> _Object:
    metric, values = distribution.metric, distribution.sorted_values
    return {
        "model": metric.model,
        "check": metric.check,
        "metric": metric.name,
        "level": metric.level,
        "unit": distribution.unit,
        "count": len(values),
        "min": values[0],
        "median": distribution.median,
        "max": values[-1],
        "floor": distribution.floor,
    }


def _host(result: HostResult, findings: list[Finding]) -> _Object:
    record = result.record
    return {
        "host": record.host,
        "verdict": record.verdict,
        "group": result.group,
        "partial": record.partial,
        "summary": record.summary,
        "started": record.started,
        "devices": len(record.devices),
        "file": result.file and str(result.file),
        "findings": [vars(finding) for finding in findings],
    }
