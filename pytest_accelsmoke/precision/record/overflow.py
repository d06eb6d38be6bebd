"""Finds the operations that turn finite inputs into NaN or infinity, and tells them from deliberate infinities.

Only outputs are scanned. When one is not finite, the inputs say whether it is new or inherited. Each block of memory
that holds such values remembers their origin, so what follows from an origin is never blamed for it again.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import torch
from torch import Tensor

from pytest_accelsmoke.operations.names import PRODUCT_KINDS, family_of
from pytest_accelsmoke.precision.findings import OperationFinding, finding_at
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.extremes import Holds, contents, overflow_finding, scalar_contents, unexplained
from pytest_accelsmoke.precision.record.infinities import (
    MASK_CONSUMERS,
    GivenInfinity,
    given_infinity,
    loss_read_by,
    multiplied_inputs,
)
from pytest_accelsmoke.precision.record.scaling import LossScaling
from pytest_accelsmoke.precision.record.statistics import look_ordinary
from pytest_accelsmoke.precision.record.storages import Storages
from pytest_accelsmoke.precision.record.underflow import UnderflowWatch

# A loss scaler that still overflows at the end of the run with a scale of 1 has failed. At this scale it has at once.
_HOPELESS_SCALE = 2.0**-14
# Code that expects log(0), and a backward formula that expects 0/0, discards the result by one of these.
_DISCARDS = ("where", "masked_fill", "clamp", "clamp_min", "maximum", "nan_to_num", "exp", "to")


@dataclass(eq=False)
class Origin:
    finding: OperationFinding
    # It was reported or excused, so NaN that follows from it is no news.
    settled: bool = False
    # The loss scale that would excuse it.
    scale: float | None = None


@dataclass(frozen=True)
class Given:
    """An infinity that no operation made. It is harmless until a layer computes on it or it reaches the loss."""

    infinity: GivenInfinity
    # It has been through a log-softmax, a loss or a residual, so a sum of it is a loss.
    is_score: bool = False


class OverflowWatch:
    def __init__(self, wanted: int, storages: Storages, scaling: LossScaling, *, narrowed: bool) -> None:
        self._wanted = wanted
        self._storages = storages
        self._scaling = scaling
        self._narrowed = narrowed
        self._confirmed: list[OperationFinding] = []
        # Minus infinities that are a mask if a softmax takes them in this step, and an overflow if none does.
        self._possible_masks: list[Origin] = []
        # Those of the autograd node that is running. Many formulas divide by zero and then mask the result.
        self._in_formula: list[Origin] = []
        self._node: int | None = None
        # The first overflow under the latest loss scale that gave one.
        self._skipped: tuple[OperationFinding, int, float] | None = None
        self._stray: OperationFinding | None = None
        # The latest given infinity that counted. Its other readers are no news.
        self._reported: tuple[GivenInfinity, Origin] | None = None
        self._changes = 0
        self.underflow = UnderflowWatch(scaling)

    @property
    def revision(self) -> object:
        """Changes when `findings` does."""
        return self._changes, self.underflow.finding

    @property
    def is_undecided(self) -> bool:
        """Whether the next operations decide if an infinity or NaN counts."""
        return bool(self._possible_masks or self._in_formula)

    @property
    def is_done(self) -> bool:
        return len(self._confirmed) >= self._wanted

    @property
    def findings(self) -> list[OperationFinding]:
        """As they would stand if the run ended now."""
        undecided = [origin.finding for origin in (*self._in_formula, *self._possible_masks) if origin.scale is None]
        found = self._confirmed or undecided[:1]
        first = sorted(found, key=lambda finding: finding.order)[: self._wanted]
        return [
            finding
            for finding in (*(first or (self._scaler_finding(), self._stray)), self.underflow.finding)
            if finding
        ]

    def before(self, call: RecordedCall) -> Holds:
        """What the inputs hold that the call is about to overwrite."""
        if call.node != self._node:
            self._node = call.node
            self._end_formula()
        if self.is_done or not call.written or call.operator.overwrites or call.operator.kind == "collective":
            return Holds.NOTHING
        unknown = [tensor for tensor in call.written if not self._storages.is_ordinary(tensor)]
        return Holds.NOTHING if look_ordinary(unknown) else contents(unknown)

    def after(self, call: RecordedCall, overwritten: Holds) -> None:
        if self.is_done or call.moves_garbage or call.operator.kind == "collective":
            return
        if self.is_undecided:
            self._release_absorbed(call)
        is_backward = call.place.phase == "backward"
        if not is_backward and (loss := loss_read_by(call)) is not None and not look_ordinary([loss]):
            self._examine_loss(call, loss)
        if not look_ordinary(call.outputs, gradients=is_backward):
            produced = contents(call.outputs, limits_in=(torch.float16,)) & ~Holds.LOWEST
            if produced:
                self._examine(call, produced, overwritten)
                return
            if is_backward:
                self.underflow.examine(call)
        for tensor in call.outputs:
            self._storages.mark_ordinary(tensor)

    def end_step(self) -> None:
        self._end_formula()
        for origin in self._possible_masks[:1]:
            self._confirm(origin)
        self._release(self._possible_masks)
        self.underflow.end_step()

    def _end_formula(self) -> None:
        for origin in self._in_formula:
            self._decide(origin)

    def _release_absorbed(self, call: RecordedCall) -> None:
        family = call.operator.family
        origins = [origin for origin in self._origins(call.inputs) if isinstance(origin, Origin)]
        absorbed = [
            origin
            for origin in origins
            if family in MASK_CONSUMERS
            or (family in _DISCARDS and (origin in self._in_formula or _is_logarithm(origin)))
        ]
        if absorbed and look_ordinary(call.outputs):
            self._release(absorbed)
        elif family == "log_softmax":
            # It keeps the mask's minus infinity, which counts again if it reaches the loss.
            self._release(list(filter(_is_logarithm, absorbed)))

    def _examine(self, call: RecordedCall, produced: Holds, overwritten: Holds) -> None:
        """Decide where the extreme values of the outputs come from, and whether they count."""
        written = set(map(id, call.written))
        held = [(tensor, overwritten if id(tensor) in written else contents([tensor])) for tensor in call.inputs]
        in_tensors = given = reduce(or_, (holds for _, holds in held), overwritten)
        for scalar in call.scalars():
            given |= scalar_contents(scalar)
        origins = self._origins(tensor for tensor, holds in held if holds)
        origin = min(origins, key=_precedence, default=None)
        new = unexplained(call, produced, given)
        inherited = bool(given & (Holds.NON_FINITE | Holds.LIMIT))
        is_no_news = isinstance(origin, Origin) and (origin.settled or origin in self._in_formula)
        if inherited and (is_no_news or self._handles_skipped_gradients(call)):
            pass
        elif isinstance(origin, Origin) and origin in self._possible_masks and produced & ~Holds.MASK:
            self._confirm(origin)
        elif Holds.NAN in produced and not new:
            origin = self._stray_nan(call, origin if isinstance(origin, Origin) else None)
        elif isinstance(origin, Origin) and not new:
            if _is_loss(call, produced, is_score=True):
                self._confirm(origin)
        elif in_tensors & Holds.INFINITY or (produced & Holds.INFINITY and not new):
            origin = self._follow_given(call, origin, produced, new, in_tensors, given)
        elif new:
            origin = self._new_origin(call, overflow_finding(call, new, given), new)
        for tensor in call.outputs:
            self._storages.block(tensor).origin = origin

    def _follow_given(
        self,
        call: RecordedCall,
        origin: Origin | Given | None,
        produced: Holds,
        new: Holds,
        in_tensors: Holds,
        given: Holds,
    ) -> Origin | Given:
        """Take a call that was given an infinity, and return the origin of its outputs."""
        if isinstance(origin, Origin):
            return self._new_origin(call, overflow_finding(call, new, given), new)
        origin = origin or Given(given_infinity(call, in_tensors))
        infinity = origin.infinity
        if contents(multiplied_inputs(call)) & Holds.INFINITY:
            return self._given_counts(call, infinity, infinity.in_layer(call))
        if Holds.NAN in new:
            return self._given_counts(call, infinity, infinity.as_nan(call, given))
        if new:
            return self._new_origin(call, overflow_finding(call, new, given), new)
        if _is_loss(call, produced, is_score=origin.is_score):
            return self._given_counts(call, infinity, infinity.in_loss(call))
        is_score = call.operator.family == "log_softmax" or call.operator.kind == "loss" or _is_residual(call)
        return replace(origin, is_score=True) if is_score else origin

    def _given_counts(self, call: RecordedCall, infinity: GivenInfinity, finding: OperationFinding) -> Origin:
        if self._narrowed and not infinity.is_written and finding.code == "inf-input":
            self._note_stray(finding)
            return Origin(finding, settled=True)
        if self._reported is None or self._reported[0] != infinity or not self._reported[1].settled:
            self._reported = infinity, self._new_origin(call, finding, Holds.NON_FINITE)
        return self._reported[1]

    def _examine_loss(self, call: RecordedCall, loss: Tensor) -> None:
        """Take a loss that no loss function made, when it is read or its backward pass starts."""
        holds = contents([loss])
        block = self._storages.block(loss)
        # The logarithm of a probability may well be read while it is minus infinity, and NaN may mark missing data.
        if not holds & (Holds.PLUS_INFINITY if call.operator.family == "item" else Holds.INFINITY):
            return
        if not isinstance(block.origin, Origin):
            infinity = block.origin.infinity if block.origin else GivenInfinity(call.place, is_written=False)
            if block.origin is None and self._scaling.scale is not None:
                return  # The loss scale may have made it, outside the scope.
            block.origin = Origin(infinity.in_loss(call))
        if not block.origin.settled:
            self._confirm(block.origin)

    def _handles_skipped_gradients(self, call: RecordedCall) -> bool:
        """Clipping or logging them. They may have come from another rank, and so have no origin here."""
        if not self._scaling.in_use:
            return False
        is_model = call.place.site.module or any(tensor.requires_grad for tensor in call.inputs)
        return self._scaling.excuses(call) or not is_model

    def _new_origin(self, call: RecordedCall, finding: OperationFinding, new: Holds) -> Origin:
        origin = Origin(finding)
        scale = self._scaling.scale
        # A scaler looks for infinities, so it does not skip a step that saturated.
        if scale is not None and scale > _HOPELESS_SCALE and new & Holds.NON_FINITE and self._scaling.excuses(call):
            origin.scale = scale
        if call.place.phase == "backward":
            self._in_formula.append(origin)
        elif call.place.phase == "forward" and not new & ~Holds.MASK and origin.scale is None:
            self._possible_masks.append(origin)
        else:
            self._decide(origin)
        self._changes += 1
        return origin

    def _decide(self, origin: Origin) -> None:
        if origin.scale is None:
            self._confirm(origin)
            return
        origin.settled = True
        self._release([origin])
        if self._skipped is None or self._skipped[1] != self._scaling.losses:
            self._skipped = origin.finding, self._scaling.losses, origin.scale

    def _stray_nan(self, call: RecordedCall, origin: Origin | None) -> Origin:
        """NaN that no operation made. It may mark missing data, so it counts only once the model computes on it."""
        if origin is None or origin.finding.code != "nan-input":
            seen = "it was given NaN that no watched operation had made"
            fix = "Check the data, the loaded weights and uninitialised tensors, or watch more operations and ranks."
            origin = Origin(finding_at(call.place, "nan-input", "NaN from outside", seen, fix, blame="data"))
        kind = call.operator.kind
        if kind in (*PRODUCT_KINDS, "normalization", "loss") or (call.place.phase, kind) == ("backward", "elementwise"):
            if self._narrowed:
                self._note_stray(origin.finding)
            else:
                self._confirm(origin)
        return origin

    def _note_stray(self, finding: OperationFinding) -> None:
        """Only warn, since an operation outside the scope may have made the value."""
        if self._stray is None:
            self._stray = replace(finding, severity="warn")
            self._changes += 1

    def _scaler_finding(self) -> OperationFinding | None:
        if self._skipped is None or self._skipped[1] != self._scaling.losses:
            return None
        finding, _, scale = self._skipped
        if scale <= 1:
            return replace(finding, message=f"{finding.message}, even with the loss scale down to {scale:g}")
        return replace(
            finding,
            code="scaler-skipped",
            severity="note",
            message=f"the loss scaler skipped the last step: scale {scale:g} was too large for {finding.op}",
            fix="None is needed unless the scale keeps falling. Run more steps to see.",
            action="none",
        )

    def _origins(self, tensors: Iterable[Tensor]) -> list[Origin | Given]:
        origins = (self._storages.block(tensor).origin for tensor in tensors)
        return [origin for origin in origins if origin is not None]

    def _confirm(self, origin: Origin) -> None:
        origin.settled = True
        self._confirmed.append(origin.finding)
        self._release([origin])

    def _release(self, origins: list[Origin]) -> None:
        self._possible_masks = [origin for origin in self._possible_masks if origin not in origins]
        self._in_formula = [origin for origin in self._in_formula if origin not in origins]
        self._changes += 1


def _is_logarithm(origin: Origin) -> bool:
    return family_of(origin.finding.op or "").startswith("log")


def _is_residual(call: RecordedCall) -> bool:
    """Whether the call took the difference of a finite tensor and its match, as a loss written by hand does."""
    if call.operator.family != "sub" or len(call.inputs) != 2 or call.written:
        return False
    first, second = call.inputs
    return first.shape == second.shape and first.dim() > 0 and (look_ordinary([first]) or look_ordinary([second]))


def _precedence(origin: Origin | Given) -> int:
    """Rank the origins of a call's inputs: what was reported, what an operation made, the data, and last a mask."""
    if isinstance(origin, Origin):
        return 0 if origin.settled else 1
    return 3 if origin.infinity.is_written else 2


def _is_loss(call: RecordedCall, produced: Holds, *, is_score: bool) -> bool:
    """Whether the call gave an infinite loss: one number, from a loss function or from scores."""
    if call.place.phase != "forward" or call.outputs[0].dim():
        return False
    return (
        bool(produced & Holds.INFINITY)
        if call.operator.kind == "loss"
        else is_score and Holds.PLUS_INFINITY in produced
    )
