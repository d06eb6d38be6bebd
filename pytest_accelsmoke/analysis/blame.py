"""The one place where a finding comes to blame the node, and so to drain it."""

from dataclasses import replace

from pytest_accelsmoke.results import Action, Evidence, Finding, NodeBlame, Severity


def blame_node(finding: Finding, blame: NodeBlame, evidence: Evidence) -> Finding:
    """Return `finding` with the node at fault, on the evidence named.

    What is wrong with a job's environment is wrong on every node at once. So this blame is never a default and is
    never reached by elimination. docs/readiness.md says what each kind of evidence requires.
    """
    return replace(finding, blame=blame, evidence=evidence)


def reported(code: str, severity: Severity, blame: NodeBlame, message: str, fix: str, action: Action) -> Finding:
    """Return a finding for a fault that the driver, the firmware or the kernel reports."""
    return blame_node(Finding(code, severity, "unknown", message, fix, action), blame, "reported")
