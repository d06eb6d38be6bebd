"""The order of a node's checks: each device alone, all at once; then in a group; then in pairs."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TypeVar

from pytest_accelsmoke.analysis.failures import needs_second_try
from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.analysis.trace import Scrutiny
from pytest_accelsmoke.checks.spec import Check
from pytest_accelsmoke.checks.suite import Job
from pytest_accelsmoke.engine import observation, occupancy
from pytest_accelsmoke.engine.events import Report
from pytest_accelsmoke.engine.group import Group
from pytest_accelsmoke.engine.group_checks import peer_set, run_in_group, run_in_pair
from pytest_accelsmoke.engine.health import read_in_ranks
from pytest_accelsmoke.engine.judging import judge_siblings
from pytest_accelsmoke.engine.pool import WorkerPool
from pytest_accelsmoke.engine.record import siblings_of
from pytest_accelsmoke.engine.remeasure import judge_rates
from pytest_accelsmoke.process.threads import in_parallel
from pytest_accelsmoke.results import Device, Finding, Record

T = TypeVar("T")


class Schedule:
    def __init__(
        self,
        pool: WorkerPool,
        jobs: list[Job],
        sick: set[str],
        baseline: Record | None,
        count_holders: Callable[[Device], int],
        report: Report,
    ) -> None:
        """`sick` has the devices that their driver has failed. They are checked alone, and kept out of groups."""
        self._pool, self._node, self._baseline = pool, pool.node, baseline
        self._jobs = [job for job in jobs if job.check.scope in ("device", "peers", "group") and job.device]
        self._count_holders, self._report = count_holders, report
        self._sick = set(sick)
        self._results: dict[Job, Result] = {}
        self._turn = threading.Lock()

    def run(self) -> None:
        pool, node = self._pool, self._node
        for device in node.devices:
            self._note_other_process(occupancy.judge_holders(device, node.facts_of(device)))
        replays = [job for job in self._of_scope("device") if job.check.runs_users_code]
        bundled = [job for job in self._of_scope("device") if job not in replays]
        self._on_each(lambda device: self._run_alone(device, bundled), node.devices)
        self._judge_traces(bundled)
        for job in bundled:
            self._try_again(job)
        self._judge_rates(bundled, lambda job: pool.run(job, node.device(job.device)))
        # A sole owner holds every device now, and must be gone before the ranks start.
        phases = [self._run_in_pairs, self._run_in_groups]
        for phase in phases if pool.layout.sole_owner and not pool.layout.starts_as_ranks else reversed(phases):
            phase()
        if replays:
            # The user's code must neither meet what the checks have left in a process, nor leave anything for others.
            pool.release(node.devices)
            self._on_each(lambda device: self._run_alone(device, replays), node.devices)
            self._judge_traces(replays)
            pool.release(node.devices)

    def _on_each(self, function: Callable[[Device], T], devices: list[Device]) -> list[T]:
        by_process = in_parallel(lambda together: list(map(function, together)), self._pool.by_process(devices))
        return [value for values in by_process for value in values]

    def _judge_traces(self, jobs: list[Job]) -> None:
        for check in dict.fromkeys(job.check for job in jobs if job.check.is_judged):
            for siblings in dict.fromkeys(tuple(self._siblings(job)) for job in jobs if job.check == check):
                results = {name: self._results[Job(check, name)] for name in siblings}
                wrong = {
                    one.device for seen in self._results.values() for one in seen.findings if one.code == "wrong-result"
                }
                rerun, suspects = partial(self._look_again, check), [name for name in siblings if name in wrong]
                for name, result in judge_siblings(check.id, results, rerun, suspects).items():
                    self._add(Job(check, name), result)

    def _look_again(self, check: Check, names: Sequence[str], scrutiny: Scrutiny) -> dict[str, Result]:
        devices = list(map(self._node.device, names))
        if check.runs_users_code:
            self._pool.release(devices)
        results = self._on_each(lambda one: self._pool.run(Job(check, one.id), one, scrutiny=scrutiny), devices)
        return dict(zip(names, results, strict=True))

    def _siblings(self, job: Job) -> list[str]:
        """The devices of this job's model that have the same check to run."""
        alike = self._node.siblings(self._node.device(job.device))
        return [device.id for device in alike if replace(job, device=device.id) in self._jobs]

    def _run_alone(self, device: Device, jobs: list[Job]) -> None:
        jobs = [job for job in jobs if job.device == device.id]
        for job in filter(self._applies, jobs):
            siblings = self._siblings(job) if job.check.is_judged else [device.id]
            with self._turn if job.check.takes_turns else contextlib.nullcontext():
                result = self._pool.run(job, device, scrutiny=Scrutiny((siblings.index(device.id), len(siblings))))
            self._add(job, result)
            self._note_other_process(occupancy.judge_memory_in_use(device, result))
            if result.outcome == "failed" and not self._pool.has_worker(device):
                self._skip(jobs, Result.not_run(f"{job.id} ended the worker"))

    def _try_again(self, job: Job) -> None:
        """Repeat a crash or an error in a fresh process, where a sibling has passed: only then is it the device's."""
        result, device = self._results[job], self._node.device(job.device)
        if _needs_second_try(result) and siblings_of(job, self._results, self._jobs, self._node.devices).one_passed:
            self._pool.release([device])
            again = self._pool.run(job, device, scrutiny=Scrutiny(raises=True))
            self._add(job, _after_second_try(result, again))

    def _run_in_pairs(self) -> None:
        pool, node = self._pool, self._node
        jobs = self._of_scope("peers")
        members = self._healthy(jobs, node.devices)
        if len(members) < 2:
            few = len(node.devices) < 2
            self._skip(jobs, Result.skipped("needs two devices") if few else Result.not_run("no healthy peer"))
            return
        # One worker opens all devices. One for each would open them all as many times, and in exclusive mode none.
        if not pool.layout.sole_owner:
            pool.release(members[1:])
        elif any(map(self._applies, jobs)):
            pool.give_all_to_one_worker()

        def run(job: Job) -> Result:
            together = peer_set(node.backend, members, node.device(job.device))
            pool.release([device for device in members if device not in together])
            position = together.index(node.device(job.device))
            peers = together[position + 1 :] + together[:position]
            peers = [peer for peer in peers if not (job.check.takes_whole_device and peer.id in pool.shared)]
            if not peers:
                return Result.skipped("no peer is both idle and healthy")
            return run_in_pair(pool, job, together[position], peers, holder=together[0])

        for job in jobs:
            # What joins the devices hangs for every pair alike, and each would take a whole timeout.
            if any(
                one.failure.kind == "hang" and one.failure.is_between_devices
                for one in self._results.values()
                if one.failure
            ):
                self._skip(jobs, Result.not_run("the links between the devices hang"))
            if self._applies(job):
                self._add(job, run(job))
        self._judge_rates(jobs, run)

    def _run_in_groups(self) -> None:
        group: Group | None = None
        if self._pool.has_ranks and self._node.devices:
            # Also now, since a dead link would end the ranks before they could tell of it.
            workers = {device.id: self._pool.worker(device) for device in self._node.devices}
            if not read_in_ranks(self._pool, workers):
                self._pool.release(self._node.devices)
        for _, same_check in groupby(self._of_scope("group"), key=lambda job: job.id):
            jobs = {str(job.device): job for job in same_check}
            members = self._group_members(jobs)
            if not members:
                continue
            if group is not None and group.members != members:
                self._leave(group)
            if group is None or not group.is_usable:
                group = Group(self._pool, members)
            self._run_in_group(group, {device.id: jobs[device.id] for device in members})
        if group is not None:
            self._leave(group)

    def _leave(self, group: Group) -> None:
        group.read_health()
        for device, error in group.leave().items():
            finding = observation.judged(
                observation.observe("leaving the process group", error, self._pool.loader.tree.scratch)
            )
            self._report(
                None,
                Result("passed", findings=[replace(finding, code="group-teardown", severity="warn", device=device)]),
            )

    def _group_members(self, jobs: dict[str, Job]) -> list[Device]:
        chosen = [device for device in self._node.devices if device.id in jobs and self._applies(jobs[device.id])]
        members = self._healthy(jobs.values(), chosen)
        if self._pool.layout.groups_need_all_devices and len(members) < len(self._node.inventory.devices):
            reason = "this back end's group needs all of the host's devices"
            has_failed = any(device.id in self._sick for device in chosen)
            self._skip(jobs.values(), Result.not_run(reason) if has_failed else Result.skipped(reason))
            return []
        allowed = self._node.backend.largest_group(members, self._pool.shared)
        left_out = [jobs[device.id] for device in members if device not in allowed]
        self._skip(left_out, Result.skipped("the collective library allows no group of this device and the others"))
        return allowed

    def _run_in_group(self, group: Group, jobs: dict[str, Job]) -> None:
        results = run_in_group(self._pool, group, jobs)
        for device, result in (results | self._try_again_in_group(group, jobs, results)).items():
            self._add(jobs[device], result)
        if not group.is_usable and all(result.outcome == "failed" for result in results.values()):
            self._skip(self._of_scope("group"), Result.not_run("the group failed as a whole"))

        latest: dict[str, Result] = {}

        def measure(job: Job) -> Result:
            # One new reading serves all ranks.
            if job.device not in latest and group.is_usable:
                latest.update(run_in_group(self._pool, group, jobs))
            return latest.pop(str(job.device), Result.not_run("the group failed"))

        self._judge_rates(jobs.values(), measure)

    def _try_again_in_group(self, first: Group, jobs: dict[str, Job], results: dict[str, Result]) -> dict[str, Result]:
        members = first.members
        suspects = [
            name for name, one in results.items() if _needs_second_try(one) and one.failure and one.failure.stands_out
        ]
        if first.leaders.intersection(suspects):
            # Rank 0 has duties of its own, so its failure is the device's only if it follows it to another rank.
            members = [] if self._pool.layout.groups_need_all_devices else [*members[1:], members[0]]
        if not suspects or not members:
            return {}
        group = Group(self._pool, members)
        again = run_in_group(self._pool, group, jobs)
        self._leave(group)
        return {name: _after_second_try(results[name], again[name]) for name in suspects}

    def _judge_rates(self, jobs: Iterable[Job], measure: Callable[[Job], Result]) -> None:
        for _, same_check in groupby(jobs, key=lambda job: job.id):
            results = {job: self._results[job] for job in same_check if job.device not in self._sick}
            for job, result in judge_rates(
                results, self._node, self._baseline, measure, self._is_shared_by_now
            ).items():
                self._add(job, result)

    def _is_shared_by_now(self, job: Job) -> bool:
        """Holders are counted, not matched with our worker: in a container, the driver shows the host's PIDs."""
        device = self._node.device(job.device)
        if self._count_holders(device) > 1:
            self._note_other_process(occupancy.shared(device, "another process started on it during the run"))
        return device.id in self._pool.shared

    def _note_other_process(self, finding: Finding | None) -> None:
        if finding is None or finding.device in self._pool.shared:
            return
        self._report(None, Result("passed", findings=[finding]))
        if finding.severity == "fail":
            self._sick.add(str(finding.device))
            self._skip(
                [job for job in self._jobs if job.device == finding.device], Result.not_run("the device is busy")
            )
        else:
            self._pool.shared.add(str(finding.device))

    def _applies(self, job: Job) -> bool:
        """Whether the job is still to be run. If it has no meaning on its device, it is recorded as skipped."""
        if reason := self._reason_to_skip(job, self._node.device(job.device)):
            self._skip([job], Result.skipped(reason))
        return job not in self._results

    def _reason_to_skip(self, job: Job, device: Device) -> str | None:
        traits = self._node.inventory.traits[device.id]
        if job.check.dtypes and job.variant not in traits.dtypes:
            return f"the device has no {job.variant}"
        if job.check.takes_whole_device and device.id in self._pool.shared:
            return "another process is using the device"
        if job.check.scope != "device" and self._node.facts_of(device).is_slice:
            return "a slice of a device has no links to others"
        if job.check.scope == "peers" and not traits.reaches_peers:
            return "a process of this back end holds only one device"
        if job.check.scope == "peers" and job.check.takes_whole_device and traits.copies_via_host:
            return "a copy between devices passes through the host here"
        if job.check.scope == "peers" and self._pool.layout.starts_as_ranks and self._node.settings.level != "deep":
            return "it takes a second start of the runtime, which only the deep level spends"
        if not job.check.runs_under_drill and self._pool.assignment(device).faults:
            return "it does not run under a drill"
        return None

    def _healthy(self, jobs: Iterable[Job], devices: list[Device]) -> list[Device]:
        """A device that failed alone is left out, so that its peers are not blamed."""
        self._skip([job for job in jobs if job.device in self._sick], Result.not_run("the device failed alone"))
        return [
            device for device in devices if device.id not in self._sick and not self._node.facts_of(device).is_slice
        ]

    def _add(self, job: Job, result: Result) -> None:
        self._results[job] = result
        self._sick.update(one.device for one in result.findings if one.severity == "fail" and one.device)
        if result.trace is None:  # Otherwise it has not been judged yet.
            self._report(job, result)

    def _skip(self, jobs: Iterable[Job], result: Result) -> None:
        for job in jobs:
            if job not in self._results:
                self._add(job, result)

    def _of_scope(self, scope: str) -> list[Job]:
        return [job for job in self._jobs if job.check.scope == scope]


def _needs_second_try(result: Result) -> bool:
    return result.failure is not None and needs_second_try(result.findings[0], result.failure)


def _after_second_try(first: Result, second: Result) -> Result:
    """A second failure counts only if nothing else explains it either, and it is again this device's alone."""
    came_again = _needs_second_try(second) and second.findings[0].device is not None
    is_known = came_again or second.outcome == "passed"
    return replace(first, failure=first.failure and replace(first.failure, came_again=came_again if is_known else None))
