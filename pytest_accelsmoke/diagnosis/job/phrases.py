"""How programs word an error, progress or success, where the catalogue has no entry. Each takes a line's message."""

import re

from pytest_accelsmoke.diagnosis.job.prefixes import Level

_EXCEPTION = re.compile(r"\s*(?:what\(\): +\S|(?:[\w.]*[A-Za-z]Error\w*|[\w.]*Exception)(?:\(\w+\))?(?::|\s*$))")
_COMPLAINT = re.compile(
    r"\b(?:ERROR|FATAL|CRITICAL|FAILED|Error|Fatal|fatal|panic:|error:|command not found|Check failed)(?!\w)"
    r"|[A-Za-z](?:Error|Exception):|Assertion .{0,200} failed|: can't open file |^Could not override "
    r"|exec format error|bad interpreter|failed, exiting|aborting with error"
)
_COMPILER_ERROR = re.compile(
    r"\.(?:cu?h?|cc|cpp|h|hpp|hip)(?::\d+){1,2}: (?:fatal )?error: |\.(?:cu|cuh|h|hpp)\(\d+\): (?:catastrophic )?error"
    r"|\bld: cannot find |^(?:nvcc|ptxas) fatal|^(?:gcc|g\+\+|c\+\+|cc1\w*|clang\S*|icpx): (?:fatal )?error: "
)
_BUILD_FAILED = re.compile(
    r"returned non-zero exit status|CalledProcessError|Error (?:building|compiling objects for) extension"
    r"|(?i:ninja\W+build (?:stopped|failed))|CppCompileError"
)
_NO_FAILURE = re.compile(
    r"Warning|WARN|[Nn]on-fatal"  # a warning
    r"|\bexcept |\braise |File \""  # quoted code
    r"|(?i:error)\W{1,3}(?:0|None)\b|rror:? \d*\.\d"  # a metric
    r"|^frame #|^Exception (?:raised from|ignored|in thread)|^\S+ FAILED$|Logging error"  # parts of other messages
)
_PROGRESS = re.compile(
    r"(?i:\b(?:global_)?(?:step|iter|iteration|epoch|batch)s?\b\W{1,4}\d|\b\w*loss\W{1,4}\d)|100%\||POST .*\" 200 OK"
    r"|(?i:\b(?:accuracy|acc@?1|top-?1|perplexity|ppl|reward|gen\w* throughput(?: \(token/s)?)\W{1,4}(?!0\.0+\b)\d)"
    r"|(?i:(?<![\d.])(?!0\.0+ )[\d.]{1,12} ?(?:tok(?:en)?s?|samples|images|img|requests)/s)"
    r"|(?i:\b(?:bandwidth|tflop\S*) *: *\d)"
)
# A tracker prints the run's last figures after a crash too.
_SUMMARY = re.compile(r"wandb:|swanlab:|COMET")
_BAR = re.compile(r"(?<!100)%\|[^|]{0,200}\| *(\d+)/")
_PREPARING = re.compile(r"(?i)load|captur|fetch|pars|resolv|map\b|tokeniz|generating \w+ split|\.safetensors|\.bin")
_SUCCESS = re.compile(
    r"(?i:\b(?:training|fine-?tuning|evaluation|inference|generation)(?: is| has| was)? (?:done|complete|finished)"
    r"|(?:finished|done) training\b|(?:exits|completed|finished) successfully|successfully (?:completed|finished)"
    r"|'train_runtime'|Trainer\.fit. stopped|final validation|\bjob \S+ succeeded"
    r"|trial \S+ completed after|\*{5} (?:train|eval|predict) metrics)"
)
# A batch script echoes such a line with the date, whatever became of the program.
_ECHO = re.compile(r"(?i)\b(?:done|completed?|finished)(?: (?:at|on)\b|:)\W*(?:[A-Z][a-z]{2} |\d{4}-)")
_DONE = re.compile(
    r"(?i)\W*(?:all )?(?:done|finished|completed?|success)\W*$"
    r"|.{0,200}?(?:generated text\W|\b(?:model|weights|results?|outputs?|adapter)s? (?:\w+ )?(?:saved|written)\b"
    r"|\b(?:saved|wrote) (?:\w+ ){0,2}(?:model|weights|results?|outputs?)\b|\d passed\b)"
)
_STAGE_DONE = re.compile(
    r"(?i)(?!\W*(?:job|script|slurm)\b).{0,120}?\b(?:done|finished|completed?|succeeded|ready|passed)"
    r"(?:[.!]*$|[,:]| in \d| after \d| successfully)"
)
_SERVING = re.compile(r"ready to roll|startup complete|Uvicorn running on")
_TROUBLE = re.compile(r"(?i)\berror\b(?!_)|fail|exception|abort(?!ed_)|\bnan\b(?! iter)|\bnot\b|timeout|killed")
_STOPPING = re.compile(
    r"(?i)wait|shut|stop|kill|exit|terminat|clean|clos|destroy|finished server|retry|\" [45]\d\d |\"GET "
)
_GOING_ON = re.compile(
    r"(?i)\bignoring\b|falling back|(?<!this exception and )fall(?:s|ing)? back to"
    r"|\bretrying\b|will retry|\bskipping\b(?! transport)"
    r"|continuing with|(?:halving|reducing|trying) (?:the |a smaller )?batch"
    r"|(?:safe to|can be (?:safely )?|safely )ignore"
    r"|\bignored?\b(?! in)(?:\.?$| \w+ error)|to (?:silence|suppress) this|\b(?:using|trying) another"
    r"|going to /tmp instead|Could not load bitsandbytes native|\bnon-?fatal\b"
)
_IGNORED = re.compile(r"Exception ignored|--- Logging error ---|Error in atexit|on exit barrier|^Call stack:")
_CAUGHT = re.compile(r"Exception in (?:thread|callback|ASGI)|(?:Task|Future) exception was never|\b(?:WARNING|INFO)\b")
_FATAL = re.compile(r"encountered a fatal error|hit an exception|failed to start|EngineDeadError")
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


def is_compiler_error(text: str) -> bool:
    return _COMPILER_ERROR.search(text, 0, 600) is not None


def says_build_failed(text: str) -> bool:
    """Whether an error only says that a command or a build failed, and leaves the reason to the compiler."""
    return _BUILD_FAILED.search(text) is not None


def shows_progress(body: str) -> bool:
    return _PROGRESS.search(body, 0, 400) is not None and not _TROUBLE.search(body, 0, 400) and not _SUMMARY.match(body)


def bar_position(body: str) -> str | None:
    """How far an unfinished progress bar has come; "" if it only shows the job getting ready."""
    match = _BAR.search(body, 0, 400) if "%|" in body else None
    if match is None or _TROUBLE.search(body, match.end(), 600):
        return None
    return "" if _PREPARING.search(body, 0, match.start()) else match[1]


def shows_life(body: str, level: Level | None) -> bool:
    """Whether a line shows the job at work, and neither waiting nor ending: it informs, or ends a stage."""
    if level != "info" and (level or body.startswith(" ") or not _STAGE_DONE.match(body) or _ECHO.search(body, 0, 99)):
        return False
    return not (body.startswith("NCCL") or _TROUBLE.search(body, 0, 400) or _STOPPING.search(body, 0, 400))


def says_success(body: str) -> bool:
    return _SUCCESS.search(body, 0, 400) is not None and not (
        _TROUBLE.search(body, 0, 400) or _ECHO.search(body, 0, 99)
    )


def says_serving(body: str) -> bool:
    return _SERVING.search(body, 0, 400) is not None


def says_done(body: str) -> bool:
    """Whether the line is a result, which need not be the last, or a bare "done", which also follows a failure."""
    return _DONE.match(body, 0, 400) is not None and not _TROUBLE.search(body, 0, 100)


def says_going_on(text: str) -> bool:
    return _GOING_ON.search(text) is not None


def says_fatal(text: str) -> bool:
    """Whether a server says that its engine is lost. Its front end goes on answering for a while."""
    return _FATAL.search(text) is not None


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
