"""Runs one check that takes several devices, in a process group or in one worker, and says where it failed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.checks.suite import Job
from pytest_accelsmoke.engine.group import Group, Round
from pytest_accelsmoke.engine.pool import WorkerPool
from pytest_accelsmoke.results import Device
from pytest_accelsmoke.worker import calls


def run_in_group(pool: WorkerPool, group: Group, jobs: Mapping[str, Job]) -> dict[str, Result]:
    """Run one check on every rank. `jobs` and the results are by device."""
    check = next(iter(jobs.values())).check
    limit = pool.node.limit * check.patience
    limit = limit if group.has_started else max(limit, group.first_limit)
    outcome = group.call(calls.execute, lambda device: ("run_as_rank", jobs[device.id]), limit)
    if check.connects_all_pairs and (skipped := _out_of_peers(pool, check.id, map(str, outcome.errors.values()))):
        return dict.fromkeys(jobs, skipped)
    return {
        device.id: replace(
            _result(pool, outcome, jobs[device.id], len(group.members)), seconds=outcome.seconds, limit=limit
        )
        for device in group.members
    }


def peer_set(backend: Backend, members: list[Device], device: Device) -> list[Device]:
    """Return the members that one worker may open with `device`: all, or one of several sets of equal size."""
    sets = math.ceil(len(members) / backend.peer_limit[0]) if backend.peer_limit else 1
    number = {member.id: place * sets // len(members) for place, member in enumerate(members)}
    return [member for member in members if number[member.id] == number[device.id]]


def run_in_pair(pool: WorkerPool, job: Job, device: Device, peers: list[Device], holder: Device) -> Result:
    """Run a check between `device` and its peers. Both ends have passed alone, so a failure is pinned on neither."""
    result = pool.run(job, device, peers, holder)
    if result.failure and (skipped := _out_of_peers(pool, job.id, [result.failure.seen])):
        return skipped
    result = _between_devices(pool, result)
    findings = [
        replace(one, device=None, message=f"from {device.id} to a peer, {one.message}") for one in result.findings
    ]
    return replace(result, findings=findings)


def _out_of_peers(pool: WorkerPool, check_id: str, errors: Iterable[str]) -> Result | None:
    """Return the result of a check that needed more peers than a device can have, which is no fault."""
    limit = pool.node.backend.peer_limit
    if limit is None or not any(limit[1] in error for error in errors):
        return None
    reason = f"the {limit[0]} peers that a device can have are used up"
    return replace(Result.skipped(reason), not_checked=[f"{check_id}: {reason}"])


def _result(pool: WorkerPool, outcome: Round, job: Job, ranks: int) -> Result:
    if not outcome.errors:
        result: Result = outcome.values[str(job.device)]
        return result
    if job.device in outcome.culprits:
        result = pool.failed(job, outcome.culprits[job.device])
        return replace(result, failure=result.failure and replace(result.failure, stands_out=ranks > 1))
    if outcome.culprits:
        return Result.not_run(f"{', '.join(outcome.culprits)} failed in the group")
    return _between_devices(pool, pool.failed(replace(job, device=None), outcome.telling_error))


def _between_devices(pool: WorkerPool, result: Result) -> Result:
    if result.failure is None:
        return result
    finding, library = result.findings[0], pool.node.backend.collective_library
    if finding.code in ("wrong-result", "hang") and finding.blame == "unknown":
        fix = f"No one device stands out. Check the {library} library and the links between the devices."
        if library == "nccl":
            fix += " If it works with NCCL_P2P_DISABLE=1, turn off ACS or set iommu=pt."
        finding = replace(finding, fix=fix, action="inspect")
    return replace(result, findings=[finding], failure=replace(result.failure, is_between_devices=True))
