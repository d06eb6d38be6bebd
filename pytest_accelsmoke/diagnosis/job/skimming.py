"""Picks the few lines of a large log that are worth a close reading: errors, what surrounds them, and the end."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pytest_accelsmoke.diagnosis.catalogue import Cause, Role
from pytest_accelsmoke.diagnosis.lines import LineMatcher, Match
from pytest_accelsmoke.diagnosis.signatures import shape_of

_TRACEBACK = b"Traceback"
_MARKS = (_TRACEBACK, b"Error")
# A mere error line counts only near the end, since a job that printed much after it has survived it.
_LAST_MARKS = (
    *_MARKS,
    b"Exception",
    b"ERROR",
    b"error:",
    b"FAILED",
    b"atal",
    b"FATAL",
    b"CRITICAL",
    b"panic:",
    b"not found",
)
_TRIES_PER_MARK = 200
_CONTEXT_BYTES = 4096
_TRACEBACK_BYTES = 32 * 1024
_END_BYTES = 16 * 1024
_LINE_BYTES = 2000
# An error is read with its context this often in a log, and as often again in the log's last blocks.
_CONTEXTS_PER_SHAPE = 8
_CONTEXTS_PER_LOG = 400
_LAST_BLOCKS = 2
# Further repeats are read alone, for their ranks and hosts.
_REPEATS_PER_KIND = 16_384
_REPEATS_PER_JOB = 100_000
_REMEMBERED = 20_000
_CLOCKS = re.compile(rb"\d\d:\d\d:[\d.,]+|\[ *[\d.]+\]")
_LINE_END = re.compile(rb"[\r\n]|\Z")


class PickedLine(NamedTuple):
    number: int
    text: bytes
    cause: Cause | None
    # Where the cause's signature starts.
    column: int


class _Block(NamedTuple):
    text: bytes
    first_line: int
    matches: list[Match]
    # The shapes of its lines, if all of them have occurred before.
    familiar: set[bytes] | None


class Skimmer:
    """Reads the logs of one job, one after the other. Every line is matched against the catalogue and counted."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, Role]] = Counter()
        self._matcher = LineMatcher()
        self._marked_shapes: set[bytes] = set()
        self._repeats: Counter[str | bytes] = Counter()
        self._repeats_left = _REPEATS_PER_JOB
        self._writers: set[int] = set()
        self._contexts: Counter[bytes] = Counter()
        self._contexts_left = 0
        self._carried_bytes = 0

    def skim(self, blocks: Iterable[bytes]) -> Iterator[PickedLine]:
        held: deque[_Block] = deque()
        first_line = 1
        self._renew_contexts()
        self._writers.clear()
        # The start of a log says where the ranks are.
        self._carried_bytes = _END_BYTES
        for text in blocks:
            matches = list(self._matcher.matches(text))
            for match in matches:
                self.counts[match.cause.code, match.cause.role] += len(match.lines)
            held.append(_Block(text, first_line, matches, self._matcher.familiar_shapes))
            first_line += self._matcher.line_ends or (text.count(b"\n") if b"\n" in text else 0)
            if len(held) > _LAST_BLOCKS:
                yield from self._pick(held.popleft(), _MARKS, end_bytes=0)
        self._renew_contexts()
        while held:
            block = held.popleft()
            end_bytes = _END_BYTES - sum(len(later.text) for later in held)
            yield from self._pick(block._replace(familiar=None), _LAST_MARKS, end_bytes)

    def _renew_contexts(self) -> None:
        self._contexts.clear()
        self._contexts_left = _CONTEXTS_PER_LOG

    def _pick(self, block: _Block, marks: tuple[bytes, ...], end_bytes: int) -> Iterator[PickedLine]:
        text = block.text
        spans = [(0, self._carried_bytes)] if self._carried_bytes > 0 else []
        if end_bytes > 0:
            spans.append((len(text) - end_bytes, len(text)))
        for match in block.matches:
            spans += self._spans_of_match(text, match)
        if block.familiar is None or not block.familiar.isdisjoint(self._marked_shapes):
            spans += self._spans_of_marks(text, marks)
        self._carried_bytes = max((end for _, end in spans), default=0) - len(text)
        if not spans:
            return
        known = {line: match for match in block.matches for line in match.lines}
        number, counted = block.first_line, 0
        for start, end in _whole_lines(text, spans):
            number += text.count(b"\n", counted, start)
            counted = start
            for offset, row in enumerate(text[start:end].split(b"\n")):
                for line in row.removesuffix(b"\r").split(b"\r"):
                    yield _picked(number + offset, line, known.get(line))

    def _spans_of_match(self, text: bytes, match: Match) -> Iterator[tuple[int, int]]:
        shape, position = shape_of(match.first), 0
        for line in match.lines:
            # A cause that has not been seen yet is always read.
            context = self._has_context_left(shape) or match.cause.code not in self._repeats
            # No faulty host may be lost among another's repeats.
            if not (self._has_repeats_left(match.cause.code) or context or match.cause.blames_node):
                return
            if not self._is_new_writer(match.cause, line[: match.column]) and not context:
                continue
            start = max(text.find(line, position), 0)
            position = start + len(line)
            yield (start - _CONTEXT_BYTES, position + _CONTEXT_BYTES) if context else (start, position)

    def _spans_of_marks(self, text: bytes, marks: tuple[bytes, ...]) -> Iterator[tuple[int, int]]:
        # Backwards is the faster way to find that a mark is absent.
        for mark in (mark for mark in marks if text.rfind(mark) >= 0):
            end = 0
            for _ in range(_TRIES_PER_MARK):
                position = text.find(mark, end)
                if position < 0:
                    break
                start, end = _line_around(text, position, position)
                shape = shape_of(text[start:end][:_LINE_BYTES])
                if len(self._marked_shapes) < _REMEMBERED:
                    self._marked_shapes.add(shape)
                if self._has_context_left(shape):
                    yield start - _CONTEXT_BYTES, end + (_TRACEBACK_BYTES if mark == _TRACEBACK else _CONTEXT_BYTES)
                elif shape in self._marked_shapes and self._has_repeats_left(shape):
                    yield start, end

    def _has_context_left(self, shape: bytes) -> bool:
        if self._contexts_left <= 0 or self._contexts[shape] >= _CONTEXTS_PER_SHAPE:
            return False
        self._contexts[shape] += 1
        self._contexts_left -= 1
        return True

    def _has_repeats_left(self, kind: str | bytes) -> bool:
        if kind in self._repeats and (self._repeats_left <= 0 or self._repeats[kind] >= _REPEATS_PER_KIND):
            return False
        self._repeats[kind] += 1
        self._repeats_left -= 1
        return True

    def _is_new_writer(self, cause: Cause, prefix: bytes) -> bool:
        """Whether this line may come from a process that has not shown this cause in this log."""
        writer = hash((cause.code, _CLOCKS.sub(b"", prefix[:200])))
        if writer in self._writers or len(self._writers) >= _REPEATS_PER_JOB + _REMEMBERED:
            return False
        self._writers.add(writer)
        return True


def _picked(number: int, line: bytes, match: Match | None) -> PickedLine:
    if match is None:
        return PickedLine(number, line[:_LINE_BYTES], None, 0)
    return PickedLine(number, line[: match.column + _LINE_BYTES], match.cause, match.column)


def _line_around(text: bytes, start: int, end: int) -> tuple[int, int]:
    """Widen a span to whole lines."""
    start = max(start, 0)
    after_lf = text.rfind(b"\n", 0, start) + 1
    line_end = _LINE_END.search(text, min(end, len(text)))
    return max(text.rfind(b"\r", after_lf, start) + 1, after_lf), line_end.start() if line_end else len(text)


def _whole_lines(text: bytes, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The spans in order, widened to whole lines and joined where they touch."""
    joined: list[tuple[int, int]] = []
    for span in sorted(spans):
        if joined and span[1] <= joined[-1][1]:
            continue
        start, end = _line_around(text, *span)
        if joined and start <= joined[-1][1] + 1:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined
