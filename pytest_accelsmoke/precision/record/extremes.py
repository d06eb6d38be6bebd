"""The extreme values that a tensor holds, and which of them an operation's inputs account for."""

import math
from collections.abc import Iterable
from contextlib import suppress
from enum import Flag, auto

import torch
from torch import Tensor

from pytest_accelsmoke.operations.replay import CannotReplay, Replay
from pytest_accelsmoke.operations.tensors import dtype_name, is_inexact, on_host
from pytest_accelsmoke.precision.findings import OperationFinding, finding_at
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.statistics import FP16_MAX

# Larger results round to infinity in fp16.
_FP16_OVERFLOW = 65520.0
_ADDS = ("add", "addmm", "baddbmm")
NAN_FIX = "Look for 0/0, inf - inf, a fully masked row, or the logarithm or root of a negative number."
_BOUNDS = ("clamp", "clamp_min", "clamp_max", "clip", "hardtanh", "nan_to_num")


class Holds(Flag):
    NOTHING = 0
    NAN = auto()
    PLUS_INFINITY = auto()
    MINUS_INFINITY = auto()
    # Exactly 65504 or -65504.
    PLUS_LIMIT = auto()
    MINUS_LIMIT = auto()
    # The lowest number of its dtype, which masks use in place of minus infinity.
    LOWEST = auto()

    INFINITY = PLUS_INFINITY | MINUS_INFINITY
    NON_FINITE = NAN | INFINITY
    LIMIT = PLUS_LIMIT | MINUS_LIMIT
    MASK = MINUS_INFINITY | MINUS_LIMIT


def unexplained(call: RecordedCall, produced: Holds, given: Holds) -> Holds:
    """What the outputs hold that neither the inputs nor the operator's purpose account for."""
    family = call.operator.family
    if Holds.NAN in given or family == "tensor":
        return Holds.NOTHING
    explained = Holds.NOTHING
    if given & Holds.INFINITY:
        # Adding a mask gives no plus infinity, but negating one does.
        explained |= given & Holds.INFINITY if family in _ADDS else Holds.INFINITY
    if call.arguments.get("zero_infinity"):
        explained |= Holds.INFINITY  # The CTC loss is about to replace it.
    if Holds.LOWEST in given and family in ("add", "to", "copy"):
        explained |= Holds.MASK
    if produced & Holds.LIMIT and _reaches_limit_rightly(call, produced, given):
        explained |= Holds.LIMIT
    return produced & ~explained


def _reaches_limit_rightly(call: RecordedCall, produced: Holds, given: Holds) -> bool:
    """Whether 65504 was asked for or is the true result, rather than a larger one cut down."""
    is_mask = Holds.MINUS_LIMIT in given and Holds.PLUS_LIMIT not in produced
    if is_mask or given & Holds.INFINITY or call.operator.family in _BOUNDS:
        return True
    # An operation in place has lost its input by now.
    if not call.written and not call.is_random and call.operator.is_builtin:
        with suppress(CannotReplay):
            return all(
                bool((output.abs() < _FP16_OVERFLOW).all()) for output in Replay(call).run() if is_inexact(output)
            )
    return bool(given & Holds.LIMIT)


def contents(tensors: Iterable[Tensor], limits_in: tuple[torch.dtype, ...] | None = None) -> Holds:
    """`limits_in` are the dtypes in which 65504 is worth noting; by default, all."""
    holds = Holds.NOTHING
    for tensor in filter(is_inexact, tensors):
        values = tensor if tensor.is_cuda and tensor.layout is torch.strided else on_host(tensor)
        if values is None or values.numel() == 0:
            continue
        lowest = torch.finfo(values.dtype).min
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        values = values.float() if values.element_size() == 1 else values
        low, high = torch.stack([values.amin(), values.amax()]).tolist()
        found = scalar_contents(low) | scalar_contents(high) | (Holds.LOWEST if low == lowest else Holds.NOTHING)
        holds |= found if limits_in is None or tensor.dtype in limits_in else found & ~Holds.LIMIT
    return holds


def scalar_contents(value: float) -> Holds:
    if math.isnan(value):
        return Holds.NAN
    if math.isinf(value):
        return Holds.PLUS_INFINITY if value > 0 else Holds.MINUS_INFINITY
    if abs(value) == FP16_MAX:
        return Holds.PLUS_LIMIT if value > 0 else Holds.MINUS_LIMIT
    return Holds.NOTHING


def overflow_finding(call: RecordedCall, new: Holds, given: Holds) -> OperationFinding:
    dtype = dtype_name(next(filter(is_inexact, call.outputs)))
    inputs = "infinite inputs" if given & Holds.INFINITY else "finite inputs"
    widen = "Compute this line in float32 or bfloat16, or scale its inputs down."
    if Holds.NAN in new:
        return finding_at(call.place, "nan", "NaN", f"it turned {inputs} into NaN in {dtype}", NAN_FIX)
    if new & Holds.INFINITY and Holds.LOWEST in given:
        seen = f"it was given the lowest number of its dtype, as a mask writes it, and gave infinity in {dtype}"
        fix = "Look for a label that points at a masked logit, and for masks that are added up or scaled."
        return finding_at(call.place, "overflow", "overflow", seen, fix)
    if new & Holds.INFINITY:
        fix = widen if dtype == "float16" else "Look for a division by zero, log(0), or values that keep growing."
        return finding_at(call.place, "overflow", "overflow", f"it turned finite values into infinity in {dtype}", fix)
    return finding_at(call.place, "saturation", "overflow", "its float16 result saturated at 65504", widen)
