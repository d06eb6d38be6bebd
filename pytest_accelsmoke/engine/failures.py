"""Turns a call that went wrong into a finding: where, what was seen, whose fault it is and what to do."""

import traceback
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.checks.suite import Job, Result
from pytest_accelsmoke.process.worker import WorkerError, WorkerHung, WorkerRaised, read_tail
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import one_line

_VENDOR_LOG_SUFFIXES = (".log", ".INFO", ".ERROR")
_MOST_VENDOR_LOGS = 32
_TAKE_IT_OUT = (
    "Take the device out of service and run the vendor's diagnostics. "
    "If other nodes with this software fail alike, suspect the software instead."
)
_REPORT_IT = "This is a bug in pytest-accelsmoke, not a fault of the node. Run again with -v and report the traceback."


def import_failure(backend: Backend, error: WorkerError, scratch: Path) -> Finding:
    """Always the environment's, a crash too: one bad image must not drain a fleet."""
    kinds = error.kinds if isinstance(error, WorkerRaised) else ()
    if "Unusable" in kinds:
        return judge("import", error, scratch)
    seen, fix = one_line(str(error), 400), backend.install_command
    if "ModuleNotFoundError" not in kinds:
        fix = fix.replace("pip install", "pip install --force-reinstall", 1)
        if cause := root_cause(error, scratch):
            seen, fix = cause.message, f"{cause.fix} To reinstall: {fix}"
    what = "torch" if backend.kind in ("cpu", "cuda") else f"torch or its {backend.kind} package"
    return Finding("import-failed", "fail", "environment", f"{what} cannot be imported: {seen}", fix, "configure")


def failed(job: Job, error: WorkerError, scratch: Path, seconds: float = 0.0) -> Result:
    finding = replace(judge(job.check.id, error, scratch), device=job.device)
    trace = error.traceback + (f"\nThe worker's output:\n{error.output}" if error.output.strip() else "")
    return Result("failed", seconds, findings=[finding], traceback=trace)


def judge(activity: str, error: WorkerError, scratch: Path) -> Finding:
    """`activity` names the check, and starts the message."""
    if isinstance(error, WorkerRaised):
        return _judge_exception(activity, error, scratch)
    where = f", at: {error.step}" if error.step else ""
    if isinstance(error, WorkerHung):
        fix = "Read the kernel log (dmesg), then reset the device or reboot. If it is only slow, raise --accel-timeout."
        finding = Finding("hang", "fail", "system", f"{activity} hung: {error}{where}", fix, "reset")
    else:
        fix = "Read the kernel log (dmesg) for a driver fault or an out-of-memory kill; -v shows the worker's stack."
        finding = Finding("crash", "fail", "system", f"{activity} crashed: {error}{where}", fix, "inspect")
    if "SIGKILL" in str(error) and _ran_into_its_memory_limit():
        message = f"{finding.message}; the job's or the container's memory limit was reached"
        return Finding("crash", "fail", "environment", message, "Allow about 2 GiB for each device.", "configure")
    cause = root_cause(error, scratch)
    if cause is None or cause.blame == "unknown":
        return finding
    blame = "system" if cause.blame in ("busy", "data") else cause.blame
    return replace(finding, blame=blame, message=f"{finding.message}; {cause.message}", fix=cause.fix)


def _ran_into_its_memory_limit() -> bool:
    from pytest_accelsmoke.host.resources import cgroup_oom_kills

    return cgroup_oom_kills() > 0


def _judge_exception(activity: str, error: WorkerRaised, scratch: Path) -> Finding:
    seen = one_line(error.details["message"], 500)
    if "Unusable" in error.kinds:
        finding: Finding = error.details["finding"]
        return finding
    if "WrongValues" in error.kinds:
        message = f"{activity} gave wrong values: {seen}"
        return Finding("wrong-result", "fail", "hardware", message, _TAKE_IT_OUT, "inspect")
    if "RanOnHost" in error.kinds:
        fix = "Install the vendor's kernel package for this chip, in the version that matches torch."
        message = f"{activity} fell back to the CPU: {seen}"
        return Finding("cpu-fallback", "fail", "environment", message, fix, "configure")

    cause = root_cause(error, scratch)
    if cause is not None and cause.code == "device-out-of-memory":
        message = f"the device is busy: {activity} needs little memory, and found none free; {seen}"
        return busy(message)
    if cause is not None:
        return replace(cause, message=f"{cause.message} (in {activity})")
    text = one_line(str(error), 500)
    if _is_the_runtimes(error):
        fix = "Run again with -v for the traceback, and read the kernel log (dmesg)."
        return Finding("device-error", "fail", "unknown", f"{activity} raised an error: {text}", fix, "inspect")
    return Finding("internal-error", "fail", "unknown", f"{activity} could not run: {text}", _REPORT_IT, "retry")


def beside_a_sound_sibling(finding: Finding) -> Finding:
    """In a job's log, a kernel that dies may be the job's own. Ours has just run well on a device of the same model."""
    if finding.blame not in ("unknown", "data") or finding.code == "internal-error":
        return finding
    return replace(finding, blame="hardware", fix=_TAKE_IT_OUT, action="inspect")


def on_a_shared_device(finding: Finding) -> Finding:
    """A library that cannot start beside another process has found no room."""
    if finding.code.endswith("-init-failed"):
        return busy(f"the device is busy: {finding.message}", finding.device)
    return finding


def busy(message: str, device: str | None = None) -> Finding:
    fix = "Wait for the other process to end, or stop it, and run again."
    return Finding("device-busy", "fail", "busy", message, fix, "retry", device)


def internal_error(error: BaseException) -> Finding:
    frame = traceback.extract_tb(error.__traceback__)[-1:]
    where = f" ({Path(frame[0].filename).name}, line {frame[0].lineno})" if frame else ""
    message = f"accelsmoke itself failed: {one_line(repr(error), 300)}{where}"
    return Finding("internal-error", "fail", "unknown", message, _REPORT_IT, "retry")


def root_cause(error: WorkerError, scratch: Path) -> Finding | None:
    """The catalogue's best match in the exception, the worker's output and the vendor's logs."""
    from pytest_accelsmoke.diagnosis.matcher import diagnose, is_symptom

    for text in (_exception_text(error), error.output, "\n".join(_vendor_logs(scratch))):
        if causes := [finding for finding in diagnose(text) if not is_symptom(finding.code)]:
            return causes[0]
    return None


def only_follows_a_peer(error: WorkerError) -> bool:
    """Whether a rank failed because another did: its connection was closed, or its wait timed out."""
    from pytest_accelsmoke.diagnosis.matcher import diagnose, is_symptom

    codes = [finding.code for finding in diagnose(f"{_exception_text(error)}\n{error.output}")]
    return bool(codes) and all(map(is_symptom, codes))


def is_wrong_result(error: WorkerError) -> bool:
    return isinstance(error, WorkerRaised) and "WrongValues" in error.kinds


def spoils_the_worker(error: WorkerError) -> bool:
    """After an error of the runtime, every later call in that process may fail too."""
    return not isinstance(error, WorkerRaised) or _is_the_runtimes(error)


def _is_the_runtimes(error: WorkerRaised) -> bool:
    """torch turns the errors of a driver or a vendor's library into these."""
    return (
        bool({"RuntimeError", "DeferredCudaCallError", "DeferredNpuCallError"} & set(error.kinds))
        and "RecursionError" not in error.kinds
    )


def _exception_text(error: WorkerError) -> str:
    if not isinstance(error, WorkerRaised):
        return ""
    # The messages of the whole chain, without the source lines, in which a library may quote any error.
    return "\n".join(line for line in error.traceback.splitlines() if not line.startswith("  ")) + f"\n{error}"


def _vendor_logs(scratch: Path) -> Iterator[str]:
    try:
        paths = list(
            islice((path for path in scratch.rglob("*") if path.suffix in _VENDOR_LOG_SUFFIXES), _MOST_VENDOR_LOGS)
        )
    except OSError:
        return
    yield from map(read_tail, paths)
