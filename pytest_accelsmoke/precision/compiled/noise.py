"""Runs eager code with other rounding, which shows how far a healthy compiler may take each result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_accelsmoke.operations.calls import Call, Operator
from pytest_accelsmoke.operations.dispatch import OperationMode
from pytest_accelsmoke.operations.rounding import rounding_of
from pytest_accelsmoke.operations.tensors import is_plain

_EXACT_KINDS = ("creation", "copy", "indexing")
# Sums in float32 and float64 gather several roundings, in an order that the compiler chooses.
_WIDE_ROUNDINGS = 16
_FILLER = 77


class RoundingNoise(OperationMode):
    """Changes each computed element by about one rounding of its dtype."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def on_operation(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], execute: Callable[[], Any]
    ) -> Any:
        if operator.is_view or operator.allocates:
            return execute()
        call = Call(operator, args, kwargs)
        call.finish(execute())
        for output in call.outputs:
            if output.is_floating_point() and is_plain(output) and _rounds(call, output):
                self._disturb(output, getattr(torch, rounding_of(call) or "", output.dtype))
        return call.result

    def _disturb(self, tensor: Tensor, rounded_to: torch.dtype) -> None:
        size = torch.finfo(rounded_to).eps * (_WIDE_ROUNDINGS if rounded_to.itemsize >= 4 else 0.5)
        values = tensor if tensor.dtype is torch.float64 else tensor.float()
        noise = torch.randn(tensor.shape, generator=self._generator, device="cpu", dtype=torch.float32).to(values)
        # Masks are made of ones and of the lowest number, which every kernel gets exactly.
        is_exact = (values.abs() == 1) | (values.abs() > torch.finfo(tensor.dtype).max / 2)
        tensor.copy_(torch.where(is_exact, values, values + values * size * noise))


class Survey(OperationMode):
    """Fills new memory, so that a result which was never written changes, and notes random draws."""

    draws_numbers = False

    def on_operation(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], execute: Callable[[], Any]
    ) -> Any:
        result = execute()
        self.draws_numbers |= operator.seeded and Call(operator, args, kwargs).is_random
        if operator.allocates and not operator.written and isinstance(result, Tensor) and is_plain(result):
            result.fill_(_FILLER)
        return result


def _rounds(call: Call, output: Tensor) -> bool:
    if call.operator.family == "to":
        return call.inputs[0].is_floating_point() and output.element_size() < call.inputs[0].element_size()
    return call.operator.kind not in _EXACT_KINDS and not call.is_random
