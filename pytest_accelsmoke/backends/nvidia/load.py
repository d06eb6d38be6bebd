"""The health of an NVIDIA GPU under load: slowdowns, the clock and the PCIe link."""

from collections import Counter
from dataclasses import dataclass

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends.nvidia.nvml import Gpu, Nvml, NvmlError
from pytest_accelsmoke.host.readings import CHECK_COOLING, Sample
from pytest_accelsmoke.results import Finding

GRAPHICS_CLOCK, SM_CLOCK, MEMORY_CLOCK = 0, 1, 2
_CORE_SENSOR = 0
_IDLE, _POWER_CAP = 0x1, 0x4
# The power cap (0x4) is left out: a healthy GPU under load sits at it.
_SLOWDOWNS = {0x8: "hardware", 0x20: "thermal", 0x40: "thermal", 0x80: "power brake"}
_BY_HARDWARE = 0x8 | 0x40 | 0x80
_HELD_BACK = _POWER_CAP | sum(_SLOWDOWNS)
_WORKING_PERCENT = 50
_FEWEST_REPEATS, _SMALLEST_SHARE = 2, 0.2
_LOWEST_CLOCK_SHARE = 0.4
# GB/s of one lane in one direction, by PCIe generation.
_LANE_GBPS = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}
RESEAT = "Reseat the GPU and its riser, and check the slot's settings in the BIOS."


@dataclass(frozen=True)
class Link:
    """The best that the GPU and its slot can do together."""

    generation: int
    width: int

    @property
    def gbps(self) -> float | None:
        return _LANE_GBPS[self.generation] * self.width if self.generation in _LANE_GBPS else None


def read_sample(nvml: Nvml, gpu: Gpu) -> Sample:
    try:
        events = nvml.clock_events(gpu)
    except NvmlError:
        events = None
    # A T4 between kernels sets no bit at all, not even that of an idle GPU.
    utilization = nvml.utilization(gpu.handle)
    is_working = not (events or 0) & _IDLE and (utilization is None or utilization >= _WORKING_PERCENT)
    milliwatts = nvml.maybe("nvmlDeviceGetPowerUsage", gpu.handle)
    return Sample(
        temperature_c=nvml.maybe("nvmlDeviceGetTemperature", gpu.handle, _CORE_SENSOR),
        clock_mhz=nvml.maybe("nvmlDeviceGetClockInfo", gpu.handle, SM_CLOCK),
        power_w=None if milliwatts is None else milliwatts / 1000,
        slowdowns=_slowdowns_in(events or 0),
        runs_freely=is_working and events is not None and not events & _HELD_BACK,
        is_braked=bool((events or 0) & _BY_HARDWARE),
        # An idle link drops to generation 1.
        link_generation=nvml.maybe("nvmlDeviceGetCurrPcieLinkGeneration", gpu.handle) if is_working else None,
        link_width=nvml.maybe("nvmlDeviceGetCurrPcieLinkWidth", gpu.handle),
    )


def is_crippled(samples: list[Sample], highest_mhz: int | None) -> bool:
    """Whether the hardware held the clock at a fraction of its best in every reading."""
    limit = _LOWEST_CLOCK_SHARE * (highest_mhz or 0)
    return len(samples) >= _FEWEST_REPEATS and all(
        one.is_braked and (one.clock_mhz or limit) < limit for one in samples
    )


def judge_slowdowns(samples: list[Sample], highest_mhz: int | None) -> list[Finding]:
    findings = []
    for reason, count in Counter(reason for sample in samples for reason in sample.slowdowns).items():
        code = "thermal-slowdown" if reason == "thermal" else "hardware-slowdown"
        message = f"{reason} slowdown: the clocks were cut in {count} of {len(samples)} readings, expected none"
        fix = CHECK_COOLING if reason == "thermal" else "Check the node's power supplies and cables, then its cooling."
        if is_crippled(samples, highest_mhz):
            message += f"; the GPU ran at {max(one.clock_mhz or 0 for one in samples):.0f} of {highest_mhz} MHz"
            findings.append(reported(code, "fail", "hardware", message, fix, "inspect"))
        elif count >= max(_FEWEST_REPEATS, _SMALLEST_SHARE * len(samples)):
            findings.append(reported(code, "warn", "hardware", message, fix, "inspect"))
        else:
            findings.append(reported(code, "note", "hardware", message, fix, "none"))
    return findings


def judge_clock(samples: list[Sample], highest_mhz: int | None, default_mhz: int | None) -> Finding | None:
    """Clocks that were locked low and forgotten. The power cap lowers them too, but says so."""
    clocks = [sample.clock_mhz for sample in samples if sample.clock_mhz and sample.runs_freely]
    if not highest_mhz or len(clocks) < _FEWEST_REPEATS or max(clocks) >= _LOWEST_CLOCK_SHARE * highest_mhz:
        return None
    if default_mhz and max(clocks) >= default_mhz:
        return None  # A T4's default is 37% of its highest.
    message = f"the clock is held low: at most {max(clocks):.0f} MHz under load, and the GPU can do {highest_mhz}"
    return reported(
        "clock-low", "warn", "system", message, "Unlock it: nvidia-smi -rgc && nvidia-smi -rac", "configure"
    )


def judge_link(samples: list[Sample], best: Link, is_slot_known: bool, twins: list[Sample]) -> Finding | None:
    """Only the best reading counts, since a link that has little to carry slows down to save power.

    Clouds wire some cards with fewer lanes on purpose. Where the slot cannot be seen, only a better twin shows a fault.
    """
    widths = [sample.link_width for sample in samples if sample.link_width]
    generations = [sample.link_generation for sample in samples if sample.link_generation]
    if widths and max(widths) < best.width:
        message = f"the PCIe link is narrow: x{max(widths)} under load, expected x{best.width}"
        has_better_twin = any((twin.link_width or 0) > max(widths) for twin in twins)
    elif len(generations) >= _FEWEST_REPEATS and max(generations) < best.generation:
        message = f"the PCIe link is slow: generation {max(generations)} under load, expected {best.generation}"
        has_better_twin = any((twin.link_generation or 0) > max(generations) for twin in twins)
    else:
        return None
    if is_slot_known or has_better_twin:
        return reported("pcie-link-degraded", "warn", "hardware", message, RESEAT, "inspect")
    fix = "Nothing, if this kind of machine is wired so; its slot cannot be seen from here."
    return reported("pcie-link-degraded", "note", "hardware", message, fix, "none")


def _slowdowns_in(events: int) -> tuple[str, ...]:
    if events & _IDLE:
        events &= _BY_HARDWARE  # The driver's own thermal limit takes nothing from an idle GPU.
    names = dict.fromkeys(name for bit, name in _SLOWDOWNS.items() if events & bit)
    # The driver sets the general hardware bit along with the one that gives its reason.
    return tuple(name for name in names if name != "hardware" or len(names) == 1)
