"""Finds the bundled checks: every function under `@check` in this folder's modules."""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pytest_accelsmoke.checks.spec import LEVELS, Check, Scope

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Job:
    """One check on one device, or on the node."""

    check: Check
    device: str | None = None
    # The dtype, the path, or the id of a site's test.
    variant: str | None = None

    @property
    def id(self) -> str:
        if self.variant is None:
            return self.check.id
        return f"{self.check.id}{'-' if self.check.dtypes else ':'}{self.variant}"

    @property
    def function(self) -> Callable[..., Any]:
        return suite()[self.check]


@functools.cache
def suite() -> dict[Check, Callable[..., Any]]:
    """Return the checks in the order in which they run: by their module's `POSITION`, and those without one last.

    Raises TypeError for a test that could not be both collected and run, rather than leave it out.
    """
    paths = sorted(path.relative_to(FOLDER).with_suffix("") for path in FOLDER.rglob("*.py"))
    # Helpers may import torch, so one is imported only if it declares a check, which is then refused.
    paths = [
        path for path in paths if path.name.startswith("test_") or b"\n@check(" in (FOLDER / f"{path}.py").read_bytes()
    ]
    modules = [importlib.import_module(".".join([str(__package__), *path.parts])) for path in paths]
    found: dict[Check, Callable[..., Any]] = {}
    for module in sorted(modules, key=lambda module: getattr(module, "POSITION", float("inf"))):
        for name, member in vars(module).items():
            is_own = getattr(member, "__module__", None) == module.__name__
            if is_own and (
                name.startswith(("test", "Test")) or (inspect.isfunction(member) and hasattr(member, "check"))
            ):
                if flaw := _flaw(name, member, [check.id for check in found]):
                    raise TypeError(f"{module.__name__}.{name} {flaw}")
                found[member.check] = member
    return found


def checks_up_to(level: str) -> list[Check]:
    return [check for check in suite() if LEVELS.index(check.level) <= LEVELS.index(level)]


def check_named(name: str) -> Check:
    return next(check for check in suite() if check.id == name)


def _flaw(name: str, function: Any, taken: list[str]) -> str | None:
    check: Check | None = getattr(function, "check", None)
    if check is None or not (name.startswith("test_") and function.__module__.rpartition(".")[2].startswith("test_")):
        return "must be a function test_* under @check, in a module test_*"
    if check.id in taken or check.level not in LEVELS or check.scope not in get_args(Scope):
        return "needs an id of its own, a known level and a known scope"
    # READY needs a value check on each device, and the record tells those from the others by their ids.
    if any((check.scope == scope) != check.id.startswith(scope) for scope in ("health", "site")):
        return "must have the scope health if, and only if, its id starts with that word"
    if check.scope == "site" and check.id != "site":
        return "cannot have the scope site, which stands for the tests of --accel-checks"
    if check.dtypes and check.scope not in ("device", "peers", "group"):
        return f"cannot run once for each dtype in the scope {check.scope}"
    return None
