"""The table of metrics. A name's ending says what it is, so a new rate is judged and shown without being listed."""

import functools
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple


class Metric(NamedTuple):
    # A rate is better when higher. A counter counts errors, and should not grow.
    kind: Literal["rate", "counter", "reading"]
    unit: str = ""
    # What bounds a rate: the device's own units and memory, its link to the host, or the links between devices.
    # None for a rate that the readiness run records and does not judge.
    bound: Literal["device", "host link", "fabric"] | None = None


# The first pattern that matches the whole name applies.
_METRICS = {
    # Pairs of devices differ by design, so `fastest_gbps` stands for these. The burn judges its own cold start.
    r"to_\d+_gbps": Metric("rate", "GB/s"),
    # The smaller sizes of an all-reduce across nodes, which node 0 judges.
    r"bus_\d+kib_gbps": Metric("rate", "GB/s"),
    r"cold_tflops": Metric("rate", "TFLOP/s"),
    r"(.+_)?tflops": Metric("rate", "TFLOP/s", "device"),
    r"(.+_)?tops": Metric("rate", "TOP/s", "device"),
    r".+_per_second": Metric("rate", "1/s", "device"),
    r"memory_gbps": Metric("rate", "GB/s", "device"),
    r"to_(device|host)_gbps": Metric("rate", "GB/s", "host link"),
    r".+_gbps": Metric("rate", "GB/s", "fabric"),
    r".+_(errors|replays|remaps|pages)": Metric("counter"),
    r".+_bytes": Metric("reading", "B"),
    r"temperature_c": Metric("reading", "C"),
    r"power_w": Metric("reading", "W"),
    r"clock_mhz": Metric("reading", "MHz"),
}


@functools.lru_cache(maxsize=4096)
def metric_of(name: str) -> Metric:
    return next((metric for pattern, metric in _METRICS.items() if re.fullmatch(pattern, name)), Metric("reading"))


def judged_rates(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if metric_of(name).bound}
