"""What the engine learns from its workers, before anybody is blamed."""

from dataclasses import dataclass, field
from typing import Literal

from pytest_accelsmoke.analysis.trace import Trace
from pytest_accelsmoke.results import Finding, Inspection, Outcome

# What a worker's step may be waiting for: its imports, whose time does not count; a device or a driver that is being
# opened; an open device; the other ranks; or anything else, such as a file, a compiler or the user's own code.
Waits = Literal["import", "start", "device", "peers", "other"]
# What a wrong value shows by itself. docs/readiness.md has the definitions.
Proof = Literal["exact", "unrepeatable"]


@dataclass(frozen=True)
class Failure:
    """One call in a worker that went wrong."""

    # `error` is one that the device's runtime raised, `refusal` the back end's own, and `bug` any other exception.
    kind: Literal["wrong", "fallback", "error", "refusal", "bug", "crash", "hang"]
    # The check's id, or what else was being done.
    activity: str
    seen: str
    step: str = ""
    waits: Waits = "other"
    # What the catalogue or the back end makes of it.
    cause: Finding | None = None
    # The limit or the signal of the job that caused it, and one that only may have.
    limit_hit: str | None = None
    limit_near: str | None = None
    proof: Proof | None = None
    # For a hang: how long we waited, whether the deadline had made that short, and whether a compiler may be at work.
    waited: float = 0.0
    was_cut_short: bool = False
    may_be_compiling: bool = False
    # It was starting or compiling, where that is slow, when a limit that the deadline had shortened ran out.
    needs_more_time: bool = False
    # The end of the log that the runtime kept for this process, if it failed to start.
    log_tail: str = ""
    # It came again in a fresh process. None if that was not tried.
    came_again: bool | None = None
    # In a group, the other ranks did their part.
    stands_out: bool = False
    # It took several devices, and none of them stands out.
    is_between_devices: bool = False


@dataclass
class Result:
    """What came of one check on one device. With a `failure`, the first finding describes it."""

    outcome: Outcome
    seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    detail: str | None = None
    findings: list[Finding] = field(default_factory=list)
    traceback: str = ""
    failure: Failure | None = None
    # No --accel-ignore excuses it.
    is_binding: bool = False
    not_checked: list[str] = field(default_factory=list)
    stack: dict[str, str] = field(default_factory=dict)
    # Its rates were compared with something.
    is_rated: bool = False
    # Its time limit; and of its comparisons the closest call, as the share of the tolerance used and that tolerance.
    limit: float | None = None
    closest_call: tuple[float, float] | None = None
    # What a check that is judged beside its siblings has seen. The result is not final while it has one.
    trace: Trace | None = None

    @classmethod
    def skipped(cls, reason: str) -> "Result":
        return cls("skipped", detail=reason)

    @classmethod
    def not_run(cls, reason: str) -> "Result":
        """It applies, but something else stood in its way."""
        return cls.skipped(f"not run: {reason}")

    @classmethod
    def of(cls, found: Inspection, seconds: float = 0.0) -> "Result":
        outcome: Outcome = "failed" if any(finding.severity == "fail" for finding in found.findings) else "passed"
        return cls(
            outcome, seconds, found.metrics, None, found.findings, not_checked=found.not_checked, stack=found.stack
        )
