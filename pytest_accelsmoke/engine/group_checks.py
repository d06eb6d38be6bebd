"""Runs one check that takes several devices, in a process group or in one worker, and says whose its failure is."""

from dataclasses import replace

from pytest_accelsmoke.checks.suite import Job, Result
from pytest_accelsmoke.engine.group import Group, Round
from pytest_accelsmoke.engine.node import Node
from pytest_accelsmoke.results import Device, Finding
from pytest_accelsmoke.worker import calls


def run_in_group(node: Node, group: Group, jobs: dict[str, Job]) -> dict[str, Result]:
    """One check on every rank. `jobs` and the results are by device."""
    job = next(iter(jobs.values()))
    outcome = group.call(
        calls.execute, lambda device: ("run_as_rank", jobs[device.id]), node.limit * job.check.patience
    )
    return {
        device.id: replace(_result(node, outcome, jobs[device.id], device), seconds=outcome.seconds)
        for device in group.members
    }


def run_in_pair(node: Node, job: Job, device: Device, peers: list[Device], holder: Device) -> Result:
    """Both ends have passed alone, so a failure is pinned on neither."""
    result = node.run(job, device, peers, holder)
    findings = [
        replace(_blame_the_links(node, finding), device=None, message=f"from {device.id} to a peer, {finding.message}")
        for finding in result.findings
    ]
    return replace(result, findings=findings)


def _result(node: Node, outcome: Round, job: Job, device: Device) -> Result:
    if not outcome.errors:
        result: Result = outcome.values[device.id]
        return result
    if device.id in outcome.culprits:
        return node.failed(replace(job, device=device.id), outcome.culprits[device.id])
    if outcome.culprits:
        return Result.not_run(f"{', '.join(outcome.culprits)} failed in the group")
    result = node.failed(replace(job, device=None), outcome.telling_error)
    return replace(result, findings=[_blame_the_links(node, finding) for finding in result.findings])


def _blame_the_links(node: Node, finding: Finding) -> Finding:
    """Each device has passed alone, so what joins them is at fault."""
    if finding.code not in ("wrong-result", "hang"):
        return finding
    library = node.loader.backend.collective_library
    fix = f"No one device stands out. Check the {library} library and the links between the devices."
    if library == "nccl":
        fix += " If it works with NCCL_P2P_DISABLE=1, turn off ACS or set iommu=pt."
    return replace(finding, blame="system" if finding.blame == "hardware" else finding.blame, fix=fix, action="inspect")
