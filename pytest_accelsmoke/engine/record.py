"""Builds a run's record from its results. This is where devices are compared, and so where blame is settled."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_accelsmoke.analysis.failures import Siblings, judge
from pytest_accelsmoke.analysis.observations import Failure, Result
from pytest_accelsmoke.analysis.policy import with_policy
from pytest_accelsmoke.checks.suite import Job
from pytest_accelsmoke.codes import code_of
from pytest_accelsmoke.metrics import judged_rates
from pytest_accelsmoke.results import DRAIN_BLAMES, CheckResult, Device, Finding, Record
from pytest_accelsmoke.settings import Settings

_DEVICE_NAME = re.compile(r"\b[a-z][\w-]*:[0-9]+\b")


def filled(
    header: Record,
    settings: Settings,
    selected: Sequence[Job],
    results: Mapping[Job, Result],
    others: Sequence[Result],
    skip_reason: str,
) -> Record:
    """Return `header` with the selected checks, and with all findings. `others` belong to no one check."""
    judged = {job: _judged(job, results, selected, header.devices) for job in results}
    judged = {job: with_policy(result, settings.ignore, settings.escalate) for job, result in judged.items()}
    listed = {job: judged.get(job, Result.not_run(skip_reason)) for job in selected}
    everything = [
        *(with_policy(result, settings.ignore, settings.escalate) for result in others),
        *(listed | judged).values(),
    ]
    findings = _folded([finding for result in everything for finding in result.findings])
    not_checked = [line for result in everything for line in result.not_checked]
    unrated = {
        job.id: None
        for job, one in listed.items()
        if judged_rates(one.metrics) and not one.is_rated and job.check.scope != "site"
    }
    if unrated:
        not_checked.append(f"speed: it needs an --accel-baseline to be compared with ({', '.join(unrated)})")
    return replace(
        header,
        checks=[
            CheckResult(job.id, job.device, one.outcome, round(one.seconds, 4), one.metrics, one.detail)
            for job, one in listed.items()
        ],
        findings=findings,
        not_checked=list(dict.fromkeys(not_checked)),
        stack={name: version for result in reversed(everything) for name, version in result.stack.items()}
        | header.stack,
    )


def siblings_of(
    job: Job, results: Mapping[Job, Result], selected: Sequence[Job], devices: Sequence[Device]
) -> Siblings:
    """Say how the other devices did at this job's check."""
    if job.device is None or job.check.scope not in ("device", "peers", "group"):
        return Siblings()
    models = {device.id: device.name for device in devices}
    others = [other for other in selected if other.id == job.id and other != job]
    return Siblings(
        one_passed=any(
            models.get(str(other.device)) == models[job.device] and results[other].outcome == "passed"
            for other in others
            if other in results
        ),
        # Once a kernel is seen to be wrong alike on two devices, no other wrong value proves anything by itself.
        one_is_alike=any(
            _are_alike(mine, results[mine].failure, theirs, results[theirs].failure)
            for mine in results
            if mine.device == job.device and results[mine].failure
            for theirs in results
        ),
        one_is_missing=any(other not in results for other in others),
    )


def _judged(job: Job, results: Mapping[Job, Result], selected: Sequence[Job], devices: Sequence[Device]) -> Result:
    result = results[job]
    if result.failure is None:
        return result
    first = judge(result.findings[0], result.failure, siblings_of(job, results, selected, devices))
    return replace(result, findings=[first, *result.findings[1:]])


def _are_alike(job: Job, failure: Failure | None, other_job: Job, other: Failure | None) -> bool:
    if failure is None or other is None or job == other_job or job.id != other_job.id:
        return False
    # A kernel that does not repeat on either device is more likely built that way than broken twice.
    is_same = (
        _DEVICE_NAME.sub("", failure.seen) == _DEVICE_NAME.sub("", other.seen)
        or failure.proof == other.proof == "unrepeatable"
    )
    return failure.kind == other.kind == "wrong" and is_same


def _folded(findings: list[Finding]) -> list[Finding]:
    """One wrong product spoils every later check on its device. The first with evidence tells the story."""
    kept: dict[tuple[str, str | None, str], Finding] = {}
    for finding in findings:
        if finding.blame in DRAIN_BLAMES and finding.evidence is None:
            finding = replace(finding, blame="unknown")
        key = finding.code, finding.device, "" if code_of(finding.code).spreads else finding.message
        if key not in kept or (finding.evidence and not kept[key].evidence):
            kept[key] = finding
    return list(kept.values())


def missed_drills(settings: Settings, findings: list[Finding]) -> list[Finding]:
    """Return a finding for each drill that a finished run has not noticed."""
    missed = []
    for drill in settings.drills:
        seen = [finding for finding in findings if finding.device in (drill.device, None)]
        if not any(one.severity == "fail" or (drill.fault == "slow" == one.code) for one in seen):
            message = f"the planted fault was not found: no check noticed {drill.fault} on this device"
            fix = "Select the checks that meet it. `slow` needs the standard level, and a sibling or a baseline."
            missed.append(Finding("drill-missed", "fail", "unknown", message, fix, "configure", drill.device))
    return missed
