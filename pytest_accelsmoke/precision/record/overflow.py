"""Finds the operations that turn finite inputs into NaN or infinity, and tells them from deliberate infinities.

Only outputs are scanned. When one is not finite, the inputs say whether it is new or inherited. Each block of memory
that holds such values remembers their origin, so what follows from an origin is never blamed for it again.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pytest_accelsmoke.operations.names import PRODUCT_KINDS, family_of
from pytest_accelsmoke.precision.findings import OperationFinding, finding_at
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.extremes import Holds, contents, overflow_finding, scalar_contents, unexplained
from pytest_accelsmoke.precision.record.scaling import LossScaling
from pytest_accelsmoke.precision.record.statistics import look_ordinary
from pytest_accelsmoke.precision.record.storages import Storages, fills_storage

# A loss scaler that still overflows at the end of the run with a scale of 1 has failed. At this scale it has at once.
_HOPELESS_SCALE = 2.0**-14
_CONSUMES_MASKS = ("softmax", "log_softmax", "masked_softmax", "logsumexp", "logaddexp", "attention")
# Code that expects log(0), and a backward formula that expects 0/0, discards the result by one of these.
_DISCARDS = ("where", "masked_fill", "clamp", "clamp_min", "maximum", "nan_to_num", "exp", "to")


@dataclass(eq=False)
class Origin:
    finding: OperationFinding
    # It was reported or excused, so NaN that follows from it is no news.
    settled: bool = False
    # The loss scale that would excuse it.
    scale: float | None = None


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
        # Counts the changes to `findings`.
        self.revision = 0

    @property
    def is_done(self) -> bool:
        return len(self._confirmed) >= self._wanted

    @property
    def findings(self) -> list[OperationFinding]:
        """As they would stand if the run ended now."""
        undecided = [origin.finding for origin in (*self._in_formula, *self._possible_masks) if origin.scale is None]
        found = self._confirmed or undecided[:1]
        if found:
            return sorted(found, key=lambda finding: finding.order)[: self._wanted]
        return [finding for finding in (self._scaler_finding(), self._stray) if finding is not None]

    def before(self, call: RecordedCall) -> Holds:
        """What the inputs hold that the call is about to overwrite."""
        if call.node != self._node:
            self._node = call.node
            self._end_formula()
        if self.is_done or not call.written or call.operator.overwrites or call.operator.kind == "collective":
            return Holds.NOTHING
        unknown = [tensor for tensor in call.written if not self._storages.block(tensor).ordinary]
        return Holds.NOTHING if look_ordinary(unknown) else contents(unknown)

    def after(self, call: RecordedCall, overwritten: Holds) -> None:
        if self.is_done or call.moves_garbage or call.operator.kind == "collective":
            return
        if self._possible_masks or self._in_formula:
            self._release_absorbed(call)
        if not look_ordinary(call.outputs):
            self._examine(call, overwritten)
            return
        for tensor in call.outputs:
            if fills_storage(tensor):
                block = self._storages.block(tensor)
                block.ordinary, block.origin = True, None

    def end_step(self) -> None:
        self._end_formula()
        for origin in self._possible_masks[:1]:
            self._confirm(origin)
        self._release(self._possible_masks)

    def _end_formula(self) -> None:
        for origin in self._in_formula:
            self._decide(origin)

    def _release_absorbed(self, call: RecordedCall) -> None:
        family = call.operator.family
        absorbed = [
            origin
            for origin in self._origins(call.inputs)
            if family in _CONSUMES_MASKS
            or (family in _DISCARDS and (origin in self._in_formula or _is_logarithm(origin)))
        ]
        if absorbed and look_ordinary(call.outputs):
            self._release(absorbed)

    def _examine(self, call: RecordedCall, overwritten: Holds) -> None:
        produced = contents(call.outputs, limits_in=(torch.float16,)) & ~Holds.LOWEST
        if not produced:
            return
        written = set(map(id, call.written))
        given = overwritten | contents(tensor for tensor in call.inputs if id(tensor) not in written)
        for scalar in call.scalars():
            given |= scalar_contents(scalar)
        origins = self._origins(call.inputs)
        new = unexplained(call, produced, given)
        origin = next((origin for origin in origins if origin.settled), origins[0] if origins else None)
        inherited = bool(given & (Holds.NON_FINITE | Holds.LIMIT))
        if (origin and (origin.settled or origin in self._in_formula) and inherited) or (
            inherited and self._handles_skipped_gradients(call)
        ):
            pass
        elif origin in self._possible_masks and produced & ~Holds.MASK:
            self._confirm(origin)
        elif new:
            origin = self._new_origin(call, new, given)
        elif Holds.NAN in produced:
            origin = self._stray_nan(call, origin)
        for tensor in call.outputs:
            self._storages.block(tensor).origin = origin

    def _handles_skipped_gradients(self, call: RecordedCall) -> bool:
        """Clipping or logging them. They may have come from another rank, and so have no origin here."""
        if not self._scaling.in_use:
            return False
        is_model = call.place.site.module or any(tensor.requires_grad for tensor in call.inputs)
        return self._scaling.excuses(call) or not is_model

    def _new_origin(self, call: RecordedCall, new: Holds, given: Holds) -> Origin:
        origin = Origin(overflow_finding(call, new, given))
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
        self.revision += 1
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
            if not self._narrowed:
                self._confirm(origin)
            elif self._stray is None:
                self._stray = replace(origin.finding, severity="warn")
                self.revision += 1
        return origin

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

    def _origins(self, tensors: Iterable[Tensor]) -> list[Origin]:
        origins = (self._storages.block(tensor).origin for tensor in tensors)
        return [origin for origin in origins if origin is not None]

    def _confirm(self, origin: Origin) -> None:
        origin.settled = True
        self._confirmed.append(origin.finding)
        self._release([origin])

    def _release(self, origins: list[Origin]) -> None:
        self._possible_masks = [origin for origin in self._possible_masks if origin not in origins]
        self._in_formula = [origin for origin in self._in_formula if origin not in origins]
        self.revision += 1


def _is_logarithm(origin: Origin) -> bool:
    return family_of(origin.finding.op or "").startswith("log")
