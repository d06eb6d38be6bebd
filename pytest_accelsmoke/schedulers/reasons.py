"""The reason for a drain. It says who may lift the drain, and it survives a reboot or a new image.

    wrong-result@cuda:3 accelsmoke: NOT READY  cuda:3 matmul gave wrong values (hardware)  tn03  cuda 7/8 devices  4.1 s

The cause leads, since `sinfo -R` shows 20 characters. The verdict line follows, and then any marks.
"""

import re
from enum import IntEnum

from pytest_accelsmoke.fleet.drain import cause_label
from pytest_accelsmoke.results import Finding, Record

SIGNATURE = "accelsmoke: "

_HARDWARE, _KEEPS_FAILING, _PASSIVE = "(hardware)", "(keeps coming back)", "(passive)"
_MARKS = "".join(f"(?: {re.escape(mark)})?" for mark in (_HARDWARE, _KEEPS_FAILING, _PASSIVE))
# Whole reasons only: once an administrator adds a note to one, it is theirs.
_OURS = re.compile(rf"(?P<drill>drill )?[\w.:-]+@[\w.:-]+ {SIGNATURE}.* [0-9.]+ s{_MARKS}")
_OURS_WITHOUT_CAUSE = re.compile(rf"{SIGNATURE}NOT READY (?P<drill> drill: )?.* [0-9.]+ s{_MARKS}")


class LiftedBy(IntEnum):
    """The least that returns a node to service."""

    PASSIVE_CHECK = 0
    FULL_CHECK = 1
    PERSON = 2


def drain_reason(record: Record, causes: list[Finding], is_passive: bool, keeps_failing: bool) -> str:
    line = record.summary.replace('"', "'")  # scontrol takes quotes for its own.
    words = ["drill"] * record.drill + [cause_label(causes[0]), line]
    if not line.endswith(" s"):
        words.append(f"{record.seconds:.1f} s")
    # The verdict line shows one cause only, so a hardware fault behind that one is marked.
    if any(finding.blame == "hardware" for finding in causes) and _HARDWARE not in line:
        words.append(_HARDWARE)
    return " ".join(words + [_KEEPS_FAILING] * keeps_failing + [_PASSIVE] * is_passive)


def lifted_by(reason: str) -> LiftedBy:
    """Faulty hardware often passes the next check, so only a person may lift that reason."""
    if not _match(reason):
        return LiftedBy.PERSON
    if (_HARDWARE in reason or _KEEPS_FAILING in reason) and not is_drill(reason):
        return LiftedBy.PERSON
    return LiftedBy.PASSIVE_CHECK if reason.endswith(_PASSIVE) else LiftedBy.FULL_CHECK


def is_drill(reason: str) -> bool:
    match = _match(reason)
    return bool(match and match["drill"])


def _match(reason: str) -> re.Match[str] | None:
    return _OURS.fullmatch(reason) or _OURS_WITHOUT_CAUSE.fullmatch(reason)
