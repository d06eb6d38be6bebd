"""Writes docs/causes.md from the catalogue: `python -m pytest_accelsmoke.diagnosis.reference > docs/causes.md`."""

from pytest_accelsmoke.diagnosis import xids
from pytest_accelsmoke.diagnosis.catalogue import AREAS, EXCEPTION_AREAS, Cause, causes, exception_causes

_INTRODUCTION = """\
# Causes

The {count} causes and the Xids that `accelsmoke explain` recognises. The readiness run uses them too, except for the
sections whose names start with "Errors".
[explain.md](explain.md) describes the roles and the signatures. This page is generated from
`causes/` and `exceptions/` in `pytest_accelsmoke/diagnosis/`:

    python -m pytest_accelsmoke.diagnosis.reference > docs/causes.md
"""

_XIDS = """\
## Xids

The code is `xid-NUMBER`. Class `hardware` has that blame; the other classes have blame `unknown`.
An Xid that is not listed is a note. [Source]({source}).

| Xid | Class | Meaning | Action | Fix |
|---|---|---|---|---|"""


def render() -> str:
    areas, entries = AREAS | EXCEPTION_AREAS, [*causes().values(), *exception_causes().values()]
    contents = "\n".join(f"- [{title}](#{_anchor(title)})" for title in sorted([*areas.values(), "Xids"]))
    sections = [_INTRODUCTION.format(count=len(entries)), contents + "\n"]
    for area, title in sorted(areas.items(), key=lambda item: item[1]):
        sections += [f"## {title}\n", *(_entry(cause) for cause in entries if cause.area == area)]
    return "\n".join([*sections, _XIDS.format(source=xids.SOURCE), *_xid_rows()]) + "\n"


def _anchor(title: str) -> str:
    return "".join(char for char in title.lower().replace(" ", "-") if char.isalnum() or char == "-")


def _entry(cause: Cause) -> str:
    signatures = "; ".join(f"`{signature}`" for signature in cause.signatures)
    frames = ", raised in " + " or ".join(f"`{frame}`" for frame in cause.frames) if cause.frames else ""
    return (
        f"### `{cause.code}`: {cause.title}\n\n"
        f"{cause.why} ([source]({cause.source}))\n\n"
        f"- Fix: {cause.fix}\n"
        f"- Blame `{cause.blame}`, action `{cause.action}`, role {cause.role}.\n"
        f"- Signatures: {signatures}{frames}\n"
    )


def _xid_rows() -> list[str]:
    nvlink = f"{xids.NVLINK5_XIDS[0]} to {xids.NVLINK5_XIDS[-1]}"
    rules = [(str(number), rule) for number, rule in xids.RULES.items()]
    rules += [(nvlink, rule) for rule in (xids.NVLINK5_FATAL, xids.NVLINK5_NONFATAL)]
    rules += [
        (str(xids.RECOVERY_XID), rule) for rule in (xids.RECOVERY_REBOOT, xids.RECOVERY_RESET, xids.RECOVERY_NONE)
    ]
    return [f"| {number} | {rule.kind} | {rule.meaning} | {rule.action} | {rule.fix} |" for number, rule in rules]


if __name__ == "__main__":
    print(render(), end="")
