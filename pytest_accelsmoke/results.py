"""The result record (schema 1), which feeds the terminal, JSON, Prometheus and HTML."""

from dataclasses import dataclass, field
from typing import Literal

SCHEMA = 1

Verdict = Literal["not_ready", "inconclusive", "degraded", "ready"]
Outcome = Literal["passed", "failed", "skipped"]
Severity = Literal["note", "warn", "fail"]
Blame = Literal["hardware", "system", "environment", "busy", "data", "unknown"]
NodeBlame = Literal["hardware", "system"]
Evidence = Literal["reported", "contrast", "unrepeatable", "exact", "stuck", "site"]
Action = Literal["none", "retry", "configure", "reset", "reboot", "inspect"]

VERDICT_WORDS: dict[Verdict, str] = {
    "not_ready": "NOT READY",
    "inconclusive": "INCONCLUSIVE",
    "degraded": "DEGRADED",
    "ready": "READY",
}
SEVERITY_ORDER: dict[Severity, int] = {"fail": 0, "warn": 1, "note": 2}
DRAIN_BLAMES: tuple[Blame, ...] = ("hardware", "system")


@dataclass
class Finding:
    """One thing that is wrong or worth knowing.

    `message` leads with the cause in a few words, then `: ` and what was seen and expected. The verdict line
    shows only the part before that colon, after the device.
    """

    code: str
    severity: Severity
    blame: Blame
    message: str
    fix: str
    action: Action
    device: str | None = None
    # Why the node is to blame. Only `analysis.blame.blame_node` sets it.
    evidence: Evidence | None = field(default=None, kw_only=True)

    @property
    def headline(self) -> str:
        return self.message.partition(": ")[0]


@dataclass
class Device:
    id: str
    name: str
    verdict: Verdict = "inconclusive"
    memory_bytes: int | None = None
    physical_index: int | None = None
    pci: str | None = None
    uuid: str | None = None
    serial: str | None = None
    firmware: str | None = None

    @property
    def index(self) -> int:
        """The number that torch knows it by."""
        return int(self.id.rpartition(":")[2])


@dataclass
class CheckResult:
    id: str
    device: str | None
    outcome: Outcome
    seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    # Why it was skipped, or the form in which it ran.
    detail: str | None = None


@dataclass
class Record:
    host: str
    accel: str
    level: str
    started: str
    verdict: Verdict = "inconclusive"
    summary: str = ""
    seconds: float = 0.0
    drill: bool = False
    partial: bool = False
    stack: dict[str, str] = field(default_factory=dict)
    devices: list[Device] = field(default_factory=list)
    checks: list[CheckResult] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # What could not be looked at, each as "what: why".
    not_checked: list[str] = field(default_factory=list)
    # The variables that the workers were given (or, as None, were not given).
    variables: dict[str, str | None] = field(default_factory=dict)


@dataclass
class Inspection:
    """What one look at the node gave. It keeps "could not look" apart from "looked and found it good"."""

    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    stack: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
