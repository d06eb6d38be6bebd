"""How far apart two recorded tensors are."""

import math
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pytest_accelsmoke.operations.tolerances import PEAK_FACTOR
from pytest_accelsmoke.precision.dump import Operand
from pytest_accelsmoke.precision.tensor_files import read_values

# Summaries are summed in float32, so equal tensors may give summaries that are this far apart.
_SUMMARY_NOISE = 1e-6


class Distance(NamedTuple):
    # Relative errors: of the tensor as a whole, and of the worst element to the largest.
    overall: float
    peak: float
    # These need the values.
    cosine: float | None = None
    max_absolute: float | None = None
    max_relative: float | None = None

    @property
    def error(self) -> float:
        return max(self.overall, self.peak / PEAK_FACTOR)

    @property
    def from_values(self) -> bool:
        return self.max_absolute is not None


_SAME = Distance(0.0, 0.0)
_SAME_VALUES = Distance(0.0, 0.0, 1.0, 0.0, 0.0)
_UNLIKE = Distance(math.inf, math.inf)


def summary_distance(a: Operand, b: Operand) -> Distance | None:
    """A lower bound on the real distance. None if either has no summary."""
    first, second = a.summary, b.summary
    if first is None or second is None:
        return None
    if first == second:
        return _SAME
    if bool(first.nan) != bool(second.nan) or bool(first.inf) != bool(second.inf):
        return _UNLIKE
    elements = max(a.elements, 1)
    miscounted = (abs(first.nan - second.nan) + abs(first.inf - second.inf)) / elements
    norm, peak = max(first.norm, second.norm), max(first.peak, second.peak)
    if norm <= 0 or peak <= 0:
        return Distance(miscounted, 0.0)
    shift = max(abs(first.norm - second.norm), abs(first.mean - second.mean) * math.sqrt(elements)) / norm
    extremes = max(abs(first.min - second.min), abs(first.max - second.max)) / peak
    return Distance(max(shift if shift > _SUMMARY_NOISE or a.dtype == "float64" else 0.0, miscounted), extremes)


class Ruler:
    """Measures between the tensors of two ranks: by their values where both have them, else by their summaries."""

    def __init__(self, first: Path, second: Path) -> None:
        # Each result is met again as an input.
        self._between_files = lru_cache(maxsize=1 << 14)(lambda a, b: _value_distance(first / a, second / b))

    def distance(self, a: Operand, b: Operand) -> Distance | None:
        if a.file is None or b.file is None or a.shape != b.shape:
            return summary_distance(a, b)
        return self._between_files(a.file, b.file) or summary_distance(a, b)


def _value_distance(a: Path, b: Path) -> Distance | None:
    first, second = read_values(a), read_values(b)
    if first.size != second.size:
        return None  # Sparse tensors store only the elements that they have.
    if np.array_equal(first, second):
        return _SAME_VALUES
    with np.errstate(all="ignore"):
        finite = np.isfinite(first) & np.isfinite(second)
        alike = bool((finite | (first == second) | (np.isnan(first) & np.isnan(second))).all())
        if not finite.all():
            first, second = first[finite], second[finite]
        peak = float(max(np.abs(first).max(initial=0), np.abs(second).max(initial=0)))
        if peak == 0:
            return _SAME_VALUES if alike else _UNLIKE
        # In units of the largest element, so that no square overflows.
        first, second = first / peak, second / peak
        gap = np.abs(first - second)
        norms = float(np.linalg.norm(first)), float(np.linalg.norm(second))
        cosine = float(np.clip(first @ second / norms[0] / norms[1], -1, 1)) if all(norms) else 0.0
        relative = float((gap / np.abs(first)).max(where=first != 0, initial=0))
        overall, worst = float(np.linalg.norm(gap)) / max(norms), float(gap.max())
    return Distance(overall if alike else math.inf, worst, cosine, worst * peak, relative)
