"""From a record's checks and findings to its verdict, its exit code and its one line."""

from dataclasses import dataclass, replace

from pytest_accelsmoke.codes import code_of
from pytest_accelsmoke.results import DRAIN_BLAMES, SEVERITY_ORDER, VERDICT_WORDS, Device, Finding, Record, Verdict
from pytest_accelsmoke.text import one_line

# Passing these shows no computation on a device to be right.
_NO_EVIDENCE = ("discovery", "health", "site:")


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    exit_code: int
    # The record's findings, the deciding one first; with `nothing-checked` added where evidence is missing.
    findings: list[Finding]
    devices: list[Device]


def decide(record: Record, strict: bool = False) -> Decision:
    findings = sorted(record.findings, key=_importance)
    unproven = [device.id for device in record.devices if not _is_proven(record, device)]
    if (unproven or not record.devices) and not any(finding.severity == "fail" for finding in findings):
        findings.insert(0, _nothing_checked(unproven, len(record.devices)))
    devices = [replace(device, verdict=_device_verdict(record, device)) for device in record.devices]

    verdict = verdict_of(findings)
    if verdict == "inconclusive":
        return Decision(verdict, code_of(findings[0].code).inconclusive_exit or 2, findings, devices)
    fails = verdict == "not_ready" or (verdict == "degraded" and strict)
    return Decision(verdict, int(fails), findings, devices)


def verdict_of(findings: list[Finding]) -> Verdict:
    failures = [finding for finding in findings if finding.severity == "fail"]
    if failures:
        return "inconclusive" if all(map(is_inconclusive, failures)) else "not_ready"
    return "degraded" if any(finding.severity == "warn" for finding in findings) else "ready"


def is_inconclusive(finding: Finding) -> bool:
    return finding.severity == "fail" and (finding.blame == "busy" or bool(code_of(finding.code).inconclusive_exit))


def verdict_line(record: Record, remarks: list[str], runtime: str | None = None, expected: int | None = None) -> str:
    """For a decided record. Schedulers keep 80 bytes of it, so the cause comes first."""
    cause = "" if record.verdict == "ready" else _cause(record, record.findings[0])
    if record.drill:
        cause = f"drill: {cause}"
    working = sum(device.verdict in ("ready", "degraded") for device in record.devices)
    kind = f"{record.accel} ({runtime})" if runtime else record.accel
    devices = f"{kind} {working}/{max(len(record.devices), expected or 0)} devices"
    parts = [VERDICT_WORDS[record.verdict], cause, record.host, devices, *remarks, f"{record.seconds:.1f} s"]
    return "accelsmoke: " + "  ".join(one_line(part, 160) for part in parts if part)


def device_label(device: Device) -> str:
    """With the number on the card's slot and in the vendor's tools, where that is not torch's."""
    differs = device.physical_index not in (None, device.index)
    return f"{device.id} (physical {device.physical_index})" if differs else device.id


def _cause(record: Record, finding: Finding) -> str:
    alike = {
        other.device
        for other in record.findings
        if (other.code, other.headline, other.blame) == (finding.code, finding.headline, finding.blame)
    }
    labels = [device_label(device) for device in record.devices if device.id in alike]
    where = f"{labels[0]} and {len(labels) - 1} more" if len(labels) > 1 else "".join(labels)
    return f"{where} {one_line(finding.headline, 100)} ({finding.blame})"


def _importance(finding: Finding) -> tuple[int, bool, bool]:
    return SEVERITY_ORDER[finding.severity], is_inconclusive(finding), finding.blame not in DRAIN_BLAMES


def _is_proven(record: Record, device: Device) -> bool:
    return any(
        check.device == device.id and check.outcome == "passed" and not check.id.startswith(_NO_EVIDENCE)
        for check in record.checks
    )


def _device_verdict(record: Record, device: Device) -> Verdict:
    own = verdict_of([finding for finding in record.findings if finding.device == device.id])
    if own in ("not_ready", "inconclusive"):
        return own
    of_the_node = [finding for finding in record.findings if finding.device is None]
    if any(check.device == device.id and check.outcome == "failed" for check in record.checks):
        # A whole group failed, and no one device could be blamed.
        return "inconclusive" if verdict_of(of_the_node) == "inconclusive" else "not_ready"
    was_cut_short = any(finding.code in ("interrupted", "out-of-time") for finding in of_the_node)
    return own if _is_proven(record, device) and not was_cut_short else "inconclusive"


def _nothing_checked(unproven: list[str], device_count: int) -> Finding:
    where = "any device" if len(unproven) == device_count else ", ".join(unproven)
    message = f"no value was checked on {where}: READY needs a passed value check on every selected device"
    fix = "Select at least one test that computes on each device, or name fewer with --accel-devices."
    return Finding("nothing-checked", "fail", "unknown", message, fix, "configure")
