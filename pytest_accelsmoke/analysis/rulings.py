"""Puts what the judges ruled into each device's result: findings, counts, and what was not checked."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pytest_accelsmoke.analysis import votes
from pytest_accelsmoke.analysis.blame import blame_node
from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.analysis.trace import Trace
from pytest_accelsmoke.results import Finding

_MOST_NAMES = 12


def ruled(
    check: str, results: Mapping[str, Result], looks: Sequence[votes.Look], suspects: Collection[str]
) -> dict[str, Result]:
    """Return the results of one check on devices of one model, by device, without their traces."""
    ruling, coverage = votes.rule(looks, suspects), votes.coverage(looks[0]) | votes.coverage(looks[-1])
    findings = [_of_fault(check, fault, has_siblings=len(looks[0]) > 1) for fault in ruling.faults]
    findings += [_of_tie(check, ruling.tie)] if ruling.tie else []
    findings += [_of_erratic(check, ruling.erratic)] if ruling.erratic else []
    tied = {device for camp in ruling.tie.camps for device in camp} if ruling.tie else set()
    judged = {}
    for device, result in results.items():
        own = [one for one in findings if one.device == device or (one.device is None and device in (tied or results))]
        failure = next((one for one in own if one.severity == "fail"), None)
        trace, seen = looks[-1].get(device, looks[0][device]), coverage[device]
        counts = {"voted": seen.voted, "repeated": seen.repeated, "referenced": seen.referenced}
        judged[device] = replace(
            result,
            outcome="failed" if failure else result.outcome,
            findings=own + result.findings,
            is_binding=failure is not None,
            metrics={"operations": seen.operations} | {f"operations_{name}": count for name, count in counts.items()},
            detail=failure.message.partition(": ")[2] if failure else _detail(trace, seen),
            not_checked=_not_checked(check, trace, seen),
            closest_call=max(((one.error, one.tolerance) for one in trace.entries if one.error), default=None),
            trace=None,
        )
    return judged


def _of_fault(check: str, fault: votes.Fault, has_siblings: bool) -> Finding:
    message = f"{check} gave wrong values: {fault.entry} fails the {fault.judge}; {fault.seen}"
    if fault.evidence:
        fix = "Take the device out of service, and send this record to its vendor: its diagnostics may well pass."
        finding = Finding("wrong-result", "fail", "unknown", message, fix, "inspect", fault.device)
        return blame_node(finding, "hardware", fault.evidence)
    if has_siblings:
        fix = "Devices that are wrong alike point at software. Try another version of torch and the vendor's libraries."
        return Finding("wrong-result", "fail", "environment", message, fix, "configure", fault.device)
    fix = "Run the same software on another device of this model. If that one passes, this device is faulty."
    return Finding("wrong-result", "fail", "unknown", message, fix, "inspect", fault.device)


def _of_tie(check: str, tie: votes.Tie) -> Finding:
    camps = " against ".join(", ".join(camp) for camp in tie.camps)
    message = (
        f"the devices disagree: in {check}, {tie.entry} splits the vote, {camps}, expected the same bits from the same "
        "inputs; neither the repeat nor the reference tells which is right"
    )
    fix = "Run again with a third device of this model, or put each of these beside a known-good one."
    return Finding("wrong-result", "fail", "unknown", message, fix, "inspect")


def _of_erratic(check: str, operations: list[str]) -> Finding:
    message = f"kernels do not repeat their bits: {_listed(operations)} in {check}, on most devices"
    fix = "Nothing, unless the job must be reproducible. Only the reference has judged these operations."
    return Finding("kernel-unrepeatable", "note", "environment", message, fix, "none")


def _detail(trace: Trace, seen: votes.Coverage) -> str:
    judges = f"{seen.voted} by vote, {seen.repeated} by repeat and {seen.referenced} by reference"
    detail = f"of {seen.operations} results, judged {judges}"
    return detail + ("; the reference took only a sample of the large operations" if trace.is_sampled else "")


def _not_checked(check: str, trace: Trace, seen: votes.Coverage) -> list[str]:
    lines = [f"{check}: {name}, since {reason}" for name, reason in trace.lacking.items()]
    return lines + ([f"{check}: no judge applies to {_listed(seen.unjudged)}"] if seen.unjudged else [])


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + (
        f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    )
