"""The function behind the `accel_ranks` fixture."""

import inspect
import io
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import pytest

from pytest_accelsmoke.engine.group import Group, Round
from pytest_accelsmoke.engine.node import Node
from pytest_accelsmoke.engine.pool import WorkerPool
from pytest_accelsmoke.plugin.hardware import Hardware
from pytest_accelsmoke.process import server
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
        for module in _test_modules():
            cloudpickle.register_pickle_by_value(module)
        try:
            parcel = _pack((function, args, kwargs))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            pytest.fail(f"accel_ranks cannot send the function or its arguments to the ranks: {error}", pytrace=False)
        finally:
            for module in _test_modules():
                cloudpickle.unregister_pickle_by_value(module)
        loader = hardware.loader()
        pool = WorkerPool(Node(hardware.settings, loader.backend, hardware.inventory, hardware.devices), loader)
        group = Group(pool, hardware.devices)
        try:
            outcome = group.call(_run_rank, lambda device: (parcel, Path.cwd(), sys.path), pool.node.limit)
            group.leave()
        finally:
            group.stop()
            pool.release(hardware.devices)
        by_rank = sorted(group.numbers, key=group.numbers.__getitem__)
        if outcome.errors:
            pytest.fail(_explain(outcome, by_rank), pytrace=False)
        return [pickle.loads(outcome.values[device]) for device in by_rank]


def _test_modules() -> list[ModuleType]:
    """Return the suite's own modules. Their functions travel whole, with the asserts that pytest has rewritten."""
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and "@pytest_ar" in vars(module)
        and name == module.__name__
        and "site-packages" not in str(module.__file__)
        and not name.startswith("pytest_accelsmoke")
    ]


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(obj, torch.Tensor) and obj.device.type != "cpu":
            # Loading it would open the device in a process that must not have it.
            return obj.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(obj)


def _pack(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _explain(outcome: Round, devices: list[str]) -> str:
    errors = outcome.culprits or outcome.errors
    error = next(iter(outcome.culprits.values()), outcome.telling_error)
    ranks = ", ".join(f"rank {devices.index(name)} ({name})" for name in devices if name in errors)
    verb = "failed" if isinstance(error, WorkerRaised) else "hung" if isinstance(error, WorkerHung) else "crashed"
    output = f"\nIts output:\n{error.output}" if error.output.strip() else ""
    return f"{ranks} {verb}: {error}\n\n{error.traceback}{output}"


def _run_rank(
    parcel: bytes, folder: Path, search_path: list[str], assignment: Assignment, membership: Membership
) -> bytes:
    import os

    import torch.distributed as dist

    from pytest_accelsmoke.worker.execution import as_rank

    server.step("import", "import")
    os.chdir(folder)
    sys.path[:] = search_path
    function, args, kwargs = pickle.loads(parcel)
    with as_rank(assignment, membership) as device:
        # A function that has parameters of these names is given them.
        offered: dict[str, Any] = {"rank": dist.get_rank(), "world_size": dist.get_world_size(), "device": device}
        offered["synchronize"] = lambda: assignment.backend.synchronize(device)
        server.step(getattr(function, "__name__", "the function"))
        args, kwargs = _with_offered(function, offered, list(args), kwargs)
        # As bytes, so that the engine's own threads import nothing to read it.
        return _pack(function(*args, **kwargs))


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
