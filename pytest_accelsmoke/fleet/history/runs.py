"""One run of the check, reduced to what a history needs."""

from array import array
from functools import lru_cache
from typing import NamedTuple

from pytest_accelsmoke.fleet.measurements import Layout, Measurements, Metric
from pytest_accelsmoke.fleet.outliers import rate_unit
from pytest_accelsmoke.metrics import metric_of
from pytest_accelsmoke.record_file import start_time
from pytest_accelsmoke.results import DRAIN_BLAMES, Finding, Verdict

DAY = 86400


class DeviceIdentity(NamedTuple):
    id: str
    uuid: str | None
    serial: str | None
    pci: str | None


class Column(NamedTuple):
    """A metric, and the devices for which a run has a value of it. None is the node as a whole."""

    metric: Metric
    devices: tuple[str | None, ...]


class Run(NamedTuple):
    host: str
    time: float
    verdict: Verdict
    devices: tuple[DeviceIdentity, ...]
    # The failures that may be the node's own. Those of the environment, of data or of a busy device are not.
    failures: tuple[Finding, ...]
    columns: tuple[Column, ...]
    # 32-bit floats, in the order of `columns`.
    values: bytes


def reduce_record(content: Measurements, file_time: float) -> Run:
    """Return the run of a record. One that has no start time is dated by its file."""
    record = content.record
    failures = [
        finding
        for finding in record.findings
        if record.verdict == "not_ready" and finding.severity == "fail" and finding.blame in (*DRAIN_BLAMES, "unknown")
    ]
    # A rate that was measured beside another process says nothing of the device.
    columns, parts = _followed(content.layout, not any(finding.blame == "busy" for finding in record.findings))
    values = array("f", content.values)
    return Run(
        host=record.host,
        time=start_time(record) or file_time,
        verdict=record.verdict,
        devices=tuple(DeviceIdentity(each.id, each.uuid, each.serial, each.pci) for each in record.devices),
        failures=tuple(failures),
        columns=columns,
        values=b"".join([values[part] for part in parts]),
    )


def is_error_counter(name: str) -> bool:
    return metric_of(name).kind == "counter"


@lru_cache(maxsize=256)
def _followed(layout: Layout, with_rates: bool) -> tuple[tuple[Column, ...], list[slice]]:
    """Return the layout's rates and error counters, and where their values are."""
    columns, parts = [], []
    for span in layout.spans:
        if is_error_counter(span.metric.name):
            # A counter reads the same at every level.
            columns.append(Column(Metric("", "", span.metric.name, ""), span.devices))
        elif with_rates and rate_unit(span.metric.name):
            columns.append(Column(span.metric, span.devices))
        else:
            continue
        parts.append(slice(span.start, span.stop))
    return tuple(columns), parts
