"""One check on one device, and what came of it."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pytest_accelsmoke.checks.spec import LEVELS, MODULES, Check
from pytest_accelsmoke.results import Finding, Inspection, Outcome


@dataclass(frozen=True)
class Job:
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


@dataclass
class Result:
    outcome: Outcome
    seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    detail: str | None = None
    findings: list[Finding] = field(default_factory=list)
    traceback: str = ""

    @classmethod
    def skipped(cls, reason: str) -> "Result":
        return cls("skipped", detail=reason)

    @classmethod
    def not_run(cls, reason: str) -> "Result":
        """It applies, but something else stood in its way."""
        return cls.skipped(f"not run: {reason}")

    @classmethod
    def of(cls, inspection: Inspection, seconds: float = 0.0) -> "Result":
        failed = any(finding.severity == "fail" for finding in inspection.findings)
        return cls("failed" if failed else "passed", seconds, inspection.metrics, findings=inspection.findings)


@functools.cache
def suite() -> dict[Check, Callable[..., Any]]:
    """The bundled tests, in order."""
    modules = [importlib.import_module(f"pytest_accelsmoke.checks.{name}") for name in MODULES]
    return {
        function.check: function
        for module in modules
        for name, function in vars(module).items()
        if name.startswith("test_") and callable(function)
    }


def checks_up_to(level: str) -> list[Check]:
    return [check for check in suite() if LEVELS.index(check.level) <= LEVELS.index(level)]


def check_named(name: str) -> Check:
    return next(check for check in suite() if check.id == name)
