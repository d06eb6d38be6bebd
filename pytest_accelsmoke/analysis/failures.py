"""Turns a failure into a finding: where, what was seen, whose fault it is and what to do."""

from dataclasses import dataclass, replace

from pytest_accelsmoke.analysis.blame import blame_node
from pytest_accelsmoke.analysis.observations import Failure
from pytest_accelsmoke.results import Evidence, Finding
from pytest_accelsmoke.text import one_line

_STUCK_SECONDS = 20.0
# A compilation that has not ended after this long, though its sibling's has, is no longer merely slow.
_LONGEST_COMPILATION_SECONDS = 300.0
_LOG_LINES, _LOG_LINE_CHARACTERS = 8, 300
_TAKE_IT_OUT = "Take the device out of service and run the vendor's diagnostics."
_SUSPECT_SOFTWARE = "Compare torch, the vendor's libraries and the job's variables with those of a node that passes."
REPORT_IT = (
    "This is a bug in pytest-accelsmoke, not a fault of the node. Run again with --accel-log=PATH and report it."
)


@dataclass(frozen=True)
class Siblings:
    """How the other devices did at the same check."""

    # One of the same model passed it.
    one_passed: bool = False
    # One is wrong in just the same way, here or at another check.
    one_is_alike: bool = False
    # One had not got that far when the run was stopped.
    one_is_missing: bool = False


def describe(failure: Failure) -> Finding:
    """Return the finding for a failure. It blames the node only where the driver's own message does."""
    finding = _describe(failure)
    if not failure.log_tail or finding.blame != "unknown":
        return finding
    # The log itself is removed with the run's scratch folder.
    lines = (one_line(line, _LOG_LINE_CHARACTERS) for line in failure.log_tail.strip().splitlines()[-_LOG_LINES:])
    fix = "Read the end of the runtime's log in this message (-v shows more), and the kernel log (dmesg)."
    return replace(
        finding,
        message=f"{finding.message}; the runtime's log ends: {' | '.join(lines)}",
        fix=finding.fix if failure.kind == "hang" else fix,
    )


def _describe(failure: Failure) -> Finding:
    activity, seen, cause = failure.activity, failure.seen, failure.cause
    if failure.kind == "wrong":
        return Finding(
            "wrong-result", "fail", "unknown", f"{activity} gave wrong values: {seen}", _SUSPECT_SOFTWARE, "inspect"
        )
    if failure.kind == "fallback":
        fix = "Install the vendor's kernel package for this chip, in the version that matches torch."
        return Finding(
            "cpu-fallback", "fail", "environment", f"{activity} fell back to the CPU: {seen}", fix, "configure"
        )
    if failure.kind == "refusal" and cause is not None:
        return cause
    if failure.limit_hit and not (cause and cause.evidence):
        return job_limit(f"{activity} was stopped by {failure.limit_hit}: {seen}")
    if failure.needs_more_time and not (cause and cause.evidence):
        message = f"out of time: {activity} was still starting or compiling after {failure.waited:g} s"
        return Finding("out-of-time", "fail", "unknown", message, "Run again with a longer --accel-deadline.", "retry")
    if failure.kind in ("hang", "crash"):
        return _describe_silence(failure)
    if cause is not None and cause.code == "device-out-of-memory":
        return busy(f"the device is busy: {activity} needs little memory, and found none free; {seen}")
    if cause is not None:
        return replace(cause, message=f"{cause.message} (in {activity})")
    if failure.kind == "error":
        fix = "Run again with -v for the traceback, and read the kernel log (dmesg)."
        return Finding("device-error", "fail", "unknown", f"{activity} raised an error: {seen}", fix, "inspect")
    return Finding("internal-error", "fail", "unknown", f"{activity} could not run: {seen}", REPORT_IT, "retry")


def judge(finding: Finding, failure: Failure, siblings: Siblings = Siblings()) -> Finding:
    """Return a failure's finding with its final blame: the node's, if there is evidence for that."""
    if finding.blame not in ("unknown", "data"):
        return finding
    evidence = evidence_for(failure, siblings)
    if evidence is None and failure.kind == "wrong" and siblings.one_is_alike and not failure.is_between_devices:
        return replace(
            finding,
            blame="environment",
            action="configure",
            fix=f"Devices that are wrong alike point at software. {finding.fix}",
        )
    if evidence is None:
        notes = [f"{failure.limit_near} may explain it"] if failure.limit_near else []
        notes += ["it did not come again in a fresh process"] if failure.came_again is False else []
        return replace(finding, message="; ".join([finding.message, *notes]))
    if failure.is_between_devices or failure.kind in ("hang", "crash"):
        return blame_node(finding, "system", evidence)
    return blame_node(replace(finding, fix=_TAKE_IT_OUT, action="inspect"), "hardware", evidence)


def evidence_for(failure: Failure, siblings: Siblings) -> Evidence | None:
    """Return the kind of evidence that this failure gives against the node. docs/readiness.md has the rules."""
    contrast: Evidence | None = "contrast" if siblings.one_passed or failure.stands_out else None
    if failure.kind == "wrong":
        return contrast if siblings.one_is_alike or siblings.one_is_missing else failure.proof or contrast
    if failure.limit_hit or failure.limit_near or failure.waits in ("import", "other"):
        return None
    if failure.kind in ("crash", "error"):
        return contrast if failure.came_again else None
    if failure.kind != "hang" or failure.needs_more_time:
        return None
    if failure.may_be_compiling:
        return contrast if failure.waited >= _LONGEST_COMPILATION_SECONDS else None
    if failure.waits == "start":
        return None if failure.was_cut_short else "stuck"
    is_long = failure.waited >= _STUCK_SECONDS or not failure.was_cut_short
    return "stuck" if failure.waits == "device" and is_long else contrast


def needs_second_try(finding: Finding, failure: Failure) -> bool:
    """Whether this failure would be evidence, beside a sound sibling, if it came again in a fresh process."""
    with_both = evidence_for(replace(failure, came_again=True), Siblings(one_passed=True))
    return failure.kind in ("crash", "error") and finding.blame in ("unknown", "data") and with_both is not None


def busy(message: str, device: str | None = None) -> Finding:
    fix = "Wait for the other process to end, or stop it, and run again."
    return Finding("device-busy", "fail", "busy", message, fix, "retry", device)


def job_limit(message: str) -> Finding:
    fix = "Read the job's limits (ulimit -a, and those of its scheduler or container), raise that one, and run again."
    return Finding("job-limit", "fail", "environment", message, fix, "configure")


def _describe_silence(failure: Failure) -> Finding:
    seen = failure.seen + (f", at: {failure.step}" if failure.step else "")
    if failure.kind == "hang":
        fix = "Read the kernel log (dmesg), then reset the device or reboot. If it is only slow, raise --accel-timeout."
        finding = Finding("hang", "fail", "unknown", f"{failure.activity} hung: {seen}", fix, "reset")
    else:
        fix = "Read the kernel log (dmesg) for a driver fault; -v shows the worker's stack."
        finding = Finding("crash", "fail", "unknown", f"{failure.activity} crashed: {seen}", fix, "inspect")
    cause = failure.cause
    if cause is None or cause.blame in ("unknown", "busy", "data"):
        return finding
    return replace(cause, code=finding.code, message=f"{finding.message}; {cause.message}")
