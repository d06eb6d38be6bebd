"""The devices of this node as the runner holds them: what is known of each, and the worker that has it open."""

import contextlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from pytest_accelsmoke.backends.base import Inventory
from pytest_accelsmoke.checks.suite import Job, Result
from pytest_accelsmoke.engine import failures
from pytest_accelsmoke.engine.loader import Loader
from pytest_accelsmoke.host.readings import DeviceFacts
from pytest_accelsmoke.process.channel import IMPORTING
from pytest_accelsmoke.process.worker import Worker, WorkerError
from pytest_accelsmoke.results import Device
from pytest_accelsmoke.settings import Settings
from pytest_accelsmoke.worker import calls
from pytest_accelsmoke.worker.assignment import Assignment

_SECONDS_TO_RELEASE_A_DEVICE = 10.0


@dataclass
class Node:
    settings: Settings
    loader: Loader
    inventory: Inventory
    # Those that were selected.
    devices: list[Device]
    facts: dict[str, DeviceFacts] = field(default_factory=dict)
    shared: set[str] = field(default_factory=set)
    # The check that each device is running now.
    running: dict[str, Job] = field(default_factory=dict)
    _workers: dict[str, Worker] = field(default_factory=dict)

    @property
    def compiles_first(self) -> bool:
        return any(traits.compiles_first for traits in self.inventory.traits.values())

    @property
    def limit(self) -> float:
        return self.settings.check_limit(self.compiles_first)

    def facts_of(self, device: Device) -> DeviceFacts:
        return self.facts.get(device.id, DeviceFacts())

    def judges_speed(self, device: Device) -> bool:
        """The host's cores and a slice of a GPU are shared with others, so only a baseline says what to expect."""
        is_its_own = not (self.inventory.traits[device.id].is_host or self.facts_of(device).is_slice)
        return is_its_own or self.settings.baseline is not None

    def assignment(self, device: Device, peers: Sequence[Device] = ()) -> Assignment:
        traits = self.inventory.traits[device.id]
        return Assignment(
            self.loader.backend,
            device.id,
            device.index,
            traits,
            dtypes=tuple(dtype for dtype in traits.dtypes if dtype in self.settings.dtypes),
            is_shared=device.id in self.shared,
            judges_speed=self.judges_speed(device),
            burn_seconds=self.settings.duration,
            faults=tuple(drill.fault for drill in self.settings.drills if drill.device == device.id),
            peers=tuple(map(self.assignment, peers)),
        )

    def worker(self, device: Device) -> Worker:
        """The device's worker, started if there is none or the last one has ended."""
        key = self._owner(device)
        if not (key in self._workers and self._workers[key].alive):
            self.release([device])
            variables = self.loader.backend.worker_variables(device.index, len(self.inventory.devices))
            self._workers[key] = self.loader.worker_for_checks(variables)
        return self._workers[key]

    def adopt(self, worker: Worker) -> None:
        """Keep the worker that listed the devices, for a back end in which it now owns them all."""
        self._workers[self._owner(self.devices[0])] = worker

    def with_loader(self, loader: Loader) -> "Node":
        """The same devices, in new workers."""
        self.release(self.devices)
        return replace(self, loader=loader, _workers={})

    def step_of(self, device: Device) -> str:
        worker = self._workers.get(self._owner(device))
        return worker.step if worker else ""

    def release(self, devices: Iterable[Device]) -> None:
        """End these devices' workers, and wait until the devices are free."""
        workers = [worker for device in devices if (worker := self._workers.pop(self._owner(device), None))]
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.wait_until_gone(_SECONDS_TO_RELEASE_A_DEVICE if self._frees_devices_slowly else 0)

    def run(self, job: Job, device: Device, peers: Sequence[Device] = (), holder: Device | None = None) -> Result:
        """Run a check on `device`, in the worker of `holder` if that is another device."""
        worker, began = None, time.monotonic()
        try:
            worker = self.worker(holder or device)
            self.running[device.id], began = job, time.monotonic()
            limit = self.limit * job.check.patience
            result: Result = worker.call(
                calls.execute, "run_on_device", job, self.assignment(device, peers), limit=limit
            )
            return replace(result, seconds=time.monotonic() - began)
        except WorkerError as error:
            if worker is not None and failures.spoils_the_worker(error):
                worker.kill()
            return self.failed(job, error, time.monotonic() - began)
        finally:
            with contextlib.suppress(KeyError):
                del self.running[device.id]

    def failed(self, job: Job, error: WorkerError, seconds: float = 0.0) -> Result:
        scratch = self.loader.runtime.scratch
        result = failures.failed(job, error, scratch, seconds)
        if error.step == IMPORTING:
            result.findings = [failures.import_failure(self.loader.backend, error, scratch)]
        elif job.device in self.shared:
            result.findings = [failures.on_a_shared_device(finding) for finding in result.findings]
        return result

    def has_worker(self, device: Device) -> bool:
        worker = self._workers.get(self._owner(device))
        return worker is not None and worker.alive

    @property
    def _frees_devices_slowly(self) -> bool:
        return not all(traits.is_host for traits in self.inventory.traits.values())

    def _owner(self, device: Device) -> str:
        return "all" if self.loader.backend.sole_owner else device.id
