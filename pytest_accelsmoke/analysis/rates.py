"""Which rates are too low: beside the device's siblings, its own specification, and a known-good node."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_accelsmoke.analysis import floors
from pytest_accelsmoke.analysis.blame import blame_node
from pytest_accelsmoke.metrics import judged_rates, metric_of
from pytest_accelsmoke.results import Device, Finding, Record

if TYPE_CHECKING:
    from pytest_accelsmoke.host.readings import DeviceFacts

# The share of the expected rate below which a reading is slow. Healthy GPUs of one model differ by up to 10%.
_COMPUTE_SHARE = 0.8
# A link's rate also depends on the socket and the switch that it hangs on, and the host's on its other work.
_LINK_SHARE, _HOST_SHARE = 0.6, 0.6
# Healthy: about 85% of the memory's peak, and 70% of the link's.
_MEMORY_PEAK_SHARE, _LINK_PEAK_SHARE = 0.5, 0.3

_OWN_LINK, _FLOOR = "its link", "the floor for"


@dataclass(frozen=True)
class Subject:
    """A device, or with None the node as a whole, and its metrics of one check."""

    device: Device | None
    metrics: Mapping[str, float]
    facts: DeviceFacts
    is_host: bool = False
    multiprocessors: int | None = None

    @property
    def model(self) -> str | None:
        return self.device.name if self.device else None

    @property
    def known_model(self) -> str | None:
        """Its section in the table of floors."""
        return None if self.is_shared or self.model is None else floors.model_of(self.model, self.multiprocessors)

    @property
    def is_shared(self) -> bool:
        return self.is_host or self.facts.is_slice


@dataclass(frozen=True)
class Shortfall:
    device: str | None
    metric: str
    rate: float
    expected: float
    source: str
    has_faster_sibling: bool
    may_cross_sockets: bool = False

    @property
    def is_certain(self) -> bool:
        """A GPU knows its own link, but not the narrower one that may lie between its switch and the processor.

        Nor is a copy that may have crossed sockets a sign of a fault.
        """
        return self.source != _OWN_LINK and not self.may_cross_sockets

    def finding(self, check: str) -> Finding:
        unit, bound = metric_of(self.metric)[1:]
        again = " after measuring again" if self.is_certain else ""
        message = (
            f"{check} is slow: {self.metric} is {self.rate:.3g} {unit}{again}, "
            f"{self.rate / self.expected:.0%} of the {self.expected:.3g} of {self.source}"
        )
        if bound == "device":
            fix = "Check the device's cooling, power limit and clocks."
        elif self.may_cross_sockets:
            fix = "The copies may have crossed sockets. Run again with the cores of the device's own socket."
        else:
            fix = "Check the link's width and generation, and reseat the card or its cable."
        finding = Finding(
            "slow", "warn" if self.is_certain else "note", "unknown", message, fix, "inspect", self.device
        )
        # Software can make all devices slow, on every node.
        return blame_node(finding, "hardware", "contrast") if self.has_faster_sibling else finding


def shortfalls(check: str, subjects: Sequence[Subject], baseline: Record | None) -> list[Shortfall]:
    """The worst shortfall of each device that has one."""
    found = []
    for subject in subjects:
        device = subject.device.id if subject.device else None
        short = []
        for metric, rate in judged_rates(subject.metrics).items():
            fastest = max(_sibling_rates(metric, subject, subjects), default=0)
            for expected, share, source in _expectations(check, metric, subject, subjects, baseline):
                if rate < share * expected:
                    stands_out = rate < _share(metric, subject) * fastest and fastest >= share * expected
                    stands_out = stands_out and not source.startswith(_FLOOR)
                    is_far = subject.facts.may_be_far and metric_of(metric).bound == "host link"
                    short.append(Shortfall(device, metric, rate, expected, source, stands_out and not is_far, is_far))
        if short:
            found.append(
                min(short, key=lambda one: (not one.is_certain, not one.has_faster_sibling, one.rate / one.expected))
            )
    return found


def can_be_judged(check: str, subject: Subject, subjects: Sequence[Subject], baseline: Record | None) -> bool:
    """Whether each of the subject's rates has something to be compared with."""
    return all(any(_expectations(check, name, subject, subjects, baseline)) for name in judged_rates(subject.metrics))


def without_floors(subject: Subject) -> list[str]:
    """Return a line for the record if this is a whole accelerator of a model that the table of floors lacks."""
    if subject.is_shared or subject.model is None or subject.known_model:
        return []
    return [f"speed floors: {subject.model} has no floor, so devices that are all equally slow pass"]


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
    share = _share(metric, subject)
    # A group of another size has another bus bandwidth.
    is_comparable = baseline is not None and (metric != "bus_gbps" or len(baseline.devices) == len(subjects))
    if baseline and is_comparable and (rate := baseline_rate(baseline, check, metric, subject.model)):
        yield rate, share, "the baseline"
    if subject.is_shared:
        return
    if siblings := _sibling_rates(metric, subject, subjects):
        yield statistics.median(siblings), share, "its siblings"
    if metric == "memory_gbps" and subject.facts.memory_peak_gbps:
        yield subject.facts.memory_peak_gbps, _MEMORY_PEAK_SHARE, "its bus width and clock"
    if metric_of(metric).bound == "host link" and subject.facts.link_peak_gbps:
        yield subject.facts.link_peak_gbps, _LINK_PEAK_SHARE, _OWN_LINK
    alike = sum(other.model == subject.model for other in subjects)
    if subject.known_model and (floor := floors.floor_of(subject.known_model, check, metric, alike)):
        yield floor.rate, 1.0, f"{_FLOOR} the {floor.model}, of which a healthy one reaches up to {floor.figure:g}"


def _share(metric: str, subject: Subject) -> float:
    return _HOST_SHARE if subject.is_host else _COMPUTE_SHARE if metric_of(metric).bound == "device" else _LINK_SHARE


def _sibling_rates(metric: str, subject: Subject, subjects: Sequence[Subject]) -> list[float]:
    # Bridges join only some cards, and slots differ in width; the link's own peak is the measure for those.
    slots_differ = len({other.facts.link_peak_gbps for other in subjects}) > 1
    if metric == "fastest_gbps" or (metric_of(metric).bound == "host link" and slots_differ):
        return []
    siblings = (other for other in subjects if other is not subject and other.model == subject.model)
    return [other.metrics[metric] for other in siblings if metric in other.metrics]
