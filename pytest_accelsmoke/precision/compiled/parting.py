"""Finds the first compiled result that is further from the eager one than rounding can take it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_accelsmoke.operations.reference import relative_error
from pytest_accelsmoke.operations.tensors import dtype_name, on_host
from pytest_accelsmoke.operations.tolerances import tolerance_of
from pytest_accelsmoke.precision.compiled.noise import RoundingNoise, Survey

# A result may be this many times further off than the noisy eager runs are.
_MARGIN = 4
# Noise only sometimes tips a comparison or a maximum, so a result is blamed only after this many runs.
_TRIALS = 8


class Parting(NamedTuple):
    position: int
    seen: str
    # Only one side has NaN or infinity, which other random numbers would not explain.
    is_extreme: bool
    draws_numbers: bool


def first_parting(
    compiled: Sequence[Any],
    eager: Sequence[Any],
    repeat_eager: Callable[[], Sequence[Any]],
    allowances: dict[int, float] | None = None,
) -> Parting | None:
    """Compare two lists of results. `allowances` keeps, by position, what rounding was found to explain."""
    allowances = {} if allowances is None else allowances
    errors = {at: _error(ours, theirs) for at, (ours, theirs) in enumerate(zip(compiled, eager, strict=True))}

    def allowed(at: int) -> float:
        return tolerance_of([dtype_name(eager[at])], eager[at].numel()) + allowances.get(at, 0.0)

    suspects = [at for at, error in errors.items() if error and error > allowed(at)]
    if not suspects:
        return None
    with Survey() as survey:
        filled = repeat_eager()
    suspects = [at for at in suspects if _error(filled[at], eager[at]) <= allowed(at)]
    for trial in range(_TRIALS):
        if not suspects or math.isinf(errors[suspects[0]]):
            break
        with RoundingNoise(trial):
            noisy = repeat_eager()
        for at in suspects:
            allowances[at] = max(allowances.get(at, 0.0), _MARGIN * _error(noisy[at], eager[at], finite_only=True))
        suspects = [at for at in suspects if errors[at] > allowed(at)]
    if not suspects:
        return None
    at = suspects[0]
    if math.isinf(errors[at]):
        return Parting(at, _extremes(compiled[at], eager[at]), True, survey.draws_numbers)
    seen = f"relative error {errors[at]:.3g}, where rounding in {dtype_name(eager[at])} explains {allowed(at):.3g}"
    return Parting(at, seen, False, survey.draws_numbers)


def all_finite(values: Sequence[Any]) -> bool:
    return not any(_count(value, torch.isnan) or _count(value, torch.isinf) for value in values)


def has_nan(values: Sequence[Any]) -> bool:
    return any(_count(value, torch.isnan) for value in values)


def _readable(value: object) -> Tensor | None:
    if not isinstance(value, Tensor) or value.numel() == 0:
        return None
    return value.detach() if value.is_cuda and value.layout is torch.strided else on_host(value.detach())


def _error(first: object, second: object, *, finite_only: bool = False) -> float:
    """Return the relative error. It is infinite only where the shapes, the NaNs or the infinities differ."""
    if not isinstance(second, Tensor):
        return 0.0
    # A gradient that one side leaves out is zero.
    actual, expected = _readable(torch.zeros_like(second) if first is None else first), _readable(second)
    if actual is None or expected is None:
        return 0.0
    if actual.shape != expected.shape:
        return math.inf
    if actual.dtype == expected.dtype and actual.element_size() > 1 and torch.equal(actual, expected):
        return 0.0
    size = relative_error(actual, expected, finite_only=finite_only).size
    return 1.0 if math.isinf(size) and all_finite([actual, expected]) else size


def _count(value: object, test: Callable[[Tensor], Tensor]) -> int:
    values = _readable(value)
    return 0 if values is None else int(test(values.float() if values.element_size() == 1 else values).sum())


def _extremes(compiled: Tensor | None, eager: Tensor) -> str:
    if compiled is not None and compiled.shape != eager.shape:
        return f"its shape is {list(compiled.shape)} when compiled, and {list(eager.shape)} when eager"
    name, test = ("NaN", torch.isnan) if has_nan([compiled, eager]) else ("infinite", torch.isinf)
    counts = _count(compiled, test), _count(eager, test)
    return f"of {eager.numel()} elements, {counts[0]} are {name} when compiled and {counts[1]} when eager"
