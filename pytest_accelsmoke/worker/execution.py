"""Runs one bundled test, inside a worker."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from pytest_accelsmoke.analysis.observations import Result, Waits
from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.checks.spec import NotApplicable, RanOnHost
from pytest_accelsmoke.checks.suite import Job, suite
from pytest_accelsmoke.checks.target import Rank, Target
from pytest_accelsmoke.host import numa
from pytest_accelsmoke.process import server
from pytest_accelsmoke.process.channel import Pulse
from pytest_accelsmoke.worker import drills
from pytest_accelsmoke.worker.assignment import Assignment, Membership

_PULSE_SECONDS = 0.2

_joined = threading.local()
# Never freed: a group's destructor waits, with the GIL held, for gloo's threads, which may be waiting for the GIL.
_groups_left: list[object] = []

suite()  # Imported here, before the fork, once for all workers.


def run_on_device(job: Job, assignment: Assignment) -> Result:
    server.step("opening the device", "start")
    device = _target(assignment, assignment.backend.activate(assignment.index), job.check.waits or "device")
    # The checks that take turns measure the way to the host.
    with numa.bound_to(assignment.local_cores if job.check.takes_turns else ()):
        return _run(job, device, device, assignment)


def run_as_rank(job: Job, assignment: Assignment, membership: Membership) -> Result:
    with as_rank(assignment, membership) as torch_device:
        if membership.rendezvous.address and dist.get_world_size() != membership.rendezvous.world_size:
            return Result.skipped("this runtime's group does not span the nodes that were started")
        device = _target(assignment, torch_device, job.check.waits or "peers")
        rank = Rank(device, dist.get_rank(), dist.get_world_size(), membership.leads_node, Path(membership.folder))
        return _run(job, rank, device, assignment)


@contextlib.contextmanager
def as_rank(assignment: Assignment, membership: Membership) -> Iterator[torch.device]:
    """Join the group, unless this rank already has."""
    with _pulsing():
        server.step("starting the process group")
        device = assignment.backend.rank_device(assignment.index)
        if not getattr(_joined, "group", None):
            assignment.backend.join_group(device, membership.rendezvous)
            _joined.group = dist.group.WORLD
        server.step("")
        yield device


def leave_group(backend: Backend) -> None:
    if getattr(_joined, "group", None):
        _groups_left.append(_joined.group)
        _joined.group = None
        backend.leave_group()


def _target(assignment: Assignment, device: torch.device, waits: Waits = "device") -> Target:
    # All workers compute their references at once, and a pool of threads in each would only fight over the cores.
    torch.set_num_threads(1)
    peers = [_target(peer, peer.backend.device(peer.index)) for peer in assignment.peers]
    return Target(
        assignment.device,
        device,
        assignment.backend,
        assignment.traits,
        assignment.dtypes,
        assignment.is_shared,
        assignment.judges_speed,
        assignment.burn_seconds,
        peers,
        waits,
        assignment.scrutiny,
        assignment.users_step,
    )


def _run(job: Job, subject: Target | Rank, device: Target, assignment: Assignment) -> Result:
    device.step("")
    try:
        with device.backend.host_fallbacks() as on_host, drills.planted(assignment.faults, device, job.check):
            job.function(subject, *([job.variant] if job.check.dtypes else []))
    except NotApplicable as reason:
        return Result("skipped", detail=str(reason), findings=device.seen.findings, not_checked=device.seen.not_checked)
    if device.seen.trace is not None:
        device.seen.trace.lacking |= dict.fromkeys(on_host, "the back end runs it on the host")
    elif on_host and not job.check.is_judged:
        raise RanOnHost(f"{', '.join(on_host)} ran on the host, expected {device.id}")
    return device.seen


@contextlib.contextmanager
def _pulsing() -> Iterator[None]:
    """When one rank hangs, all do. The one that stops pulsing, or that has started fewer collectives, is the cause."""
    channel, state, done = server.current_channel(), vars(_joined), threading.Event()

    def pulse() -> None:
        while not done.wait(_PULSE_SECONDS):
            started = 0
            # Private, and only gloo and NCCL count.
            with contextlib.suppress(Exception):
                started = state["group"]._get_sequence_number_for_group()
            with contextlib.suppress(OSError):
                channel.send(Pulse(started))

    thread = threading.Thread(target=pulse, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
