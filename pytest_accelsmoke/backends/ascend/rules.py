"""The rules that judge an Ascend chip's readings."""

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends.ascend.details import Ecc, Hccs
from pytest_accelsmoke.backends.ascend.fault_codes import LEVELS, level_of
from pytest_accelsmoke.backends.ascend.npu_smi import Chip
from pytest_accelsmoke.host.readings import CHECK_COOLING
from pytest_accelsmoke.results import SEVERITY_ORDER, Finding, Severity
from pytest_accelsmoke.text import counted, size_text

_HOT_C = 95
_SEVERITIES: dict[str, Severity] = {"warning": "warn", "alarm": "fail", "critical": "fail"}
# The sensor of electric current, which working 310B boards report as faulty.
_CURRENT_SENSOR = "80E3A203"
_ALL_LANES = 4
_UNREACHABLE = ("socket failed", "receive timeout", "unreachable")
_RESET = "Reboot the node, or reset the chip while it is idle. Replace it if the fault returns."
_RESEAT = "Power-cycle the node. If it stays, have the NPU and its board reseated."
_CHECK_CABLE = "Check the port's cable, its optical module and the switch."


def judge_health(chip: Chip, codes: list[str]) -> Finding | None:
    """Judge by the worst of the fault codes. The word counts only where a code is unknown, or none could be read."""
    word = chip.health.lower()
    if word == "ok":
        return None
    seen = f"npu-smi says {' '.join([chip.health, *codes])} of card {chip.card}, expected OK"
    fix = f"Read what it means: npu-smi info -t health {' '.join(chip.arguments)}"
    findings = []
    if chip.name.startswith("310B") and word == "alarm" and (not codes or _CURRENT_SENSOR in codes):
        message = f"the NPU shows an alarm that working 310B boards show too: {seen}"
        findings.append(Finding("npu-health", "warn", "unknown", message, fix, "inspect"))
        codes = [code for code in codes if code != _CURRENT_SENSOR]
    levels = list(map(level_of, codes))
    if worst := next((level for level in LEVELS.values() if level in levels), None):
        message, remedy = f"{worst.meaning}: {seen}", f"{_RESET} {fix}" if worst.action == "reset" else fix
        if worst.may_be_the_job:
            findings.append(Finding("npu-health", worst.severity, "unknown", message, remedy, worst.action))
        else:
            findings.append(reported("npu-health", worst.severity, "hardware", message, remedy, worst.action))
    if None in levels or not findings:
        message = f"the NPU's health is {chip.health}: {seen}"
        if severity := _SEVERITIES.get(word):
            findings.append(reported("npu-health", severity, "hardware", message, fix, "inspect"))
        else:
            findings.append(Finding("npu-health", "warn", "unknown", message, fix, "inspect"))
    return min(findings, key=lambda finding: SEVERITY_ORDER[finding.severity])


def judge_memory(chip: Chip) -> Finding | None:
    if chip.holders or chip.memory_mib is None or chip.memory_mib[0] * 2 < chip.memory_mib[1]:
        return None
    used, total = (size_text(mebibytes * 2**20) for mebibytes in chip.memory_mib)
    message = f"the NPU's memory is taken: {used} of {total} in use, by no process that is visible here"
    fix = "Run npu-smi info on the host to find the owner."
    return Finding("npu-memory-taken", "note", "busy", message, fix, "retry")


def judge_temperature(degrees: float) -> Finding | None:
    if degrees < _HOT_C:
        return None
    message = f"the NPU is hot: {degrees:.0f} C, expected under {_HOT_C} C"
    return reported("npu-hot", "warn", "hardware", message, CHECK_COOLING, "inspect")


def judge_ecc(ecc: Ecc, before: Ecc | None) -> Finding | None:
    if before and ecc.uncorrected > before.uncorrected:
        message = f"new uncorrectable ECC errors: {ecc.uncorrected - before.uncorrected} during the run, expected 0"
        return reported("ecc-uncorrected", "fail", "hardware", message, _RESET, "reset")
    if ecc.uncorrected:
        message = f"uncorrectable ECC errors: {ecc.uncorrected} since the chip started, expected 0"
        return reported("ecc-uncorrected", "warn", "hardware", message, _RESET, "inspect")
    if ecc.isolated_pages:
        message = f"bad memory was retired: {counted(ecc.isolated_pages, 'page')}"
        return reported("pages-retired", "note", "hardware", message, "Watch whether they grow.", "none")
    return None


def judge_hccs(links: Hccs, before: Hccs | None, is_wired: bool) -> Finding | None:
    """`is_wired`: this server is known to join its chips by HCCS."""
    lanes = " ".join(map(str, links.lanes))
    if not links.is_ok and is_wired:
        message = f"an HCCS link is down: npu-smi says NOK, with lanes [{lanes}], expected OK"
        return reported("hccs-down", "fail", "hardware", message, _RESEAT, "inspect")
    if not links.is_ok:
        message = "no HCCS link is up: npu-smi says NOK, and no chip here shows a link"
        return Finding("hccs-down", "warn", "unknown", message, f"If this server has HCCS: {_RESEAT}", "inspect")
    if before and links.errors > before.errors:
        message = f"the HCCS links are noisy: {counted(links.errors - before.errors, 'error')} during the run"
        return reported("hccs-errors", "warn", "hardware", message, _RESEAT, "inspect")
    if any(0 < count < _ALL_LANES for count in links.lanes):
        message = f"an HCCS link is narrow: the lanes are [{lanes}], expected {_ALL_LANES} in each"
        return reported("hccs-degraded", "warn", "hardware", message, _RESEAT, "inspect")
    return None


def judge_port_down(times_up: int, twins_up: int) -> Finding:
    if times_up and twins_up:
        message = f"the NPU's network port is down: it was up before, and so are {twins_up} of the others now"
        return reported("npu-port-down", "fail", "hardware", message, _CHECK_CABLE, "inspect")
    seen = "it is not known to have been up" if twins_up else "no other port here is up, so they may have no cables"
    return Finding(
        "npu-port-down", "warn", "unknown", f"the NPU's network port is down: {seen}", _CHECK_CABLE, "inspect"
    )


def judge_net_health(status: str, port: int) -> Finding | None:
    """The probe goes to an address that the site has set, so its failure may be the same on every node."""
    if status.lower() not in _UNREACHABLE:
        return None
    message = f"the NPU cannot reach its network: hccn_tool says {status}, expected Success"
    fix = f"Compare the port's address and the one that it probes: hccn_tool -i {port} -ip -g, and -netdetect -g"
    return Finding("npu-port-unreachable", "warn", "unknown", message, fix, "inspect")
