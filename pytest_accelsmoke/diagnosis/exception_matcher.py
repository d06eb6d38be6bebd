"""Finds the entry in `exceptions/` that describes an error, from its message, its detail lines and its frames."""

from functools import cache

from pytest_accelsmoke.diagnosis.catalogue import ROLES, Cause, exception_causes
from pytest_accelsmoke.diagnosis.job.model import Event
from pytest_accelsmoke.diagnosis.signatures import SignatureSet, words_of


def describe(event: Event) -> Cause | None:
    """Return an entry that says more of this error than the catalogue of lines does."""
    if event.role in ("root", "symptom", "note") or event.from_kernel or (event.cause and event.cause.blames_node):
        return None
    own = _best(event.message or event.text, event.places)
    if own and own.role == "root":
        return own
    # The lines after an error may be about something else, so only a definite cause counts there.
    for detail in event.details if event.form != "message" else ():
        if (cause := _best(detail, event.places)) and cause.role == "root":
            return cause
    return None if event.role == "broad" else own


def _best(text: str, places: str) -> Cause | None:
    line = text.encode(errors="replace")
    signatures, owners = _catalogue()
    for signature in signatures.possible_in(words_of(line)):
        if signature.find(line.lower()) is None:
            continue
        cause = owners[signature.phrase]
        is_there = not cause.frames or any(
            map(SignatureSet(cause.frames).matches, places.encode(errors="replace").splitlines())
        )
        if is_there and not SignatureSet(cause.unless).matches(line):
            return cause
    return None


@cache
def _catalogue() -> tuple[SignatureSet, dict[str, Cause]]:
    ranked = sorted(exception_causes().values(), key=lambda cause: ROLES.index(cause.role))
    owners = {phrase: cause for cause in ranked for phrase in cause.signatures}
    return SignatureSet(owners), owners
