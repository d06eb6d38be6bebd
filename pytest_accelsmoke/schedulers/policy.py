"""The site's policy: which findings drain a node, and the limits on draining and resuming."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_accelsmoke.analysis.blame import blame_node
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.fleet.drain import PASSIVE_LEVEL, device_of, drain_causes, saw_no_fault
from pytest_accelsmoke.results import DRAIN_BLAMES, Finding, Record
from pytest_accelsmoke.verdict import is_inconclusive

# How long the policy remembers a resume, or the fault that a full check found.
MEMORY_DAYS = 7

YES, NO = ("yes", "y", "true", "on", "1"), ("no", "n", "false", "off", "0", "")
# Of the runs that reach no verdict, only these may be the node's doing. The rest are the tool's or the site's.
_TIMEOUTS = ("out-of-time", "no-answer")

# For each kind of failure, how many runs in a row have had it.
Streaks = dict[str, int]


@dataclass(frozen=True)
class Cap:
    """How many nodes of a partition or cluster may be drained at once: a number, or a percentage."""

    amount: float
    is_percent: bool

    def allowed(self, nodes: int) -> int:
        """A percentage above zero allows at least one node, or a small partition could never lose a bad one."""
        return max(math.floor(nodes * self.amount / 100), int(self.amount > 0)) if self.is_percent else int(self.amount)


@dataclass(frozen=True)
class Policy:
    """The defaults drain for every fault of the node, and set no limit."""

    report_only: bool = False
    strict: bool = False
    drain_after: int | None = None
    max_resumes: int | None = None
    cap: Cap | None = None


def read_policy(variables: Mapping[str, str], options: list[str]) -> Policy:
    return Policy(
        report_only=read_switch(variables, "ACCELSMOKE_REPORT_ONLY"),
        strict="--accel-strict" in options,
        drain_after=read_count(variables, "ACCELSMOKE_DRAIN_AFTER") or None,
        max_resumes=read_count(variables, "ACCELSMOKE_MAX_RESUMES"),
        cap=_read_cap(variables.get("ACCELSMOKE_MAX_DRAINED", "").strip()),
    )


def read_switch(variables: Mapping[str, str], name: str) -> bool:
    word = variables.get(name, "").strip().lower()
    if word not in YES + NO:
        raise InputError(f"{name} must be yes or no, not {word!r}")
    return word in YES


def read_count(variables: Mapping[str, str], name: str) -> int | None:
    word = variables.get(name, "").strip()
    if word and not re.fullmatch("[0-9]{1,6}", word):
        raise InputError(f"{name} must be a whole number, not {word!r}")
    return int(word) if word else None


def _read_cap(word: str) -> Cap | None:
    if word and not re.fullmatch(r"[0-9]{1,6}|[0-9]{1,3}(\.[0-9]{1,6})?%", word):
        raise InputError(f"ACCELSMOKE_MAX_DRAINED must be a number of nodes or a share such as 10%, not {word!r}")
    return Cap(float(word.removesuffix("%")), word.endswith("%")) if word else None


def causes_to_drain(record: Record, policy: Policy, streaks: Streaks) -> list[Finding]:
    """Return the findings for which the policy drains the node, the surest first."""
    causes = drain_causes(record)
    if policy.strict:
        causes += [
            finding
            for finding in record.findings
            if finding.severity == "warn" and finding.evidence and finding.blame in DRAIN_BLAMES
        ]
    if policy.drain_after:
        repeated = [finding for key, finding in _doubtful(record).items() if streaks.get(key, 0) >= policy.drain_after]
        causes += [blame_node(finding, "system", "site") for finding in repeated]
    return causes


def count_streaks(streaks: Streaks, record: Record) -> Streaks:
    """Return the streaks after this run. A run ends only those whose device it checked to a verdict."""
    failed = _doubtful(record)
    checked = {"node", *(device.uuid or device.pci or device.id for device in record.devices)}
    was_judged = (record.verdict != "inconclusive" or saw_no_fault(record)) and not record.partial
    kept = {key: count for key, count in streaks.items() if not (was_judged and key.partition("@")[2] in checked)}
    return kept | {key: streaks.get(key, 0) + 1 for key in failed}


def _doubtful(record: Record) -> dict[str, Finding]:
    """Return the failures that lack the evidence to drain at once, by their code and device."""
    failures = {}
    for finding in record.findings:
        may_be_the_nodes = finding.code in _TIMEOUTS or (record.verdict == "not_ready" and not is_inconclusive(finding))
        # Beside a job, a shortage of memory or of disk may well be the job's.
        if record.level == PASSIVE_LEVEL and finding.blame != "unknown":
            continue
        if finding.severity == "fail" and finding.blame not in DRAIN_BLAMES and may_be_the_nodes:
            # A prolog sees the job's devices under other ids than a health check does.
            device = device_of(record, finding)
            failures[f"{finding.code}@{(device.uuid or device.pci or device.id) if device else 'node'}"] = finding
    return failures
