"""Measures the error of a call's outputs against its repetition on the host in float64."""

import math
import re
from collections.abc import Iterator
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


class Deviation(NamedTuple):
    """How far an output is from the reference, and how far its dtype allows."""

    # Its position in `Call.outputs`.
    output: int
    dtype: str
    error: Error
    tolerance: float
    # The factor by which an ill-conditioned operation is allowed more.
    amplification: float = 1.0

    @property
    def ratio(self) -> float:
        """The error as a multiple of what is allowed: the output is wrong if this is over 1."""
        allowed = self.tolerance * self.amplification
        if self.error.size == 0 or math.isinf(allowed):
            return 0.0
        return self.error.size / allowed if allowed else math.inf

    def __str__(self) -> str:
        if math.isinf(self.error.size):
            return "its NaNs, infinities or zeros are not those of the float64 result"
        return (
            f"relative error {self.error.overall:.3g} (worst element {self.error.peak:.3g}) against float64, "
            f"where {self.dtype} allows {self.tolerance:.3g}"
        )


class Reference:
    """The float64 outputs of a finished call. Making it may raise CannotReplay.

    Every tolerance is multiplied by `margin`, and is at least that of the dtype `accuracy`.
    """

    def __init__(self, call: Call, replay: Replay, *, margin: float = 1.0, accuracy: str | None = None) -> None:
        self._call, self._replay, self._margin, self._accuracy = call, replay, margin, accuracy
        self.outputs = replay.run()
        if len(self.outputs) != len(call.outputs):
            raise CannotReplay

    def deviations(self, outputs: list[Tensor], *, finite_only: bool = False) -> Iterator[Deviation]:
        """Yield one for each of `outputs` that has a single right value."""
        call = self._call
        dtypes = [*map(dtype_name, call.inputs), rounding_of(call)]
        if call.operator.family == "scaled_mm":
            dtypes = ["bfloat16"]  # Its float8 inputs are given, not rounded by the kernel.
        largest = max((tensor.numel() for tensor in call.inputs), default=0)
        for at, (output, reference) in enumerate(zip(outputs, self.outputs, strict=True)):
            actual = on_host(output)
            if actual is None or not is_plain(reference) or actual.shape != reference.shape:
                continue
            if actual.numel() == 0 or not _is_determined(call, actual):
                continue
            formats = [dtype_name(actual), *dtypes, self._accuracy if is_inexact(actual) else None]
            tolerance = self._margin * tolerance_of_result(call.operator.family, formats, actual.shape, largest)
            error = relative_error(actual, reference, finite_only=finite_only)
            growth = _amplification(self._replay, at, reference, tolerance) if error.size > tolerance else 1.0
            yield Deviation(at, dtype_name(actual), error, tolerance, growth)


def first_mismatch(call: Call, replay: Replay, *, finite_only: bool = False) -> Deviation | None:
    """Runs `replay` and returns the first output of the finished call that is wrong. May raise CannotReplay."""
    deviations = Reference(call, replay).deviations(call.outputs, finite_only=finite_only)
    return next((deviation for deviation in deviations if deviation.ratio > 1), None)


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
