"""Which rates are too low: beside the device's siblings, its own specification, and a known-good node."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_accelsmoke.host.readings import DeviceFacts
from pytest_accelsmoke.results import Device, Finding, Record

# The share of the expected rate below which a reading is slow. Healthy GPUs of one model differ by up to 10%.
_COMPUTE_SHARE = 0.8
# A link's rate also depends on the socket and the switch that it hangs on, and the host's on its other work.
_LINK_SHARE, _HOST_SHARE = 0.6, 0.6
# Healthy: about 85% of the memory's peak, and 70% of the link's.
_MEMORY_PEAK_SHARE, _LINK_PEAK_SHARE = 0.5, 0.3

_OWN_LINK = "its link"
_COMPUTE_METRICS = ("tflops", "memory_gbps")
_HOST_LINK_METRICS = ("to_device_gbps", "to_host_gbps")
_JUDGED_METRICS = (*_COMPUTE_METRICS, *_HOST_LINK_METRICS, "fastest_gbps", "bus_gbps")


@dataclass(frozen=True)
class Subject:
    """A device with the metrics of one check."""

    device: Device
    metrics: Mapping[str, float]
    facts: DeviceFacts
    is_host: bool = False

    @property
    def is_shared(self) -> bool:
        return self.is_host or self.facts.is_slice


@dataclass(frozen=True)
class Shortfall:
    device: str
    metric: str
    rate: float
    expected: float
    source: str

    @property
    def is_certain(self) -> bool:
        """A GPU knows its own link, but not the narrower one that may lie between its switch and the processor."""
        return self.source != _OWN_LINK

    def finding(self, check: str) -> Finding:
        unit = "TFLOP/s" if self.metric == "tflops" else "GB/s"
        again = " after measuring again" if self.is_certain else ""
        message = (
            f"{check} is slow: {self.metric} is {self.rate:.3g} {unit}{again}, "
            f"{self.rate / self.expected:.0%} of the {self.expected:.3g} of {self.source}"
        )
        if self.metric in _COMPUTE_METRICS:
            fix = "Check the device's cooling, power limit and clocks."
        else:
            fix = "Check the link's width and generation, and reseat the card or its cable."
        return Finding("slow", "warn" if self.is_certain else "note", "hardware", message, fix, "inspect", self.device)


def shortfalls(check: str, subjects: Sequence[Subject], baseline: Record | None) -> list[Shortfall]:
    """The worst shortfall of each device that has one."""
    found = []
    for subject in subjects:
        short = [
            Shortfall(subject.device.id, metric, rate, expected, source)
            for metric, rate in subject.metrics.items()
            if metric in _JUDGED_METRICS
            for expected, share, source in _expectations(check, metric, subject, subjects, baseline)
            if rate < share * expected
        ]
        if short:
            found.append(min(short, key=lambda one: (not one.is_certain, one.rate / one.expected)))
    return found


def baseline_rate(baseline: Record, check: str, metric: str, model: str | None) -> float | None:
    """The median over the baseline's devices of this model (None: the node as a whole)."""
    devices = {None} if model is None else {device.id for device in baseline.devices if device.name == model}
    rates = [
        c.metrics[metric] for c in baseline.checks if c.id == check and c.device in devices and metric in c.metrics
    ]
    return statistics.median(rates) if rates else None


def _expectations(
    check: str, metric: str, subject: Subject, subjects: Sequence[Subject], baseline: Record | None
) -> Iterator[tuple[float, float, str]]:
    share = _HOST_SHARE if subject.is_host else _COMPUTE_SHARE if metric in _COMPUTE_METRICS else _LINK_SHARE
    # A group of another size has another bus bandwidth.
    is_comparable = baseline is not None and (metric != "bus_gbps" or len(baseline.devices) == len(subjects))
    if baseline and is_comparable and (rate := baseline_rate(baseline, check, metric, subject.device.name)):
        yield rate, share, "the baseline"
    if subject.is_shared:
        return
    siblings = [
        other.metrics[metric]
        for other in subjects
        if other is not subject and other.device.name == subject.device.name and metric in other.metrics
    ]
    # Bridges join only some cards, and slots differ in width; the link's own peak is the measure for those.
    is_by_layout = metric == "fastest_gbps" or (metric in _HOST_LINK_METRICS and _slots_differ(subjects))
    if siblings and not is_by_layout:
        yield statistics.median(siblings), share, "its siblings"
    if metric == "memory_gbps" and subject.facts.memory_peak_gbps:
        yield subject.facts.memory_peak_gbps, _MEMORY_PEAK_SHARE, "its bus width and clock"
    if metric in _HOST_LINK_METRICS and subject.facts.link_peak_gbps:
        yield subject.facts.link_peak_gbps, _LINK_PEAK_SHARE, _OWN_LINK


def _slots_differ(subjects: Sequence[Subject]) -> bool:
    return len({subject.facts.link_peak_gbps for subject in subjects}) > 1
