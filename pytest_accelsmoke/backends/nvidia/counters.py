"""A GPU's error counters, and what their rise during the run means. The totals go into the record."""

from collections.abc import Mapping, Sequence

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends.nvidia import load, rules
from pytest_accelsmoke.backends.nvidia.nvml import Gpu, Nvml, NvmlError
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Finding, Severity

# NVML's fields for each link, and what they add to: Hopper's, then Blackwell's.
_LINK_FIELDS = {
    161: "nvlink_replays",
    162: "nvlink_recovery_errors",
    163: "nvlink_crc_errors",
    215: "nvlink_recovery_errors",
    221: "nvlink_symbol_errors",
}
# Earlier GPUs have totals over all links.
_TOTAL_FIELDS = {52: "nvlink_replays", 59: "nvlink_recovery_errors", 38: "nvlink_crc_errors", 45: "nvlink_crc_errors"}
_NVLINK_WORDS = {
    "nvlink_recovery_errors": "link recoveries",
    "nvlink_replays": "replays",
    "nvlink_crc_errors": "CRC errors",
    "nvlink_symbol_errors": "symbol errors",
}
# The rate at which DCGM fails a GPU.
_MOST_CRC_ERRORS_PER_SECOND = 100
_REPLAYS_PER_LANE_MINUTE = 2


def read_counters(nvml: Nvml, gpu: Gpu, links: Sequence[int]) -> dict[str, int]:
    """Return the counters that the GPU has, by the names of their metrics."""
    rows = nvml.maybe("nvmlDeviceGetRemappedRows", gpu.handle)
    pages = [nvml.maybe("nvmlDeviceGetRetiredPages", gpu.handle, cause) for cause in (0, 1)]
    counters = {
        "ecc_corrected_errors": nvml.maybe("nvmlDeviceGetTotalEccErrors", gpu.handle, rules.CORRECTED, rules.VOLATILE),
        "ecc_uncorrected_errors": nvml.maybe(
            "nvmlDeviceGetTotalEccErrors", gpu.handle, rules.UNCORRECTED, rules.VOLATILE
        ),
        "row_remaps": sum(rows[:2]) if rows else None,
        "retired_pages": None if None in pages else sum(map(len, pages)),
        "pcie_replays": nvml.maybe("nvmlDeviceGetPcieReplayCounter", gpu.handle),
    }
    known = {name: count for name, count in counters.items() if count is not None}
    try:
        return known | (_nvlink_counters(nvml, gpu, links) if links else {})
    except NvmlError:
        return known


def judge_rises(gpu: Gpu, before: Mapping[str, int], after: Mapping[str, int], seconds: float, lanes: int) -> Survey:
    rises = {name: count - before[name] for name, count in after.items() if name in before}
    survey = Survey().report(_judge_nvlink_errors(rises, seconds))
    if (errors := rises.get("ecc_uncorrected_errors", 0)) > 0:
        message = f"new uncorrectable ECC errors: {errors} during the run, expected 0"
        survey.report(reported("ecc-uncorrected", "fail", "hardware", message, rules.reset_fix(gpu), "reset"))
    allowed = int(_REPLAYS_PER_LANE_MINUTE * lanes * max(1.0, seconds / 60))
    if "pcie_replays" not in rises:
        survey.not_checked.append("PCIe replays: Not Supported")
    elif rises["pcie_replays"] > allowed:
        message = f"the PCIe link is noisy: {rises['pcie_replays']} replays during the run, expected at most {allowed}"
        survey.report(reported("pcie-replays", "warn", "hardware", message, load.RESEAT, "inspect"))
    return survey


def _nvlink_counters(nvml: Nvml, gpu: Gpu, links: Sequence[int]) -> dict[str, int]:
    # Each field may cost a call to the GPU's firmware, so the first link shows which are worth asking for.
    on_first = nvml.fields(gpu, [(number, links[0]) for number in _LINK_FIELDS])
    offered = [number for number, value in zip(_LINK_FIELDS, on_first, strict=True) if value is not None]
    wanted: dict[int | tuple[int, int], str] = {(one, link): _LINK_FIELDS[one] for one in offered for link in links}
    if not wanted:
        wanted.update(_TOTAL_FIELDS.items())
    values = list(zip(wanted.values(), nvml.fields(gpu, list(wanted)), strict=True))
    # A sum with a gap in it would seem to rise once the gap is filled.
    whole = set(wanted.values()) - {name for name, value in values if value is None}
    return {name: sum(value or 0 for other, value in values if other == name) for name in sorted(whole)}


def _judge_nvlink_errors(rises: Mapping[str, int], seconds: float) -> Finding | None:
    seen = [f"{rises[name]} {words}" for name, words in _NVLINK_WORDS.items() if rises.get(name, 0) > 0]
    if not seen:
        return None
    is_flooded = rises.get("nvlink_crc_errors", 0) >= _MOST_CRC_ERRORS_PER_SECOND * max(1.0, seconds)
    severity: Severity = "fail" if is_flooded or rises.get("nvlink_recovery_errors", 0) > 0 else "warn"
    message = f"NVLinks have errors: {', '.join(seen)} during the run, expected none"
    fix = "Read nvidia-smi nvlink -e, and reset the GPUs. If the errors go on, have the board inspected."
    return reported("nvlink-errors", severity, "hardware", message, fix, "inspect")
