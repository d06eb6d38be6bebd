"""Measuring tensors without changing them.

CUDA tensors are measured where they are, with one transfer for all the tensors of an operation. Those of other
devices are copied to the host first: XLA would compile a graph for each statistic, and older Ascend chips would
compute it in saturating fp16.
"""

import math
import re
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, float32, int64

from pytest_accelsmoke.operations.tensors import is_inexact, is_plain, on_host
from pytest_accelsmoke.precision.dump import Summary
from pytest_accelsmoke.precision.record.memory import (
    GREATEST_PEAK,
    LEAST_PEAK,
    MOST_ELEMENTS,
    QuickSummary,
    summarise_counter,
    summarise_memory,
)

FP16_MAX = 65504.0
# A gradient has underflowed when this share of its absolute sum was flushed to zero.
FLUSHED_SHARE = 0.25
# float16 flushes what is under 2^-25, so a result with a larger mean size than this cannot have lost that share.
_SAFE_MEAN_SIZE = 2.0**-25 * (1 - FLUSHED_SHARE) / FLUSHED_SHARE
# A piece stays in the core's cache for all four statistics, and is short enough to be summed in float32.
_PIECE = 1 << 17
_DEVICE_PIECE = 1 << 26
# Their range is so wide that a sum is all but sure to be finite if its terms are.
_SUMMABLE = (torch.float32, torch.bfloat16, torch.float64)
_HALVES = (torch.bfloat16, torch.float16)
# Python is quicker than four kernels for a tensor of up to this many elements.
_FEW = 128


def summarise(tensors: Sequence[Tensor]) -> list[Summary | None]:
    flats = [_flat(tensor) for tensor in tensors]
    # The same values give the same summary, whatever their layout and whichever way they come here.
    quick = [
        quick_summary(flat.resolve_neg().contiguous(), flat.dtype, flat.numel())
        if flat is not None and flat.is_cpu
        else None
        for flat in flats
    ]
    rows = _fetch([[] if flat is None or done else _moments(flat) for flat, done in zip(flats, quick, strict=True)])
    return [
        Summary(*done) if done else None if flat is None else _summary(flat, row)
        for flat, done, row in zip(flats, quick, rows, strict=True)
    ]


def quick_summary(tensor: Tensor, dtype: torch.dtype, count: int) -> QuickSummary | None:
    """Summarise a tensor whose values are a stretch of the host's memory. None if it needs `summarise`."""
    if dtype is float32:
        return summarise_memory(tensor.data_ptr(), count)
    if dtype is int64 and count == 1:
        return summarise_counter(tensor.data_ptr())
    if dtype in _HALVES and count <= MOST_ELEMENTS:
        wide = tensor.float()
        return summarise_memory(wide.data_ptr(), count)
    return None


def look_ordinary(tensors: Sequence[Tensor], *, gradients: bool = False) -> bool:
    """Test quickly that no element is NaN, infinite or at the limit of fp16. False asks for a closer look.

    With `gradients`, an fp16 tensor must also be too large to have underflowed.
    """
    rows, halves = [], []
    for tensor in tensors:
        if tensor.dtype in _SUMMABLE and tensor.is_cpu and is_plain(tensor):
            if not math.isfinite(tensor.sum().item()):
                return False
        elif is_inexact(tensor) and (flat := _flat(tensor)) is not None:
            if flat.dtype is torch.float16:
                size = [torch.linalg.vector_norm(flat, 1, dtype=torch.float32)] if gradients else []
                rows.append([flat.amin(), flat.amax(), *size])
            else:
                rows.append([(flat if flat.dtype in _SUMMABLE else flat.float()).sum()])
            halves.append(flat.numel() if flat.dtype is torch.float16 else 0)
    return not rows or all(map(_is_ordinary, _fetch(rows), halves))


def _is_ordinary(row: list[float], half_elements: int) -> bool:
    if not half_elements:
        return math.isfinite(row[0])
    low, high, *size = row
    return low > -FP16_MAX and high < FP16_MAX and (not size or size[0] > _SAFE_MEAN_SIZE * half_elements)


def _flat(tensor: Tensor) -> Tensor | None:
    """The real numbers of `tensor` in any order, without a copy where that is possible."""
    values = tensor if tensor.is_cuda and is_plain(tensor) else on_host(tensor)
    if values is None or values.numel() == 0 or _is_packed(values.dtype):
        return None
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if values.requires_grad:
        values = values.detach()
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return values if values.dim() == 1 else values.reshape(-1)


@cache
def _is_packed(dtype: torch.dtype) -> bool:
    """torch has no arithmetic on these."""
    return re.search(r"_x2|bits|int[1-7]$", str(dtype)) is not None


def _moments(flat: Tensor) -> list[Any]:
    """The least, the greatest, the sum and the sum of squares, of each piece in turn."""
    if flat.is_cpu and flat.numel() <= _FEW and flat.dtype in _SUMMABLE:
        values = flat.tolist()
        norm = math.hypot(*values)
        return [min(values), max(values), sum(values), norm * norm]
    exact_in_float32 = flat.dtype.is_floating_point and flat.dtype is not torch.float64
    wide = torch.float32 if exact_in_float32 else torch.float64
    length = _PIECE if flat.is_cpu else _DEVICE_PIECE
    moments = []
    for piece in flat.split_with_sizes(_lengths(flat.numel(), length)) if flat.numel() > length else (flat,):
        if piece.dtype is not wide:
            piece = piece.to(wide)
        # On the CPU these two are faster than one `aminmax`.
        moments += [piece.amin(), piece.amax(), piece.sum(), piece.dot(piece)]
    return moments


def _lengths(total: int, length: int) -> list[int]:
    return [min(length, total - start) for start in range(0, total, length)]


def _fetch(rows: list[list[Any]]) -> list[list[float]]:
    """The numbers in rows of one-element tensors, waiting once for each device. A row may hold numbers already."""
    remote: dict[torch.device, list[Tensor]] = {}
    for row in rows:
        if row and type(row[0]) is Tensor and not row[0].is_cpu:
            remote.setdefault(row[0].device, []).extend(row)
    fetched = {device: iter(torch.stack(values).tolist()) for device, values in remote.items()}
    return [
        [next(fetched[value.device]) for value in row]
        if fetched and row and getattr(row[0], "device", None) in fetched
        else list(map(float, row))
        for row in rows
    ]


def _summary(flat: Tensor, moments: list[float]) -> Summary:
    low, high, total, squares = min(moments[0::4]), max(moments[1::4]), sum(moments[2::4]), sum(moments[3::4])
    peak = max(-low, high)
    if math.isfinite(squares) and (peak == 0 or LEAST_PEAK < peak < GREATEST_PEAK):
        return Summary(low, high, total / flat.numel(), math.sqrt(squares))
    return _careful_summary(flat)


def _careful_summary(flat: Tensor) -> Summary:
    values = flat if flat.dtype is torch.float64 else flat.float()
    finite = values[values.isfinite()].double()
    nan = int(values.isnan().sum())
    inf = values.numel() - finite.numel() - nan
    if finite.numel() == 0:
        return Summary(0.0, 0.0, 0.0, 0.0, nan, inf)
    low, high = torch.stack(finite.aminmax()).tolist()
    peak = max(-low, high) or 1.0
    finite /= peak
    mean, norm = torch.stack([finite.mean(), finite.norm()]).tolist()
    return Summary(low, high, mean * peak, min(norm * peak, sys.float_info.max), nan, inf)
