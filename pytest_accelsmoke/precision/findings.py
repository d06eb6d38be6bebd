"""A finding about one operation, and the words for where it ran."""

from dataclasses import dataclass
from typing import NamedTuple

from pytest_accelsmoke.results import SEVERITY_ORDER, Action, Blame, Finding, Severity


class Site(NamedTuple):
    """Where an operation comes from. For the backward pass, that is where its forward operation ran."""

    module: str = ""
    # The user's `file:line`.
    source: str = ""
    # The line that really issued it, if another: in a library, or in a hand-written backward.
    within: str = ""


class Place(NamedTuple):
    op: str
    phase: str
    site: Site
    step: int
    rank: int
    # Its position among the recorded operations of the rank.
    number: int
    device: str

    def __str__(self) -> str:
        module, source, within = self.site
        return "".join(
            (
                f"{self.op} ({self.phase})",
                f" in {module}" if module else "",
                f", {'from the forward line' if self.phase == 'backward' else 'at'} {source}" if source else "",
                f" (within {within})" if within else "",
                f", step {self.step}, rank {self.rank}",
            )
        )


@dataclass
class OperationFinding(Finding):
    """The fields below are None in a finding about the run as a whole."""

    op: str | None = None
    phase: str | None = None
    module: str | None = None
    source: str | None = None
    within: str | None = None
    step: int | None = None
    rank: int | None = None
    index: int | None = None
    stack: list[str] | None = None

    @property
    def order(self) -> tuple[int, int, int, int]:
        return SEVERITY_ORDER[self.severity], self.step or 0, self.index or 0, self.rank or 0


def finding_at(
    place: Place,
    code: str,
    cause: str,
    seen: str,
    fix: str,
    *,
    severity: Severity = "fail",
    blame: Blame = "unknown",
    action: Action = "inspect",
) -> OperationFinding:
    return OperationFinding(
        code,
        severity,
        blame,
        f"{cause}: {place}; {seen}",
        fix,
        action,
        device=place.device,
        op=place.op,
        phase=place.phase,
        module=place.site.module,
        source=place.site.source,
        within=place.site.within,
        step=place.step,
        rank=place.rank,
        index=place.number,
    )


def remark(code: str, severity: Severity, message: str, fix: str = "") -> OperationFinding:
    return OperationFinding(code, severity, "unknown", message, fix, "inspect" if fix else "none")


def compile_off(where: str = "") -> OperationFinding:
    """Return the warning that compiled code was recorded as it runs without the compiler."""
    message = (
        f"torch.compile was switched off{where}: the code ran eagerly, so a fault of the compiled code cannot show"
    )
    fix = "Run the script with `accelsmoke precision run --compiled` to compare the compiled code with the eager."
    return remark("compile-off", "warn", message, fix)
