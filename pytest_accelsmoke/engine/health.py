"""The vendor's own readings before, during and after the checks, from a worker of their own: they can hang too."""

import functools
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_accelsmoke.checks.suite import Job, Result, check_named
from pytest_accelsmoke.engine import failures
from pytest_accelsmoke.engine.ledger import Ledger
from pytest_accelsmoke.engine.loader import Runtime
from pytest_accelsmoke.engine.node import Node
from pytest_accelsmoke.host.readings import DeviceFacts, Monitor, Sample
from pytest_accelsmoke.process import server
from pytest_accelsmoke.process.threads import Task
from pytest_accelsmoke.process.worker import Worker, WorkerError
from pytest_accelsmoke.results import Device, Inspection

_SAMPLE_SECONDS = 0.25


class Health:
    def __init__(self, runtime: Runtime, kind: str, limit: float, ledger: Ledger) -> None:
        self._runtime, self._kind, self._limit, self._ledger = runtime, kind, limit, ledger
        self._opening: Task[Worker]
        self._results: dict[Job, Result] = {}
        self._answers = True
        self._finished = threading.Event()
        self._sampling: Task[None] | None = None
        self.samples: dict[str, list[Sample]] = {}

    def open(self) -> None:
        """In the background, while torch is imported."""
        self._opening = Task(self._open)

    def jobs(self) -> list[Job]:
        return list(self._results)

    def read_before(self, devices: list[Device], own_pids: set[int]) -> dict[str, DeviceFacts]:
        facts: dict[str, DeviceFacts] = {}
        try:
            self._opening.result()
        except WorkerError as error:
            self._fail(Job(check_named("health")), error)
            devices = []
        for device in devices:
            job, began = Job(check_named("health"), device.id), time.monotonic()
            try:
                known: DeviceFacts = self._ask(_ask_monitor, "facts", device)
                facts[device.id] = replace(known, holders=[one for one in known.holders if one.pid not in own_pids])
                inspection = self._ask(_check_health, job, device)
            except WorkerError as error:
                self._fail(job, error)
                break
            if inspection is not None:
                self._results[job] = self._ledger.absorb(inspection, time.monotonic() - began)
        # Counted at once: a run that is cut short must still report them, and a sick device must stay out of groups.
        self._ledger.add_findings(finding for result in self._results.values() for finding in result.findings)
        return facts

    def count_holders(self, device: Device) -> int:
        """Our own workers among them."""
        try:
            return len(self._ask(_ask_monitor, "facts", device).holders) if self._answers else 0
        except WorkerError as error:
            self._fail(Job(check_named("health"), device.id), error)
            return 0

    def watch(self, node: Node) -> None:
        if self._results and node.settings.level != "quick":
            self._sampling = Task(self._sample_under_load, node)

    def read_after(self, devices: list[Device]) -> None:
        self._finished.set()
        if self._sampling is not None:
            self._sampling.result()
        for device in devices:
            job = Job(check_named("health"), device.id)
            if job in self._results and self._answers:
                self._add_readings_under_load(job, device)
        for job, result in self._results.items():
            saw_nothing = not (result.findings or result.metrics)
            self._ledger.add(job, Result.skipped("the driver gave no readings") if saw_nothing else result)

    def _add_readings_under_load(self, job: Job, device: Device) -> None:
        try:
            inspection = self._ask(_ask_monitor, "health_under_load", device, self.samples.get(device.id, []))
        except WorkerError as error:
            self._fail(job, error)
            return
        before, after = self._results[job], self._ledger.absorb(inspection or Inspection())
        both = Inspection(before.findings + after.findings, metrics=before.metrics | after.metrics)
        self._results[job] = Result.of(both, before.seconds)

    def _sample_under_load(self, node: Node) -> None:
        while not self._finished.wait(_SAMPLE_SECONDS) and self._answers:
            for device in node.devices:
                if not _is_under_load(node, device):
                    continue
                try:
                    sample = self._ask(_ask_monitor, "sample", device)
                except WorkerError as error:
                    self._fail(Job(check_named("health"), device.id), error)
                    return
                if sample is not None and _is_under_load(node, device):
                    self.samples.setdefault(device.id, []).append(sample)

    def _open(self) -> Worker:
        worker = self._runtime.plain_worker()
        worker.call(_open_monitor, self._kind, limit=self._limit)
        return worker

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._opening.result().call(function, self._kind, *arguments, limit=self._limit)

    def _fail(self, job: Job, error: WorkerError) -> None:
        self._answers = False
        self._results[job] = failures.failed(job, error, self._runtime.scratch)


def _is_under_load(node: Node, device: Device) -> bool:
    job = node.running.get(device.id)
    return job is not None and job.check.takes_whole_device


@functools.cache
def _monitor(kind: str) -> Monitor:
    from pytest_accelsmoke.host.monitors import open_monitor

    server.step("opening the vendor's management library")
    return open_monitor(kind)


def _open_monitor(kind: str) -> None:
    _monitor(kind)


def _ask_monitor(kind: str, question: str, *arguments: Any) -> Any:
    server.step("asking the driver")
    return getattr(_monitor(kind), question)(*arguments)


def _check_health(kind: str, job: Job, device: Device) -> Inspection | None:
    server.step("asking the driver")
    inspection: Inspection | None = job.function(_monitor(kind), device)
    return inspection
