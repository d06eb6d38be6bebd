"""Runs one call again and again from the same inputs, on the device."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pytest_accelsmoke.operations.calls import Call
from pytest_accelsmoke.operations.tensors import past_other_modes


class Repetition:
    """Keeps what a call is about to overwrite, and its generator's state. Make it before the call.

    Each repeat uses the very same tensors. A copy could differ in strides or alignment, and so get another kernel.
    """

    def __init__(self, call: Call, execute: Callable[[], Any], device: torch.device) -> None:
        self._execute = execute
        self._saved = [(tensor, tensor.clone()) for tensor in call.written]
        self._generator = _Generator(call.arguments.get("generator"), device) if call.is_random else None
        self.random_state = None if self._generator is None else self._generator.get_state()

    def results(self, times: int) -> Iterator[Any]:
        """Yield what the call returns each time. The last leaves things as the first call did."""
        # An `out` argument that the call resized held nothing.
        saved = [(tensor, before) for tensor, before in self._saved if tensor.shape == before.shape]
        for _ in range(times):
            if saved:
                with past_other_modes():
                    for tensor, before in saved:
                        tensor.copy_(before)
            if self._generator is not None and self.random_state is not None:
                self._generator.set_state(self.random_state)
            yield self._execute()


class _Generator:
    """The generator that a call was given, or else its device's own."""

    def __init__(self, given: torch.Generator | None, device: torch.device) -> None:
        self._given = torch.default_generator if given is None and device.type == "cpu" else given
        self._device = device

    def get_state(self) -> Tensor:
        if self._given is not None:
            return self._given.get_state()
        state: Tensor = getattr(torch, self._device.type).get_rng_state(self._device)
        return state

    def set_state(self, state: Tensor) -> None:
        with past_other_modes():
            if self._given is not None:
                self._given.set_state(state)
            else:
                getattr(torch, self._device.type).set_rng_state(state, self._device)
