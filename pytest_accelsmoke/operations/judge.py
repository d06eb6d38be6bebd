"""The dispatch mode that prepares each operation of one device for the three judges.

It takes the digests that siblings vote with, repeats the operation, and compares it with float64. It decides nothing:
`analysis/votes.py` does, from the traces of all devices.
"""

from collections.abc import Callable
from ctypes import string_at
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_accelsmoke.analysis.trace import Entry, Kernels, Scrutiny, Trace
from pytest_accelsmoke.operations.assessment import Assessment, Assessor
from pytest_accelsmoke.operations.calls import Call, Operator
from pytest_accelsmoke.operations.determinism import group_of
from pytest_accelsmoke.operations.digests import Digests, bytes_of, is_raw
from pytest_accelsmoke.operations.dispatch import OperationMode
from pytest_accelsmoke.operations.identity import deciding_results, layout_digest
from pytest_accelsmoke.operations.lacking import is_lack, run_on_host
from pytest_accelsmoke.operations.repeats import Repetition
from pytest_accelsmoke.operations.tensors import dtype_name, is_dense, past_other_modes, tensors_in
from pytest_accelsmoke.text import one_line

# The repeats of one call read at most this many elements in all, and one is always made.
_REPEATED_ELEMENTS, _REPEATED_ELEMENTS_ON_HOST = 1 << 29, 1 << 24
# What a call overwrites must be copied first.
_MOST_ELEMENTS_SAVED = 1 << 27
_CHEAP_KINDS = ("matmul", "elementwise", "activation", "copy", "creation")


class Repeats(NamedTuple):
    """How often a call is run again: the first of its operator, the first in another dtype, and any other."""

    operator: int
    dtype: int
    other: int
    # `operator` holds only for products and elementwise operations that change nothing in place.
    cheap_only: bool = False


@dataclass(slots=True)
class _Noted:
    """An entry whose digests are still only places in `Digests`."""

    entry: Entry
    layout: int = 0
    inputs: list[int] | None = None
    outputs: list[int] = field(default_factory=list)
    repeats: list[list[int]] = field(default_factory=list)


class Judge(OperationMode):
    """`before_each` is called for every operation, and returns whether to judge it. `part` goes into the entries."""

    def __init__(
        self,
        device: torch.device,
        kernels: Kernels,
        scrutiny: Scrutiny,
        repeats: Repeats,
        before_each: Callable[[], bool] = lambda: True,
        *,
        stands_in: bool = True,
    ) -> None:
        super().__init__()
        self.part = ""
        self.lacking: dict[str, str] = {}
        self._device = torch.device("cpu") if device.type == "cpu" else device
        self._deterministic, self._repeats, self._before_each = kernels.deterministic, repeats, before_each
        # The host stands in for an operation that the device lacks.
        self._stands_in = stands_in
        self._digests = Digests(kernels.digests_on_device, on_device=not scrutiny.is_second_look)
        self._assessor = Assessor(device, kernels, scrutiny)
        self._noted: list[_Noted] = []
        self._seen: set[object] = set()

    def trace(self) -> Trace:
        """Return what was seen. The device must have finished its work."""
        with past_other_modes():
            values = self._digests.read()

        def joined(places: list[int], start: int = 0) -> int:
            return hash((start, *(values[place] for place in places)))  # That of integers is the same in any process.

        def finished(noted: _Noted) -> Entry:
            if noted.inputs is None:
                return noted.entry
            outputs = joined(noted.outputs)
            odd = noted.entry.odd_repeats + sum(joined(places) != outputs for places in noted.repeats)
            return noted.entry._replace(inputs=joined(noted.inputs, noted.layout), outputs=outputs, odd_repeats=odd)

        entries = [finished(noted) for noted in self._noted]
        return Trace(entries, self.lacking, self._assessor.is_sampled, self._digests.on_device)

    def on_operation(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], execute: Callable[[], Any]
    ) -> Any:
        if operator.is_view or operator.allocates or operator.kind == "collective" or operator.family == "tensor":
            return execute()
        call = Call(operator, args, kwargs)
        if not self._runs_here(call) or not self._before_each():
            return execute()
        try:
            return self._judged(call, execute)
        except RuntimeError as error:
            if not (self._stands_in and is_lack(error) and call.result is None and self._device.type != "cpu"):
                raise
            self.lacking.setdefault(operator.name, one_line(str(error), 100))
            with past_other_modes():
                return run_on_host(call, args, kwargs, self._device)

    def _runs_here(self, call: Call) -> bool:
        """Whether its results land on this device. A copy to the host may not have arrived when the call returns."""
        devices = {tensor.device for tensor in call.written or tensors_in(call.arguments.values())}
        if isinstance(target := call.arguments.get("device"), torch.device):
            devices = {target}
        if self._device.type == "cpu":
            return all(device.type == "cpu" for device in devices)
        others = [device for device in devices if device.type != "cpu"]
        here = self._device
        return bool(others) and all(one.type == here.type and one.index in (None, here.index) for one in others)

    def _judged(self, call: Call, execute: Callable[[], Any]) -> Any:
        operator = call.operator
        is_readable = operator.is_builtin and all(map(is_dense, (*call.inputs, *call.written)))
        group = group_of(operator.family, operator.kind) if is_readable else None
        is_random = call.is_random
        counts = group in self._deterministic and (not is_random or "random" in self._deterministic)
        can_repeat = group is not None and (counts or not is_random)
        with past_other_modes():
            can_repeat = can_repeat and sum(tensor.numel() for tensor in call.written) <= _MOST_ELEMENTS_SAVED
            repetition = Repetition(call, execute, self._device) if can_repeat else None
            counts = counts and (repetition is not None or not is_random)
            layout, inputs = self._identify(call, repetition) if counts else (0, None)
            replay = self._assessor.prepare(call, len(self._noted), counts) if is_readable else None

        call.finish(execute())
        results = deciding_results(call, call.result)
        if not results:
            return call.result
        first = results[0]
        dtype, shape = (dtype_name(first), tuple(first.shape)) if is_dense(first) else (type(first).__name__, ())
        if call.inputs and operator.kind == "matmul":
            dtype = dtype_name(call.inputs[-1 if operator.family.endswith("addmm") else 0])
        noted = _Noted(Entry(operator.name, dtype, shape, self.part))
        self._noted.append(noted)
        if not is_readable or not all(map(is_dense, call.outputs)):
            return call.result

        with past_other_modes():
            assessment = self._assessor.assess(call, replay, trusted=group is not None)
            if counts:
                noted.layout, noted.inputs, noted.outputs = layout, inputs, list(map(self._digests.take, results))
        times = odd = 0
        if repetition is not None and (counts or assessment is not None):
            times = self._times(call, dtype)
            if not counts and assessment is not None:
                assessment.add_extremes(call.outputs_of(again, call.written) for again in repetition.results(times))
            elif self._digests.on_device:
                self._repeat_on_device(call, repetition, times, noted)
            elif times:
                odd = self._repeat_on_host(call, repetition, times, results, assessment)
        if assessment is not None:
            if not counts:
                assessment.restart()
            noted.entry = assessment.entered_in(noted.entry)
        if times:
            noted.entry = noted.entry._replace(repeats=times, odd_repeats=odd)
        return call.result

    def _identify(self, call: Call, repetition: Repetition | None) -> tuple[int, list[int]]:
        state = [] if repetition is None or repetition.random_state is None else [repetition.random_state]
        return layout_digest(call), list(map(self._digests.take, (*call.inputs, *state)))

    def _times(self, call: Call, dtype: str) -> int:
        name, repeats = call.operator.name, self._repeats
        if (name, dtype) in self._seen:
            return repeats.other
        is_cheap = call.operator.kind in _CHEAP_KINDS and not call.written
        is_new = name not in self._seen and (is_cheap or not repeats.cheap_only)
        self._seen.update((name, (name, dtype)))
        elements = sum(tensor.numel() for tensor in (*call.inputs, *call.outputs))
        affordable = (_REPEATED_ELEMENTS if self._digests.on_device else _REPEATED_ELEMENTS_ON_HOST) // max(elements, 1)
        return min(repeats.operator if is_new else repeats.dtype, max(affordable, 1))

    def _repeat_on_device(self, call: Call, repetition: Repetition, times: int, noted: _Noted) -> None:
        for again in repetition.results(times):
            with past_other_modes():
                noted.repeats.append(list(map(self._digests.take, deciding_results(call, again))))

    def _repeat_on_host(
        self, call: Call, repetition: Repetition, times: int, results: list[Any], assessment: Assessment | None
    ) -> int:
        """Return how many repeats gave other bits than `results`. The first of them also goes to the reference."""
        expected, odd = _bits(results), 0
        # Most calls give one new tensor on the host. Comparing those directly halves the cost of a repeat.
        is_simple = results[0] is call.result and not call.written and is_raw(call.result)
        for again in repetition.results(times):
            if is_simple and again.is_contiguous() and string_at(again.data_ptr(), again.nbytes) == expected[0]:
                continue
            if _bits(deciding_results(call, again)) != expected:
                odd += 1
                if assessment is not None and odd == 1:
                    assessment.add(call.outputs_of(again, call.written))
        return odd


def _bits(results: list[Any]) -> list[object]:
    with past_other_modes():
        return [bytes_of(result) if isinstance(result, Tensor) else repr(result) for result in results]
