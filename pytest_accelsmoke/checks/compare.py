"""Comparisons on the host. They raise explicitly, since PYTHONOPTIMIZE deletes `assert`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from pytest_accelsmoke.analysis.observations import Proof
from pytest_accelsmoke.checks.spec import WrongValues

if TYPE_CHECKING:
    from torch import Tensor

# Relative error allowed for one operation, by the format that it rounds to. Each is 4 or more times what healthy
# hardware gives: 3e-7 in fp32, 3.6e-4 in tf32 and fp16, 2.9e-3 in bf16.
TOLERANCES = {"fp64": 1e-12, "fp32": 1e-5, "tf32": 2e-3, "fp16": 2e-3, "bf16": 1.2e-2}
# What vendors allow their fp32 approximations: exp, tanh and division, and Winograd's or an FFT's convolution.
APPROXIMATION = 2e-4
# Rounding errors of a sum scale with its terms, so an element near zero is allowed those of a typical one.
_TYPICAL_ELEMENTS = 4


class Closeness(NamedTuple):
    relative_error: float
    # Of what the norm or the worst element was allowed.
    share_used: float
    tolerance: float


def expect_close(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> Closeness:
    """Bound both the norm of the error and each element's."""
    _expect_same_shape(what, actual, expected)
    actual, expected = actual.double(), expected.double()
    # An infinity is right only where the same one is expected.
    error = (actual - expected).abs().masked_fill(actual == expected, 0)
    sizes = expected.abs().nan_to_num(nan=0, posinf=0)
    typical = float(sizes.square().mean().sqrt())
    allowed = tolerance * (_TYPICAL_ELEMENTS * typical + sizes)
    # Written so that NaN, which is not less than anything, is wrong.
    wrong = ~(error <= allowed)
    if wrong.any():
        raise WrongValues(_describe(what, actual, expected, wrong) + f" (tolerance {tolerance:g})")
    size = float(error.square().mean().sqrt())
    relative_error = size / typical if size > 0 else 0.0
    if not relative_error <= tolerance:
        raise WrongValues(f"{what} has a relative error of {relative_error:.2g}, expected at most {tolerance:g}")
    share = max(relative_error / tolerance, float((error / allowed).nan_to_num().max())) if size > 0 else 0.0
    return Closeness(relative_error, share, tolerance)


def expect_equal(
    what: str, actual: Tensor, expected: Tensor, sender: int | None = None, proof: Proof | None = None
) -> None:
    _expect_same_shape(what, actual, expected)
    if actual.dtype != expected.dtype:
        actual, expected = actual.double(), expected.double()
    wrong = actual != expected
    if wrong.any():
        raise WrongValues(_describe(what, actual, expected, wrong) + " exactly", sender, proof)


def expect_same_bits(what: str, actual: Tensor, expected: Tensor, offset: int = 0) -> None:
    """For copies and memory patterns. `offset` is where these tensors start, in bytes, within whatever `what` names."""
    import torch

    _expect_same_shape(what, actual, expected)
    if actual.dtype != expected.dtype:
        raise WrongValues(f"{what} has dtype {actual.dtype}, expected {expected.dtype}")
    seen, meant = (tensor.contiguous().view(-1).view(torch.uint8) for tensor in (actual, expected))
    if not torch.equal(seen, meant):
        places = (seen != meant).nonzero().flatten()
        first = int(places[0])
        got, wanted = int(seen[first]), int(meant[first])
        raise WrongValues(
            f"{what} differs in {len(places)} of {len(seen)} bytes; at offset {offset + first:#x} it reads "
            f"{got:#04x}, expected {wanted:#04x} (flipped bits {got ^ wanted:#010b})",
            proof="exact",
        )


def _expect_same_shape(what: str, actual: Tensor, expected: Tensor) -> None:
    if actual.shape != expected.shape:
        raise WrongValues(f"{what} has shape {list(actual.shape)}, expected {list(expected.shape)}")


def _describe(what: str, actual: Tensor, expected: Tensor, wrong: Tensor) -> str:
    places = wrong.nonzero()
    errors = (actual[wrong].double() - expected[wrong].double()).abs().nan_to_num(nan=math.inf)
    worst = tuple(places[int(errors.argmax())].tolist())
    values = f"{actual[worst].item():.9g}, expected {expected[worst].item():.9g}"
    if not worst:
        return f"{what} is {values}"
    return f"{what} is wrong in {len(places)} of {wrong.numel()} elements; at {list(worst)} it is {values}"
