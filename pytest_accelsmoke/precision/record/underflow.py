"""Finds gradients that float16 flushes to zero.

Some small elements are flushed in any float16 run. An operation counts when the flushed elements held a large share of
its true result, which is worked out on the host.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pytest_accelsmoke.operations.replay import CannotReplay, Replay
from pytest_accelsmoke.operations.tensors import on_host
from pytest_accelsmoke.precision.findings import OperationFinding, finding_at
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.scaling import LossScaling
from pytest_accelsmoke.precision.record.statistics import FLUSHED_SHARE, look_ordinary

# These only select or place their inputs' elements, so their zeros are meant.
_EXACT_KINDS = ("creation", "copy", "indexing", "random", "collective")
_EXACT_FAMILIES = ("threshold_backward", "max_pool2d_backward", "max_pool3d_backward")
_CASTS = ("to", "copy")


class UnderflowWatch:
    """Names one operation: the first that flushed, or the first of a step that left most parameters no gradient."""

    def __init__(self, scaling: LossScaling) -> None:
        self._scaling = scaling
        self._looks: Counter[object] = Counter()
        self._in_step: OperationFinding | None = None
        self.finding: OperationFinding | None = None

    def examine(self, call: RecordedCall) -> None:
        """Take a backward operation whose results are finite, and small enough that much may have been flushed."""
        operator = call.operator
        if self._in_step or (self.finding and self.finding.severity == "fail") or call.is_random:
            return
        # An operation in place has lost its input by now.
        is_exact = operator.kind in _EXACT_KINDS or operator.family in _EXACT_FAMILIES or call.written
        if (is_exact and operator.family not in _CASTS) or not self._is_due(call):
            return
        try:
            truths = Replay(call).run()
        except CannotReplay:
            return
        pairs = zip(call.outputs, truths, strict=False)
        share = max((_flushed_share(output, truth) for output, truth in pairs), default=0.0)
        if share >= FLUSHED_SHARE:
            self._in_step = self._finding(call, share)
            self.finding = self.finding or self._in_step

    def before_update(self, optimizer: Any) -> None:
        """Make the step's finding a failure if the optimizer is left with next to nothing."""
        if self._in_step is None:
            return
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        with torch._C._DisableTorchDispatch():
            zero = sum(values is not None and not values.any() for values in map(on_host, gradients))
        if 2 * zero > len(gradients):
            message = f"{self._in_step.message}, and {zero} of {len(gradients)} parameters got a gradient of all zeros"
            self.finding = replace(self._in_step, severity="fail", message=message)

    def end_step(self) -> None:
        self._in_step = None

    def _is_due(self, call: RecordedCall) -> bool:
        """Repeating is slow, so a line is looked at the 1st, 2nd, 4th, 8th... time that it gives such a result."""
        if look_ordinary(call.outputs, gradients=True):
            return False
        key = call.operator.name, call.place.site, call.outputs[0].shape
        self._looks[key] += 1
        return self._looks[key].bit_count() == 1

    def _finding(self, call: RecordedCall, share: float) -> OperationFinding:
        seen = f"float16 flushed {share:.0%} of its gradient to zero"
        fix = "Scale the loss with torch.amp.GradScaler, or train in bfloat16."
        if self._scaling.scale is not None:
            seen += f" at a loss scale of {self._scaling.scale:g}"
            fix = "Raise the loss scale, or compute this line in float32 or bfloat16."
        return finding_at(call.place, "underflow", "gradient underflow", seen, fix, severity="warn")


def _flushed_share(output: Tensor, truth: Tensor) -> float:
    """Return the share of the true result's absolute sum that lies in elements which came out as zero."""
    values = on_host(output) if output.dtype is torch.float16 else None
    if values is None or values.shape != truth.shape:
        return 0.0
    sizes = truth.abs()
    total = float(sizes.sum())
    return float(sizes[(values == 0) & (truth.half() == 0)].sum()) / total if total else 0.0
