"""The one rule for taking a node out of service, shared by Slurm, Kubernetes, Prometheus and the fleet report."""

import re
import shlex

from pytest_accelsmoke.nodeset import fold
from pytest_accelsmoke.results import DRAIN_BLAMES, Device, Finding, Record

PASSIVE_LEVEL = "passive"


def drain_causes(record: Record) -> list[Finding]:
    """The failures that are the node's own. A bad image or a busy device is not one, or it would drain a fleet."""
    if record.verdict != "not_ready":
        return []
    return [finding for finding in record.findings if finding.severity == "fail" and finding.blame in DRAIN_BLAMES]


def saw_no_fault(record: Record) -> bool:
    """Return True for a passive check that found nothing wrong. It computed nothing, so it is still INCONCLUSIVE."""
    failures = [finding for finding in record.findings if finding.severity == "fail"]
    return record.level == PASSIVE_LEVEL and all(finding.code == "nothing-checked" for finding in failures)


def cause_label(finding: Finding) -> str:
    """Return the cause as one word that is safe in a shell, such as `wrong-result@cuda:3` or `no-driver@node`."""
    return "@".join(re.sub(r"[^A-Za-z0-9_.:-]", "_", part) for part in (finding.code, finding.device or "node"))


def device_of(record: Record, finding: Finding) -> Device | None:
    return next((device for device in record.devices if device.id == finding.device), None)


def drain_commands(hosts: list[str], reason: str) -> dict[str, str]:
    """Return, for each scheduler, the command with which a person takes `hosts` out of service."""
    return {
        "slurm": shlex.join(["scontrol", "update", f"nodename={fold(hosts)}", "state=drain", f"reason={reason}"]),
        "kubernetes": shlex.join(["kubectl", "cordon", *hosts]),
    }
