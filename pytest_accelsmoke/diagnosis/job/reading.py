"""Builds the model of a job from the lines that were picked from one of its logs."""

import re
from collections import deque
from dataclasses import dataclass, field

from pytest_accelsmoke.diagnosis.catalogue import ROLES, Cause
from pytest_accelsmoke.diagnosis.job import phrases
from pytest_accelsmoke.diagnosis.job.launchers import LauncherReader
from pytest_accelsmoke.diagnosis.job.model import Event, Form, Job, Log, own_frame
from pytest_accelsmoke.diagnosis.job.prefixes import Line, Origin, Time, parse_line
from pytest_accelsmoke.diagnosis.job.skimming import PickedLine
from pytest_accelsmoke.diagnosis.job.tracebacks import (
    HEADER,
    Traceback,
    is_bystander,
    is_margin,
    is_traceback_frame,
    links_tracebacks,
    names_an_exception,
    parse_stack_frame,
    places_of,
    told_by_frames,
)
from pytest_accelsmoke.diagnosis.lines import is_harmless
from pytest_accelsmoke.diagnosis.matcher import excerpt
from pytest_accelsmoke.diagnosis.signatures import shape_of
from pytest_accelsmoke.text import one_line

_DETAIL_LINES = 12
_SHOWN_DETAILS = 3
_SHORT_LINE = 200
_MESSAGE_CHARACTERS = 600
# A process that has been quiet for this many lines is no longer in the middle of a message.
_QUIET_LINES = 2000
_MOST_PROCESSES = 4096
_MOST_EVENTS = 20_000
_MOST_PROGRESS_LINES = 20_000
_SPAWNED = re.compile(r"-- Process (\d{1,4}) terminated with the following error")
_FAILED_NODE = re.compile(r"Node failure on ([\w.-]+)")


@dataclass
class _Process:
    """Where one process stands in what it is printing."""

    last_line: int = 0
    previous: str = ""
    traceback: Traceback | None = None
    # The line before the traceback, which may say that it was caught.
    heading: str = ""
    # The latest error, while the lines that follow may still belong to it.
    event: Event | None = None
    detail_lines: int = 0
    # Its last plain messages, for a failure that has no other trace.
    last_words: deque[tuple[int, str]] = field(default_factory=lambda: deque(maxlen=_SHOWN_DETAILS))


class LogReader:
    def __init__(self, job: Job, log: Log) -> None:
        self._log = log
        self._launchers = LauncherReader(job, log)
        self._processes: dict[Origin, _Process] = {}
        self._events: dict[tuple[str | bytes, Origin], Event] = {}
        self._kinds: set[str | bytes] = set()
        self._room = _MOST_EVENTS - sum(len(earlier.events) for earlier in job.logs)
        self._time: Time | None = None
        self._bar: str | None = None

    def read(self, picked: PickedLine) -> None:
        text = picked.text.decode(errors="replace")
        line = parse_line(text)
        self._time = line.time or self._time
        self._log.last_line = picked.number
        if picked.cause is None and phrases.shows_life(line.body, line.level):
            self._log.notices.append(picked.number)
        process = self._process(line.origin, picked.number)
        if process.traceback and process.traceback.margin:
            line.body = process.traceback.without_margin(line.body)
        if process.traceback and process.traceback.is_linked and line.body == process.previous:
            # Ranks with no prefix print the same traceback in step.
            return
        failed = self._launchers.read(picked.number, line, text)
        if not self._read_traceback(process, picked, line) and line.body.strip():
            self._read_message(process, picked, line, failed)
        if line.body.strip():
            process.previous = line.body

    def finish(self) -> None:
        for process in self._processes.values():
            self._end_event(process)
        self._log.events.sort(key=lambda event: event.line)

    def _process(self, origin: Origin, number: int) -> _Process:
        process = self._processes.pop(origin, None) or _Process()
        if number - process.last_line > _QUIET_LINES:
            self._end_event(process)
            process = _Process()
        if len(self._processes) >= _MOST_PROCESSES:
            self._end_event(self._processes.pop(next(iter(self._processes))))
        process.last_line = number
        self._processes[origin] = process
        return process

    def _read_traceback(self, process: _Process, picked: PickedLine, line: Line) -> bool:
        body, traceback = line.body, process.traceback
        if traceback and links_tracebacks(body):
            traceback.is_linked = True
        is_open = traceback is not None and traceback.is_open
        starts = HEADER in body or (not is_open and is_traceback_frame(body))
        if starts and traceback and (traceback.is_linked or is_open):
            traceback.is_open = True
        elif starts:
            self._end_event(process)
            margin = body.partition(HEADER)[0] if HEADER in body else ""
            traceback = process.traceback = Traceback(margin if is_margin(margin) else "")
            # NumPy prints such a stack for an import that the program then does without.
            traceback.is_quoted = f"{HEADER}:  File" in body
            process.heading = f"{process.previous}\n{margin}"
        if traceback is None or not traceback.is_open:
            return links_tracebacks(body)
        if HEADER in body or (picked.cause is None and traceback.read_frames(body)):
            return True
        if not names_an_exception(body) or (phrases.shows_progress(body) and not phrases.is_exception(body, None)):
            return False
        traceback.close(picked.number, _shown(picked), picked.cause, body[:_MESSAGE_CHARACTERS])
        self._take_exception(process, traceback, line)
        return True

    def _take_exception(self, process: _Process, traceback: Traceback, line: Line) -> None:
        telling = traceback.telling
        # torch's hook for uncaught exceptions is what puts the rank before a traceback.
        uncaught = line.level is None and (traceback.from_program_start or line.origin.rank is not None)
        is_caught = traceback.is_quoted or phrases.says_caught(process.heading)
        form: Form = "uncaught" if uncaught and not is_caught else "caught"
        event = self._event(telling.line, line, telling.cause, form, telling.text)
        event.frame = own_frame(telling.frames)
        event.message, event.places = telling.message, places_of(telling.frames)
        event.dismissed = (
            phrases.says_ignored(process.heading)
            or is_bystander(telling.frames)
            or (form == "caught" and phrases.says_going_on(process.heading))
        )
        if telling.cause is None and telling is not traceback.chain[0]:
            event.details = (f"after {traceback.chain[0].text}",)
        if spawned := _SPAWNED.search(process.heading):
            event.origin = event.origin._replace(local_rank=int(spawned[1]))
        process.event, process.detail_lines = event, 0

    def _read_message(self, process: _Process, picked: PickedLine, line: Line, failed: Origin | None) -> None:
        body, cause = line.body, picked.cause
        is_exception = phrases.is_exception(body, line.level)
        if cause is None and not is_exception and failed is None and self._read_progress(picked.number, body):
            self._end_event(process)
            process.last_words.clear()
            return
        if failed is None and process.event and self._read_detail(process, process.event, picked, line, is_exception):
            return
        if cause is None:
            is_error = failed is None and (is_exception or phrases.is_complaint(body, line.level))
            if not is_error or is_harmless(picked.text):
                if line.level is None and failed is None and phrases.is_plain(body) and not is_harmless(picked.text):
                    process.last_words.append((picked.number, body))
                return
        elif cause.role == "wrapper":
            self._take_last_words(process, line, picked.number)
        is_open = process.traceback is not None and process.traceback.is_open
        self._end_event(process, keep_traceback=is_open)
        event = self._event(picked.number, line, cause, "exception" if is_exception else "message", _shown(picked))
        event.dismissed = not is_exception and phrases.says_going_on(body)
        event.origin, event.message = failed or event.origin, body[:_MESSAGE_CHARACTERS]
        if cause and cause.code == "node-failure":
            # The host that writes this is not the one that failed.
            named = _FAILED_NODE.search(body)
            event.origin = Origin(host=named[1] if named else None)
        process.event, process.detail_lines = event, 0
        process.last_words.clear()

    def _read_progress(self, number: int, body: str) -> bool:
        log = self._log
        bar = phrases.bar_position(body)
        if bar is not None:
            # A bar is drawn once more when its program dies, so it counts only if it has moved.
            has_moved = bool(bar) and self._bar not in (None, bar)
            self._bar = bar or self._bar
            if not has_moved:
                return False
        if phrases.says_success(body):
            log.success = log.end = number
        elif phrases.says_serving(body):
            log.serving = number
        elif phrases.says_done(body):
            log.end = number
        elif bar or phrases.shows_progress(body):
            if len(log.progress) >= _MOST_PROGRESS_LINES:
                del log.progress[::2]
            log.progress.append(number)
        else:
            return False
        return True

    def _read_detail(self, process: _Process, event: Event, picked: PickedLine, line: Line, is_exception: bool) -> bool:
        """Take this line if it goes on with the process's latest error."""
        body, cause = line.body, picked.cause
        process.detail_lines += 1
        if process.detail_lines > _DETAIL_LINES or phrases.starts_anew(body):
            return False
        if frame := parse_stack_frame(body):
            # The stack that Python prints on a fatal signal, the innermost frame first.
            process.detail_lines -= 1
            if event.frame is None:
                event.cause = told_by_frames(event.text, [frame]) or event.cause
            if event.frame is None or (event.frame.in_library and not frame.in_library):
                event.frame = frame
            return True
        if event.form == "message":
            if cause is None and line.level == event.level and phrases.says_going_on(body):
                event.dismissed = event.dismissed or (line.level is not None and process.detail_lines <= 3)
            return False
        if cause is None and not is_exception and phrases.says_going_on(body) and len(body) < _SHORT_LINE:
            event.form = "caught"
        goes_on = event.text.endswith(":") or (cause is not None and cause is event.cause and cause.role == "symptom")
        if (is_exception and not goes_on) or line.level not in (event.level, None, "error") or line.from_kernel:
            return False
        if cause and cause.role in ("root", "broad"):
            if event.cause and ROLES.index(event.cause.role) <= ROLES.index(cause.role):
                if cause is not event.cause:
                    return False
            elif event.cause or goes_on or (line.time is None and cause.role == "root"):
                event.details = (event.text, *event.details)[:_SHOWN_DETAILS]
                event.cause, event.text = cause, _shown(picked)
                return True
            else:
                return False
        elif cause and event.cause is None and cause.role == "symptom":
            return False
        if not (cause and cause.role == "wrapper") and phrases.is_plain(body) and event.role != "wrapper":
            shown = one_line(body, 300)
            # NCCL's own reason stands after this label, and a compiler's is its first error.
            is_reason = process.previous.startswith("Last error") or (
                phrases.is_compiler_error(shown) and not any(map(phrases.is_compiler_error, event.details))
            )
            event.details = ((shown, *event.details) if is_reason else (*event.details, shown))[:_SHOWN_DETAILS]
        return True

    def _take_last_words(self, process: _Process, line: Line, number: int) -> None:
        """Keep what a process said just before its launcher found it dead."""
        words = [(at, text) for at, text in process.last_words if number - at <= _DETAIL_LINES]
        if words and not self._log.exits[:-1]:
            event = self._event(words[-1][0], line, None, "message", one_line(words[-1][1], 300))
            event.level, event.details = "info", tuple(f"after {one_line(text, 300)}" for _, text in words[-2::-1])
            self._keep(event)

    def _event(self, number: int, line: Line, cause: Cause | None, form: Form, text: str) -> Event:
        origin, of_file = line.origin, self._log.origin
        if origin.rank is None:
            rank = line.group_rank if of_file.rank is None else of_file.rank
            local_rank = of_file.local_rank if origin.local_rank is None else origin.local_rank
            origin = origin._replace(rank=rank, local_rank=local_rank)
        time = line.time or self._time
        return Event(
            self._log,
            number,
            origin,
            cause,
            form,
            text,
            line.level,
            time,
            line.time is not None,
            from_kernel=line.from_kernel,
        )

    def _end_event(self, process: _Process, keep_traceback: bool = False) -> None:
        if process.event:
            self._keep(process.event)
        process.event = None
        if not keep_traceback:
            process.traceback = None

    def _keep(self, event: Event) -> None:
        """Add an event, unless it only repeats one of the same process with no progress in between."""
        kind = event.cause.code + event.cause.role if event.cause else shape_of(event.text.encode())
        earlier = self._events.get((kind, event.origin))
        last_progress = self._log.progress[-1] if self._log.progress else 0
        if (
            earlier
            and earlier.line > last_progress
            and (earlier.form, earlier.dismissed) == (event.form, event.dismissed)
        ):
            earlier.count += 1
            return
        is_needed = kind not in self._kinds and event.form != "message"
        if len(self._log.events) < self._room or is_needed or (event.cause and earlier is None and _matters(event)):
            self._kinds.add(kind)
            self._events[kind, event.origin] = event
            self._log.events.append(event)
        elif earlier:
            # With no room left, the latest repeat stands for all, since only that one may have been fatal.
            earlier.line, earlier.count = event.line, earlier.count + 1


def _matters(event: Event) -> bool:
    return event.role in ("root", "broad")


def _shown(picked: PickedLine) -> str:
    return excerpt(picked.text, picked.column)
