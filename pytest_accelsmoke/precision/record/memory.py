"""Measures numbers where they lie in the host's memory.

For most tensors the start of a kernel is the whole cost, and numpy's start several times faster than torch's.
`Tensor.numpy` is of no use here: after it, torch refuses to resize the user's tensor.
"""

import ctypes
from functools import lru_cache
from math import isfinite, sqrt
from typing import Any

import numpy as np
from numpy import vdot

# torch is faster for more.
MOST_ELEMENTS = 1 << 18
# Outside these, squares leave the range of float32.
LEAST_PEAK, GREATEST_PEAK = 1e-15, 1e15
# BLAS adds up this many elements on one thread, and with little rounding.
_ROW = 1 << 13
_ONES = np.ones(_ROW, np.float32)
# Up to this many elements, ctypes finds an infinity faster than numpy.
_FEW = 1 << 13
# Item i is the byte at address i + 1, since ctypes refuses a null pointer.
_BYTES: Any = ctypes.cast(1, ctypes.POINTER(ctypes.c_char))
_STRETCH: Any = ctypes.c_float * MOST_ELEMENTS

QuickSummary = tuple[float, float, float, float, int, int]


def is_surely_finite(address: int, count: int) -> bool:
    """Test float32 numbers. False also for very large numbers, and for more than MOST_ELEMENTS."""
    if not address or count > MOST_ELEMENTS:
        return False
    if count <= _FEW:
        # An element's last byte holds its sign and the top of its exponent, which is all ones unless it is finite.
        tops = _BYTES[address + 2 : address + 4 * count - 1 : 4]
        return 0x7F not in tops and 0xFF not in tops
    values = _arrays(address, count)[0]
    return isfinite(vdot(values, values))  # Unlike `dot`, it never warns.


def summarise_memory(address: int, count: int) -> QuickSummary | None:
    """Summarise float32 numbers. None for more than MOST_ELEMENTS, or if they or their squares may not be finite."""
    if not address or not 0 < count <= MOST_ELEMENTS:
        return None
    values, rest, ones, rows, columns = _arrays(address, count)
    low, high = values.item(values.argmin()), values.item(values.argmax())
    peak = high if high > -low else -low
    if peak == 0:
        return 0.0, 0.0, 0.0, 0.0, 0, 0
    if not LEAST_PEAK < peak < GREATEST_PEAK:
        return None
    if count == 1:
        return low, low, low, peak, 0, 0
    try:
        total, squares = float(rest.dot(ones)), float(rest.dot(rest))
        if rows is not None:
            total = sum((rows @ _ONES).ravel().tolist(), total)
            squares = sum((rows @ columns).ravel().tolist(), squares)
    except FloatingPointError:  # The script has asked numpy to raise when a square underflows.
        return None
    return low, high, total / count, sqrt(squares), 0, 0


def summarise_counter(address: int) -> QuickSummary | None:
    """Summarise one int64 number."""
    if not address:
        return None
    value = float(ctypes.c_int64.from_address(address).value)
    return value, value, value, abs(value), 0, 0


@lru_cache(maxsize=1 << 11)
def _arrays(address: int, count: int) -> tuple[Any, Any, Any, Any, Any]:
    """Return all the elements; the last row of them, and as many ones; and any other rows, lying and standing.

    The arrays outlive the tensor, and are read again only for another that has the same address and size.
    """
    values = np.frombuffer(_STRETCH.from_address(address), np.float32, count)
    if count <= _ROW:
        return values, values, _ONES[:count], None, None
    rows, rest = values[: (count - 1) // _ROW * _ROW], values[(count - 1) // _ROW * _ROW :]
    return values, rest, _ONES[: rest.size], rows.reshape(-1, 1, _ROW), rows.reshape(-1, _ROW, 1)
