"""The vendor's own readings before, during and after the checks, from a worker of their own: they can hang too."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.checks.suite import Job, check_named, checks_up_to
from pytest_accelsmoke.engine import observation
from pytest_accelsmoke.engine.pool import WorkerPool
from pytest_accelsmoke.host.readings import DeviceFacts, Monitor, Sample
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.process import server
from pytest_accelsmoke.process.threads import Task, in_parallel
from pytest_accelsmoke.process.tree import ProcessTree
from pytest_accelsmoke.process.worker import Worker, WorkerError
from pytest_accelsmoke.results import Device, Inspection
from pytest_accelsmoke.settings import Settings

_SAMPLE_SECONDS = 0.25
# In the worker.
_monitor = Monitor()


class Health:
    def __init__(self, tree: ProcessTree, backend: Backend, settings: Settings) -> None:
        """Opens the vendor's library in the background, while torch is imported."""
        self._tree, self._backend, self._settings = tree, backend, settings
        self._limit = settings.check_limit(False)
        self._results: dict[Job, Result] = {}
        self._answers = True
        self._finished = threading.Event()
        self._sampling: Task[None] | None = None
        self._from_ranks: Mapping[str, Inspection] = {}
        self.samples: dict[str, list[Sample]] = {}
        self._opening = Task(self._open)

    def list_devices(self) -> list[Device]:
        return self._ask(None, _ask_monitor, "devices") or []

    def read_before(self, devices: list[Device]) -> tuple[dict[str, DeviceFacts], dict[Job, Result]]:
        """Return what the driver knows of each device, and the results of the health checks so far."""
        facts, own_pids = {}, {worker.pid for worker in self._tree.workers}
        self._ask(None, int)
        for device in devices:
            if known := self._ask(device, _ask_monitor, "facts", device):
                facts[device.id] = replace(known, holders=[one for one in known.holders if one.pid not in own_pids])
        for check in (check for check in checks_up_to(self._settings.level) if check.scope == "health"):
            for device in devices:
                job, began = Job(check, device.id), time.monotonic()
                found = self._ask(device, _check_health, job, device, self._settings.group)
                if found is not None:
                    self._results[job] = replace(Result.of(found, time.monotonic() - began), limit=self._limit)
        return facts, dict(self._results)

    def count_holders(self, device: Device) -> int:
        """Count the processes on a device, our own workers among them."""
        return len((self._ask(device, _ask_monitor, "facts", device) or DeviceFacts()).holders)

    def watch(self, pool: WorkerPool) -> None:
        self._from_ranks = pool.readings
        if self._settings.level != "quick":
            self._sampling = Task(self._sample_under_load, pool)

    def read_after(self, devices: list[Device]) -> dict[Job, Result]:
        """Return the final results of the health checks."""
        self._finished.set()
        if self._sampling is not None:
            self._sampling.result()
        for device in devices:
            job = Job(check_named("health"), device.id)
            after = self._ask(device, _ask_monitor, "health_under_load", device, self.samples.get(device.id, []))
            if in_rank := self._from_ranks.get(device.id):
                after = Survey().include(replace(after or Inspection(), not_checked=[])).include(in_rank)
            if after:
                before = self._results.get(job, Result("passed"))
                both = Survey([*before.findings], [*before.not_checked], before.stack, before.metrics).include(after)
                self._results[job] = replace(Result.of(both, before.seconds), limit=self._limit)
        no_readings = {"outcome": "skipped", "detail": "the driver gave no readings"}
        return {
            job: result
            if result.findings or result.metrics or job.check.id != "health"
            else replace(result, **no_readings)  # type: ignore[arg-type]
            for job, result in self._results.items()
        }

    def _sample_under_load(self, pool: WorkerPool) -> None:
        def is_under_load(device: Device) -> bool:
            job = pool.running.get(device.id)
            return job is not None and job.check.takes_whole_device

        while not self._finished.wait(_SAMPLE_SECONDS) and self._answers:
            for device in filter(is_under_load, pool.node.devices):
                sample = self._ask(device, _ask_monitor, "sample", device)
                if sample is not None and is_under_load(device):
                    self.samples.setdefault(device.id, []).append(sample)

    def _open(self) -> Worker:
        worker = self._tree.plain_worker()
        worker.call(_open_monitor, self._backend, limit=self._limit)
        return worker

    def _ask(self, device: Device | None, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return None once a call has gone wrong, which fails the health check of the device that it was about."""
        try:
            return self._opening.result().call(function, *arguments, limit=self._limit) if self._answers else None
        except WorkerError as error:
            self._answers = False
            job = Job(check_named("health"), device.id if device else None)
            failure = observation.observe("health", error, self._tree.scratch, self._settings.cuts_limit_short(False))
            result = observation.failed(failure, error, job.device)
            earlier = self._results[job].findings if job in self._results else []
            self._results[job] = replace(result, findings=result.findings + earlier)
            return None


def read_in_ranks(pool: WorkerPool, ranks: Mapping[str, Worker]) -> bool:
    """Keep in the pool what each device's rank can read. Returns False if that has cost a worker."""
    backend = pool.node.backend
    if type(backend).health_in_rank is Backend.health_in_rank:
        return True

    def read(device: str) -> bool:
        try:
            if found := ranks[device].call(backend.health_in_rank, limit=pool.node.settings.check_limit(False)):
                pool.readings[device] = found
        except WorkerError as error:
            # A monitoring library that breaks says nothing about the device.
            pool.readings.setdefault(device, Inspection(not_checked=[f"the runtime's own health readings: {error}"]))
            return False
        return True

    return all(in_parallel(read, ranks))


def _open_monitor(backend: Backend) -> None:
    global _monitor
    server.step("opening the vendor's management library", "start")
    _monitor = backend.open_monitor()


def _ask_monitor(question: str, *arguments: Any) -> Any:
    server.step("asking the driver", "device")
    return getattr(_monitor, question)(*arguments)


def _check_health(job: Job, device: Device, across_nodes: bool) -> Inspection | None:
    server.step("asking the driver", "device")
    found: Inspection | None = job.function(_monitor, device)
    if found and across_nodes and job.check.id == "health" and (port := _monitor.network_health(device)):
        found = Survey().include(found).include(port)
    return found if job.check.id == "health" else found or Inspection()
