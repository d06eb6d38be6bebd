"""Whose fault a job's failure is: the findings in order, the exit status, and the one line that says so."""

import os
from dataclasses import dataclass, field

from pytest_accelsmoke.diagnosis.catalogue import exception_causes
from pytest_accelsmoke.diagnosis.entries import UNKNOWN_CODE, Entry
from pytest_accelsmoke.diagnosis.presentation import place_text
from pytest_accelsmoke.results import DRAIN_BLAMES, VERDICT_WORDS, Finding, Record
from pytest_accelsmoke.text import one_line
from pytest_accelsmoke.wrapper.job import Ending

# Slurm and Kubernetes can be told to requeue on it.
NODE_FAULT_EXIT = os.EX_TEMPFAIL
# As `timeout` gives, for a stalled job that answers SIGTERM with success.
STALL_EXIT = 124


@dataclass(frozen=True)
class Verdict:
    status: int
    # "node", "job", "unknown", or None if nothing failed.
    fault: str | None = None
    entries: list[Entry] = field(default_factory=list)
    line: str = ""


def own_status(ending: Ending) -> int:
    """The job's status, as a shell would give it."""
    if ending.status == 0 and ending.stalled_for is not None:
        return STALL_EXIT
    return ending.status if ending.status >= 0 else 128 - ending.status


def refused(host: str, faults: list[Finding]) -> Verdict:
    entries = _node_entries({host: faults})
    return Verdict(NODE_FAULT_EXIT, "node", entries, f"the node's fault: {_told(entries[0])}; the job was not started")


def judged(ending: Ending, entries: list[Entry], faults: dict[str, list[Finding]], check: Record | None) -> Verdict:
    """Judge a failed job by its own evidence, and by the faults that each host's second check found."""
    reported = [entry for entry in entries if entry.finding.severity == "fail" and entry.finding.blame in DRAIN_BLAMES]
    if of_node := _node_entries(faults) + reported:
        ordered = of_node + [entry for entry in entries if entry not in reported]
        return Verdict(NODE_FAULT_EXIT, "node", ordered, f"the node's fault: {_told(of_node[0])}")
    node = f"the node is {VERDICT_WORDS[check.verdict]}" if check else "the node could not be checked"
    if not entries:
        return Verdict(own_status(ending), "unknown", [], f"no fault of the node was found: the job failed; {node}")
    lead = entries[0]
    is_cleared = check is not None and check.verdict in ("ready", "degraded")
    is_jobs = lead.finding.blame != "unknown" or (lead.finding.code == UNKNOWN_CODE and lead.frame is not None)
    if lead.role != "symptom" and (is_jobs or is_cleared):
        return Verdict(own_status(ending), "job", entries, f"the job's fault: {_told(lead)}; {node}")
    return Verdict(own_status(ending), "unknown", entries, f"no fault of the node was found: {_told(lead)}; {node}")


def _node_entries(faults: dict[str, list[Finding]]) -> list[Entry]:
    return [Entry(fault, "root", "", 0, hosts=(host,)) for host, found in faults.items() for fault in found]


def _told(entry: Entry) -> str:
    finding = entry.finding
    what = finding.headline
    if finding.code == UNKNOWN_CODE:
        what = one_line(finding.message.partition(": ")[2].partition(" (at ")[0], 160)
    elif finding.code in exception_causes():
        what = one_line(finding.message.partition(" (at ")[0], 200)
    place = ", ".join(filter(None, [place_text(entry), finding.device]))
    source = f", at {one_line(str(entry.frame), 240)}" if entry.frame else ""
    return f"{what}{f' ({place})' if place else ''}{source}"
