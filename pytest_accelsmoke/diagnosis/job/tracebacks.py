"""Follows the tracebacks of one process, line by line, and says which exception of a chain is the telling one."""

import re
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from pytest_accelsmoke.diagnosis.catalogue import ROLES, Cause, causes
from pytest_accelsmoke.diagnosis.job.model import Frame
from pytest_accelsmoke.diagnosis.signatures import SignatureSet, shape_of

HEADER = "Traceback (most recent call last)"
_FRAME = re.compile(r'File \\?"(?P<file>[^"]{1,400}?)\\?", line (?P<line>\d{1,9}),?(?: in (?P<function>\S+))?')
# As the package rich draws them.
_BOXED_FRAME = re.compile(r"│ (?P<file>\S{1,400}):(?P<line>\d{1,9}) in\b ?(?P<function>\S*)")
# As IPython prints them.
_CELL_FRAME = re.compile(
    r"(?:File (?P<file>\S{1,400}):(?P<line>\d{1,9}), in (?P<function>[\w.<>]+)"
    r"|(?P<cell>Cell In ?\[\d+\]), line (?P<row>\d{1,9}))"
)
_CELL_CODE = re.compile(r"-{0,4}> *\d+ +(.*)")
_BOXED_CODE = re.compile(r"│ ❱ +\d+ [│ ]*(.*?) *│?$")
_RAISED = re.compile(
    r"(?:[A-Za-z_][\w<>]*\.)*_?[A-Z]\w*(?:\(\w+\))?(?:: |:?\s*$)|[a-z_][\w.]*\.[a-z]*(?:error|timeout): "
)
_LINKS = ("During handling of the above exception", "The above exception was the direct cause", "Original Traceback")
# These exceptions go on with the traceback of another process.
_CARRIER = re.compile(r"\bray::\w|CheckpointException ranks|Caught \w+ in (?:DataLoader|replica|pin)")
_PROGRAM_STARTS = ("<module>", "_run_module_as_main", "_bootstrap")
# Clean-up code and the threads of trackers, whose errors end no job.
_CLEAN_UP = ("_run_finalizers", "_exit_function", "_exitfunc", "__del__")
_TRACKERS = ("/wandb/", "/swanlab/", "/tqdm/", "/usage/", "/sentry_sdk/", "/resource_tracker.py")
_TELLING_FRAMES = 6
_MOST_FRAMES = 200
_MOST_LINKS = 12


class Raised(NamedTuple):
    """One exception of a chain."""

    line: int
    text: str
    cause: Cause | None
    frames: list[Frame]
    message: str


@dataclass
class Traceback:
    # What an unknown launcher put before the first line, and so before the others.
    margin: str = ""
    frames: list[Frame] = field(default_factory=list)
    chain: list[Raised] = field(default_factory=list)
    # Whether frames are being printed, and no exception has followed them yet.
    is_open: bool = True
    is_linked: bool = False
    from_program_start: bool = False
    is_quoted: bool = False

    def without_margin(self, body: str) -> str:
        if "Exception Group" in self.margin:
            return re.sub(r"^ *\| ", "", body)
        start = body[: len(self.margin)]
        return body[len(self.margin) :] if shape_of(start.encode()) == shape_of(self.margin.encode()) else body

    def read_frames(self, body: str) -> bool:
        """Take this line if it is a frame or its source code."""
        if frame := parse_frame(body):
            if not self.frames and frame.function in _PROGRAM_STARTS:
                self.from_program_start = True
            self.frames = [*self.frames[-_MOST_FRAMES:], frame]
            return True
        if marked := _CELL_CODE.match(body):
            self.frames[-1:] = [frame._replace(code=marked[1]) for frame in self.frames[-1:]]
            return True
        if boxed := _BOXED_CODE.match(body):
            code = boxed[1]
        elif body.startswith((" ", "\t", "│", "╰")):
            code = body.strip() if body[0] in " \t" else ""
        else:
            return False
        if self.frames and not self.frames[-1].code:
            self.frames[-1] = self.frames[-1]._replace(code=code)
        return True

    def close(self, line: int, text: str, cause: Cause | None, message: str) -> None:
        raised = Raised(line, text, told_by_frames(text, self.frames) or cause, self.frames, message)
        self.chain = [*self.chain[:_MOST_LINKS], raised]
        self.frames, self.is_open, self.is_linked = [], False, _CARRIER.search(message) is not None

    @property
    def telling(self) -> Raised:
        """The exception that names the cause; else a symptom that began the chain; else the last of the job's own."""
        named = [raised for raised in self.chain if raised.cause and raised.cause.role in ("root", "broad")]
        if named:
            return min(named, key=lambda raised: ROLES.index(raised.cause.role) if raised.cause else 0)
        first = self.chain[0]
        unknown = [raised for raised in self.chain if raised.cause is None]
        return unknown[-1] if unknown and not (first.cause and first.cause.role == "symptom") else first


def parse_frame(body: str) -> Frame | None:
    match = _FRAME.match(body.lstrip(" \t|")) or _BOXED_FRAME.match(body) or _CELL_FRAME.match(body)
    if match and match["file"] is None:
        return Frame(match["cell"], int(match["row"]), "<module>")
    return Frame(match["file"], int(match["line"]), match["function"] or "") if match else None


def parse_stack_frame(body: str) -> Frame | None:
    """A frame of the stack that follows a fatal signal, which has no header to show an unknown launcher's margin."""
    return parse_frame(body[max(body.find('File "', 0, 200), 0) :])


def is_margin(text: str) -> bool:
    """Whether what stands before a traceback's header may stand before each of its lines."""
    return text.endswith((" ", ":", "]")) and "──" not in text and not re.fullmatch(r"\w+ {2,}", text)


def is_bystander(frames: list[Frame]) -> bool:
    """Whether an exception arose in clean-up code, or in a thread or process that only watches the job."""
    if frames and frames[0].function in _CLEAN_UP:
        return True
    inner = [frame for frame in frames if not frame.file.endswith(("/threading.py", "multiprocessing/process.py"))]
    if not inner or not all(frame.in_library for frame in inner):
        return False
    is_own_thread = len(inner) < len(frames) or inner[0].file.endswith("resource_tracker.py")
    return inner[0].function in _CLEAN_UP or (is_own_thread and any(name in inner[0].file for name in _TRACKERS))


def places_of(frames: list[Frame]) -> str:
    return "\n".join(f"{frame.file[-100:]} {frame.function}" for frame in frames[-_TELLING_FRAMES:])


def is_traceback_frame(body: str) -> bool:
    """Whether this is a frame of an exception, and not of the stack that Python prints on a fatal signal."""
    frame = parse_frame(body) if "File " in body else None
    return frame is not None and (", in " in body or not frame.function)


def names_an_exception(body: str) -> bool:
    """Whether this line can end a traceback."""
    return _RAISED.match(body, 0, 300) is not None


def links_tracebacks(body: str) -> bool:
    return body.startswith(_LINKS)


@cache
def _frame_rules() -> list[tuple[Cause, SignatureSet, SignatureSet]]:
    return [
        (cause, SignatureSet(cause.signatures), SignatureSet(cause.frames))
        for cause in causes().values()
        if cause.frames
    ]


def told_by_frames(text: str, frames: list[Frame]) -> Cause | None:
    """The cause that an error has only when it is raised in certain code."""
    for cause, messages, places in _frame_rules():
        if messages.matches(text.encode()) and any(
            places.matches(f"{frame.file} {frame.function}".encode()) for frame in frames
        ):
            return cause
    return None
