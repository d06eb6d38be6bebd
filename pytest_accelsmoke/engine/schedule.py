"""The order of a node's checks: each device alone, all at once; then in a group; then in pairs."""

import contextlib
import threading
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from pytest_accelsmoke.checks.suite import Job, Result
from pytest_accelsmoke.engine import failures
from pytest_accelsmoke.engine.group import Group
from pytest_accelsmoke.engine.group_checks import run_in_group, run_in_pair
from pytest_accelsmoke.engine.health import Health
from pytest_accelsmoke.engine.ledger import Ledger
from pytest_accelsmoke.engine.node import Node
from pytest_accelsmoke.engine.occupancy import Occupancy
from pytest_accelsmoke.engine.remeasure import RateJudge
from pytest_accelsmoke.process.threads import in_parallel
from pytest_accelsmoke.results import Device, Finding, Record


class Schedule:
    def __init__(self, node: Node, ledger: Ledger, health: Health, jobs: list[Job], baseline: Record | None) -> None:
        self._node, self._ledger, self._jobs = node, ledger, jobs
        self._occupancy = Occupancy(node, ledger, health)
        self._rates = RateJudge(node, ledger, baseline, self._occupancy.is_shared_by_now)
        self._devices = {device.id: device for device in node.devices}
        self._turn = threading.Lock()

    def run(self) -> None:
        node = self._node
        for device in node.devices:
            if not self._occupancy.admits_us(device):
                self._skip(self._of_device(device), Result.not_run("the device is busy"))
        if node.loader.backend.sole_owner:
            for device in node.devices:
                self._run_alone(device)
        else:
            in_parallel(self._run_alone, node.devices)
        self._compare_failures_with_siblings()
        self._rates.judge(self._of_scope("device"), lambda job: node.run(job, self._devices[str(job.device)]))
        # A sole owner holds every device now, and must be gone before the ranks start.
        phases = [self._run_in_pairs, self._run_in_groups]
        for phase in phases if node.loader.backend.sole_owner else reversed(phases):
            phase()

    def _run_alone(self, device: Device) -> None:
        jobs = [job for job in self._of_device(device) if job.check.scope == "device"]
        for job in jobs:
            if not self._applies(job):
                continue
            with self._turn if job.check.takes_turns else contextlib.nullcontext():
                result = self._node.run(job, device)
            self._add(job, result)
            self._occupancy.heed_memory_in_use(device, result)
            if result.outcome == "failed" and not self._node.has_worker(device):
                self._skip(jobs, Result.not_run(f"{job.id} ended the worker"))

    def _compare_failures_with_siblings(self) -> None:
        results = {job: self._ledger.results[job] for job in self._of_scope("device") if job in self._ledger.results}
        models = {job: self._devices[str(job.device)].name for job in results}
        passed = {(job.id, models[job]) for job, result in results.items() if result.outcome == "passed"}
        for job, result in results.items():
            if result.outcome == "failed" and (job.id, models[job]) in passed and job.device not in self._node.shared:
                findings = [failures.beside_a_sound_sibling(finding) for finding in result.findings]
                self._ledger.revise(job, replace(result, findings=findings))

    def _run_in_pairs(self) -> None:
        node = self._node
        jobs = self._of_scope("peers")
        members = self._healthy(jobs, node.devices)
        if len(members) < 2:
            few = len(node.devices) < 2
            self._skip(jobs, Result.skipped("needs two devices") if few else Result.not_run("no healthy peer"))
            return
        # One worker opens all devices. One for each would open them all as many times, and in exclusive mode none.
        if not node.loader.backend.sole_owner:
            node.release(members[1:])

        def run(job: Job) -> Result:
            position = members.index(self._devices[str(job.device)])
            peers = [peer for peer in members[position + 1 :] + members[:position] if self._can_pair(job, peer)]
            if not peers:
                return Result.skipped("no peer is both idle and healthy")
            return run_in_pair(node, job, members[position], peers, holder=members[0])

        for job in jobs:
            # What joins the devices hangs for every pair alike, and each would take a whole timeout.
            if any(finding.code == "hang" and finding.device is None for finding in self._links_findings()):
                self._skip(jobs, Result.not_run("the links between the devices hang"))
            if self._applies(job):
                self._add(job, run(job))
        self._rates.judge(jobs, run)

    def _links_findings(self) -> list[Finding]:
        results = (self._ledger.results.get(job) for job in self._jobs if job.check.scope in ("group", "peers"))
        return [finding for result in results if result for finding in result.findings]

    def _can_pair(self, job: Job, peer: Device) -> bool:
        return not self._ledger.has_failed(peer.id) and not (
            job.check.takes_whole_device and peer.id in self._node.shared
        )

    def _run_in_groups(self) -> None:
        group: Group | None = None
        for _, same_check in groupby(self._of_scope("group"), key=lambda job: job.check):
            jobs = {str(job.device): job for job in same_check}
            members = self._group_members(jobs)
            if not members:
                continue
            if group is not None and group.members != members:
                self._leave(group)
            if group is None or not group.is_usable:
                group = Group(self._node, members)
            self._run_in_group(group, {device.id: jobs[device.id] for device in members})
        if group is not None:
            self._leave(group)

    def _leave(self, group: Group) -> None:
        for device, error in group.leave().items():
            finding = failures.judge("leaving the process group", error, self._node.loader.runtime.scratch)
            warning = replace(finding, code="group-teardown", severity="warn", device=device)
            self._ledger.add_findings(self._ledger.accept([warning]))

    def _group_members(self, jobs: dict[str, Job]) -> list[Device]:
        node = self._node
        chosen = [device for device in node.devices if device.id in jobs and self._applies(jobs[device.id])]
        members = self._healthy(jobs.values(), chosen)
        if node.loader.backend.groups_need_all_devices and len(members) < len(node.inventory.devices):
            reason = "this back end's group needs all of the host's devices"
            has_failed = any(self._ledger.has_failed(device.id) for device in chosen)
            self._skip(jobs.values(), Result.not_run(reason) if has_failed else Result.skipped(reason))
            return []
        return members

    def _run_in_group(self, group: Group, jobs: dict[str, Job]) -> None:
        results = run_in_group(self._node, group, jobs)
        for device, result in results.items():
            self._add(jobs[device], result)
        if not group.is_usable and all(result.outcome == "failed" for result in results.values()):
            self._skip(self._of_scope("group"), Result.not_run("the group failed as a whole"))

        latest: dict[str, Result] = {}

        def retake(job: Job) -> Result:
            # One new reading serves all ranks.
            if job.device not in latest and group.is_usable:
                latest.update(run_in_group(self._node, group, jobs))
            return latest.pop(str(job.device), Result.not_run("the group failed"))

        self._rates.judge(jobs.values(), retake)

    def _applies(self, job: Job) -> bool:
        """Whether the job is still to be run. If it has no meaning on its device, it is recorded as skipped."""
        if reason := self._reason_to_skip(job, self._devices[str(job.device)]):
            self._ledger.add(job, Result.skipped(reason))
        return job not in self._ledger.results

    def _reason_to_skip(self, job: Job, device: Device) -> str | None:
        traits = self._node.inventory.traits[device.id]
        if job.check.dtypes and job.variant not in traits.dtypes:
            return f"the device has no {job.variant}"
        if job.check.takes_whole_device and device.id in self._node.shared:
            return "another process is using the device"
        if job.check.scope != "device" and self._node.facts_of(device).is_slice:
            return "a slice of a device has no links to others"
        if job.check.scope == "peers" and not traits.reaches_peers:
            return "a process of this back end holds only one device"
        if job.check.id == "compile" and self._node.assignment(device).faults:
            return "torch.compile does not run under a drill"
        return None

    def _healthy(self, jobs: Iterable[Job], devices: list[Device]) -> list[Device]:
        """A device that failed alone is left out, so that its peers are not blamed."""
        sick = {device.id for device in devices if self._ledger.has_failed(device.id)}
        self._skip([job for job in jobs if job.device in sick], Result.not_run("the device failed alone"))
        return [device for device in devices if device.id not in sick and not self._node.facts_of(device).is_slice]

    def _add(self, job: Job, result: Result) -> None:
        if result.outcome != "failed":
            result.findings = self._ledger.accept(result.findings)
        self._ledger.add(job, result)

    def _skip(self, jobs: Iterable[Job], result: Result) -> None:
        for job in jobs:
            self._ledger.add(job, result)

    def _of_scope(self, scope: str) -> list[Job]:
        return [job for job in self._jobs if job.check.scope == scope and job.device is not None]

    def _of_device(self, device: Device) -> list[Job]:
        return [
            job for job in self._jobs if job.device == device.id and job.check.scope in ("device", "peers", "group")
        ]
