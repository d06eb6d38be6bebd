"""The rules that judge an AMD GPU's readings."""

from collections import Counter

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends.amd.amd_smi import CAUSES, Metrics
from pytest_accelsmoke.backends.amd.sysfs import Errors
from pytest_accelsmoke.host.readings import CHECK_COOLING, Sample
from pytest_accelsmoke.results import Finding, Severity
from pytest_accelsmoke.text import counted

REPLACE = "Replace the GPU. Give the vendor the output of: amd-smi bad-pages"
_RESEAT = "Power-cycle the node. If it stays, reseat the GPU and its bridge or riser."
_FEWEST_REPEATS, _SMALLEST_SHARE = 2, 0.2
# Two for each lane of an x16 link.
_REPLAYS_PER_MINUTE = 32


def reset_fix(address: str | None) -> str:
    return f"Reboot, or while all GPUs are idle: sudo amd-smi reset -G -g {address or 'all'}. Replace it if it returns."


def judge_errors(errors: Errors, address: str) -> Finding | None:
    """The driver resets a GPU after an uncorrectable error and keeps the count, so an old one only warns."""
    if errors.uncorrected.total():
        message = f"uncorrectable errors: {_by_block(errors.uncorrected)} since the driver loaded, expected 0"
        return reported("ecc-uncorrected", "warn", "hardware", message, reset_fix(address), "inspect")
    if errors.corrected.total() or errors.deferred.total():
        seen = f"{errors.corrected.total()} corrected and {errors.deferred.total()} deferred since the driver loaded"
        return reported("ecc-history", "note", "hardware", f"past errors: {seen}", "Watch whether they grow.", "none")
    return None


def judge_new_errors(before: Errors, after: Errors, address: str) -> Finding | None:
    # A block that could not be read at first has no count to rise from.
    risen = after.uncorrected - before.uncorrected
    if new := Counter({block: count for block, count in risen.items() if block in before.uncorrected}):
        message = f"new uncorrectable errors: {_by_block(new)} during the run, expected 0"
        return reported("ecc-uncorrected", "fail", "hardware", message, reset_fix(address), "reset")
    if before.on_links is not None and (rise := (after.on_links or 0) - before.on_links) > 0:
        message = f"the XGMI links are noisy: {counted(rise, 'corrected error')} during the run, expected 0"
        return reported("xgmi-errors", "warn", "hardware", message, _RESEAT, "inspect")
    return None


def judge_bad_pages(pages: Counter[str], address: str) -> Finding | None:
    if pages["F"]:
        message = f"bad memory cannot be retired: {counted(pages['F'], 'page')}, expected 0"
        return reported("page-retirement-failed", "fail", "hardware", message, REPLACE, "inspect")
    if pages["P"]:
        message = f"bad memory is not retired yet: {counted(pages['P'], 'page')} pending, expected 0"
        return reported("page-retirement-pending", "warn", "hardware", message, reset_fix(address), "reset")
    if pages["R"]:
        message = f"bad memory was retired: {counted(pages['R'], 'page')}"
        return reported("pages-retired", "note", "hardware", message, "Watch whether they grow.", "none")
    return None


def judge_xgmi(peers: int, of_twins: list[int], may_lack_bridge: bool) -> Finding | None:
    if peers >= max(of_twins, default=0):
        return None
    message = f"XGMI links are down: it reaches {counted(peers, 'GPU')}, and another of its model {max(of_twins)}"
    if may_lack_bridge:
        return reported("xgmi-down", "note", "hardware", message, "If it has a bridge, reseat that.", "none")
    return reported("xgmi-down", "warn", "hardware", message, _RESEAT, "inspect")


def judge_replays(rise: int, seconds: float) -> Finding | None:
    allowed = int(_REPLAYS_PER_MINUTE * max(1.0, seconds / 60))
    if rise <= allowed:
        return None
    message = f"the PCIe link is noisy: {rise} replays during the run, expected at most {allowed}"
    return reported("pcie-replays", "warn", "hardware", message, _RESEAT, "inspect")


def judge_width(width: int, of_twins: list[int]) -> Finding | None:
    if width >= max(of_twins, default=0):
        return None
    message = f"the PCIe link is narrow: x{width}, and another GPU of its model has x{max(of_twins)}"
    return reported("pcie-link-degraded", "warn", "hardware", message, _RESEAT, "inspect")


def judge_throttling(before: Metrics, after: Metrics) -> list[Finding]:
    """Only the rise counts, since healthy GPUs have totals from their past."""
    ticks = (after.ticks or 0) - (before.ticks or 0)
    findings = []
    for cause, count in after.throttled_ticks.items():
        if ticks > 0 and (share := (count - before.throttled_ticks.get(cause, count)) / ticks) > 0:
            is_heat = cause != "prochot"
            kind = "thermal" if is_heat else "hardware"
            fix = CHECK_COOLING if is_heat else "Check the node's power supplies and cables, then its cooling."
            message = f"{kind} slowdown: the clocks were cut for {share:.0%} of the load, since {CAUSES[cause]}"
            severity: Severity = "warn" if share >= _SMALLEST_SHARE else "note"
            findings.append(reported(f"{kind}-slowdown", severity, "hardware", message, fix, "inspect"))
    return findings


def judge_temperature(samples: list[Sample], critical: float) -> Finding | None:
    hot = sum(sample.temperature_c is not None and sample.temperature_c >= critical for sample in samples)
    if hot < max(_FEWEST_REPEATS, _SMALLEST_SHARE * len(samples)):
        return None
    message = f"thermal slowdown: the GPU was at its limit of {critical:.0f} C in {hot} of {len(samples)} readings"
    return reported("thermal-slowdown", "warn", "hardware", message, CHECK_COOLING, "inspect")


def _by_block(counts: Counter[str]) -> str:
    return ", ".join(f"{count} in {block}" for block, count in counts.items() if count)
