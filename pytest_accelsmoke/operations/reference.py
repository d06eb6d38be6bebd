"""Measures the error of a call's outputs against its repetition on the host in float64."""

import math
import re
from typing import NamedTuple

import torch
from torch import Tensor

from pytest_accelsmoke.operations import xla
from pytest_accelsmoke.operations.calls import Call
from pytest_accelsmoke.operations.replay import CannotReplay, Replay
from pytest_accelsmoke.operations.rounding import rounding_of
from pytest_accelsmoke.operations.tensors import dtype_name, is_inexact, is_plain, on_host
from pytest_accelsmoke.operations.tolerances import PEAK_FACTOR, tolerance_of_result

# An operation is ill-conditioned where noise in its inputs grows more than this. Its tolerance grows as much.
_WELL_CONDITIONED = 3.0
# The noise, as a share of the tolerance: about one rounding in the 16-bit types.
_NOISE = 0.25
_NOISE_TRIALS = 3
# Factorisations that are right with other signs or pivots too.
_NOT_UNIQUE = re.compile(r"linalg_(eigh?|svd|qr|lu\w*|ldl\w*|solve_ex|det|slogdet)$|geqrf")


class Error(NamedTuple):
    """Relative to the reference: over the whole tensor, and of the worst element to the largest."""

    overall: float
    peak: float

    @property
    def size(self) -> float:
        return max(self.overall, self.peak / PEAK_FACTOR)


class Mismatch(NamedTuple):
    """An output that is further from the reference than its dtype allows."""

    # Its position in `Call.outputs`.
    output: int
    dtype: str
    error: Error
    tolerance: float

    def __str__(self) -> str:
        if math.isinf(self.error.size):
            return "its NaNs, infinities or zeros are not those of the float64 result"
        return (
            f"relative error {self.error.overall:.3g} (worst element {self.error.peak:.3g}) against float64, "
            f"where {self.dtype} allows {self.tolerance:.3g}"
        )


def first_mismatch(call: Call, replay: Replay, *, finite_only: bool = False) -> Mismatch | None:
    """Runs `replay` and returns the first output of the finished call that is wrong. May raise CannotReplay."""
    references = replay.run()
    if len(references) != len(call.outputs):
        raise CannotReplay
    dtypes = [*map(dtype_name, call.inputs), rounding_of(call)]
    largest = max((tensor.numel() for tensor in call.inputs), default=0)
    for at, (output, reference) in enumerate(zip(call.outputs, references, strict=True)):
        actual = on_host(output)
        if actual is None or not is_plain(reference) or actual.shape != reference.shape:
            continue
        if actual.numel() == 0 or not _is_determined(call, actual):
            continue
        tolerance = tolerance_of_result(call.operator.family, [dtype_name(actual), *dtypes], actual.shape, largest)
        error = relative_error(actual, reference, finite_only=finite_only)
        if error.size > tolerance and error.size > tolerance * _amplification(replay, at, reference, tolerance):
            return Mismatch(at, dtype_name(actual), error, tolerance)
    return None


def has_one_answer(call: Call) -> bool:
    """Whether a repetition must give the same result: it is not random, collective or free to choose."""
    family = call.operator.family
    if family in xla.NOT_REPEATABLE and xla.is_xla(call.inputs[0]):
        return False
    return not (call.is_random or call.operator.kind == "collective" or _NOT_UNIQUE.match(family))


def _is_determined(call: Call, output: Tensor) -> bool:
    """Positions among equal values (argmax, sort) and comparisons with a rounded constant are the kernel's choice."""
    exact_inputs = not any(map(is_inexact, call.inputs))
    return is_inexact(output) or (
        exact_inputs and call.operator.family not in ("sort", "topk", "argsort", "max", "min")
    )


def relative_error(actual: Tensor, reference: Tensor, *, finite_only: bool = False) -> Error:
    """The error of one host tensor. It is infinite where only one side is finite, unless `finite_only`."""
    wide = torch.complex128 if actual.is_complex() else torch.float64
    # Overflow and underflow that the dtype makes unavoidable are no error of the operation.
    rounded = reference.to(actual.dtype).to(wide)
    floor = torch.finfo(actual.dtype).tiny if is_inexact(actual) else 0.0
    actual = actual.to(wide)
    difference = actual - rounded
    if not math.isfinite(abs(difference.sum().item())):
        finite = difference.isfinite()
        alike = finite | (actual == rounded) | (actual.isnan() & rounded.isnan())
        if not finite_only and not alike.all():
            return Error(math.inf, math.inf)
        difference, rounded = difference.where(finite, 0), rounded.where(finite, 0)
    worst = float(difference.abs().max())
    if worst == 0:
        return Error(0.0, 0.0)
    peak = max(float(rounded.abs().max()), floor)
    if peak == 0:
        return Error(math.inf, math.inf)
    norm = max(float((rounded / peak).norm()), floor / peak * math.sqrt(actual.numel()))
    return Error(float((difference / peak).norm()) / norm, worst / peak)


def _amplification(replay: Replay, at: int, reference: Tensor, tolerance: float) -> float:
    """How much the operation magnifies noise, as a sum does whose terms cancel. 1 if it does not."""
    noise = tolerance * _NOISE
    if noise == 0:
        return 1.0
    generator = torch.Generator().manual_seed(0)

    def disturb(tensor: Tensor) -> Tensor:
        return tensor * (1 + noise * torch.randn(tensor.shape, dtype=torch.float64, generator=generator))

    changes = (relative_error(replay.run(disturb)[at], reference, finite_only=True) for _ in range(_NOISE_TRIALS))
    amplification = max(change.size for change in changes) / noise
    return amplification if amplification > _WELL_CONDITIONED else 1.0
