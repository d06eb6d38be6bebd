"""Finds the devices that are slower than their peers."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import NormalDist
from typing import NamedTuple

from pytest_accelsmoke.fleet.collect import HostResult
from pytest_accelsmoke.fleet.measurements import Layout, Metric
from pytest_accelsmoke.metrics import metric_of

MIN_PEERS = 3
MIN_SHORTFALL = 0.10
# Fewer values say too little about a rate's noise to excuse a shortfall.
MIN_FOR_NOISE = 24
# The chance that noise alone flags any device for one rate, whatever the size of the fleet.
FALSE_ALARMS = 0.001

MAD_TO_SIGMA = 1.4826


@dataclass(frozen=True)
class Outlier:
    host: str
    device: str | None
    metric: Metric
    value: float
    median: float

    @property
    def shortfall(self) -> float:
        return 1 - max(self.value, 0) / self.median


@dataclass
class Distribution:
    """One metric over the fleet. `floor` is set only for a rate that has enough peers to be judged."""

    metric: Metric
    sorted_values: list[float]
    median: float
    floor: float | None = None
    outliers: list[Outlier] = field(default_factory=list)

    @property
    def unit(self) -> str | None:
        return rate_unit(self.metric.name)


class _Column(NamedTuple):
    """One metric of one device, on each of some hosts."""

    hosts: list[HostResult]
    device: str | None
    values: Sequence[float]


def rate_unit(name: str) -> str | None:
    """The unit of a rate, where higher is better; None for any other metric."""
    return metric_of(name).unit if metric_of(name).kind == "rate" else None


def distributions(results: Iterable[HostResult]) -> list[Distribution]:
    """Every metric of these hosts, the rates first. A busy host measured its neighbour too, so it is left out."""
    by_layout: defaultdict[Layout, list[HostResult]] = defaultdict(list)
    for result in results:
        if result.group != "busy":
            by_layout[result.layout].append(result)
    holders: defaultdict[Metric, list[_Column]] = defaultdict(list)
    for layout, alike in by_layout.items():
        table = array("d", b"".join(result.values for result in alike))
        for span in layout.spans:
            for place, device in enumerate(span.devices, span.start):
                holders[span.metric].append(_Column(alike, device, table[place :: len(layout.sources)]))
    order = sorted(holders, key=lambda metric: (rate_unit(metric.name) is None, metric))
    return [_distribution(metric, holders[metric]) for metric in order]


def _distribution(metric: Metric, columns: list[_Column]) -> Distribution:
    values = sorted(chain.from_iterable(column.values for column in columns))
    median = _middle(values)
    if not rate_unit(metric.name) or not metric.model or len(values) < MIN_PEERS or median <= 0:
        return Distribution(metric, values, median)
    median, floor = median_and_floor(values)
    outliers = [
        Outlier(result.host, column.device, metric, value, median)
        for column in columns
        if values[0] < floor
        for result, value in zip(column.hosts, column.values, strict=True)
        if value < floor
    ]
    return Distribution(metric, values, median, floor, outliers)


def median_and_floor(values: list[float]) -> tuple[float, float]:
    """The peers' median, and the rate below which a device is an outlier.

    The suspects are set aside first. Otherwise a slow rack would drag the median down, widen the spread, and hide.
    """
    healthy = values[round(0.6 * (len(values) - 1))]  # A healthy rate, even if half of the devices are slow.
    peers = values[bisect_left(values, healthy * (1 - MIN_SHORTFALL)) :]
    median = _middle(peers)
    sigma = MAD_TO_SIGMA * _middle(sorted([abs(value - median) for value in peers]))
    noise = sigma * NormalDist().inv_cdf(1 - FALSE_ALARMS / len(values)) if len(values) >= MIN_FOR_NOISE else 0
    # However noisy the rate, half the speed is not noise.
    return median, median - min(max(noise, MIN_SHORTFALL * median), median / 2)


def _middle(sorted_values: Sequence[float]) -> float:
    return sorted_values[(len(sorted_values) - 1) // 2]
