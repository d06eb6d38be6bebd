"""Memory keeps what is written, and large computations show no silent corruption."""

from functools import partial

from pytest_accelsmoke.checks import compare, products, transformer
from pytest_accelsmoke.checks.memory_test import MemoryTest
from pytest_accelsmoke.checks.spec import check
from pytest_accelsmoke.checks.target import Target, torch_dtype
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import size_text

POSITION = 50
_SHARE_TO_SWEEP, _SHARE_PROMISED = 0.95, 0.9
_FIXED_SWEEP = 8 << 20
_SHARE_OF_HOST_MEMORY, _LARGEST_SHARED_SWEEP = 0.25, 8 << 30
# Powers of two, which move the exponents through the format's range and change no digit.
_SCALE_EXPONENTS = {"fp16": (-12, 6), "bf16": (-60, 60), "fp32": (-60, 60), "fp64": (-500, 500)}
# Rolling the rows hands each element to another unit, so that a unit which is always wrong cannot agree with itself.
_ROLLS = (1, 77)


@check("memory", level="standard", takes_whole_device=True)
def test_memory_keeps_a_pattern_and_its_inverse(device: Target) -> None:
    device.backend.release_memory()
    free = None if device.traits.shares_host_memory else device.backend.free_memory(device.torch)
    sweep = MemoryTest(device, _bounded_sweep(device) if free is None else int(free * _SHARE_TO_SWEEP))
    try:
        sweep.fill()
        sweep.verify("the pattern")
        sweep.invert()
        sweep.verify("the inverted pattern")
        swept = len(sweep.blocks) * sweep.block_bytes
    finally:
        sweep.blocks.clear()
        device.backend.release_memory()

    device.seen.metrics["swept_bytes"] = swept
    if free:
        device.seen.metrics["swept_fraction"] = swept / free
    if free and swept < _SHARE_PROMISED * free:
        message = f"memory was swept only in part: {size_text(swept)} of {size_text(free)} free could be allocated"
        fix = "Run again while nothing else uses the device."
        device.seen.findings.append(Finding("memory-short", "note", "busy", message, fix, "none", device.id))


def _bounded_sweep(device: Target) -> int:
    """Return the bytes to sweep where the free memory is unknown, or is the host's too, which must not be starved."""
    if device.traits.is_host or not device.traits.shares_host_memory:
        return _FIXED_SWEEP
    free = device.backend.free_memory(device.torch) or 0
    size = max(_FIXED_SWEEP, min(int(free * _SHARE_OF_HOST_MEMORY), _LARGEST_SHARED_SWEEP))
    device.seen.not_checked.append(f"most of the memory of {device.id}: it is the host's too, so a part was swept")
    return size


@check("corruption", level="standard", dtypes=("fp32", "fp64", "bf16", "fp16"))
def test_large_products_show_no_corruption(device: Target, dtype: str) -> None:
    import torch

    exact, random = products.exact_product(device, dtype), products.RandomProduct(device, dtype)
    left, right = exact.operands(device, dtype)
    verified = device.compute(f"{dtype} product of integers", lambda: left @ right)

    def at_scale(exponent: int, roll: int) -> torch.Tensor:
        return ((left.roll(roll, 0) * 2.0**exponent) @ right).roll(-roll, 0) * 2.0**-exponent

    exponents = _SCALE_EXPONENTS["fp16" if device.rounding(dtype) == "fp16" else dtype]
    scaled = {}
    for exponent, roll in zip(exponents, _ROLLS, strict=True):
        what = f"the {dtype} product at scale 2**{exponent}"
        result = device.compute(what, partial(at_scale, exponent, roll))
        scaled[what] = result, (result != verified).any()

    of_randoms = f"the {dtype} product of random values"
    first = device.compute(of_randoms, lambda: random.left @ random.right)
    sample = random.sample(first)
    rolled = [(random.left.roll(roll, 0) @ random.right).roll(-roll, 0) for roll in _ROLLS]
    repeats = [(again, (again != first).any()) for again in rolled]

    # Nothing has been fetched so far, so a lazy back end makes one graph of it all.
    exact.verify(f"the {dtype} product of integers", device.fetch(verified))
    for what, (result, differs) in scaled.items():
        if device.fetch(differs):
            products.raise_difference(device, what, result, verified, "exact")
    random.verify_sample(of_randoms, sample)
    for again, differs in repeats:
        if device.fetch(differs):
            random.verify_differences(of_randoms, device.fetch(first), device.fetch(again))
    device.seen.detail = "no corruption seen"


@check("transformer", level="standard")
def test_transformer_block_trains_under_autocast(device: Target) -> None:
    import torch

    candidates = ("bf16",) if device.traits.is_host else ("bf16", "fp16")
    dtype = next((name for name in candidates if name in device.dtypes), None)
    if dtype is None:
        device.skip("autocast needs " + " or ".join(candidates))
    tokens, targets = transformer.samples()
    start = transformer.initial_weights()

    device.step(f"forward pass in {dtype}")
    weights = {name: device.put(weight, "fp32").requires_grad_() for name, weight in start.items()}
    optimizer = torch.optim.SGD(weights.values(), lr=0.5)
    with torch.autocast(device.torch.type, dtype=torch_dtype(dtype)):
        outputs = transformer.fused(weights, device.put(tokens, "fp32"))
    device.step("backward pass and update")
    transformer.loss(outputs.float(), device.put(targets, "fp32")).backward()
    optimizer.step()
    device.synchronize()

    tolerance = 4 * device.tolerance(dtype)
    expected = transformer.spelled_out({name: weight.requires_grad_() for name, weight in start.items()}, tokens)
    device.expect_close("the block's output", outputs, expected.detach(), tolerance)
    slopes = torch.autograd.grad(transformer.loss(expected, targets), list(start.values()))
    for (name, weight), slope in zip(start.items(), slopes, strict=True):
        change = device.fetch(weights[name]).double() - weight.detach()
        device.note_error(compare.expect_close(f"the change of the {name} weight", change, -0.5 * slope, tolerance))
    device.seen.detail = f"in {dtype}"
