"""Tensor values in numpy. They travel as unsigned integers of the dtype's width, since numpy has no bf16 or fp8."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_accelsmoke.checkpoints.findings import Damage
from pytest_accelsmoke.checkpoints.formats.opening import reading
from pytest_accelsmoke.checkpoints.tensors import Block, Tensor
from pytest_accelsmoke.dtypes import DType

Array = NDArray[Any]

CASTABLE = ("float64", "float32", "float16", "bfloat16")
COMPARED_ELEMENTS = 1 << 17
# Bits of the mantissa, and the bias of the exponent.
_FLOAT8 = {"float8_e5m2": (2, 15), "float8_e4m3fn": (3, 7)}


@dataclass(frozen=True)
class ComputedTensor(Tensor):
    """A tensor that is in no file as it is, such as a layer's experts after transformers has fused them."""

    compute: Callable[[], Array] = field(kw_only=True)


def as_bits(buffer: Any, dtype: DType) -> Array:
    return np.frombuffer(buffer, f"<u{dtype.size}")


def read_bits(tensor: Tensor, start: int, stop: int) -> Array:
    """Elements `start` to `stop`, in row-major order."""
    if isinstance(tensor, ComputedTensor):
        return tensor.compute()[start:stop]
    if tensor.origins is not None:
        return _read_grid(tensor, start, stop)
    pieces, position = [], 0
    for block in tensor.blocks:
        if position >= stop:
            break
        if position + block.numel > start:
            pieces.append(_read_block(block, max(0, start - position), min(block.numel, stop - position)))
        position += block.numel
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def same_bits(a: Tensor, b: Tensor) -> bool:
    chunks = ((start, min(a.numel, start + COMPARED_ELEMENTS)) for start in range(0, a.numel, COMPARED_ELEMENTS))
    return (a.dtype, a.shape) == (b.dtype, b.shape) and (
        a == b or all(np.array_equal(read_bits(a, *chunk), read_bits(b, *chunk)) for chunk in chunks)
    )


def _read_block(block: Block, start: int, stop: int) -> Array:
    path, size = block.storage.path, block.dtype.size
    with reading(path), path.open("rb") as file:
        if block.strides is None:
            file.seek(block.file_offset + start * size)
            data = file.read((stop - start) * size)
            if len(data) < (stop - start) * size:
                raise Damage("cut-off-file", path, "became shorter while it was read")
            return as_bits(data, block.dtype)
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        strides = [stride * size for stride in block.strides]
        view: Array = np.ndarray(block.shape, f"<u{size}", mapped, block.file_offset, strides)
        return view.flat[start:stop]


def _read_grid(tensor: Tensor, start: int, stop: int) -> Array:
    row = tensor.numel // tensor.shape[0]
    top, bottom = start // row, -(-stop // row)
    rows = np.zeros((bottom - top, *tensor.shape[1:]), f"<u{tensor.dtype.size}")
    for block, origin in zip(tensor.blocks, tensor.origins or (), strict=True):
        first, last = max(top, origin[0]), min(bottom, origin[0] + block.shape[0])
        if first < last:
            width = block.numel // block.shape[0]
            part = _read_block(block, (first - origin[0]) * width, (last - origin[0]) * width)
            across = [slice(at, at + size) for at, size in zip(origin[1:], block.shape[1:], strict=True)]
            rows[(slice(first - top, last - top), *across)] = part.reshape(-1, *block.shape[1:])
    return rows.reshape(-1)[start - top * row : stop - top * row]


def all_finite(bits: Array, dtype: DType) -> bool:
    """Two integer maxima, one for each sign, are several times faster than `isfinite`, and serve every width."""
    if dtype.non_finite is None:
        return True
    sign = 1 << (8 * dtype.size - 1)
    return int(bits.view(f"<i{dtype.size}").max()) < dtype.non_finite and int(bits.max()) < sign + dtype.non_finite


def to_numbers(bits: Array, dtype: DType) -> Array:
    """The exact values. A dtype that is not decoded gives its bit patterns."""
    if dtype.name == "bfloat16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if dtype.name in _FLOAT8:
        return _float8_table(dtype)[bits]
    return bits if dtype.name.startswith("float8") else bits.view(dtype.name)


@cache
def _float8_table(dtype: DType) -> Array:
    mantissa_bits, bias = _FLOAT8[dtype.name]
    magnitude = np.arange(128)
    exponent, fraction = magnitude >> mantissa_bits, magnitude % (1 << mantissa_bits) / (1 << mantissa_bits)
    values = np.where(exponent > 0, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - bias)
    values[dtype.non_finite :] = np.nan
    if dtype.name == "float8_e5m2":
        values[dtype.non_finite] = np.inf
    return np.concatenate([values, -values]).astype(np.float32)


def cast(bits: Array, source: DType, target: DType) -> Array:
    """Between floating types, rounding to the nearest even as torch does. What overflows becomes infinite."""
    if source == target:
        return bits
    with np.errstate(over="ignore", invalid="ignore"):
        numbers = to_numbers(bits, source)
        if target.name != "bfloat16":
            return numbers.astype(target.name, copy=False).view(f"<u{target.size}")
        wide = numbers.astype(np.float32, copy=False).view(np.uint32)
    rounded = wide >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += wide
    rounded >>= 16
    return rounded.astype(np.uint16)
