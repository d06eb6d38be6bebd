"""The fast path of `--overflow`, for the usual operation: its results are finite, and nothing else is asked.

Such an operation is only run, scanned and counted. Its place and its inputs are looked at only if the scan finds
something, which is possible afterwards as long as whatever it overwrote was known to be finite.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, float32
from torch.nn import Parameter

from pytest_accelsmoke.operations.tensors import is_plain, tensors_in
from pytest_accelsmoke.precision.record.memory import is_surely_finite
from pytest_accelsmoke.precision.record.statistics import look_ordinary

_ALWAYS_FINITE = (torch.int64, torch.int32, torch.bool)


def are_known(tensors: Iterable[Any], ordinary: set[int]) -> bool:
    """Whether each tensor starts a storage in which every element was found finite."""
    for tensor in tensors:
        if type(tensor) is not Tensor and type(tensor) is not Parameter:
            return False
        try:
            if tensor.storage_offset() or tensor.data_ptr() not in ordinary:
                return False
        except RuntimeError:  # Sparse and nested tensors have no such address.
            return False
    return True


def scan(results: Iterable[Any], ordinary: set[int], is_gradient: bool) -> bool:
    """Whether all the results are ordinary. The storages of those that are go into `ordinary`."""
    others = []
    for result in results:
        if type(result) is Tensor or type(result) is Parameter:
            try:
                address = result.data_ptr()
            except RuntimeError:  # Sparse and opaque tensors have none.
                return False
            dtype = result.dtype
            is_usual = dtype is float32 and result.is_cpu and result.is_contiguous()
            if (is_usual and is_surely_finite(address, result.numel())) or dtype in _ALWAYS_FINITE:
                ordinary.add(address)
            else:
                others.append(result)
        elif result is not None:
            others += tensors_in([result])
    return not others or _scan_others(others, ordinary, is_gradient)


def _scan_others(tensors: list[Tensor], ordinary: set[int], is_gradient: bool) -> bool:
    """Those on a device are scanned with one wait."""
    if not all(map(is_plain, tensors)) or not look_ordinary(tensors, gradients=is_gradient):
        return False
    ordinary.update(map(Tensor.data_ptr, tensors))
    return True
