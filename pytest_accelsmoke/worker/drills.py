"""Plants a fault below the checks, in torch's dispatcher. No check knows of it."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_accelsmoke.checks.spec import Check
from pytest_accelsmoke.checks.target import Target
from pytest_accelsmoke.operations.calls import Call, Operator
from pytest_accelsmoke.operations.dispatch import OperationMode
from pytest_accelsmoke.operations.names import answers_to
from pytest_accelsmoke.operations.tensors import is_dense

# The references on the host use none of these, so on the `cpu` back end too only the device's side is hit.
_PRODUCTS = ("mm", "addmm", "bmm")
_SMALLEST_FLIPPED_TENSOR = 1 << 18
_MOST_FLIPS = 4
_SLOWDOWN = 4


@contextlib.contextmanager
def planted(faults: Sequence[str], device: Target, check: Check | None = None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for fault in faults:
            if not fault.startswith("op:"):
                stack.enter_context(_corrupted_all_reduce(device) if fault == "collective" else _Fault(fault, device))
            elif check is not None and check.is_judged:
                # On `cpu`, the other checks' references would suffer from it too.
                stack.enter_context(_WrongOperation(fault.removeprefix("op:"), device))
        yield


class _WrongOperation(OperationMode):
    """Changes one element of each result of the operations that answer to `name`."""

    def __init__(self, name: str, device: Target) -> None:
        super().__init__()
        self._name, self._device = name, device

    def on_operation(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], execute: Callable[[], Any]
    ) -> Any:
        if operator.is_view or operator.allocates or not answers_to(operator.name, operator.kind, self._name):
            return execute()
        call = Call(operator, args, kwargs)
        result = execute()
        for output in call.outputs_of(result, call.written)[:1]:
            if is_dense(output) and output.numel() and self._device.backend.holds(output, self._device.torch):
                values = output.float() if output.element_size() == 1 else output
                if output.is_floating_point():
                    spoiled = values + 1 + torch.where(values.isfinite(), values, 0).abs().max()
                else:
                    spoiled = (values - 1).abs()  # An index stays in range.
                output.copy_(_changed_at(output.numel() // 3, values, spoiled))
        return result


class _Fault(TorchDispatchMode):
    def __init__(self, fault: str, device: Target) -> None:
        super().__init__()
        self._fault, self._device = fault, device
        self._flips = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A lone device has no sibling to compare its products with, but it knows its memory's peak rate.
        is_slowed = self._fault == "slow" and func is torch.ops.aten.add.out
        if is_slowed or (self._fault != "bit-flip" and func.overloadpacket.__name__ in _PRODUCTS):
            return self._spoiled(lambda: func(*args, **(kwargs or {})))
        result = func(*args, **(kwargs or {}))
        is_new = not (func.is_view or func._schema.is_mutable)
        if self._fault == "bit-flip" and self._flips < _MOST_FLIPS and is_new and self._is_large_and_raw(result):
            # Another word each time, or a pattern and the copy that it is compared with would agree.
            self._flips += 1
            return _changed_at(self._flips * 4099, result, result ^ (1 << 13))
        return result

    def _is_large_and_raw(self, result: object) -> bool:
        return (
            isinstance(result, torch.Tensor)
            and result.dtype == torch.int32
            and result.numel() >= _SMALLEST_FLIPPED_TENSOR
            and self._device.backend.holds(result, self._device.torch)
        )

    def _spoiled(self, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        if self._fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        while self._fault == "hang":
            ctypes.PyDLL(None).sleep(3600)  # PyDLL keeps the GIL, as a wedged driver call does.
        began = time.perf_counter()
        result = compute()
        if self._fault == "slow":
            self._device.synchronize()
            time.sleep(_SLOWDOWN * (time.perf_counter() - began))
            return result
        error = float("nan") if self._fault == "nan" else result.abs() + 1
        return _changed_at(result.numel() // 3, result, result + error)


def _changed_at(position: int, sound: torch.Tensor, spoiled: torch.Tensor) -> torch.Tensor:
    """A new tensor: this far down in the dispatcher, a lazy back end loses a write through a view."""
    places = torch.arange(sound.numel(), dtype=torch.int32, device=sound.device).reshape(sound.shape)
    return torch.where(places == position, spoiled, sound)


@contextlib.contextmanager
def _corrupted_all_reduce(device: Target) -> Iterator[None]:
    """Back ends written in Python bypass the dispatcher, so this one wraps the public function."""
    from unittest import mock

    sound, wait = dist.all_reduce, device.synchronize
    sums: list[torch.Tensor] = []

    def spoil() -> None:
        while sums:
            sums.pop().view(-1)[:1] += 1

    def all_reduce(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        work = sound(tensor, *args, **kwargs)
        # Ranks that are threads share the function. The other devices' results stay right.
        if device.backend.holds(tensor, device.torch):
            sums.append(tensor)
        if not device.traits.is_lazy:
            spoil()
        return work

    def synchronize() -> None:
        """A lazy rank's sum is spoiled only once its graph has run, which must be the same on every rank."""
        wait()
        if sums:
            spoil()
            wait()

    with mock.patch.object(dist, "all_reduce", all_reduce), mock.patch.object(device, "synchronize", synchronize):
        yield
