"""The workers that hold this node's devices open, and the running of one check in one of them."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from pytest_accelsmoke.analysis.failures import busy
from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.analysis.trace import Scrutiny
from pytest_accelsmoke.checks.suite import Job
from pytest_accelsmoke.engine import observation
from pytest_accelsmoke.engine.loader import Loader
from pytest_accelsmoke.engine.node import Node
from pytest_accelsmoke.engine.ranks import SECONDS_TO_RELEASE_A_DEVICE, RankProcesses, start_together
from pytest_accelsmoke.process.worker import Worker, WorkerError
from pytest_accelsmoke.results import Device, Inspection
from pytest_accelsmoke.worker import calls
from pytest_accelsmoke.worker.assignment import Assignment

_log = logging.getLogger(__name__)


class WorkerPool:
    def __init__(self, node: Node, loader: Loader, owner: Worker | RankProcesses | None = None) -> None:
        """`owner` has listed the devices, for a back end in which it now owns them all."""
        self.node, self.loader = node, loader
        self.layout = node.backend.effective_layout
        # The devices that another process is using, and the check that each device is running now.
        self.shared: set[str] = set()
        self.running: dict[str, Job] = {}
        # What the ranks have read of each device's health.
        self.readings: dict[str, Inspection] = {}
        self._process_count = node.backend.process_count()
        self._has_one_owner = self.layout.sole_owner and not self.layout.starts_as_ranks
        self._ranks: RankProcesses | None = None
        self._workers = {0: owner} if isinstance(owner, Worker) else {}
        if isinstance(owner, RankProcesses):
            self._ranks, self._workers = owner, dict(enumerate(owner.workers))

    def assignment(self, device: Device, peers: Sequence[Device] = ()) -> Assignment:
        settings, traits = self.node.settings, self.node.inventory.traits[device.id]
        return Assignment(
            self.node.backend,
            device.id,
            device.index,
            traits,
            dtypes=tuple(dtype for dtype in traits.dtypes if dtype in settings.dtypes),
            is_shared=device.id in self.shared,
            local_cores=self.node.facts_of(device).local_cores,
            judges_speed=self.node.judges_speed(device),
            burn_seconds=settings.duration,
            faults=tuple(drill.fault for drill in settings.drills if drill.device == device.id),
            peers=tuple(map(self.assignment, peers)),
            users_step=settings.replay,
        )

    def worker(self, device: Device) -> Worker:
        """Return the device's worker, started if there is none or the last one has ended."""
        if not self.has_worker(device):
            self.release([device])
            variables = self._variables(device)
            self._workers[self._owner(device)] = self.loader.worker_for_checks(variables)
        return self._workers[self._owner(device)]

    def by_process(self, devices: Sequence[Device]) -> list[list[Device]]:
        """Divide the devices by their workers. Those of one take turns, so that a crash or a hang has one cause."""
        return [list(together) for _, together in groupby(devices, self._owner)]

    @property
    def has_ranks(self) -> bool:
        """Whether the workers started together, and none has been lost since."""
        return self._ranks is not None and self._ranks.are_whole

    def ranks(self, limit: float) -> RankProcesses:
        """Return workers that started together: the present ones, or else new ones in their place."""
        if self._ranks is None or not self.has_ranks:
            self.release(self.node.inventory.devices)
            self._ranks = start_together(self.loader, limit)
            self._workers = dict(enumerate(self._ranks.workers))
        return self._ranks

    def give_all_to_one_worker(self) -> None:
        if not self._has_one_owner:
            self.release(self.node.inventory.devices)
            self._has_one_owner = True

    def has_worker(self, device: Device) -> bool:
        worker = self._workers.get(self._owner(device))
        return worker is not None and worker.alive

    def step_of(self, device: Device) -> str:
        worker = self._workers.get(self._owner(device))
        return worker.step if worker else ""

    def release(self, devices: Iterable[Device]) -> None:
        """End these devices' workers, and wait until the devices are free."""
        owners = set(map(self._owner, devices))
        if self._ranks is not None and any(owner in self._workers for owner in owners):
            # The ranks of devices that were not selected were there only so that the others could start.
            owners |= set(self._workers) - set(map(self._owner, self.node.devices))
        workers = [worker for owner in sorted(owners) if (worker := self._workers.pop(owner, None))]
        for worker in workers:
            self._lose(worker)
        frees_at_once = all(traits.is_host for traits in self.node.inventory.traits.values())
        for worker in workers:
            worker.wait_until_gone(0 if frees_at_once else SECONDS_TO_RELEASE_A_DEVICE)

    def run(
        self,
        job: Job,
        device: Device,
        peers: Sequence[Device] = (),
        holder: Device | None = None,
        scrutiny: Scrutiny | None = None,
    ) -> Result:
        """Run a check on `device`, in the worker of `holder` if that is another device."""
        worker, began, limit = None, time.monotonic(), self.node.limit * job.check.patience
        try:
            worker = self.worker(holder or device)
            _log.debug("PID %d: %s on %s", worker.pid, job.id, device.id)
            self.running[device.id], began = job, time.monotonic()
            assignment = replace(self.assignment(device, peers), scrutiny=scrutiny or Scrutiny())
            result: Result = worker.call(calls.execute, "run_on_device", job, assignment, limit=limit)
            return replace(result, seconds=time.monotonic() - began, limit=limit)
        except WorkerError as error:
            if worker is not None and observation.spoils_the_worker(error) and self._lose(worker, error):
                # The loss of one rank may take the others with it. A worker that starts alone depends on none.
                return self.run(job, device, peers, holder, scrutiny)
            return self.failed(job, error, time.monotonic() - began)
        finally:
            self.running.pop(device.id, None)

    def failed(self, job: Job, error: WorkerError, seconds: float = 0.0) -> Result:
        scratch, compiles = self.loader.tree.scratch, self.node.compiles_first
        failure = observation.observe(
            job.check.id, error, scratch, self.node.settings.cuts_limit_short(compiles), compiles
        )
        if job.device in self.shared:
            failure = replace(failure, limit_near="the other process on the device")
        result = observation.failed(failure, error, job.device, seconds)
        if error.waits == "import":
            return replace(result, findings=[observation.import_failure(self.node.backend, error, scratch)])
        if job.device in self.shared and result.findings[0].code.endswith("-init-failed"):
            # A library that cannot start beside another process has found no room.
            return replace(result, findings=[busy(f"the device is busy: {result.findings[0].message}", job.device)])
        return result

    def _lose(self, worker: Worker, error: WorkerError | None = None) -> bool:
        """Kill a worker. Returns whether its error may only follow from the loss of another rank."""
        follows = self._ranks is not None and self._ranks.lose(worker, error)
        worker.kill()
        return follows

    def _variables(self, device: Device) -> dict[str, str]:
        if not self.layout.starts_as_ranks:
            return self.node.backend.worker_variables(device.index, len(self.node.inventory.devices))
        return (
            {} if self._has_one_owner else self.node.backend.worker_variables(self._owner(device), self._process_count)
        )

    def _owner(self, device: Device) -> int:
        if not self.layout.sole_owner:
            return device.index
        return 0 if self._has_one_owner else device.index * self._process_count // len(self.node.inventory.devices)
