"""What a selftest's runs say about the tool: false alarms, drills that went unnoticed, and thin margins."""

from collections.abc import Iterable
from dataclasses import dataclass

from pytest_accelsmoke.fleet.drain import drain_causes
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.selftest.trials import Trial

# A healthy check that takes more than this share of its time limit or its tolerance may one day take all of it.
THIN_TIME_SHARE, THIN_TOLERANCE_SHARE = 0.33, 0.75
_SEND_IT = "report it with the selftest's file."
_CODES = {"hang": "hang", "crash": "crash", "slow": "slow"}
# The checks that a drill needs, where a node may lack them.
_NEEDS = {"collective": "collectives", "slow": "matmul-rate-fp32"}


@dataclass
class Margin:
    """One check's worst readings in the healthy runs."""

    check: str
    seconds: float = 0.0
    limit: float | None = None
    relative_error: float | None = None
    tolerance: float | None = None
    # The share of the tolerance that the closest comparison used, in its norm or in one element.
    tolerance_used: float | None = None

    @property
    def time_used(self) -> float | None:
        return self.seconds / self.limit if self.limit else None


def margins(trials: Iterable[Trial]) -> list[Margin]:
    found: dict[str, Margin] = {}
    for trial in (trial for trial in trials if trial.drill is None):
        for job, result in ((job, result) for job, result in trial.results.items() if result.outcome == "passed"):
            margin = found.setdefault(job.id, Margin(job.id))
            # These restart their limit as they advance.
            limit = None if job.check.is_sustained else result.limit
            if result.seconds >= margin.seconds:
                margin.seconds, margin.limit = round(result.seconds, 4), limit
            if result.closest_call and result.closest_call[0] >= (margin.tolerance_used or 0):
                margin.tolerance_used, margin.tolerance = result.closest_call
                margin.relative_error = result.metrics.get("relative_error")
    return list(found.values())


def judge_trial(trial: Trial) -> tuple[str, Finding | None]:
    """Return what came of a run, in a few words, and the finding if that was not right."""
    record, drill = trial.record, trial.drill
    summary = record.summary.removeprefix("accelsmoke: ")
    if drill is None:
        if record.verdict == "ready":
            return "READY", None
        message = f"a run at the {record.level} level was not READY: {summary}; {record.findings[0].message}"
        fix = f"{record.findings[0].fix} If the node is sound and this is a false alarm, {_SEND_IT}"
        return summary, Finding("not-ready-here", "fail", "unknown", message, fix, "inspect", record.findings[0].device)

    needed = (check for check in record.checks if (check.id, check.device) == (_NEEDS.get(drill.fault), drill.device))
    if skipped := [check.detail for check in needed if check.outcome == "skipped"]:
        return f"does not apply: {skipped[0]}", None
    code = _CODES.get(drill.fault, "wrong-result")
    caught = next((one for one in record.findings if (one.code, one.device) == (code, drill.device)), None)
    drained = {finding.device for finding in drain_causes(record)}
    model = next((device.name for device in record.devices if device.id == drill.device), None)
    has_sibling = sum(device.name == model for device in record.devices) > 1
    # A warning drains nothing, and a crash or a steadily wrong operation is evidence only beside a sibling.
    must_drain = drill.fault != "slow" and (has_sibling or not drill.fault.startswith(("crash", "op:")))
    if caught is not None and drained == ({drill.device} if must_drain else set()):
        return f"caught: {code}" + (
            f", drains on {caught.evidence} evidence" if must_drain else ", drains nothing"
        ), None
    problem = "was not caught on its device" if caught is None else "did not drain its device, and that alone"
    message = f"the drill {drill.fault}@{drill.device} {problem}: {summary}"
    fix = f"Do not rely on this tool for that fault here, and {_SEND_IT}"
    return problem, Finding("drill-missed", "fail", "unknown", message, fix, "inspect", drill.device)


def judge_margins(found: Iterable[Margin]) -> list[Finding]:
    findings = []
    for margin in found:
        if (margin.time_used or 0) > THIN_TIME_SHARE:
            message = f"{margin.check} is near its time limit: it took {margin.seconds:.3g} s of {margin.limit:g}"
            findings.append(
                Finding(
                    "thin-margin", "warn", "unknown", message, f"Raise --accel-timeout, and {_SEND_IT}", "configure"
                )
            )
        if (margin.tolerance_used or 0) > THIN_TOLERANCE_SHARE:
            message = (
                f"{margin.check} is near its tolerance: it used {margin.tolerance_used:.0%} of {margin.tolerance:g}"
            )
            findings.append(
                Finding(
                    "thin-margin",
                    "warn",
                    "unknown",
                    message,
                    f"Another driver may tip it over, so {_SEND_IT}",
                    "inspect",
                )
            )
    return findings
