"""The function behind the `accel_ranks` fixture."""

import inspect
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from pytest_accelsmoke.engine.group import Group, Round
from pytest_accelsmoke.engine.node import Node
from pytest_accelsmoke.plugin import shipping
from pytest_accelsmoke.plugin.hardware import Hardware
from pytest_accelsmoke.process import server
from pytest_accelsmoke.process.channel import IMPORTING
from pytest_accelsmoke.process.worker import WorkerHung, WorkerRaised
from pytest_accelsmoke.worker.assignment import Assignment, Membership


class Ranks:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self.world_size = len(hardware.devices)

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call `function` in new processes that have joined one group. Returns its results, by rank."""
        __tracebackhide__ = True
        hardware = self._hardware
        try:
            parcel = shipping.pack((function, args, kwargs))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            pytest.fail(f"accel_ranks cannot send the function or its arguments to the ranks: {error}", pytrace=False)
        node = Node(hardware.settings, hardware.loader(), hardware.inventory, hardware.devices)
        group = Group(node, hardware.devices)
        try:
            outcome = group.call(_run_rank, lambda device: (parcel, Path.cwd()), node.limit)
            group.leave()
        finally:
            group.stop()
            node.release(hardware.devices)
        if outcome.errors:
            pytest.fail(_explain(outcome, [device.id for device in hardware.devices]), pytrace=False)
        return [pickle.loads(outcome.values[device.id]) for device in hardware.devices]


def _explain(outcome: Round, devices: list[str]) -> str:
    errors = outcome.culprits or outcome.errors
    error = next(iter(outcome.culprits.values()), outcome.telling_error)
    ranks = ", ".join(f"rank {devices.index(name)} ({name})" for name in devices if name in errors)
    verb = "failed" if isinstance(error, WorkerRaised) else "hung" if isinstance(error, WorkerHung) else "crashed"
    output = f"\nIts output:\n{error.output}" if error.output.strip() else ""
    return f"{ranks} {verb}: {error}\n\n{error.traceback}{output}"


def _run_rank(parcel: bytes, folder: Path, assignment: Assignment, membership: Membership) -> bytes:
    import os

    import torch.distributed as dist

    from pytest_accelsmoke.worker.execution import as_rank

    server.step(IMPORTING)
    os.chdir(folder)
    function, args, kwargs = pickle.loads(parcel)
    with as_rank(assignment, membership) as device:
        # A function that has parameters of these names is given them.
        offered: dict[str, Any] = {"rank": dist.get_rank(), "world_size": dist.get_world_size(), "device": device}
        offered["synchronize"] = lambda: assignment.backend.synchronize(device)
        server.step(getattr(function, "__name__", "the function"))
        args, kwargs = _with_offered(function, offered, list(args), kwargs)
        # As bytes, so that the runner's own threads import nothing to read it.
        return shipping.pack(function(*args, **kwargs))


def _with_offered(
    function: Callable[..., Any], offered: dict[str, Any], args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The caller's positional arguments fill the parameters that are left."""
    kwargs = dict(kwargs)
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name in offered and parameter.name not in kwargs:
            if parameter.kind != parameter.KEYWORD_ONLY and position <= len(args):
                args.insert(position, offered[parameter.name])
            else:
                kwargs[parameter.name] = offered[parameter.name]
    return args, kwargs
