"""The short way through `--overflow`, for the usual operation: its results are finite, and nothing else is asked.

Such an operation is only run, scanned and counted. Its place and its inputs are looked at only if the scan finds
something, which is possible afterwards as long as whatever it overwrote was known to be finite.
"""

import math
import sys
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from pytest_accelsmoke.operations.calls import Call, Operator, describe
from pytest_accelsmoke.operations.tensors import is_plain
from pytest_accelsmoke.precision.record import scaling
from pytest_accelsmoke.precision.record.sites import called_by_scaler
from pytest_accelsmoke.precision.record.statistics import look_ordinary

# The session must see these: they bring in memory, start a backward pass or end a step.
_NOTABLE = ("tensor", "set", "ones_like", scaling.UPDATE)
# Python adds up this many elements faster than a kernel starts.
_FEW = 64


class Form(Enum):
    VIEW = auto()
    # It writes to no argument, or only to its first.
    FRESH = auto()
    IN_PLACE = auto()
    OTHER = auto()


class Shortcut(NamedTuple):
    operator: Operator
    kernel: Callable[..., Any]
    form: Form
    # Given the arguments and the result, whether the session must see this call whatever its values.
    is_notable: Callable[[tuple[Any, ...], Any], bool] | None


def shortcut_for(function: Any) -> Shortcut | None:
    """Return how to run and scan this operator, or None if it always takes the long way."""
    operator = describe(function)
    if (
        operator is None
        or not operator.is_builtin
        or operator.family in _NOTABLE
        or operator.name.startswith("aten.to.")
    ):
        return None
    if operator.allocates and operator.written:
        return None
    if operator.is_view:
        form = Form.VIEW
    elif operator.family == "batch_norm" or operator.is_foreach or operator.has_work_space:
        form = Form.OTHER
    elif not operator.written:
        form = Form.FRESH
    else:
        form = Form.IN_PLACE if operator.written == operator.arguments[:1] else Form.OTHER
    is_notable: Callable[[tuple[Any, ...], Any], bool] | None = None
    if operator.allocates:
        is_notable = _has_elements
    elif operator.family == "item":
        is_notable = _may_read_loss
    elif operator.family == "mul" and not operator.written:
        is_notable = _may_scale_loss
    return Shortcut(operator, function._op, form, is_notable)


def is_known(tensor: Any, ordinary: set[int]) -> bool:
    """Whether the tensor starts a storage in which every element was found finite."""
    if type(tensor) is not Tensor and type(tensor) is not Parameter:
        return False
    try:
        return not tensor.storage_offset() and tensor.data_ptr() in ordinary
    except RuntimeError:  # Sparse and nested tensors have no such address.
        return False


def scan(result: Any, ordinary: set[int] | None, is_gradient: bool) -> bool:
    """Whether all of a result is ordinary. The storages of new results are added to `ordinary`."""
    kind = type(result)
    if kind is Tensor or kind is Parameter:
        if result.dtype is torch.float32 and result.is_cpu and result.layout is torch.strided and not result.is_nested:
            is_short = result.dim() == 1 and result.numel() <= _FEW
            if not math.isfinite(sum(result.tolist()) if is_short else result.sum().item()):
                return False
        elif not is_plain(result) or not look_ordinary((result,), gradients=is_gradient):
            return False
        if ordinary is not None:
            ordinary.add(result.data_ptr())
        return True
    if kind is tuple or kind is list:
        return all(part is None or scan(part, ordinary, is_gradient) for part in result)
    return not isinstance(result, Tensor)


def scan_call(call: Call, ordinary: set[int], is_gradient: bool) -> bool:
    """As `scan`, for a finished call of any form. Many tensors on a device are scanned with one wait."""
    outputs = call.outputs
    if len(outputs) > 1 and not outputs[0].is_cpu:
        if not all(map(is_plain, outputs)) or not look_ordinary(outputs, gradients=is_gradient):
            return False
        ordinary.update(map(Tensor.data_ptr, outputs))
        return True
    return scan(outputs, ordinary, is_gradient)


def _has_elements(_args: tuple[Any, ...], result: Any) -> bool:
    return bool(result.numel())


def _may_read_loss(args: tuple[Any, ...], _result: Any) -> bool:
    return bool(args[0].requires_grad)


def _may_scale_loss(_args: tuple[Any, ...], _result: Any) -> bool:
    return called_by_scaler(sys._getframe(2))
