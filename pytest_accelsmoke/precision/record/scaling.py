"""Follows a loss scaler such as `GradScaler`, which overflows the backward pass on purpose and skips those steps."""

import sys

from torch import Tensor

from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.sites import called_by_scaler

UPDATE = "amp_update_scale"
WATCHED = ("mul", UPDATE)


class LossScaling:
    def __init__(self) -> None:
        self.in_use = False
        # The factor on the loss whose backward pass is due or running.
        self.scale: float | None = None
        # How many losses have been scaled.
        self.losses = 0

    def notice(self, call: RecordedCall) -> None:
        family = call.operator.family
        if family == UPDATE:
            self.scale = None
        elif family == "mul" and not call.written and called_by_scaler(sys._getframe()):
            factor = call.arguments["other"]
            if not isinstance(factor, Tensor) or factor.numel() == 1:
                self.in_use, self.scale = True, float(factor)
                self.losses += 1

    def excuses(self, call: RecordedCall) -> bool:
        if self.scale is None:
            return False
        return call.place.phase == "backward" or called_by_scaler(sys._getframe())
