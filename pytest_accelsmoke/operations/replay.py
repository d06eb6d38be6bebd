"""Repeating an operation on the host in float64."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_accelsmoke.operations.calls import Call
from pytest_accelsmoke.operations.host_kernels import host_kernel
from pytest_accelsmoke.operations.tensors import is_inexact, on_host, past_other_modes, tensors_in

_HOST = torch.device("cpu")


class CannotReplay(Exception):
    """The host has no float64 kernel for the operator, or cannot hold its inputs."""


class Replay:
    """Holds a copy of a call's arguments. Make it before a call that changes them."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._arguments = {name: _mapped(_widened, value) for name, value in call.arguments.items()}
        self._written = [name for name, value in call.arguments.items() if _any_among(value, call.written)]

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in(map(self._arguments.get, self._call.operator.read))

    def run(self, disturb: Callable[[Tensor], Tensor] | None = None) -> list[Tensor]:
        """The outputs, in the order of the call's own. `disturb` is applied to each floating-point input first."""
        operator = self._call.operator
        arguments = dict(self._arguments)
        for name, value in arguments.items():
            if disturb is not None:
                arguments[name] = _mapped(lambda item: disturb(item) if _is_inexact_tensor(item) else item, value)
            if name in self._written:
                arguments[name] = _mapped(lambda item: item.clone(), arguments[name])
        if "half_to_float" in arguments:
            arguments["half_to_float"] = False
        try:
            with past_other_modes():
                result = host_kernel(operator)(arguments)
        except Exception as error:  # A custom operator may raise anything at a dtype that it never expected.
            raise CannotReplay from error
        return self._call.outputs_of(result, tensors_in(arguments[name] for name in self._written))


def _any_among(value: Any, tensors: list[Tensor]) -> bool:
    return any(tensor is other for tensor in tensors_in([value]) for other in tensors)


def _is_inexact_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and is_inexact(value)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    return [_mapped(function, item) for item in value] if isinstance(value, (list, tuple)) else function(value)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return _wide(value)
    if isinstance(value, torch.device):
        return _HOST
    if not isinstance(value, Tensor):
        return value
    is_dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
    values = on_host(value) if is_dense else None
    if values is None:
        raise CannotReplay
    return values.to(_wide(values.dtype), copy=True)
