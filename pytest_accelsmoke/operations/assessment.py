"""The reference as a judge of hardware: which operations it takes, and how much more lenient it is than `precision`."""

import math
import re
import time
from collections.abc import Iterable

import torch
from torch import Tensor

from pytest_accelsmoke.analysis.trace import Entry, Kernels, Scrutiny
from pytest_accelsmoke.operations.calls import Call
from pytest_accelsmoke.operations.names import PRODUCT_KINDS
from pytest_accelsmoke.operations.reference import Deviation, Reference, has_one_answer
from pytest_accelsmoke.operations.replay import CannotReplay, Replay
from pytest_accelsmoke.operations.tensors import is_inexact, past_other_modes

# A healthy kernel may come near a tolerance of `tolerances.py`. A node is condemned only this far beyond it.
MARGIN = 4.0
# A call with more elements than this is compared only if it is the first of its operator and dtypes.
_SMALL = 1 << 17
_LARGEST_INPUTS, _LARGEST_OUTPUTS = 1 << 25, 1 << 23
# After this much time in all, only small calls are compared.
_SECONDS = 20.0
# Squares of values outside this range leave that of float32, which kernels compute in.
_ORDINARY = (1e-18, 1e18)
_MASKED = -1e30
_EXACT = re.compile(r"to|copy|clone|int_mm")
# A small error of the inputs' own dtype may rightly move these by a whole step.
_STEPS = re.compile(r"round|floor(_divide)?|ceil|trunc|frac|remainder|fmod|sign|histc|nan_to_num|nextafter|arange")


class Assessor:
    """Chooses the calls of one pass that are compared with float64."""

    def __init__(self, device: torch.device, kernels: Kernels, scrutiny: Scrutiny) -> None:
        self.is_sampled = False
        self._device, self._kernels, self._share = device, kernels, scrutiny.reference_share
        self._takes_all = scrutiny.is_second_look
        self._large_seen: set[object] = set()
        self._seconds = 0.0

    def prepare(self, call: Call, position: int, bits_count: bool) -> Replay | None:
        """Copy the inputs of a call that is to be compared. One whose bits do not count has no other judge."""
        is_mine = not bits_count or (self._share is not None and position % self._share[1] == self._share[0])
        if (bits_count and self._share is None) or call.operator.family == "item" or not has_one_answer(call):
            return None
        elements = sum(tensor.numel() for tensor in call.inputs)
        if elements > _SMALL:
            like = call.operator.name, *(tensor.dtype for tensor in call.inputs)
            is_known = bits_count and like in self._large_seen and not self._takes_all
            self._large_seen.add(like)
            if is_known or elements > _LARGEST_INPUTS or self._seconds > _SECONDS:
                self.is_sampled = True
                return None
        try:
            return Replay(call) if is_mine else None
        except CannotReplay:
            return None

    def assess(self, call: Call, replay: Replay | None, *, trusted: bool) -> "Assessment | None":
        if replay is None:
            return None
        if sum(tensor.numel() for tensor in call.outputs) > _LARGEST_OUTPUTS:
            self.is_sampled = True
            return None
        accuracy = self._kernels.accuracy
        # A variable or a library's default may round a product to TF32 where torch's flags do not say so.
        if accuracy == "float32" and self._device.type != "cpu" and call.operator.kind in PRODUCT_KINDS:
            accuracy = "float16"
        began = time.thread_time()
        try:
            return Assessment(call, replay, Reference(call, replay, margin=MARGIN, accuracy=accuracy), trusted)
        except CannotReplay:
            return None
        finally:
            self._seconds += time.thread_time() - began


class Assessment:
    """The worst error among the results of one call and of its repeats."""

    def __init__(self, call: Call, replay: Replay, reference: Reference, trusted: bool) -> None:
        self._call, self._replay, self._reference, self._trusted = call, replay, reference, trusted
        self._worst: Deviation | None = None
        self.add(call.outputs)

    def add(self, outputs: list[Tensor]) -> None:
        # Vendors differ in what layer norm saves beside its result.
        saves_its_own = self._call.operator.kind == "normalization" and self._call.device[:3] not in ("cpu", "cud")
        only_first = saves_its_own and not self._call.operator.family.endswith("_backward")
        with past_other_modes():
            for deviation in self._reference.deviations(outputs):
                is_worse = self._worst is None or deviation.ratio > self._worst.ratio
                if is_worse and not (only_first and deviation.output):
                    self._worst = deviation

    def add_extremes(self, repeats: Iterable[list[Tensor]]) -> None:
        """Compare the least and the greatest value that each element took, which needs no wait for each repeat."""
        lows: list[Tensor] = []
        highs: list[Tensor] = []
        for outputs in repeats:
            with past_other_modes():
                lows = list(map(torch.minimum, lows or outputs, outputs))
                highs = list(map(torch.maximum, highs or outputs, outputs))
        if lows:
            self.add(lows)
            self.add(highs)

    def restart(self) -> None:
        """Replace the call's results with the reference's, so that what follows has equal inputs on every device."""
        with past_other_modes():
            for output, exact in zip(self._call.outputs, self._reference.outputs, strict=True):
                is_expanded = any(stride == 0 for stride in output.stride())
                if is_inexact(output) and output.shape == exact.shape and not is_expanded:
                    output.copy_(exact.to(output.dtype))

    def entered_in(self, entry: Entry) -> Entry:
        worst, call = self._worst, self._call
        if worst is None:
            return entry
        if worst.ratio <= 1:
            return entry._replace(error=worst.ratio, tolerance=worst.tolerance)
        with past_other_modes():
            is_ordinary = all(map(_is_ordinary, self._replay.inputs)) and not self._nearly_overflows(worst.output)
        is_smooth = not (_STEPS.fullmatch(call.operator.family) or call.arguments.get("rounding_mode"))
        is_integer = not any(map(is_inexact, (*call.inputs, *call.outputs)))
        dtypes = {tensor.dtype for tensor in (*call.inputs, *call.outputs) if call.operator.family != "int_mm"}
        return entry._replace(
            error=worst.ratio,
            tolerance=worst.tolerance,
            mismatch=str(worst),
            trusts_reference=self._trusted and is_ordinary and (is_smooth or is_integer),
            is_exact=len(dtypes) <= 1 and bool(_EXACT.fullmatch(call.operator.family)),
        )

    def _nearly_overflows(self, at: int) -> bool:
        """Then what overflows depends on the order of the sums, and some chips stop at the largest value instead."""
        output, exact = self._call.outputs[at], self._reference.outputs[at]
        return is_inexact(output) and not float(exact.abs().max()) < torch.finfo(output.dtype).max / 4


def _is_ordinary(values: Tensor) -> bool:
    """Whether its largest value, masks aside, is a number whose square float32 can hold."""
    if not values.dtype.is_floating_point or values.numel() == 0:
        return True
    largest = float(values.masked_fill(values < _MASKED, 0).abs().max())
    return math.isfinite(largest) and (largest == 0 or _ORDINARY[0] < largest < _ORDINARY[1])
