"""Names the causes that a log shows, the root cause first."""

from dataclasses import dataclass

from pytest_accelsmoke.diagnosis.blocks import BLOCK_BYTES, whole_lines
from pytest_accelsmoke.diagnosis.catalogue import ROLES, Cause, Role, causes
from pytest_accelsmoke.diagnosis.lines import LineMatcher, Match
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import one_line

EVIDENCE_CHARACTERS = 300
_CONTEXT_BEFORE = 100


@dataclass
class Sighting:
    """A cause, the number of lines that show it, and the first of them."""

    cause: Cause
    count: int
    line: int
    evidence: str

    @property
    def finding(self) -> Finding:
        return self.cause.finding(self.evidence)


class Scan:
    """What the blocks of one log have shown so far."""

    def __init__(self) -> None:
        self._matcher = LineMatcher()
        # By role too, since one Xid number can be fatal or not.
        self._sightings: dict[tuple[str, Role], Sighting] = {}
        self.next_line = 1

    def feed(self, block: bytes) -> list[Match]:
        matches = list(self._matcher.matches(block))
        new = [match for match in matches if _key(match) not in self._sightings]
        for start, match in sorted(zip(line_starts(block, new), new, strict=True), key=lambda pair: pair[0]):
            if _key(match) not in self._sightings:
                line = self.next_line + block.count(b"\n", 0, start)
                self._sightings[_key(match)] = Sighting(match.cause, 0, line, excerpt(match.first, match.column))
        for match in matches:
            self._sightings[_key(match)].count += len(match.lines)
        self.next_line += block.count(b"\n")
        return matches

    def sightings(self) -> list[Sighting]:
        return sorted(self._sightings.values(), key=lambda seen: (rank(seen.cause.role, seen.finding), seen.line))


def rank(role: Role, finding: Finding) -> tuple[int, bool]:
    # Ranks write out of order, and a kernel log is often appended: broken hardware and Xids lead wherever they stand.
    return ROLES.index(role), finding.blame != "hardware" and not finding.code.startswith("xid-")


def line_starts(block: bytes, matches: list[Match]) -> list[int]:
    """Where in its block the first line of each match starts."""
    if not matches:
        return []
    lines = b"\n%b\n" % block.replace(b"\r", b"\n")
    return [lines.find(b"\n%b\n" % match.first) for match in matches]


def excerpt(line: bytes, column: int = 0) -> str:
    """A line that is safe to show, cut so that what stands at `column` is kept."""
    start = column - _CONTEXT_BEFORE if len(line) > EVIDENCE_CHARACTERS and column > 2 * _CONTEXT_BEFORE else 0
    text = line[start : start + 4 * EVIDENCE_CHARACTERS].decode(errors="replace")
    return one_line("..." + text if start else text, EVIDENCE_CHARACTERS)


def diagnose(text: str) -> list[Finding]:
    """The failures that `text` shows, the root cause first; none if nothing is recognised."""
    data = text.encode(errors="replace")
    scan = Scan()
    for block in whole_lines(data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES)):
        scan.feed(block)
    return [sighting.finding for sighting in scan.sightings() if sighting.cause.role != "note"]


def is_symptom(code: str) -> bool:
    """Whether this finding only follows from a failure elsewhere, or only says that something failed."""
    return code in causes() and causes()[code].role in ("symptom", "wrapper")


def _key(match: Match) -> tuple[str, Role]:
    return match.cause.code, match.cause.role
