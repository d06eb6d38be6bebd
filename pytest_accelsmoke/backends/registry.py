"""Finds the back end for a kind, among the vendors' folders beside this file and the installed entry points.

A vendor's `__init__` has `KINDS`, `backend_for(kind)` and `presence()`, and imports the rest only when called.
"""

import importlib
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_accelsmoke.backends.base import Backend, Unusable
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.results import Finding

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "accelsmoke.backends"


class Presence(IntEnum):
    ABSENT = 0
    ON_BUS = 1
    # It has device nodes here.
    REACHABLE = 2


def vendors() -> list[Any]:
    names = sorted(path.parent.name for path in Path(__file__).parent.glob("*/__init__.py"))
    return [importlib.import_module(f"{__package__}.{name}") for name in names]


def built_in_kinds() -> list[str]:
    return sorted({kind for vendor in vendors() for kind in vendor.KINDS})


def parse_kind(text: str) -> str:
    kind, kinds = text.strip().lower(), [*built_in_kinds(), "auto"]
    if kind not in kinds and kind not in _entry_points():
        raise InputError(f"unknown kind {text!r}; choose from {', '.join([*kinds, *_entry_points()])}")
    return kind


def present_kind() -> str | None:
    """Return the kind of accelerator that the machine has. Of several, the one that this process can reach."""
    presence, kind = max((vendor.presence(), vendor.KINDS[0]) for vendor in vendors())
    return str(kind) if presence else None


def synonyms(kind: str) -> set[str]:
    """Return the kinds that name the same back end on this machine, such as `cuda` and `rocm`."""
    return {kind}.union(*(vendor.synonyms(kind) for vendor in vendors() if hasattr(vendor, "synonyms")))


def backend_for(kind: str) -> Backend:
    """Raises Unusable for `auto` on a machine with no accelerator, and for an added back end that will not load."""
    kind = (present_kind() or kind) if kind == "auto" else kind
    if kind == "auto":
        message = "no accelerator found: this machine shows no GPU, TPU or Ascend NPU, on the PCI bus or in /dev"
        fix = "Use a node or a container that has one, or check the processor with --accel=cpu."
        raise Unusable(Finding("no-accelerator", "fail", "environment", message, fix, "configure"))
    # Two vendors may share a kind. The first then gives None on a machine that is the other's.
    offers = (vendor.backend_for(kind) for vendor in vendors() if kind in vendor.KINDS)
    return next(filter(None, offers), None) or _added_backend(kind)


def _added_backend(kind: str) -> Backend:
    entry = _entry_points()[kind]
    try:
        backend: Backend = entry.load()()
    except Exception as error:
        message = f"the {kind} back end cannot be imported: {entry.value} raised {error!r}"
        fix = f"Reinstall it: pip install --force-reinstall {entry.dist.name if entry.dist else entry.module}"
        raise Unusable(Finding("import-failed", "fail", "environment", message, fix, "configure")) from error
    return backend


def _entry_points() -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points

    return {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
