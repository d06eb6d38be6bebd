"""Every node's part: it reports how it did alone, runs the trials that node 0 orders, and takes its own ruling."""

import contextlib
import itertools
import os
from dataclasses import replace

from pytest_accelsmoke.analysis.failures import describe
from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.checks.suite import Job, check_named, checks_up_to
from pytest_accelsmoke.engine import events, observation
from pytest_accelsmoke.engine.cluster.coordinator import RATE_CHECK, Coordinator
from pytest_accelsmoke.engine.cluster.messages import Answer, Report, Ruling, Trial
from pytest_accelsmoke.engine.cluster.placement import Placement, find_placement
from pytest_accelsmoke.engine.cluster.rendezvous import Store
from pytest_accelsmoke.engine.cluster.speed import bus_rates
from pytest_accelsmoke.engine.group import Group, Span
from pytest_accelsmoke.engine.loader import Loader
from pytest_accelsmoke.engine.pool import WorkerPool
from pytest_accelsmoke.engine.variables import worker_variables
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.process.threads import Task
from pytest_accelsmoke.process.worker import WorkerDied, WorkerError
from pytest_accelsmoke.results import Finding, Inspection, Record
from pytest_accelsmoke.settings import Settings
from pytest_accelsmoke.text import one_line
from pytest_accelsmoke.verdict import decide
from pytest_accelsmoke.worker import calls

_SECONDS_TO_PART = 5.0


def join_cluster(
    settings: Settings, loader: Loader | None, baseline: Record | None, report: events.Report
) -> "Member | None":
    """None if this node has no torch to talk through; the others then find that it never arrived."""
    placement = find_placement(os.environ)
    if loader is None:
        return None
    # The hosts of a TPU slice find each other without a launcher.
    if placement is None and not loader.backend.effective_layout.sole_owner:
        raise InputError("--accel-group: start it on all nodes with torchrun --nproc-per-node=1, or with srun")
    return Member(placement or Placement(), settings, loader, baseline, report)


class Member:
    def __init__(
        self, placement: Placement, settings: Settings, loader: Loader, baseline: Record | None, report: events.Report
    ) -> None:
        self.placement = placement
        self.ruling: Ruling | None = None
        self._settings, self._baseline, self._hand_over = settings, baseline, report
        self._store = Store(loader, placement, settings.check_limit(loader.backend.effective_layout.sole_owner))
        self._checks = [check.id for check in checks_up_to(settings.level) if check.scope == "nodes"]
        self._order_numbers = itertools.count()
        self._pool: WorkerPool | None = None
        self._group: Group | None = None
        self._generation = -1
        # From the last trial of the whole group.
        self._results: dict[str, Result] = {}

    @property
    def remarks(self) -> list[str]:
        place = [f"node {self.placement.rank} of {self.placement.count}"] if self.placement.address else ["whole slice"]
        return place + (["the group did not pass"] if self.ruling and self.ruling["exit_code"] else [])

    def check_with_the_others(self, pool: WorkerPool | None, record: Record) -> None:
        if pool is not None:
            pool.release(pool.node.devices)
            variables = worker_variables(pool.node.backend, pool.loader.tree.scratch, alone=False)
            self._pool = WorkerPool(pool.node, pool.loader.with_variables(variables))
            self._pool.shared |= pool.shared
        try:
            self._store.post(f"report/{self.placement.rank}", self._report(record))
            self.ruling = self._coordinate() if self.placement.rank == 0 else self._follow()
        except WorkerError as error:
            self._lose_coordinator(str(error))
        if self.ruling is not None:
            self._take(self.ruling)

    def part(self) -> None:
        """Wait until all have written their records: a launcher ends the other nodes once one has exited."""
        if self.ruling is None:
            return
        rank, others = self.placement.rank, range(1, self.placement.count)
        with contextlib.suppress(WorkerError):
            if rank == 0:
                written = self._store.collect("written", others, _SECONDS_TO_PART)
                self._store.post("all-written/0", True)
                # Node 0 serves the store, so it leaves last.
                self._store.collect("gone", written, _SECONDS_TO_PART)
            else:
                self._store.post(f"written/{rank}", True)
                self._store.collect("all-written", [0], 2 * _SECONDS_TO_PART)
                self._store.post(f"gone/{rank}", True)

    def _report(self, record: Record) -> Report:
        decision, node = decide(record, self._settings.strict), self._pool.node if self._pool else None
        devices = node.devices if node else []
        traits = {**record.stack, "device count": str(len(devices))}
        traits["device model"] = ", ".join(sorted({device.name for device in devices}))
        first = decision.findings[0] if decision.verdict != "ready" else None
        return Report(
            host=record.host,
            verdict=decision.verdict,
            exit_code=decision.exit_code,
            cause=f"{first.device or ''} {first.headline}".strip() if first else "",
            devices=len(devices),
            traits=traits,
            judges_speed=node is not None and all(map(node.judges_speed, devices)),
            is_shared=bool(self._pool and self._pool.shared),
        )

    def _coordinate(self) -> Ruling:
        reports = self._store.collect("report", range(self.placement.count))
        coordinator = Coordinator(self.placement, self._settings, self._baseline, reports, self._order)
        can_split = self._pool is None or not self._pool.layout.groups_need_all_devices
        ruling = coordinator.rule(self._checks, can_split)
        self._store.post(f"order-{next(self._order_numbers)}/0", ruling)
        return ruling

    def _order(self, trial: Trial) -> dict[int, Answer]:
        number = next(self._order_numbers)
        self._store.post(f"order-{number}/0", trial)
        own = Task(self._obey, trial)
        answers = self._store.collect(f"answer-{number}", (rank for group in trial["groups"] for rank in group if rank))
        own_answer = own.result()
        return answers if own_answer is None else {0: own_answer, **answers}

    def _follow(self) -> Ruling | None:
        for number in self._order_numbers:
            order = self._store.collect(f"order-{number}", [0]).get(0)
            if order is None:
                self._lose_coordinator("it has stopped answering")
                break
            if "exit_code" in order:
                ruling: Ruling = order
                return ruling
            if (answer := self._obey(order)) is not None:
                self._store.post(f"answer-{number}/{self.placement.rank}", answer)
        return None

    def _obey(self, trial: Trial) -> Answer | None:
        ranks = next((group for group in trial["groups"] if self.placement.rank in group), None)
        if ranks is None or self._pool is None:
            return None
        job, group = Job(check_named(trial["check"])), self._group_for(self._pool, ranks, trial)
        # Pairs are tried only after the whole group has had this time, and many rounds of it would outlast the run.
        is_first = trial["generation"] == 0 and not group.has_started
        limit = group.first_limit if is_first else self._pool.node.limit * job.check.patience
        outcome = group.call(calls.execute, lambda device: ("run_as_rank", job), limit)
        if outcome.errors:
            self._results.clear()
            failure = observation.observe(job.id, outcome.telling_error, self._pool.loader.tree.scratch)
            seen = describe(failure)
            died = [error for error in outcome.errors.values() if isinstance(error, WorkerDied)]
            crashed = not all(map(observation.only_follows_a_peer, died))
            own_fix = (
                seen.fix if seen.blame == "environment" else failure.limit_near and f"Rule out {failure.limit_near}."
            )
            return Answer(failure=one_line(seen.message, 400), crashed=crashed, own_fix=own_fix, rates={})
        result: Result = outcome.values[group.members[0].id]
        if trial["is_whole"]:
            span = f"over {len(ranks)} nodes" if self.placement.address else None
            is_rated = job.id == RATE_CHECK and (self._baseline is not None or len(ranks) > 2)
            self._results[job.id] = replace(
                result, seconds=outcome.seconds, detail=result.detail or span, is_rated=is_rated
            )
        return Answer(failure=None, crashed=False, own_fix=None, rates=bus_rates(result.metrics))

    def _group_for(self, pool: WorkerPool, ranks: list[int], trial: Trial) -> Group:
        if self._group is None or trial["generation"] != self._generation:
            if self._group is not None:
                # Not destroyed in good order, which could wait for a node that is gone.
                self._group.stop()
            counts = [trial["devices"][str(rank)] for rank in ranks]
            prefix = f"{self._store.prefix}/group-{trial['generation']}-{ranks[0]}"
            span = Span(sum(counts[: ranks.index(self.placement.rank)]), sum(counts), self.placement.address, prefix)
            self._group, self._generation = Group(pool, pool.node.devices, span), trial["generation"]
        return self._group

    def _take(self, ruling: Ruling) -> None:
        own = [Finding(**fields) for fields in ruling["findings"].get(str(self.placement.rank), [])]
        failing = [finding for finding in own if finding.severity == "fail"]
        others = [finding for finding in own if finding.severity != "fail"]
        others += [Finding(**fields) for fields in ruling["findings"].get("all", [])]
        self._hand_over(None, Result.of(Inspection(others)))
        reason = "a device of the group is shared" if self._results else "no group could be formed"
        for name in self._checks:
            has_failed = failing and name == ruling["failed_check"]
            result = Result("failed", findings=failing, is_binding=True) if has_failed else self._results.get(name)
            self._hand_over(Job(check_named(name)), result or Result.not_run(reason))

    def _lose_coordinator(self, reason: str) -> None:
        """Whether node 0 is dead or this node is cut off cannot be told from here, so neither is drained."""
        host, port = self.placement.address or ("this host", 0)
        name = self.placement.name(0, None if self.placement.hosts else host)
        message = f"{name} never arrived or cannot be reached: port {port}, {one_line(reason, 200)}"
        fix = "Check that node and the way to it, and that the check was started on all nodes together."
        self._hand_over(
            None, Result.of(Inspection([Finding("coordinator-lost", "fail", "unknown", message, fix, "retry")]))
        )
