"""Measures a doubtful rate again before it counts."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from pytest_accelsmoke.analysis import rates
from pytest_accelsmoke.checks.suite import Job, Result
from pytest_accelsmoke.engine.ledger import Ledger
from pytest_accelsmoke.engine.node import Node
from pytest_accelsmoke.results import Device, Record

# Pauses before each new reading of a doubtful rate, so that a passing disturbance can pass.
_RETAKE_PAUSES = (0.0, 0.2, 0.5)


class RateJudge:
    def __init__(
        self, node: Node, ledger: Ledger, baseline: Record | None, is_shared: Callable[[Device], bool]
    ) -> None:
        self._is_shared = is_shared
        self._node, self._ledger, self._baseline = node, ledger, baseline
        self._devices = {device.id: device for device in node.devices}

    def judge(self, jobs: Iterable[Job], retake: Callable[[Job], Result]) -> None:
        """A doubtful rate is measured again, with the other devices idle, and the best reading counts."""
        passed = [job for job in jobs if self._is_measured(job)]
        for name in dict.fromkeys(job.id for job in passed):
            alike = {str(job.device): job for job in passed if job.id == name}
            # The burn's rate is already a median of many readings, and a new one would start cold.
            for pause in () if name == "burn" else _RETAKE_PAUSES:
                doubtful = [
                    alike[shortfall.device] for shortfall in self._shortfalls(name, alike) if shortfall.is_certain
                ]
                time.sleep(pause if doubtful else 0)
                for job in doubtful:
                    self._keep_best(job, retake(job))
            slow = [one for one in self._shortfalls(name, alike) if not self._is_shared(self._devices[one.device])]
            self._ledger.add_findings(self._ledger.accept(one.finding(name) for one in slow))

    def _is_measured(self, job: Job) -> bool:
        result = self._ledger.results.get(job)
        return job.check.takes_whole_device and result is not None and result.outcome == "passed"

    def _shortfalls(self, name: str, jobs: dict[str, Job]) -> list[rates.Shortfall]:
        node = self._node
        subjects = [
            rates.Subject(
                device,
                self._ledger.results[job].metrics,
                node.facts_of(device),
                node.inventory.traits[device.id].is_host,
            )
            for device, job in ((self._devices[device_id], job) for device_id, job in jobs.items())
            if self._is_measured(job) and not self._ledger.has_failed(device.id)
        ]
        return rates.shortfalls(name, subjects, self._baseline)

    def _keep_best(self, job: Job, again: Result) -> None:
        metrics = self._ledger.results[job].metrics
        metrics |= {name: max(value, metrics.get(name, value)) for name, value in again.metrics.items()}
        # A wrong value counts at once, in a second reading too.
        if again.outcome == "failed":
            self._ledger.revise(job, replace(again, metrics=metrics))
