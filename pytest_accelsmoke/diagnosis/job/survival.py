"""Tells the errors that a job survived from those that ended it."""

from bisect import bisect_right

from pytest_accelsmoke.diagnosis.job.model import Event, Job, Log
from pytest_accelsmoke.diagnosis.job.phrases import says_fatal

# Other ranks print on for a moment after one has failed.
_DYING_LINES = 100
_DYING_TRACEBACK_LINES = 2000
_DYING_STEPS = 2
_PARTINGS = ("rank-failed", "peer-closed-connection", "nccl-remote-error")
_DEADLY = (
    *("process-killed", "process-aborted", "segmentation-fault", "bus-error", "arithmetic-trap", "collective-timeout"),
    *("illegal-memory-access", "device-side-assert", "kernel-launch-failure", "amd-page-fault"),
)


def split_survived(job: Job) -> tuple[list[Event], list[Event]]:
    """Return the failures, and the errors that the job went on from."""
    survived = {event for log in job.logs for event in _survived_in(log)}
    failures = [event for event in job.events if event not in survived]
    if job.has_failed and not any(map(_may_be_the_cause, failures)):
        last = [event for event in job.events if _may_be_the_cause(event) and _is_near_the_end(event)][-1:]
        survived, failures = survived - set(last), failures + last
    if all(event.role in ("symptom", "wrapper") and event.level == "warning" for event in failures):
        # Ranks warn of closed connections at the end of any job.
        return [], job.events
    if not job.has_failed and all(map(_leaves_no_mark, failures)):
        return [], job.events
    if not any(_may_be_the_cause(event) for event in failures):
        first_failures = {event.log: event.line for event in reversed(failures) if event.role != "note"}
        survived -= {event for event in survived if _explains(event, first_failures)}
    # A fault that ended the job on one host is also a fault on the hosts that got over it.
    faults = {event.cause for event in job.events if event not in survived and event.cause and event.cause.blames_node}
    survived = {event for event in survived if event.dismissed or event.cause not in faults}
    return [event for event in job.events if event not in survived], [e for e in job.events if e in survived]


def _leaves_no_mark(event: Event) -> bool:
    """Whether an error is too slight to show that the job failed, where nothing else shows it."""
    log, cause = event.log, event.cause
    if log.exits or event.from_kernel or _is_deadly(event) or (cause and (cause.blames_node or cause.role == "note")):
        return False
    if _is_noise_of_ending(event):
        return True
    notices = sum(line > event.line for line in log.notices)
    has_result = max(log.end, log.serving) > event.line
    if event.level in ("info", "warning") or (cause is None and event.form == "message"):
        return notices > 0 or has_result
    # WARN is NCCL's gravest level, so that there it takes more than a line of information.
    if has_result and event.form == "message" and "WARN" in event.text:
        return True
    if event.form == "uncaught" or event.role in ("symptom", "wrapper"):
        return False
    steps = _steps_after(event)
    return notices == log.notices.maxlen or steps >= _DYING_STEPS + bool(cause) or (has_result and steps > 0)


def _is_noise_of_ending(event: Event) -> bool:
    """Whether a helper or a peer says that the program is gone, after it gave a result and did no more work."""
    log, cause = event.log, event.cause
    if cause is None or not 0 < log.end < event.line or (_has_progress_after(log, log.end) and not log.success):
        return False
    if cause.code == "helper-process-gone":
        return event.frame is None or event.frame.in_library
    return cause.code in _PARTINGS and event.form == "message"


def _survived_in(log: Log) -> list[Event]:
    last_exit = max((exit.line for exit in log.exits), default=0)
    last_errors = {event.origin: event for event in log.events if _ends_a_process(event)}
    return [event for event in log.events if _is_survived(event, last_exit, last_errors.get(event.origin))]


def _is_survived(event: Event, last_exit: int, last_error: Event | None) -> bool:
    log = event.log
    if event.from_kernel and event.cause:
        return False
    if event.dismissed or _is_teardown(event):
        return True
    if event.form in ("uncaught", "exception") and event.level is None:
        return _outlived_exception(event, last_exit, last_error)
    has_progress = _next_progress(event) is not None
    succeeded = max(log.success, log.serving) > max(event.line, last_exit)
    if _is_deadly(event) or (event.role == "wrapper" and event.line <= last_exit):
        return succeeded and has_progress
    if event.cause is None and event.form == "message" and not log.exits:
        # An unknown error line has nothing for it but its place at the end.
        went_on = len(log.notices) == log.notices.maxlen and log.notices[0] > event.line
        if went_on or log.end > event.line or log.last_line > event.line + _DYING_LINES:
            return True
    return has_progress or succeeded


def _is_deadly(event: Event) -> bool:
    """Whether no process goes on after this message, so that later steps are buffered output or other ranks'."""
    cause = event.cause
    if cause is None or event.level in ("info", "warning"):
        return False
    if cause.code == "rank-failed":
        return says_fatal(event.text)
    return cause.area == "schedulers" or cause.blame == "hardware" or cause.code in _DEADLY


def _is_teardown(event: Event) -> bool:
    """Whether a library complains of its peers' going, after the work has succeeded."""
    log = event.log
    if not 0 < log.success < event.line or log.exits or _has_progress_after(log, log.success):
        return False
    if event.cause:
        is_crash = event.cause.code in ("process-aborted", "collective-timeout")
        return event.role in ("symptom", "wrapper") and not is_crash
    return event.form == "message" or (event.form == "caught" and event.frame is not None and event.frame.in_library)


def _outlived_exception(event: Event, last_exit: int, last_error: Event | None) -> bool:
    """Python writes buffered output after a traceback, so later progress alone proves nothing."""
    log, is_bare = event.log, event.form == "exception"
    is_repeat = last_error is not None and event.cause is not None and last_error.cause is event.cause
    next_error = last_error.line if last_error and not is_repeat else 0
    if is_bare and event.cause is None and next_error > event.line + _DYING_LINES:
        return True
    progress = _next_progress(event)
    if progress is None:
        return is_bare and log.serving > max(event.line, last_exit)
    has_ended_well = max(log.end if is_bare else log.success, log.serving) > max(event.line, last_exit)
    # Only a rank's prefix shows that the process which failed later is the same one.
    return has_ended_well or (next_error > progress and (is_bare or event.origin.rank is not None))


def _ends_a_process(event: Event) -> bool:
    if event.dismissed or event.level in ("info", "warning"):
        return False
    return event.cause is None or (event.role in ("root", "broad") and event.form != "message")


def _may_be_the_cause(event: Event) -> bool:
    return event.role in ("root", "broad") or (event.cause is None and event.form != "message")


def _explains(event: Event, first_failures: dict[Log, int]) -> bool:
    """Whether an error that seemed survived is the best cause of a failure that has no other."""
    if event.dismissed or not first_failures or not _may_be_the_cause(event):
        return False
    if event.cause and event.cause.blames_node:
        return True
    distance = first_failures.get(event.log, 0) - event.line
    # The tracebacks of many workers can stand between an exception and the launcher's report.
    reach = _DYING_TRACEBACK_LINES if event.form == "caught" else _DYING_LINES
    # A server first says that its engine is lost, and then why.
    earliest = -_DYING_LINES if event.form == "caught" else 0
    return event.log in first_failures and earliest < distance <= reach and _is_near_the_end(event)


def _is_near_the_end(event: Event) -> bool:
    is_slight = event.dismissed or event.level in ("info", "warning")
    return not is_slight and event.log.serving < event.line and _steps_after(event) <= _DYING_STEPS


def _next_progress(event: Event) -> int | None:
    progress = event.log.progress
    index = bisect_right(progress, event.line)
    return progress[index] if index < len(progress) else None


def _steps_after(event: Event) -> int:
    return len(event.log.progress) - bisect_right(event.log.progress, event.line)


def _has_progress_after(log: Log, line: int) -> bool:
    return bool(log.progress) and log.progress[-1] > line
