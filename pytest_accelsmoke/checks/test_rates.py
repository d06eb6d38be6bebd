"""How fast each device is. Every test also checks its values; the engine judges the rates against each other."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from pytest_accelsmoke.checks import compare, products
from pytest_accelsmoke.checks.reference import integers, random_bits
from pytest_accelsmoke.checks.spec import check
from pytest_accelsmoke.checks.target import Rank, Target
from pytest_accelsmoke.checks.timing import seconds_per_call

if TYPE_CHECKING:
    from torch import Tensor

POSITION = 60
_MIB = 1 << 20
_WORDS_PER_ROW = 1 << 12


@check("matmul-rate", level="standard", dtypes=("fp32", "fp64", "bf16", "fp16"), takes_whole_device=True)
def test_matmul_rate(device: Target, dtype: str) -> None:
    operands = products.RandomProduct(device, dtype)
    if device.traits.is_lazy:
        seconds, sample = _seconds_per_chained_product(device, operands)
    else:
        seconds, result = seconds_per_call(device, lambda: operands.left @ operands.right)
        sample = operands.sample(result)
    operands.verify_sample(f"the timed {dtype} product", sample)
    device.seen.metrics["tflops"] = 2 * len(operands.left) ** 3 / seconds / 1e12


def _seconds_per_chained_product(device: Target, operands: products.RandomProduct) -> tuple[float, Tensor]:
    """Time a graph of many products, since launching a graph takes a host longer than one product takes a TPU.

    All but the last reverse the columns, an even number of times. The compiler cannot know that, and runs them all.
    """
    import torch

    reversals = device.size(large=64, small=4)
    reverse = device.put(torch.eye(len(operands.left), dtype=operands.left.dtype).flip(0))
    whole: list[Tensor] = []

    def chain() -> Tensor:
        left = operands.left
        for _ in range(reversals):
            left = left @ reverse
        # Kept, or only the sampled elements would have to be computed.
        whole[:] = [left @ operands.right]
        return operands.sample(whole[0])

    seconds, sample = seconds_per_call(device, chain, calls=1)
    return seconds / (reversals + 1), sample


@check("memory-rate", level="standard", takes_whole_device=True)
def test_memory_rate(device: Target) -> None:
    import torch

    # Several times the largest cache of any GPU. An addition, since a lazy back end would skip a plain copy.
    size = _fitting(device, large=1024 * _MIB, small=4 * _MIB)
    rows, columns = (integers(seed, count, largest=1000).float() for seed, count in _shape(size))
    if device.traits.is_lazy:
        # Made on the host, which spares a compilation.
        source, result = device.put(rows[:, None] + columns), device.put(rows.new_zeros(len(rows), len(columns)))
    else:
        source = device.put(rows)[:, None] + device.put(columns)
        result = source.clone()
    seconds, _ = seconds_per_call(device, lambda: torch.add(source, 1, out=result))
    expected, last_row = device.put(rows + 1)[:, None] + device.put(columns), result[-1].clone()
    products.expect_identical(device, "the timed sum", result, expected, None)
    device.expect_equal("the last row of the timed sum", last_row, rows[-1] + columns + 1)
    device.seen.metrics["memory_gbps"] = 2 * size / seconds / 1e9


@check("host-copy-rate", level="standard", takes_whole_device=True, takes_turns=True)
def test_host_copy_rate(device: Target) -> None:
    size = _fitting(device, large=64 * _MIB, small=_MIB)
    sent = _pattern(size)
    landing = sent.new_zeros(sent.shape)
    if device.traits.pins_memory:
        sent, landing = sent.pin_memory(), landing.pin_memory()

    readers: list[Tensor] = []

    def upload() -> Tensor:
        arriving = sent.to(device.torch, non_blocking=True, copy=True)
        if device.traits.is_lazy:
            # Such a back end waits for its graphs, and not for a copy that none of them reads.
            readers.append(arriving[-1].amax())
        return arriving

    device.step("copies to the device")
    seconds, arrived = seconds_per_call(device, upload)
    device.seen.metrics["to_device_gbps"] = size / seconds / 1e9

    device.step("copies to the host")
    seconds, returned = seconds_per_call(device, lambda: landing.copy_(arrived))
    device.seen.metrics["to_host_gbps"] = size / seconds / 1e9
    compare.expect_same_bits("the timed copy", returned, sent)


@check("peer-copy-rate", level="standard", scope="peers", takes_whole_device=True)
def test_copy_rate_to_each_other_device(device: Target) -> None:
    size = _fitting(device, large=64 * _MIB, small=_MIB // 4)
    source = _pattern(size, device)
    rates = {peer.id.rpartition(":")[2]: _copy_rate(device, peer, source) for peer in device.peers}
    device.seen.metrics |= {f"to_{index}_gbps": rate for index, rate in rates.items()}
    # Pairs differ by design (a bridge here, another socket there), so only this one is judged.
    device.seen.metrics["fastest_gbps"] = max(rates.values())


def _copy_rate(device: Target, peer: Target, source: Tensor) -> float:
    size = 4 * source.numel()
    device.still_working(f"copies from {device.id} to {peer.id}")
    seconds, arrived = seconds_per_call(peer, lambda: source.to(peer.torch, copy=True), calls=2)
    if products.differ(peer, arrived, _pattern(size, peer)):
        compare.expect_same_bits(f"the copy to {peer.id}", peer.fetch(arrived), _pattern(size))
        products.raise_difference(peer, f"the copy to {peer.id}", arrived, _pattern(size, peer), "exact")
    return size / seconds / 1e9


@check("all-reduce-rate", level="standard", scope="group", takes_whole_device=True)
def test_all_reduce_rate(rank: Rank) -> None:
    size = rank.device.size(large=128 * _MIB, small=_MIB // 4)
    [rank.device.seen.metrics["bus_gbps"]] = all_reduce_rates(rank, [size])


def all_reduce_rates(rank: Rank, sizes: Sequence[int]) -> list[float]:
    """Return the bus bandwidth at each size in bytes. Values are compared last, so that no rank leaves early."""
    import torch
    import torch.distributed as dist

    device = rank.device
    if rank.world_size == 1:
        device.skip("needs two devices")
    row = integers(42, _WORDS_PER_ROW, largest=100).float()
    # A lazy back end would compile a graph to fill the tensors and one to compare them, so there the host does both.
    on_host = device.traits.is_lazy

    def filled(size: int, values: Tensor) -> Tensor:
        column = torch.zeros(size // 4 // _WORDS_PER_ROW, 1)
        return device.put(column + values) if on_host else device.put(column) + device.put(values)

    def all_reduce(values: Tensor) -> Tensor:
        dist.all_reduce(values)
        return values

    rates, sums = [], []
    for size in sizes:
        zeros = filled(size, torch.zeros_like(row))
        # Zeros can be summed in place again and again. A last sum of the same size carries real values.
        calls = device.size(large=3 if size > 16 * _MIB else 20, small=1)
        seconds, _ = seconds_per_call(device, partial(all_reduce, zeros), calls=calls)
        sums.append(all_reduce(filled(size, row + rank.number % 7)))
        device.synchronize()
        rates.append(size / seconds / 1e9 * 2 * (rank.world_size - 1) / rank.world_size)
    expected = rank.world_size * row + sum(number % 7 for number in range(rank.world_size))
    for summed in sums:
        what = "the timed all-reduce"
        if on_host:
            device.expect_equal(what, summed, expected.expand(summed.shape), "exact")
        else:
            products.expect_identical(device, what, summed, device.put(expected).expand_as(summed), "exact")
    return rates


def _fitting(device: Target, large: int, small: int) -> int:
    """The size in bytes, halved until several such tensors fit."""
    size = device.size(large, small)
    device.backend.release_memory()
    free = None if device.traits.is_host else device.backend.free_memory(device.torch)
    while free is not None and size > small and 6 * size > free:
        size //= 2
    return size


def _shape(size: int) -> list[tuple[int, int]]:
    """Seed and length of the rows and of the columns that span `size` bytes."""
    return [(43, size // 4 // _WORDS_PER_ROW), (44, _WORDS_PER_ROW)]


def _pattern(size: int, device: Target | None = None) -> Tensor:
    """`size` bytes in which no two rows are alike, built from two small vectors on the device or on the host."""
    rows, columns = (random_bits(seed, count) for seed, count in _shape(size))
    if device is not None:
        rows, columns = device.put(rows), device.put(columns)
    return rows[:, None] ^ columns
