"""Carries out the policy after a check: drains the node, withholds the drain, or returns the node to service."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from pytest_accelsmoke.fleet.collect import PASSING
from pytest_accelsmoke.fleet.drain import saw_no_fault
from pytest_accelsmoke.results import Finding, Record
from pytest_accelsmoke.schedulers.base import Scheduler, SchedulerError, State
from pytest_accelsmoke.schedulers.node_folder import Counts
from pytest_accelsmoke.schedulers.policy import MEMORY_DAYS, Cap, Policy, causes_to_drain, count_streaks
from pytest_accelsmoke.schedulers.reasons import LiftedBy, drain_reason, is_drill, lifted_by
from pytest_accelsmoke.text import counted

_ATTEMPTS, _LONGEST_PAUSE = 4, 1.0


@dataclass
class Enforcer:
    """Without a `scheduler`, the caller's exit status is the drain, so there is no cap and nothing to resume."""

    policy: Policy
    counts: Counts
    scheduler: Scheduler | None
    note: Callable[[str], None]
    # False for a hook that checks one job's devices. Its pass says nothing of the node's other devices.
    sees_whole_node: bool

    def enforce(self, record: Record, is_passive: bool) -> State:
        causes = self._causes(record, is_passive)
        if causes:
            state = self._drain(drain_reason(record, causes, is_passive, self._keeps_failing() and not record.drill))
        else:
            state = self._state_without_cause(record, is_passive)
        has_healed = state is State.PASSED and self.sees_whole_node and not record.drill and not record.partial
        if not is_passive and (causes or has_healed):
            self.counts.fault_time = time.time() if causes else 0.0
        try:
            if self.scheduler and has_healed:
                self._resume(self.scheduler, LiftedBy.PASSIVE_CHECK if is_passive else LiftedBy.FULL_CHECK)
            if self.scheduler:
                self.scheduler.publish(state, record.summary)
        except SchedulerError as error:
            self.note(str(error))
        return state

    def _causes(self, record: Record, is_passive: bool) -> list[Finding]:
        streaks = self.counts.passive_streaks if is_passive else self.counts.streaks
        streaks = count_streaks(streaks, record) if self.policy.drain_after else {}
        if is_passive:
            self.counts.passive_streaks = streaks
        else:
            self.counts.streaks = streaks
        causes = causes_to_drain(record, self.policy, streaks)
        if not causes:
            for key, count in streaks.items():
                self.note(f"{key} has failed {counted(count, 'run')} in a row; it drains at {self.policy.drain_after}")
        return causes

    def _state_without_cause(self, record: Record, is_passive: bool) -> State:
        if is_passive and _is_recent(self.counts.fault_time):
            self.note("the last full check found a fault, which a passive check cannot clear")
            return State.EARLIER_FAULT
        warns = any(finding.severity == "warn" for finding in record.findings)
        if record.verdict == "not_ready" or (self.policy.strict and warns):
            return State.OTHER_FAILURE
        return State.PASSED if record.verdict in PASSING or saw_no_fault(record) else State.INCONCLUSIVE

    def _keeps_failing(self) -> bool:
        self.counts.resumes = list(filter(_is_recent, self.counts.resumes))
        return self.policy.max_resumes is not None and len(self.counts.resumes) >= self.policy.max_resumes

    def _drain(self, reason: str) -> State:
        if self.policy.report_only:
            self.note(f"report-only: would drain the node{self._cap_remark()}: {reason}")
            return State.REPORT_ONLY
        if self.scheduler is None:
            return State.FAULT
        cap, is_within_cap = self.policy.cap, self.policy.cap is None
        try:
            current = self.scheduler.reason()
            if current is None and cap:
                return self._drain_within(cap, self.scheduler, reason)
            is_within_cap = True
            if current is None or lifted_by(current) <= min(lifted_by(reason), LiftedBy.FULL_CHECK):
                self.scheduler.drain(reason)
                self.note(f"drained the node: {reason}")
            else:
                self.note(f"the node keeps its reason: {current}")
        except SchedulerError as error:
            self.note(str(error) if is_within_cap else f"not drained, since the cap cannot be checked: {error}")
        return State.FAULT if is_within_cap else State.CAP_REACHED

    def _drain_within(self, cap: Cap, scheduler: Scheduler, reason: str) -> State:
        """Nodes that fail together all see room under the cap, so each counts again afterwards and may step back."""
        for _ in range(_ATTEMPTS):
            if full := _full_pool(cap, scheduler):
                break
            scheduler.drain(reason)
            try:
                full = _full_pool(cap, scheduler)
            except SchedulerError as error:
                self.note(str(error))
            if not full:
                self.note(f"drained the node: {reason}")
                return State.FAULT
            scheduler.resume()
            if scheduler.seconds_left < 3 * _LONGEST_PAUSE:
                break
            time.sleep(random.uniform(0, _LONGEST_PAUSE))
        self.note(f"cap reached: {full}, so the node is not drained: {reason}")
        return State.CAP_REACHED

    def _cap_remark(self) -> str:
        try:
            full = self.scheduler and self.policy.cap and _full_pool(self.policy.cap, self.scheduler)
        except SchedulerError as error:
            return f" (the cap cannot be checked: {error})"
        return f" if it were not for the cap ({full})" if full else ""

    def _resume(self, scheduler: Scheduler, passed: LiftedBy) -> None:
        reason = scheduler.reason()
        if reason is None or lifted_by(reason) > passed:
            return
        if not is_drill(reason) and self._keeps_failing():
            self.note(f"not resumed: the node came back {counted(len(self.counts.resumes), 'time')} already")
            return
        scheduler.resume()
        self.note(f"resumed the node, which was drained for: {reason}")
        if not is_drill(reason):
            self.counts.resumes.append(time.time())


def _is_recent(moment: float) -> bool:
    return time.time() - moment < MEMORY_DAYS * 86400


def _full_pool(cap: Cap, scheduler: Scheduler) -> str | None:
    """Describe a pool in which the other nodes leave no room for this one, if there is such a pool."""
    for pool in scheduler.pools():
        if (others := len(pool.drained - {scheduler.node})) >= cap.allowed(pool.size):
            return f"{others} of the {counted(pool.size, 'node')} of {pool.name} are drained already"
    return None
