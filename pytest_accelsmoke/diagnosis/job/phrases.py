"""How programs word an error, progress or success, where the catalogue has no entry. Each takes a line's message."""

import re

from pytest_accelsmoke.diagnosis.job.prefixes import Level

_EXCEPTION = re.compile(r"\s*(?:what\(\): +\S|(?:[\w.]*[A-Za-z]Error\w*|[\w.]*Exception)(?:\(\w+\))?(?::|\s*$))")
_COMPLAINT = re.compile(
    r"\b(?:ERROR|FATAL|CRITICAL|FAILED|Error|Fatal|fatal|panic:|error:|command not found|Check failed)(?!\w)"
    r"|[a-z](?:Error|Exception):|Assertion .{0,200} failed"
)
_NO_FAILURE = re.compile(
    r"Warning|WARN|[Nn]on-fatal"  # a warning
    r"|\bexcept |\braise |File \""  # quoted code
    r"|(?i:error)\W{1,3}(?:0|None)\b|rror:? \d*\.\d"  # a metric
    r"|^frame #|^Exception (?:raised from|ignored|in thread)|^\S+ FAILED$|Logging error"  # parts of other messages
)
_PROGRESS = re.compile(
    r"(?i:\b(?:global_)?(?:step|iter|iteration|epoch|batch)s?\b\W{1,4}\d|\b\w*loss\W{1,4}\d)|100%\||\" 200 OK"
    r"|(?i:\b(?:accuracy|generation throughput)\W{1,4}(?!0\.0 )\d)"
)
_SUCCESS = re.compile(
    r"(?i:\b(?:training|fine-?tuning|evaluation|inference|generation)(?: is| has| was)? (?:done|complete|finished)"
    r"|(?:finished|done) training\b|(?:exits|completed|finished) successfully|successfully (?:completed|finished)"
    r"|ready to roll|startup complete|'train_runtime'|Trainer\.fit. stopped|final validation|\bjob \S+ succeeded)"
)
_DONE = re.compile(r"(?i)\W*(?:all )?(?:done|finished|completed?|success)\W*$")
_TROUBLE = re.compile(r"(?i)\berror\b(?!_)|fail|exception|abort|\bnan\b(?! iter)|\bnot\b|timeout|killed")
_GOING_ON = re.compile(
    r"(?i)\bignoring\b|falling back|fall(?:s|ing)? back to|\bretrying\b|will retry|\bskipping\b(?! transport)"
    r"|continuing with|(?:halving|reducing) (?:the )?batch|(?:safe to|can be (?:safely )?|safely )ignore"
)
_IGNORED = re.compile(r"Exception ignored|--- Logging error ---|Error in atexit")
_CAUGHT = re.compile(r"Exception in (?:thread|callback|ASGI)|Task exception was never|\b(?:WARNING|INFO)\b")
_ANEW = re.compile(r"terminate called|Exception (?:ignored|in thread)|Process \S+:$|-- Process|srun:|slurmstepd|\+ ")
_BOILERPLATE = re.compile(
    r"\W*$|\s*(?:frame #|Exception raised from|Last error|TraceBack|warnings\.warn|Search for `cuda|@ +0x|PC: @)"
    r"|.{0,40}(?:might be asynchronously|For debugging consider|Compile with `TORCH_USE|Set TORCH|most recent call)"
    r"|.{0,200}%\|"
)


def is_exception(body: str, level: Level | None) -> bool:
    return (
        level in (None, "error") and _EXCEPTION.match(body, 0, 300) is not None and not _NO_FAILURE.search(body, 0, 40)
    )


def is_complaint(body: str, level: Level | None) -> bool:
    if level in ("info", "warning") or not is_plain(body):
        return False
    return (level == "error" or _COMPLAINT.search(body) is not None) and not _NO_FAILURE.search(body)


def shows_progress(body: str) -> bool:
    return _PROGRESS.search(body, 0, 400) is not None and not _TROUBLE.search(body, 0, 400)


def says_success(body: str) -> bool:
    return _SUCCESS.search(body, 0, 400) is not None and not _TROUBLE.search(body, 0, 400)


def says_done(body: str) -> bool:
    """Whether the line is a bare "done", which a batch script also prints after a failure."""
    return len(body) < 100 and _DONE.match(body) is not None


def says_going_on(text: str) -> bool:
    return _GOING_ON.search(text) is not None


def says_ignored(heading: str) -> bool:
    """Whether Python prints the traceback under this line and goes on, as for an error in a destructor."""
    return _IGNORED.search(heading) is not None


def says_caught(heading: str) -> bool:
    return _CAUGHT.search(heading) is not None


def starts_anew(body: str) -> bool:
    """Whether this line cannot be the rest of an earlier message."""
    return _ANEW.match(body) is not None


def is_plain(body: str) -> bool:
    """Whether the line says anything of its own: it is no rule, no bar, no native frame and no stock advice."""
    return _BOILERPLATE.match(body) is None
