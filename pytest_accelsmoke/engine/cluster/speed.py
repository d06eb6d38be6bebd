"""Compares the rates of an all-reduce, size by size."""

import re
from collections.abc import Iterable, Mapping

from pytest_accelsmoke.text import size_text

Rates = Mapping[str, float]

_METRIC = re.compile(r"bus_(?:(\d+)kib_)?gbps")
_LARGEST = "bus_gbps"
# Pairs that cross more switches are slower by design, and most of all with small messages, so the bars are low.
_SLOW_SHARE, _SLOW_SHARE_WHEN_SMALL = 0.5, 0.25
# A healthy group is slower than a pair too, so this only extends the search, and is never a finding.
_LAGGING_SHARE = 0.3


def bus_rates(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if _METRIC.fullmatch(name)}


def best_of(readings: Iterable[Rates]) -> dict[str, float]:
    best: dict[str, float] = {}
    for rates in readings:
        best |= {name: max(rate, best.get(name, rate)) for name, rate in rates.items()}
    return best


def slow_size(rates: Rates, expected: Rates) -> str | None:
    """Return the metric of the first size, from the largest down, that is far below what is expected."""
    shares = {name: _SLOW_SHARE if name == _LARGEST else _SLOW_SHARE_WHEN_SMALL for name in rates}
    return next((name for name, rate in rates.items() if rate < shares[name] * expected.get(name, 0)), None)


def lags_behind(whole: Rates, best_pair: Rates) -> bool:
    """Whether a group is far slower than a pair. Only the largest size tells: latency grows with the group."""
    return whole.get(_LARGEST, 0) < _LAGGING_SHARE * best_pair.get(_LARGEST, 0)


def describe(rates: Rates, expected: Rates, source: str) -> str:
    name = slow_size(rates, expected) or _LARGEST
    kibibytes = (match := _METRIC.fullmatch(name)) and match[1]
    subject = f"all-reduce of {size_text(int(kibibytes) << 10)}" if kibibytes else "all-reduce"
    return f"{subject} ran at {rates[name]:.3g} GB/s, beside {expected.get(name, 0):.3g} for {source}"
