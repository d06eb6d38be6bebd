"""Matrix products in the shapes, layouts, dtypes and ranges that take different kernels."""

import torch
from torch import Tensor

from pytest_accelsmoke.checks.workload.bench import Bench, Results


def plain(bench: Bench) -> Results:
    side = bench.size(512, 32)
    left, right = (bench.normal(side, side).to(bench.dtype) for _ in range(2))
    results = {
        "a product of odd sizes": left[: side - 1, : side - 3] @ right[: side - 3, : side - 5],
        "a transposed product with a bias": torch.addmm(right[0], left.t(), right.t()),
    }
    if bench.is_one_graph:
        return results
    # Tiny and huge, yet with every sum inside the dtype's range.
    exponent = 5 if bench.dtype is torch.float16 or bench.has_narrow_range else 24
    stack = left.view(4, -1, side)
    return results | {
        "a strided product": left[::2, ::2] @ right[1::2],
        "a product of tiny values": (left * 2.0**-exponent) @ right,
        "a product of huge values": (left * 2.0**exponent) @ right,
        "a product of integers": (left * 2).round() @ right.sign(),
        "a batched product with a bias": torch.baddbmm(stack[:, :, :1], stack, stack.flip(0).mT),
        "a product with one row": left[:1] @ right,
        "a large product": left.repeat(8, 1) @ right.repeat(1, 8),
    }


def tf32(bench: Bench) -> Results:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        return plain(bench)
    finally:
        torch.set_float32_matmul_precision(before)


def int8(bench: Bench) -> Results:
    side = bench.size(512, 32)
    left, right = (bench.integers(side, side, low=-127, high=128, dtype=torch.int8) for _ in range(2))
    # A processor without VNNI adds pairs of products in 16 bits, which seven-bit factors cannot overflow.
    return {"an int8 product": torch._int_mm(left // 2, (right // 2).t())}


def fp8(bench: Bench) -> Results:
    side = bench.size(512, 32)
    left, right = (bench.normal(side, side).to(torch.float8_e4m3fn) for _ in range(2))
    one_and_a_half, half = (torch.full((), scale, device=bench.device) for scale in (1.5, 0.5))
    product: Tensor = torch._scaled_mm(left, right.t(), scale_a=one_and_a_half, scale_b=half, out_dtype=torch.bfloat16)
    return {"an fp8 product": product}


def grouped(bench: Bench) -> Results:
    """The experts of a mixture in one kernel, each with another number of rows."""
    side = bench.size(512, 32)
    rows, experts = bench.normal(4 * side, side).bfloat16(), bench.normal(3, side, side).bfloat16()
    ends = torch.tensor([side, 3 * side, 4 * side], dtype=torch.int32).to(bench.device)
    return {"a grouped product": torch._grouped_mm(rows, experts.mT, offs=ends)}
