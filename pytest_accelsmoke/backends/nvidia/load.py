"""The health of an NVIDIA GPU under load: slowdowns, the PCIe link and the counters that rose."""

from collections import Counter
from dataclasses import dataclass

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.host.readings import CHECK_COOLING, Sample
from pytest_accelsmoke.results import Finding

IDLE, _POWER_CAP = 0x1, 0x4
# The power cap (0x4) is left out: a healthy GPU under load sits at it.
_SLOWDOWNS = {0x8: "hardware", 0x20: "thermal", 0x40: "thermal", 0x80: "power brake"}
HELD_BACK = IDLE | _POWER_CAP | sum(_SLOWDOWNS)
_FEWEST_REPEATS, _SMALLEST_SHARE = 2, 0.2
_LOWEST_CLOCK_SHARE = 0.4
_REPLAYS_PER_LANE_MINUTE = 2
# GB/s of one lane in one direction, by PCIe generation.
_LANE_GBPS = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}
_RESEAT = "Reseat the GPU and its riser, and check the slot's settings in the BIOS."


@dataclass(frozen=True)
class Link:
    """The best that the GPU and its slot can do together."""

    generation: int
    width: int

    @property
    def gbps(self) -> float | None:
        return _LANE_GBPS[self.generation] * self.width if self.generation in _LANE_GBPS else None


def slowdowns_in(events: int) -> tuple[str, ...]:
    names = dict.fromkeys(name for bit, name in _SLOWDOWNS.items() if events & bit)
    # The driver sets the general hardware bit along with the one that gives its reason.
    return tuple(name for name in names if name != "hardware" or len(names) == 1)


def judge_slowdowns(samples: list[Sample]) -> list[Finding]:
    findings = []
    for reason, count in Counter(reason for sample in samples for reason in sample.slowdowns).items():
        code = "thermal-slowdown" if reason == "thermal" else "hardware-slowdown"
        message = f"{reason} slowdown: the clocks were cut in {count} of {len(samples)} readings, expected none"
        fix = CHECK_COOLING if reason == "thermal" else "Check the node's power supplies and cables, then its cooling."
        if count >= max(_FEWEST_REPEATS, _SMALLEST_SHARE * len(samples)):
            findings.append(reported(code, "warn", "hardware", message, fix, "inspect"))
        else:
            findings.append(reported(code, "note", "hardware", message, fix, "none"))
    return findings


def judge_clock(samples: list[Sample], highest_mhz: int | None) -> Finding | None:
    """Clocks that were locked low and forgotten. The power cap lowers them too, but says so."""
    clocks = [sample.clock_mhz for sample in samples if sample.clock_mhz and sample.runs_freely]
    if not highest_mhz or len(clocks) < _FEWEST_REPEATS or max(clocks) >= _LOWEST_CLOCK_SHARE * highest_mhz:
        return None
    message = f"the clock is held low: at most {max(clocks):.0f} MHz under load, and the GPU can do {highest_mhz}"
    return reported(
        "clock-low", "warn", "system", message, "Unlock it: nvidia-smi -rgc && nvidia-smi -rac", "configure"
    )


def judge_link(samples: list[Sample], best: Link) -> Finding | None:
    """Only the best reading counts, since a link that has little to carry slows down to save power."""
    widths = [sample.link_width for sample in samples if sample.link_width]
    generations = [sample.link_generation for sample in samples if sample.link_generation]
    if widths and max(widths) < best.width:
        message = f"the PCIe link is narrow: x{max(widths)} under load, expected x{best.width}"
    elif len(generations) >= _FEWEST_REPEATS and max(generations) < best.generation:
        message = f"the PCIe link is slow: generation {max(generations)} under load, expected {best.generation}"
    else:
        return None
    return reported("pcie-link-degraded", "warn", "hardware", message, _RESEAT, "inspect")


def judge_replays(rise: int, seconds: float, lanes: int) -> Finding | None:
    allowed = int(_REPLAYS_PER_LANE_MINUTE * lanes * max(1.0, seconds / 60))
    if rise <= allowed:
        return None
    message = f"the PCIe link is noisy: {rise} replays during the run, expected at most {allowed}"
    return reported("pcie-replays", "warn", "hardware", message, _RESEAT, "inspect")


def judge_new_ecc_errors(rise: int, fix: str) -> Finding | None:
    if rise <= 0:
        return None
    message = f"new uncorrectable ECC errors: {rise} during the run, expected 0"
    return reported("ecc-uncorrected", "fail", "hardware", message, fix, "reset")
