"""Infinities that no operation made: those that came in with the data, and those that the code wrote as a mask."""

import sys
from typing import NamedTuple

from torch import Tensor

from pytest_accelsmoke.operations.names import PRODUCT_KINDS
from pytest_accelsmoke.operations.tensors import tensors_in
from pytest_accelsmoke.precision.findings import OperationFinding, Place, finding_at
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.extremes import NAN_FIX, Holds

MASK_CONSUMERS = ("softmax", "log_softmax", "masked_softmax", "logsumexp", "logaddexp", "attention")
# A layer adds these to its result, so they may be masks.
_ADDED_ARGUMENTS = ("attn_mask", "attn_bias", "mask", "bias")
_ADDS_TO_FIRST = ("addmm", "baddbmm", "addbmm", "addmv")
_DATA_FIX = "Check the data and the loaded weights, or watch more operations and ranks."
_MASK_FIX = "Apply the mask just before the softmax, or fill with a finite value."


class GivenInfinity(NamedTuple):
    # Where the code wrote it, or where it was first seen.
    place: Place
    is_written: bool

    def __str__(self) -> str:
        where = f"{self.place.op} at {self.place.site.source}" if self.place.site.source else self.place.op
        if self.is_written:
            return f"no operation overflowed: the infinity was written by {where}, as a mask or a fill value"
        return f"no watched operation made the infinity: it came in with the data or the weights, first seen by {where}"

    def in_layer(self, call: RecordedCall) -> OperationFinding:
        """Return the finding for a call that computed on this infinity."""
        cause = "infinity from a mask" if self.is_written else "infinity from outside"
        fix = _MASK_FIX if self.is_written else _DATA_FIX
        return finding_at(call.place, "inf-input", cause, f"it was given infinity, and {self}", fix, blame="data")

    def as_nan(self, call: RecordedCall, given: Holds) -> OperationFinding:
        """Return the finding for a call that turned this infinity into NaN."""
        is_mask = Holds.PLUS_INFINITY not in given and (self.is_written or call.operator.family in MASK_CONSUMERS)
        if not (is_mask or self.is_written):
            return self.in_layer(call)
        seen = f"it turned infinite inputs into NaN, and {self}"
        return finding_at(call.place, "nan", "NaN", seen, NAN_FIX, blame="unknown" if is_mask else "data")

    def in_loss(self, call: RecordedCall) -> OperationFinding:
        if self.is_written:
            fix = "Look for a label that points at a masked logit, and for label smoothing over masked logits."
        else:
            fix = _DATA_FIX
        return finding_at(call.place, "infinite-loss", "infinite loss", str(self), fix, blame="data")


def given_infinity(call: RecordedCall, in_tensors: Holds) -> GivenInfinity:
    """Describe an infinity of unknown origin that a call passed on. `in_tensors` is what its input tensors held."""
    if call.operator.family == "tensor":
        return GivenInfinity(call.place, call.outputs[0].dim() == 0)  # `torch.tensor(-inf)`, or an array.
    return GivenInfinity(call.place, not in_tensors & Holds.INFINITY)


def multiplied_inputs(call: RecordedCall) -> list[Tensor]:
    """Return the inputs of a layer in which an infinity cannot be a mask."""
    if call.operator.kind not in (*PRODUCT_KINDS, "normalization"):
        return []
    added = ("self",) if call.operator.family in _ADDS_TO_FIRST and "self" in call.arguments else _ADDED_ARGUMENTS
    return tensors_in(call.arguments.get(name) for name in call.operator.read if name not in added)


def loss_read_by(call: RecordedCall) -> Tensor | None:
    """Return the loss, if this call starts its backward pass or reads its value."""
    if call.operator.family == "item":
        return call.inputs[0] if call.inputs[0].requires_grad else None
    if call.operator.family != "ones_like":
        return None
    caller = sys._getframe().f_back
    while caller is not None and not caller.f_globals.get("__name__", "").startswith("torch.autograd"):
        caller = caller.f_back
    return call.arguments["self"] if caller is not None and caller.f_code.co_name == "_make_grads" else None
