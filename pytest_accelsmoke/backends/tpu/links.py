"""The health of the ICI links between chips, as libtpu tells it to a process that holds them."""

import importlib
import re
from collections.abc import Sequence

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.results import Finding, Inspection
from pytest_accelsmoke.text import one_line

# A link's score is 0 when it is sound, 1 to 5 when it has flapped, 6 to 9 when it stays degraded, and 10 when dead.
_DEGRADED, _DEAD = 6, 10
_MOST_NAMES = 4


def read_links(is_whole_host: bool) -> Inspection:
    try:
        rows = _metric("ici_link_health")
    except Exception as error:
        # Its SDK is younger than some of the releases that we support, and raises what it likes.
        return Inspection(not_checked=[f"ICI link health: libtpu does not offer it ({one_line(repr(error), 120)})"])
    return judge_links(rows, is_whole_host)


def judge_links(rows: Sequence[object], is_whole_host: bool) -> Inspection:
    """Judge rows such as `tray1.chip3.ici0.int: 0`. Their chip numbers are the tray's, so no device is named."""
    matches = (re.fullmatch(r"(\S{1,80}): *([0-9]|10)(\.0*)?", str(row).strip()) for row in rows)
    scores = {match[1]: int(match[2]) for match in matches if match}
    if not scores:
        return Inspection(not_checked=["ICI link health: libtpu gave no readings"])
    # A link to another host, or to a chip that is not ours, was not in use and may never have been brought up.
    used = {link: score for link, score in scores.items() if is_whole_host and link.endswith(".int")}
    dead = {link: score for link, score in used.items() if score == _DEAD}
    degraded = {link: score for link, score in used.items() if _DEGRADED <= score < _DEAD}
    others = {link: score for link, score in scores.items() if score and link not in dead | degraded}
    found = Inspection(metrics={"ici_links": len(scores), "ici_worst_score": max(scores.values())})
    fix = "Report the host to the cloud provider for repair, or create the TPU anew."
    if dead:
        message = f"an ICI link is dead: {_seen(dead)}"
        found.findings.append(reported("ici-link-down", "fail", "hardware", message, fix, "inspect"))
    if degraded:
        message = f"an ICI link is degraded: {_seen(degraded)}"
        found.findings.append(reported("ici-link-degraded", "warn", "hardware", message, fix, "inspect"))
    if others:
        message = f"an ICI link has flapped, or was not in use: {_seen(others)}"
        fix = "If jobs on the whole slice are slow or hang, report the link to the cloud provider."
        found.findings.append(Finding("ici-link-unsteady", "note", "unknown", message, fix, "none"))
    return found


def _seen(scores: dict[str, int]) -> str:
    links = ", ".join(f"{one_line(link)} at {score}" for link, score in sorted(scores.items())[:_MOST_NAMES])
    more = f" and {len(scores) - _MOST_NAMES} more" if len(scores) > _MOST_NAMES else ""
    return f"libtpu scores {links}{more}, expected 0 of {_DEAD}"


def _metric(name: str) -> list[object]:
    sdk = importlib.import_module("libtpu.sdk")
    monitoring = getattr(sdk, "tpumonitoring", None) or sdk.monitoring
    return list(monitoring.get_metric(name).data())
