"""What the logs of a job say: the errors of each process, the progress between them, and the launcher's report."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_accelsmoke.diagnosis.catalogue import Cause
from pytest_accelsmoke.diagnosis.job.prefixes import Level, Origin, Time

# A traceback that reached the top of its program; one that something caught and printed; an exception's line with no
# traceback; any other line.
Form = Literal["uncaught", "caught", "exception", "message"]


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    code: str = ""

    @property
    def in_library(self) -> bool:
        return self.file.startswith("<") or any(part in self.file for part in ("-packages", "/lib/python"))

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" + (f": {self.code}" if self.code else "")


def own_frame(frames: list[Frame]) -> Frame | None:
    """The innermost frame of the job's own code, or else the innermost. The outermost comes first in `frames`."""
    own = [frame for frame in frames if not frame.in_library and "/bin/" not in frame.file]
    return (own or frames)[-1] if frames else None


@dataclass(slots=True, eq=False)
class Event:
    """One error of one process: a chain of tracebacks with its detail lines, or a line by itself."""

    log: "Log"
    line: int
    origin: Origin
    # None if the catalogue does not know it.
    cause: Cause | None
    form: Form
    text: str
    level: Level | None = None
    # Its own time if `stamped`, or else the last time before it in its log.
    time: Time | None = None
    stamped: bool = False
    frame: Frame | None = None
    details: tuple[str, ...] = ()
    # More of the message than `text` shows, and the files and functions of the innermost frames.
    message: str = ""
    places: str = ""
    from_kernel: bool = False
    # The message itself says that the program goes on, as in "Exception ignored in".
    dismissed: bool = False
    count: int = 1

    @property
    def role(self) -> str | None:
        return self.cause.role if self.cause else None


class Exit(NamedTuple):
    """A launcher's word that a process failed."""

    line: int
    origin: Origin
    status: int | None


class Timeout(NamedTuple):
    """The collective in which a rank's watchdog fired."""

    number: int
    operation: str
    elements: int | None
    # Whether the rank's number in that group is also its number in the job.
    in_world_order: bool


@dataclass(eq=False)
class Log:
    name: str
    # Among the job's logs.
    index: int
    # What the file's path says of its writer.
    origin: Origin
    events: list[Event] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    # The numbers of the lines that show work going on.
    progress: list[int] = field(default_factory=list)
    # The last line that says that the work succeeded, and the last that gives a result or only says "done".
    success: int = 0
    end: int = 0
    # The last line that says that a server is up. Its start has succeeded, and its work has yet to.
    serving: int = 0
    # The last few lines that show the job at work.
    notices: deque[int] = field(default_factory=lambda: deque(maxlen=3))
    last_line: int = 0


@dataclass
class Job:
    logs: list[Log] = field(default_factory=list)
    hosts_by_rank: dict[int, str] = field(default_factory=dict)
    hosts_by_task: dict[int, str] = field(default_factory=dict)
    ranks_by_process: dict[tuple[str | None, int], int] = field(default_factory=dict)
    # Whether an srun task is a launcher with ranks of its own.
    has_launcher: bool = False
    # Known from its exit status, where a log can only suggest it.
    has_failed: bool = False
    ranks: set[int] = field(default_factory=set)
    world_size: int = 0
    timeouts: dict[int, Timeout] = field(default_factory=dict)

    @property
    def events(self) -> list[Event]:
        return [event for log in self.logs for event in log.events]

    def rank_of(self, origin: Origin) -> int | None:
        if origin.rank is not None:
            return origin.rank
        if origin.pid is not None:
            for host in (origin.host, None):
                if (host, origin.pid) in self.ranks_by_process:
                    return self.ranks_by_process[host, origin.pid]
        if origin.task is None:
            return origin.local_rank
        return None if self.has_launcher else origin.task

    def host_of(self, origin: Origin) -> str | None:
        rank = self.rank_of(origin)
        by_task = None if origin.task is None else self.hosts_by_task.get(origin.task)
        return origin.host or by_task or (None if rank is None else self.hosts_by_rank.get(rank))
