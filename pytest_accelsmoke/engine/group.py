"""A process group of this node's workers, and the rank to blame when it fails."""

import contextlib
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_accelsmoke.backends.base import Rendezvous
from pytest_accelsmoke.engine import observation
from pytest_accelsmoke.engine.health import read_in_ranks
from pytest_accelsmoke.engine.pool import WorkerPool
from pytest_accelsmoke.process.channel import Channel
from pytest_accelsmoke.process.threads import Task, in_parallel
from pytest_accelsmoke.process.worker import Worker, WorkerDied, WorkerError, WorkerHung, WorkerRaised
from pytest_accelsmoke.results import Device
from pytest_accelsmoke.worker import calls
from pytest_accelsmoke.worker.assignment import Membership

# How long the other ranks get to report their own side, once one has failed.
_GRACE_SECONDS = 0.5
_SILENCE_SECONDS = 1.0
_SECONDS_TO_LEAVE = 10.0


@dataclass
class Round:
    """One call on every rank. A rank that we stopped, because another had failed, is in neither mapping."""

    values: dict[str, Any] = field(default_factory=dict)
    errors: dict[str, WorkerError] = field(default_factory=dict)
    # The ranks at fault. Empty, though there are errors, if the group failed as a whole.
    culprits: dict[str, WorkerError] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def telling_error(self) -> WorkerError:
        in_order = sorted(
            self.errors.values(), key=lambda error: (observation.only_follows_a_peer(error), error.moment)
        )
        return in_order[0]


@dataclass(frozen=True)
class Span:
    """This node's place in a group that other nodes join too."""

    first_rank: int
    world_size: int
    address: tuple[str, int] | None
    prefix: str


class Group:
    def __init__(self, pool: WorkerPool, members: list[Device], span: Span | None = None) -> None:
        self.members = members
        self.is_usable = True
        self._pool, self._node = pool, pool.node
        # Whether a call has gone through, and so its first collective is behind it.
        self.has_started = False
        self._launcher: Worker | None = None
        self._ranks: dict[str, Worker] = {}
        folder = tempfile.mkdtemp(prefix="group-", dir=pool.loader.tree.scratch)
        span = span or Span(0, len(members), None, "")
        # Far past our own limit, so that the engine sees a hang first and can tell whose it is.
        timeout = 2 * self.first_limit + 60
        file = str(Path(folder, "store"))
        self._memberships = {
            device.id: Membership(
                Rendezvous(span.first_rank + position, span.world_size, timeout, file, span.address, span.prefix),
                leads_node=position == 0,
                folder=folder,
            )
            for position, device in enumerate(members)
        }
        # As torch.distributed numbers them.
        self.numbers = {name: membership.rendezvous.rank for name, membership in self._memberships.items()}

    @property
    def leaders(self) -> set[str]:
        """The devices whose ranks have duties of their own: rank 0, and the first of this node."""
        return {self.members[0].id, *(name for name, number in self.numbers.items() if number == 0)}

    @property
    def first_limit(self) -> float:
        return self._node.settings.first_collective_limit(self._node.compiles_first)

    def call(
        self, function: Callable[..., Any], arguments: Callable[[Device], tuple[Any, ...]], limit: float | None
    ) -> Round:
        """Call `function(*arguments(device), assignment, membership)` on every rank."""
        try:
            self._ranks = self._ranks or self._start()
        except WorkerError as error:
            self.stop()
            return Round(errors={device.id: error for device in self.members})

        def call_rank(device: Device) -> Any:
            place = self._pool.assignment(device), self._memberships[device.id]
            return self._ranks[device.id].call(function, *arguments(device), *place, limit=limit)

        began = time.monotonic()
        outcome = _gather({device.id: Task(call_rank, device) for device in self.members})
        outcome.seconds = time.monotonic() - began
        outcome.culprits = self._culprits(outcome)
        self.has_started = True
        if outcome.errors:
            self.stop()
        return outcome

    def leave(self) -> dict[str, WorkerError]:
        """Destroy the group in good order, and keep the workers where they can go on. Returns what went wrong."""
        backend = self._node.backend
        errors: dict[str, WorkerError] = {}

        def leave_rank(device: str) -> None:
            try:
                self._ranks[device].call(calls.execute, "leave_group", backend, limit=self._node.limit)
            except WorkerError as error:
                errors[device] = error
                self._ranks[device].kill()

        if self.is_usable and not self._pool.layout.sole_owner:
            in_parallel(leave_rank, self._ranks)
        if self._pool.layout.sole_owner or self._pool.layout.ranks_need_new_workers:
            self.stop()
        self.is_usable = False
        return errors

    def stop(self) -> None:
        self.is_usable = False
        for worker in [*self._ranks.values(), *filter(None, [self._launcher])]:
            worker.kill()
        if self._launcher is not None:
            for worker in self._ranks.values():
                worker.wait_until_gone(_SECONDS_TO_LEAVE)
        if self._ranks and self._pool.layout.starts_as_ranks:
            self._pool.release(self.members)
            self._ranks = {}

    def read_health(self) -> None:
        """Have each rank read what its runtime tells of the device's health."""
        if self.is_usable and self._ranks and not read_in_ranks(self._pool, self._ranks):
            self.stop()

    def _take_ranks(self) -> dict[str, Worker]:
        """Return the pool's workers, with a thread for each device where one has several."""
        try:
            numbers = self._pool.ranks(self.first_limit).numbers
        except WorkerError as error:
            # They wait for each other, so a start that hangs shows no device to be stuck.
            error.waits = "peers" if error.waits == "start" else error.waits
            raise
        self.numbers = {device.id: numbers[device.index] for device in self.members}
        ranks = {}
        for first, *others in self._pool.by_process(self.members):
            worker = ranks[first.id] = self._pool.worker(first)
            ranks |= {device.id: worker.thread(self._node.limit) for device in others}
        return ranks

    def _start(self) -> dict[str, Worker]:
        if self._pool.layout.starts_as_ranks:
            return self._take_ranks()
        if self._pool.layout.sole_owner or self._pool.layout.ranks_need_new_workers:
            self._pool.release(self._node.devices)
        workers = self._launch() if self._pool.layout.sole_owner else in_parallel(self._pool.worker, self.members)
        return {device.id: worker for device, worker in zip(self.members, workers, strict=True)}

    def _launch(self) -> list[Worker]:
        """The vendor's launcher starts the ranks, and each says its PID on a channel that it inherits."""
        pairs = [socket.socketpair() for _ in self.members]
        with contextlib.ExitStack() as stack:
            keep = [stack.enter_context(theirs).fileno() for _, theirs in pairs]
            launcher = self._launcher = self._pool.loader.worker_for_checks(keep=keep)
        channels = [Channel(ours) for ours, _ in pairs]
        launching = Task(launcher.call, calls.launch_ranks, self._node.backend)
        greetings = Task(lambda: [channel.receive() for channel in channels])
        deadline = time.monotonic() + self.first_limit
        while not greetings.wait(0.02):
            if launching.wait(0):
                launching.result()
            if launching.wait(0) or time.monotonic() > deadline:
                raise WorkerHung(launcher, f"the ranks did not start within {self.first_limit:g} s", "")
        try:
            return [Worker(*rank, launcher.log_stem) for rank in zip(channels, greetings.result(), strict=True)]
        except EOFError:
            launching.result()
            raise WorkerDied(launcher, "a rank ended before it started", "") from None

    def _culprits(self, outcome: Round) -> dict[str, WorkerError]:
        errors = outcome.errors
        if len(self.members) == 1 or not errors:
            return dict(errors)
        own = {name: error for name, error in errors.items() if not observation.only_follows_a_peer(error)}
        died = {name: error for name, error in own.items() if isinstance(error, WorkerDied)}
        raised = {name: error for name, error in own.items() if isinstance(error, WorkerRaised)}
        broke = {name: error for name, error in raised.items() if not observation.is_wrong_result(error)}
        if died or broke:
            return self._unless_all(died or broke)
        if hung := {name: error for name, error in errors.items() if isinstance(error, WorkerHung)}:
            return self._unless_most({name: hung[name] for name in self._laggards(outcome) if name in hung})
        return self._blamed_sender(raised) or self._unless_most(raised)

    def _laggards(self, outcome: Round) -> list[str]:
        """Of ranks that all wait, the one that the others are waiting for has got least far."""
        latest = max(worker.last_heard for worker in self._ranks.values())
        progress = {
            name: (
                name in outcome.values,
                worker.steps_taken,
                latest - worker.last_heard < _SILENCE_SECONDS,
                worker.collectives_started,
            )
            for name, worker in self._ranks.items()
        }
        return [name for name in progress if progress[name] == min(progress.values())]

    def _blamed_sender(self, wrong: dict[str, WorkerRaised]) -> dict[str, WorkerError]:
        """If every other rank got a wrong part from the same one, that one is at fault."""
        votes = Counter(error.details.get("sender") for error in wrong.values())
        for name, number in self.numbers.items():
            if votes[number] >= max(2, len(self.members) - 1):
                return {name: next(iter(wrong.values()))}
        return {}

    def _unless_all(self, suspects: dict[str, Any]) -> dict[str, WorkerError]:
        return suspects if len(suspects) < len(self.members) else {}

    def _unless_most(self, suspects: dict[str, Any]) -> dict[str, WorkerError]:
        return suspects if 2 * len(suspects) <= len(self.members) else {}


def _gather(tasks: dict[str, Task[Any]]) -> Round:
    """Wait for all ranks, but not for those that a failed peer has left waiting."""
    outcome, give_up = Round(), float("inf")
    while tasks and time.monotonic() < give_up:
        next(iter(tasks.values())).wait(0.02)
        for name in [name for name, task in tasks.items() if task.wait(0)]:
            try:
                outcome.values[name] = tasks.pop(name).result()
            except WorkerError as error:
                outcome.errors[name] = error
                if not observation.is_wrong_result(error):
                    give_up = min(give_up, time.monotonic() + _GRACE_SECONDS)
    return outcome
