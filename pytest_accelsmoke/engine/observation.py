"""Gathers what can be known of a call that went wrong: its logs, the catalogue's view, and the job's limits."""

import contextlib
import re
import signal
import traceback
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from pytest_accelsmoke.analysis import failures
from pytest_accelsmoke.analysis.blame import blame_node
from pytest_accelsmoke.analysis.observations import Failure, Result
from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.process.worker import WorkerDied, WorkerError, WorkerHung, WorkerRaised, read_tail
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import one_line

_VENDOR_LOG_SUFFIXES = (".log", ".INFO", ".ERROR")
_MOST_VENDOR_LOGS = 32
_THREADS_OF_A_WORKER = 32
_LIMIT_MESSAGES = {
    "the limit on processes and threads": (
        "Resource temporarily unavailable|can't start new thread|[Tt]hread creation failed|pthread_create"
    ),
    "the limit on open files": "Too many open files",
    "the limit on a file's size": "File too large",
}
# A program that breaks gets one of these. Any other signal comes from a limit, a scheduler or a person.
_FAULT_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP, signal.SIGBUS)


def observe(
    activity: str, error: WorkerError, scratch: Path, is_cut_short: bool = False, compiles: bool = False
) -> Failure:
    """`is_cut_short`: the deadline has shortened the limit. `compiles`: kernels are compiled at first use."""
    from pytest_accelsmoke.host.limits import cgroup_oom_kills, thread_limit, tight_limit

    kinds, details = (error.kinds, error.details) if isinstance(error, WorkerRaised) else ((), {})
    base = Failure("bug", activity, one_line(str(error), 500), error.step, error.waits)
    if "WrongValues" in kinds or "RanOnHost" in kinds:
        kind: Any = "wrong" if "WrongValues" in kinds else "fallback"
        return replace(base, kind=kind, seen=one_line(details["message"], 500), proof=details.get("proof"))
    if "Unusable" in kinds:
        return replace(base, kind="refusal", cause=from_backend(details["finding"]))
    hit = _limit_named(f"{_exception_text(error)}\n{error.output}")
    cause = root_cause(error, scratch)
    if cause is None and spoils_the_worker(error):
        # gloo, for one, crashes without a word when it cannot start a thread.
        hit = hit or thread_limit(_THREADS_OF_A_WORKER)
    base = replace(base, cause=cause, limit_hit=hit, limit_near=tight_limit())
    if error.waits == "start" or (cause and _is_broad(cause)):
        base = replace(base, log_tail=_own_log(error.pid, scratch))
    if isinstance(error, WorkerHung):
        hit = "a signal that suspended its worker" if error.was_stopped else hit
        compiling = compiles and error.was_busy
        base = replace(base, needs_more_time=is_cut_short and compiles and (compiling or error.waits == "start"))
        return replace(
            base, kind="hang", limit_hit=hit, waited=error.limit, was_cut_short=is_cut_short, may_be_compiling=compiling
        )
    if not isinstance(error, WorkerDied):
        return replace(base, kind="error" if spoils_the_worker(error) else "bug")
    if error.status == -signal.SIGKILL and cgroup_oom_kills():
        message = "the job's or the container's memory limit was reached"
        cause = Finding("crash", "fail", "environment", message, "Allow about 2 GiB for each device.", "configure")
        return replace(base, kind="crash", cause=cause)
    if error.status is not None and error.status < 0 and -error.status not in _FAULT_SIGNALS:
        return replace(base, kind="crash", limit_hit="a signal, as a limit on memory or processor time sends")
    if error.status == -signal.SIGBUS:
        return replace(base, kind="crash", limit_near="a full /dev/shm or a changed file")
    is_unexplained = error.status is None and "Fatal Python error" not in error.traceback
    return replace(base, kind="crash", limit_near="a signal from outside" if is_unexplained else base.limit_near)


def failed(failure: Failure, error: WorkerError, device: str | None = None, seconds: float = 0.0) -> Result:
    trace = error.traceback + (f"\nThe worker's output:\n{error.output}" if error.output.strip() else "")
    trace += f"\nThe runtime's log:\n{failure.log_tail}" if failure.log_tail else ""
    finding = replace(failures.describe(failure), device=device)
    return Result("failed", seconds, findings=[finding], traceback=trace, failure=failure, is_binding=True)


def judged(failure: Failure) -> Finding:
    """Return the final finding for a failure that has no sibling to be compared with."""
    return failures.judge(failures.describe(failure), failure)


def import_failure(backend: Backend, error: WorkerError, scratch: Path) -> Finding:
    """Always the environment's, a crash too: one bad image must not drain a fleet."""
    failure = observe("the import of torch", error, scratch)
    if failure.kind == "refusal" or failure.limit_hit:
        return failures.describe(failure)
    seen, fix = one_line(str(error), 400), backend.install_command
    if "ModuleNotFoundError" not in getattr(error, "kinds", ()):
        fix = fix.replace("pip install", "pip install --force-reinstall", 1)
        if failure.cause:
            seen, fix = failure.cause.message, f"{failure.cause.fix} To reinstall: {fix}"
    what = "torch" if backend.install_command == Backend.install_command else f"torch or its {backend.kind} package"
    return Finding("import-failed", "fail", "environment", f"{what} cannot be imported: {seen}", fix, "configure")


def from_backend(finding: Finding) -> Finding:
    """A back end written for release 0.1.0 names no evidence. When it blames the node, it speaks for its driver."""
    if finding.evidence is None and (finding.blame == "hardware" or finding.blame == "system"):
        return blame_node(finding, finding.blame, "reported")
    return finding


def own_trouble(error: BaseException) -> Finding:
    """Return the finding for an exception in the engine itself, which says nothing about the node."""
    if limit := _limit_named(str(error)):
        return failures.job_limit(f"accelsmoke was stopped by {limit}: {one_line(str(error), 300)}")
    frame = traceback.extract_tb(error.__traceback__)[-1:]
    where = f" ({Path(frame[0].filename).name}, line {frame[0].lineno})" if frame else ""
    message = f"accelsmoke itself failed: {one_line(repr(error), 300)}{where}"
    fix = "Mend what the message names, and run again." if isinstance(error, OSError) else failures.REPORT_IT
    return Finding("internal-error", "fail", "unknown", message, fix, "retry")


def _limit_named(text: str) -> str | None:
    return next((limit for limit, pattern in _LIMIT_MESSAGES.items() if re.search(pattern, text)), None)


def root_cause(error: WorkerError, scratch: Path) -> Finding | None:
    """The catalogue's best match in the exception, the worker's output and the vendor's logs."""
    from pytest_accelsmoke.diagnosis.matcher import diagnose, is_symptom

    def best(text: str) -> Finding | None:
        return next((finding for finding in diagnose(text) if not is_symptom(finding.code)), None)

    cause = best(_exception_text(error)) or best(error.output)
    if cause is None or _is_broad(cause):
        # A broad error leaves its reason to the log. Only this process's own is sure to be about this error.
        logged = best(_own_log(error.pid, scratch))
        cause = logged if logged and (cause is None or not _is_broad(logged)) else cause
    return cause or best("\n".join(_vendor_logs(scratch)))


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


def _is_broad(finding: Finding) -> bool:
    from pytest_accelsmoke.diagnosis.catalogue import causes

    return finding.code in causes() and causes()[finding.code].role == "broad"


def _own_log(pid: int, scratch: Path) -> str:
    """Return the end of a process's log, from a library that names it as glog does. libtpu is one."""
    with contextlib.suppress(OSError):
        return "".join(map(read_tail, sorted(scratch.glob(f"*/*.log.INFO.*.{pid}"))))
    return ""


def _vendor_logs(scratch: Path) -> Iterator[str]:
    try:
        paths = list(
            islice((path for path in scratch.rglob("*") if path.suffix in _VENDOR_LOG_SUFFIXES), _MOST_VENDOR_LOGS)
        )
    except OSError:
        return
    yield from map(read_tail, paths)
