"""Counting training steps, from 0."""

import inspect
import sys
from types import CodeType, FrameType
from typing import Any

from pytest_accelsmoke.precision.record.sites import frames


class StepCounter:
    """`source` is what advances it. `auto` is the optimizer, until the user first advances it by hand."""

    def __init__(self, source: str) -> None:
        self.number = 0
        # The outermost optimizer that is in its `step`; ZeRO and others wrap one in another.
        self.optimizer: Any = None
        self._source = source
        # With the loader as the source: no batch has been worked on in this step yet.
        self.awaits_work = source == "loader"
        # Batches that were fetched and not yet worked on, and the wrappers that fetched the latest.
        self._batches = 0
        self._loader_code: set[CodeType] = set()
        self._stepped_since_scaler_update = False

    def by_hand(self) -> None:
        # A first call that follows the optimizer's step marks the same boundary.
        if self._source != "auto" or self.number == 0:
            self.number += 1
        if self._source == "auto":
            self._source = "manual"

    def batch_loaded(self, caller: FrameType) -> None:
        """End the step if it has worked on a batch. Wrappers such as accelerate's fetch one batch ahead."""
        if self._source == "loader":
            self._batches += 1
            self._loader_code = {frame.f_code for frame in frames(caller) if _is_iterator(frame.f_code)}
            self._next_batch()

    def loader_ended(self) -> None:
        if self._batches:
            self._next_batch()

    def note_work(self, *, in_model: bool) -> None:
        """Take an operation that computes. What a loader's wrapper does to a batch is no work on it."""
        if not self._batches:
            return
        if in_model or not any(frame.f_code in self._loader_code for frame in frames(sys._getframe())):
            self.awaits_work = False
            self._batches -= 1

    def _next_batch(self) -> None:
        if not self.awaits_work:
            self.number += 1
            self.awaits_work = True

    def optimizer_started(self, optimizer: Any) -> None:
        if self.optimizer is None:
            self.optimizer = optimizer

    def optimizer_finished(self, optimizer: Any) -> None:
        if optimizer is self.optimizer:
            self.optimizer = None
            self._stepped_since_scaler_update = True
            self._end_of_update()

    def scaler_updated(self) -> None:
        """A step that the loss scaler skipped still counts, so that the numbers follow the user's loop."""
        if not self._stepped_since_scaler_update:
            self._end_of_update()
        self._stepped_since_scaler_update = False

    def _end_of_update(self) -> None:
        if self._source in ("auto", "optimizer"):
            self.number += 1


def _is_iterator(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name in ("__next__", "__iter__", "next")
