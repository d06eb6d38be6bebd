"""Finds the lines of a block that the catalogue knows.

Trying every signature on every line would take hours for a large log. So lines are folded by shape, a shape is
looked at once, and only the signatures whose words all occur in the block are tried.
"""

import resource
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

from pytest_accelsmoke.diagnosis.catalogue import ROLES, Cause, causes, harmless_signatures, xid_cause
from pytest_accelsmoke.diagnosis.signatures import Signature, SignatureSet, shape_of, words_of
from pytest_accelsmoke.diagnosis.xids import parse_xid

if TYPE_CHECKING:
    from pytest_accelsmoke.diagnosis.prefilter import Prefilter

_REMEMBERED_BYTES = 4 * 1024 * 1024
_SET_ENTRY_BYTES = 100
# Folding is tried again after this many blocks, and after twice as many each time that it does not pay.
_UNFOLDED_BLOCKS = 100
_MOST_UNFOLDED_BLOCKS = 800
# Up to here, loading the prefilter costs more than it saves.
_SMALL_LOG_BYTES = 2 * 1024 * 1024
_NUMPY_ADDRESS_BYTES = 8 * 1024**3
_XID = "Xid"


class Match(NamedTuple):
    """Lines of one shape that show one cause."""

    cause: Cause
    lines: list[bytes]
    # Where the signature starts in the first line.
    column: int

    @property
    def first(self) -> bytes:
        return self.lines[0]


class _Rule(NamedTuple):
    signature: Signature
    # None where the Xid parser decides.
    cause: Cause | None


@cache
def _catalogue() -> tuple[SignatureSet, dict[str, Cause]]:
    """All signatures, the most telling first, and the cause of each phrase."""
    ranked = sorted(causes().values(), key=lambda cause: ROLES.index(cause.role))
    by_phrase = {phrase: cause for cause in ranked if not cause.frames for phrase in cause.signatures}
    return SignatureSet([_XID, *by_phrase]), by_phrase


@cache
def _excuses(unless: tuple[str, ...]) -> SignatureSet:
    return SignatureSet(unless or harmless_signatures())


def is_harmless(line: bytes, unless: tuple[str, ...] = ()) -> bool:
    """Whether healthy jobs print this line, or it has one of the phrases in `unless`."""
    return _excuses(()).matches(line) or (bool(unless) and _excuses(unless).matches(line))


class LineMatcher:
    def __init__(self) -> None:
        self._seen: set[bytes] = set()
        self._seen_bytes = 0
        self._suspects: dict[bytes, list[_Rule]] = {}
        self._blocks_until_folding = 0
        self._unfolded_blocks = _UNFOLDED_BLOCKS
        self._bytes_read = 0
        # The shapes of the last block's lines, if all had occurred before.
        self.familiar_shapes: set[bytes] | None = None
        # The number of its line ends, if folding has counted them anyway.
        self.line_ends: int | None = None

    def matches(self, block: bytes) -> Iterator[Match]:
        self._bytes_read += len(block)
        self.familiar_shapes = self.line_ends = None
        is_whole = not self._blocks_until_folding
        if not is_whole:
            self._blocks_until_folding -= 1
            block = _possible_lines(block, self._prefilter)
            if not block:
                return
        if self._seen_bytes > _REMEMBERED_BYTES:
            self._seen, self._seen_bytes, self._suspects = set(), 0, {}
        shapes = shape_of(block).split(b"\n")
        distinct = set(shapes)
        if is_whole and b"\r" not in block:
            self.line_ends = len(shapes) - 1
        if distinct <= self._seen:
            if is_whole:
                self.familiar_shapes, self._unfolded_blocks = distinct, _UNFOLDED_BLOCKS
            if self._suspects.keys().isdisjoint(distinct):
                return
        lines = block.replace(b"\r", b"\n").split(b"\n")
        if new := distinct - self._seen:
            # Folding only costs time while most lines are unlike any other, as those with random names are.
            if 2 * len(new) > len(shapes) and self._bytes_read > _SMALL_LOG_BYTES and _has_room_for_numpy():
                self._blocks_until_folding = self._unfolded_blocks
                self._unfolded_blocks = min(2 * self._unfolded_blocks, _MOST_UNFOLDED_BLOCKS)
            examples = dict(zip(shapes, lines, strict=True))
            self._learn(new, words_of(b"\n".join(map(examples.__getitem__, new))))
        for shape, group in _by_shape(lines, shapes, self._suspects.keys() & distinct).items():
            yield from _match_group(group, self._suspects[shape])

    @cached_property
    def _prefilter(self) -> "Prefilter":
        from pytest_accelsmoke.diagnosis.prefilter import Prefilter

        return Prefilter(_catalogue()[0].signatures)

    def _learn(self, shapes: set[bytes], text: bytes) -> None:
        """Note which rules may match these new shapes, from the words of one line of each."""
        self._seen |= shapes
        self._seen_bytes += len(text) + _SET_ENTRY_BYTES * len(shapes)
        signatures, cause_by_phrase = _catalogue()
        for signature in signatures.possible_in(text):
            rule = _Rule(signature, cause_by_phrase.get(signature.phrase))
            for shape in signature.possible_shapes(text):
                self._suspects.setdefault(shape, []).append(rule)


def _by_shape(lines: list[bytes], shapes: list[bytes], wanted: set[bytes]) -> dict[bytes, list[bytes]]:
    if len(wanted) == 1:
        (only,) = wanted
        count, first = shapes.count(only), shapes.index(only)
        # A flood of one message needs no loop.
        if shapes[first : first + count].count(only) == count:
            return {only: lines[first : first + count]}
    groups = defaultdict(list)
    for shape, line in compress(zip(shapes, lines, strict=True), map(wanted.__contains__, shapes)):
        groups[shape].append(line)
    return groups


@cache
def _has_room_for_numpy() -> bool:
    """Under a limit on address space, as on many login nodes, numpy's BLAS may end the process while it loads."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return all(limit == resource.RLIM_INFINITY or limit >= _NUMPY_ADDRESS_BYTES for limit in limits)


def _possible_lines(block: bytes, prefilter: "Prefilter") -> bytes:
    """The block without the lines that no signature can match."""
    signatures = prefilter.possible_in(block)
    words = words_of(block) if signatures else b""
    spans = {span for signature in signatures for span in signature.possible_spans(words)}
    return b"\n".join(block[start:end] for start, end in sorted(spans))


def _match_group(lines: list[bytes], rules: Iterable[_Rule]) -> Iterator[Match]:
    """Give each of these lines, which share a shape, to the first rule that matches it."""
    for signature, cause in rules:
        if cause is None:
            matches, lines = _match_xids(lines)
            yield from matches
        else:
            found, others = signature.partition(lines)
            if found and not is_harmless(found[0], cause.unless):
                yield Match(cause, found, signature.find(found[0].lower()) or 0)
                lines = others
        if not lines:
            return


def _match_xids(lines: list[bytes]) -> tuple[list[Match], list[bytes]]:
    """The Xids among these lines, and the lines that report none."""
    matches: dict[int, Match] = {}
    others = []
    for line in lines:
        xid = parse_xid(line.decode(errors="replace"))
        if xid is None:
            others.append(line)
            continue
        if xid.number not in matches:
            matches[xid.number] = Match(xid_cause(xid.number, xid.rule), [], line.lower().find(b"xid"))
        matches[xid.number].lines.append(line)
    return list(matches.values()), others
