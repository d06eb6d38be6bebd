"""Each device holds values and computes on them correctly."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from pytest_accelsmoke.checks import compare, reference
from pytest_accelsmoke.checks.spec import check
from pytest_accelsmoke.checks.target import Target

if TYPE_CHECKING:
    from torch import Tensor

POSITION = 20


@check("discovery", waits="start")
def test_device_is_there_and_opens(device: Target) -> None:
    values = reference.integers(0, 16, largest=100).float()
    device.expect_equal("a first tensor", device.put(values), values, "exact")
    if not device.traits.shares_host_memory and (free := device.backend.free_memory(device.torch)) is not None:
        device.seen.metrics["free_memory_bytes"] = free


@check("round-trip")
def test_values_come_back_bit_for_bit(device: Target) -> None:
    payloads = {"int32": reference.random_bits(1, 1 << 18), "fp32": reference.normal(2, 1 << 16).float()}
    for name, sent in payloads.items():
        device.step(f"copy of {name} values")
        compare.expect_same_bits(f"the copy of {name} values", device.fetch(device.put(sent)), sent)


@check("tensor-ops")
def test_tensor_operations_agree_with_python(device: Target) -> None:
    import torch

    # On the `cpu` back end torch's own kernels are the ones under test, so Python computes these references.
    rows = reference.integers(3, 32, 64, largest=15).tolist()
    picks = [(7 * position) % len(rows) for position in range(48)]
    values, index = device.put(torch.tensor(rows), "fp32"), device.put(torch.tensor(picks))
    exact: dict[str, tuple[Callable[[], torch.Tensor], object]] = {
        "x * x + 2 * x - 3": (lambda: values * values + 2 * values - 3, [[x * x + 2 * x - 3 for x in r] for r in rows]),
        "relu": (values.relu, [[max(x, 0) for x in row] for row in rows]),
        "where": (lambda: torch.where(values > 2, values, -values), [[x if x > 2 else -x for x in r] for r in rows]),
        "the sum of each row": (lambda: values.sum(1), [sum(row) for row in rows]),
        "the largest of each column": (lambda: values.amax(0), [max(column) for column in zip(*rows, strict=True)]),
        "the total": (values.sum, sum(map(sum, rows))),
        "indexing": (lambda: values[index], [rows[pick] for pick in picks]),
        "slicing": (lambda: values[1::3, 5:40:2].contiguous(), [row[5:40:2] for row in rows[1::3]]),
    }
    tolerance = max(device.tolerance(), compare.APPROXIMATION)
    rounded = {
        "exp": (lambda: (values / 8).exp(), [[math.exp(x / 8) for x in row] for row in rows]),
        "sqrt": (lambda: values.abs().sqrt(), [[math.sqrt(abs(x)) for x in row] for row in rows]),
        "division": (lambda: values / (values + 16), [[x / (x + 16) for x in row] for row in rows]),
    }
    results = {name: device.compute(name, operation) for name, (operation, _) in (exact | rounded).items()}
    for name, (_, expected) in exact.items():
        device.expect_equal(name, results[name], torch.tensor(expected))
    for name, (_, expected) in rounded.items():
        device.expect_close(name, results[name], torch.tensor(expected, dtype=torch.float64), tolerance)


@check("matmul", dtypes=("fp32", "bf16", "fp16"))
def test_matmul_agrees_with_the_host(device: Target, dtype: str) -> None:
    size = device.size(large=256, small=128)

    def multiply(what: str, left: Tensor, right: Tensor) -> Tensor:
        return device.compute(f"{dtype} product of {what}", lambda: device.put(left, dtype) @ device.put(right, dtype))

    # These sums are whole numbers up to 256, which every format holds. So a single wrong element shows.
    integers = [reference.integers(seed, size, size, largest=1).double() for seed in (4, 5)]
    randoms = [reference.normal(seed, size, size, dtype=dtype) for seed in (6, 7)]
    exact, rounded = multiply("integers", *integers), multiply("random values", *randoms)
    device.expect_equal(f"the {dtype} product of integers", exact, reference.product(*integers), "exact")
    device.expect_close(f"the {dtype} product", rounded, reference.product(*randoms), device.tolerance(dtype))


@check("convolution")
def test_convolution_and_batch_norm_agree_with_the_host(device: Target) -> None:
    from torch import nn

    tolerance = max(compare.TOLERANCES[device.traits.convolution_rounding], compare.APPROXIMATION)
    images, kernels = reference.normal(8, 4, 8, 18, 18), reference.normal(9, 16, 8, 3, 3) / 8
    convolve, normalize = nn.Conv2d(8, 16, 3, bias=False), nn.BatchNorm2d(16)
    convolve.weight.data.copy_(kernels)

    features = device.compute("convolution", lambda: convolve.to(device.torch)(device.put(images, "fp32")))
    normalized = device.compute("batch norm", lambda: normalize.to(device.torch)(features))
    expected = reference.convolution(images, kernels)
    device.expect_close("the convolution", features, expected, tolerance)
    device.expect_close("batch norm", normalized, reference.standardized(expected, (0, 2, 3)), 2 * tolerance)
