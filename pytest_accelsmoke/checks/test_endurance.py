"""The device stays correct and fast once it is hot, and torch.compile works on it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pytest_accelsmoke.checks import compare, products, reference
from pytest_accelsmoke.checks.spec import check
from pytest_accelsmoke.checks.target import Target
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import one_line

if TYPE_CHECKING:
    from torch import Tensor

POSITION = 70
# The operands are repeated along the inner dimension, so that comparing a result costs little beside computing it.
_DEPTH = 4
_RESULTS_PER_BATCH = 16
_WINDOWS = 20
# A healthy GPU settles at its power cap, about 15% below its first seconds.
_HOT_SHARE_OF_COLD = 0.7


@check("compile", level="deep", patience=5, waits="other", runs_under_drill=False)
def test_compiled_function_agrees_with_the_host(device: Target) -> None:
    import torch

    if device.traits.compiler is None:
        device.skip("torch.compile has no back end for this device")

    def function(values: Tensor) -> Tensor:
        return (values.sin() * values + 1).square().sum(1)

    values = reference.normal(80, 64, 64)
    tolerance = max(device.tolerance(), compare.APPROXIMATION)
    try:
        result = torch.compile(function, backend=device.traits.compiler, fullgraph=True)(device.put(values, "fp32"))
    except Exception as error:
        # No C compiler, no Triton, too new a Python: eager jobs still run here.
        if not _is_the_compilers(error):
            raise
        message = f"torch.compile does not work: {one_line(str(error), 300)}"
        fix = "Install a C++ compiler, Python's headers and the Triton that torch pins, if the job compiles."
        device.seen.findings.append(Finding("compile-failed", "warn", "environment", message, fix, "configure"))
        device.skip("nothing could be compiled")
    device.expect_close("the compiled function", result, function(values), tolerance)


def _is_the_compilers(error: Exception) -> bool:
    modules = [kind.__module__ for kind in type(error).__mro__]
    return any(name.startswith(("torch._dynamo", "torch._inductor")) for name in modules) or "support" in str(error)


@check("burn", level="deep", takes_whole_device=True, is_sustained=True)
def test_device_stays_correct_and_fast_when_hot(device: Target) -> None:
    preferred = ("fp32", "bf16") if device.traits.is_host else ("bf16", "fp16", "fp32")
    dtype = next((name for name in preferred if name in device.dtypes), device.dtypes[0])
    burn = _Burn(device, dtype)
    rates = [burn.window() for _ in range(_WINDOWS)]
    cold = statistics.median(rates[:3])
    if device.judges_speed and _hot(rates) < _HOT_SHARE_OF_COLD * cold:
        rates += [burn.window() for _ in range(_WINDOWS // 4)]
    if device.judges_speed and _hot(rates) < _HOT_SHARE_OF_COLD * cold:
        message = f"slows down when hot: from {cold:.3g} to {_hot(rates):.3g} TFLOP/s, expected to lose at most 30%"
        fix = "Check the fans, the airflow, the heat sink's seating and the power supply."
        device.seen.findings.append(Finding("slows-when-hot", "warn", "unknown", message, fix, "inspect", device.id))
    device.seen.metrics |= {"tflops": _hot(rates), "cold_tflops": cold, "results_compared": burn.results_compared}
    device.seen.detail = f"no corruption seen in {burn.results_compared} {dtype} products"


def _hot(rates: Sequence[float]) -> float:
    return statistics.median(rates[-_WINDOWS // 4 :])


class _Burn:
    """Repeats one product, and compares every result bit for bit with one that the host has verified."""

    def __init__(self, device: Target, dtype: str) -> None:
        self._device = device
        self._what = f"a {dtype} product of the burn"
        self.results_compared = 0
        operands = products.RandomProduct(device, dtype)
        self._take(operands.left, operands.right)
        operands.verify_some(self._what, self._verified / _DEPTH)
        if any(products.differ(device, self._product(), self._verified) for _ in range(_RESULTS_PER_BATCH)):
            # This kernel may sum in any order. Integers draw less power, but no order can round them.
            exact = products.exact_product(device, dtype)
            self._take(*exact.operands(device, dtype), depth=1)
            exact.verify(self._what, device.fetch(self._verified))
        self._began = time.monotonic()

    def window(self) -> float:
        """Burns for a share of the duration, and returns the rate in TFLOP/s."""
        began, compared_before = time.monotonic(), self.results_compared
        announced = 0.0
        while self.results_compared == compared_before or time.monotonic() - began < self._window_seconds:
            self._batch()
            if time.monotonic() - announced > 0.5:
                announced = time.monotonic()
                self._device.still_working(f"{announced - self._began:.0f} of {self._device.burn_seconds:g} s")
        operations = 2 * self._verified.numel() * len(self._right) * (self.results_compared - compared_before)
        return operations / (time.monotonic() - began) / 1e12

    @property
    def _window_seconds(self) -> float:
        return self._device.burn_seconds / _WINDOWS

    def _take(self, left: Tensor, right: Tensor, depth: int = _DEPTH) -> None:
        self._left, self._right = left.repeat(1, depth), right.repeat(depth, 1)
        self._device.synchronize()
        self._verified = self._product()

    def _product(self) -> Tensor:
        result = self._left @ self._right
        self._device.backend.dispatch(self._device.torch)
        return result

    def _batch(self) -> None:
        import torch

        results = [self._product() for _ in range(_RESULTS_PER_BATCH)]
        wrong = self._device.fetch(torch.stack([(result != self._verified).any() for result in results]))
        for position in wrong.nonzero().flatten().tolist():
            products.raise_difference(self._device, self._what, results[position], self._verified, "unrepeatable")
        self.results_compared += len(results)
