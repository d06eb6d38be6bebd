"""The site's own word on findings: those that it accepts, and those for which it drains."""

from collections.abc import Collection
from dataclasses import replace

from pytest_accelsmoke.analysis.blame import blame_node
from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.results import Finding


def with_policy(result: Result, ignored: Collection[str], escalated: Collection[str]) -> Result:
    """Apply --accel-ignore and --accel-escalate to a result's findings, and so to its outcome."""

    def ruled(finding: Finding) -> Finding:
        if finding.code in escalated and not (finding.evidence and finding.severity == "fail"):
            blame = "hardware" if finding.blame == "hardware" else "system"
            return blame_node(replace(finding, severity="fail"), blame, "site")  # type: ignore[arg-type]
        is_excused = finding.code in ignored and not (result.is_binding and finding.severity == "fail")
        return replace(finding, severity="note") if is_excused else finding

    findings = list(map(ruled, result.findings))
    if result.is_binding or any(finding.severity == "fail" for finding in findings):
        return replace(result, outcome="failed", findings=findings)
    return replace(result, outcome="skipped" if result.outcome == "skipped" else "passed", findings=findings)
