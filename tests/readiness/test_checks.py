"""Each bundled check by itself, in this process: a planted fault fails it, and healthy oddities do not."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_accelsmoke.backends.base import Traits
from pytest_accelsmoke.backends.cpu import CpuBackend
from pytest_accelsmoke.checks import compare, products, reference, test_endurance
from pytest_accelsmoke.checks.spec import NotApplicable, RanOnHost, WrongValues
from pytest_accelsmoke.checks.suite import Job, check_named
from pytest_accelsmoke.checks.target import Target

DTYPES = ("fp32", "bf16", "fp16", "fp64")
HOST = Traits(DTYPES, is_host=True, shares_host_memory=True)


def target(index=0, traits=HOST, backend=None, **more):
    return Target(f"cpu:{index}", torch.device("cpu", index), backend or CpuBackend(), traits, traits.dtypes, **more)


def run(name, device=None, dtype=None):
    device = device or target(peers=[target(1)], burn_seconds=0.05)
    Job(check_named(name)).function(device, *([dtype] if dtype else []))
    return device.seen


class Spoil(TorchDispatchMode):
    """Changes the results of one operator, from its `start`th call on."""

    def __init__(self, operator, change, start=0, when=lambda args, kwargs: True):
        super().__init__()
        self.operator, self.change, self.start, self.when = operator, change, start, when
        self.calls = itertools.count()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if (
            self.operator in func.overloadpacket.__name__.split()
            and self.when(args, kwargs)
            and next(self.calls) >= self.start
        ):
            self.change(result[0] if isinstance(result, tuple) else result)
        return result


def one_element(result):
    result[tuple(min(3, size - 1) for size in result.shape)] += 1


def lowest_bit(result):
    result.view(torch.uint8).view(-1)[40] ^= 1


def one_call_in(period):
    calls = itertools.count()
    return lambda args, kwargs: next(calls) % period == 0


def to_device(index):
    return lambda args, kwargs: kwargs.get("device") == torch.device("cpu", index)


@pytest.mark.parametrize(
    ("name", "dtype", "fault"),
    [
        ("discovery", None, lambda: Spoil("_to_copy", one_element, when=to_device(0))),
        ("round-trip", None, lambda: Spoil("_to_copy", lowest_bit, start=1, when=to_device(0))),
        ("tensor-ops", None, lambda: Spoil("sum", one_element)),
        ("tensor-ops", None, lambda: Spoil("index", one_element)),
        ("tensor-ops", None, lambda: Spoil("exp", lambda result: result.mul_(1.001))),
        ("matmul", "bf16", lambda: Spoil("mm", one_element)),
        ("matmul", "fp16", lambda: Spoil("mm", one_element)),
        ("matmul", "fp32", lambda: Spoil("mm", lambda result: result.copy_(result.half()))),
        ("convolution", None, lambda: Spoil("convolution", one_element)),
        ("convolution", None, lambda: Spoil("native_batch_norm", one_element)),
        ("forward", None, lambda: Spoil("addmm", one_element)),
        ("backward", None, lambda: Spoil("tanh_backward", one_element)),
        ("sgd-step", None, lambda: Spoil("mm", lambda result: result.mul_(1.01), start=9)),
        ("model-parallel", None, lambda: Spoil("_to_copy", one_element, start=2, when=to_device(1))),
        ("memory", None, lambda: Spoil("bitwise_xor_", lowest_bit, start=3)),
        *[("corruption", dtype, lambda: Spoil("mm", one_element)) for dtype in DTYPES],
        ("corruption", "fp32", lambda: Spoil("mm", lowest_bit, start=2)),
        ("corruption", "fp64", lambda: Spoil("mm", one_element, start=3)),
        ("transformer", None, lambda: Spoil("_scaled_dot_product_flash_attention_for_cpu", torch.Tensor.zero_)),
        ("transformer", None, lambda: Spoil("gelu_backward", lambda result: result.mul_(1.5))),
        ("matmul-rate", "fp32", lambda: Spoil("mm", torch.Tensor.zero_)),
        ("memory-rate", None, lambda: Spoil("add", one_element, when=lambda args, _: args[0].numel() > 1e5)),
        ("host-copy-rate", None, lambda: Spoil("copy_", lowest_bit)),
        (
            "peer-copy-rate",
            None,
            lambda: Spoil("_to_copy", lowest_bit, when=lambda args, k: to_device(1)(args, k) and args[0].dim() == 2),
        ),
        ("burn", None, lambda: Spoil("mm", lowest_bit, start=100)),
    ],
)
def test_planted_fault_fails_the_check(name, dtype, fault):
    run(name, dtype=dtype)
    with fault(), pytest.raises(WrongValues):
        run(name, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "fault"),
    [
        ("tensor-ops", None, lambda: Spoil("sum", one_element)),
        ("forward", None, lambda: Spoil("addmm", one_element)),
        ("backward", None, lambda: Spoil("tanh_backward", one_element)),
        ("sgd-step", None, lambda: Spoil("mm", lambda result: result.mul_(1.01), start=9)),
        ("corruption", "bf16", lambda: Spoil("mm", lowest_bit, start=2)),
        # The first product of each chain of five.
        ("matmul-rate", "fp32", lambda: Spoil("mm", torch.Tensor.zero_, when=one_call_in(5))),
        ("memory-rate", None, lambda: Spoil("add", one_element, when=lambda _, kwargs: "out" in kwargs)),
        ("host-copy-rate", None, lambda: Spoil("copy_", lowest_bit)),
    ],
)
def test_planted_fault_fails_the_form_that_a_lazy_back_end_runs(name, dtype, fault):
    lazy = replace(HOST, is_lazy=True)
    run(name, target(traits=lazy), dtype)
    with fault(), pytest.raises(WrongValues):
        run(name, target(traits=lazy), dtype)


def test_a_lazy_back_end_leaves_out_the_part_that_it_lacks_an_operation_for():
    def refusing(error):
        def refuse(result):
            raise error

        return Spoil("avg_pool2d", refuse)

    lazy = replace(HOST, dtypes=("fp32",), is_lazy=True)
    with refusing(NotImplementedError("avg_pool2d is not implemented for TPU")):
        trace = run("workload", target(traits=lazy)).trace
    assert (list(trace.lacking), {entry.part for entry in trace.entries}) == (["the ResNet"], {"the decoder", "AdamW"})
    with refusing(RuntimeError("the core halted")), pytest.raises(RuntimeError, match="halted"):
        run("workload", target(traits=lazy))


def test_memory_fault_gives_offset_and_bits():
    with Spoil("bitwise_xor_", lowest_bit, start=3), pytest.raises(WrongValues) as failure:
        run("memory")
    assert "inverted pattern differs in 1 of" in str(failure.value)
    assert f"at offset {3 * 2**20 + 40:#x}" in str(failure.value)
    assert "flipped bits 0b00000001" in str(failure.value)


def test_memory_whose_addresses_alias_fails():
    written = []

    def overwrite_the_first(block):
        written.append(block)
        if len(written) == 5:
            written[0].copy_(block)

    with Spoil("bitwise_xor", overwrite_the_first), pytest.raises(WrongValues, match="at offset 0x0 "):
        run("memory")


class SmallDevice(CpuBackend):
    def free_memory(self, device):
        return 64 << 20


def test_memory_sweeps_nine_tenths_and_backs_off_when_short():
    traits = replace(HOST, shares_host_memory=False)
    assert run("memory", target(traits=traits, backend=SmallDevice())).metrics["swept_fraction"] >= 0.9

    refusals = iter([RuntimeError("CUDA out of memory")])

    def refuse_once(block):
        for error in refusals:
            raise error

    with Spoil("bitwise_xor", refuse_once, start=20):
        seen = run("memory", target(traits=traits, backend=SmallDevice()))
    assert seen.metrics["swept_bytes"] == 18 << 20
    assert [(finding.code, finding.severity) for finding in seen.findings] == [("memory-short", "note")]


def test_corruption_is_located_by_the_host():
    with Spoil("mm", one_element), pytest.raises(WrongValues, match=r"1 rows and 1 columns; at \[3, 3\] it is"):
        run("corruption", dtype="fp32")


def test_errors_that_cancel_within_a_row_are_found_by_the_columns():
    def cancelling(result):
        result[9, 1] += 1
        result[9, 2] -= 1

    with Spoil("mm", cancelling), pytest.raises(WrongValues, match=r"at \[9, 1\]"):
        run("corruption", dtype="fp32")


def test_kernel_that_sums_in_another_order_each_time_is_healthy():
    def jitter(result):
        if (result != result.round()).any() and 1e-3 < result.abs().max() < 1e6:
            result.mul_(1 + 2e-7 * torch.randn(result.shape).sign())

    with Spoil("mm", jitter):
        run("corruption", dtype="fp32")
        assert run("burn").metrics["results_compared"] > 0


@pytest.mark.parametrize("half_precision", [True, False])
def test_operands_of_a_full_sized_product_cannot_round(half_precision):
    exact = products.ExactProduct(4096, half_precision)
    largest_sum = exact.left.abs().sum(1).max() * int(exact.right.abs().max())
    assert largest_sum <= (256 if half_precision else 2**24)
    row = (exact.left[7].long()[:, None] * exact.right).sum()
    assert exact.row_sums[7] == row


class RoundsInputs(TorchDispatchMode):
    """Healthy hardware that keeps only some bits of the inputs of an fp32 product or convolution."""

    def __init__(self, bits):
        super().__init__()
        self.mask = -1 << (23 - bits)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "bmm", "convolution"):
            args = [self.rounded(arg) if getattr(arg, "dtype", None) == torch.float32 else arg for arg in args]
        return func(*args, **(kwargs or {}))

    def rounded(self, tensor):
        return ((tensor.contiguous().view(torch.int32) + (~self.mask >> 1)) & self.mask).view(torch.float32)


@pytest.mark.parametrize(("rounding", "bits"), [("tf32", 10), ("bf16", 7)])
def test_rounding_passes_only_where_the_back_end_declares_it(rounding, bits):
    traits = replace(HOST, matmul_rounding=rounding, convolution_rounding=rounding)
    with RoundsInputs(bits):
        for name, dtype in [("matmul", "fp32"), ("corruption", "fp32"), ("convolution", None), ("sgd-step", None)]:
            run(name, target(traits=traits), dtype)
            with pytest.raises(WrongValues):
                run(name, target(), dtype)


def test_result_that_is_not_on_the_device_fails():
    class Elsewhere(CpuBackend):
        def holds(self, tensor, device):
            return False

    with pytest.raises(RanOnHost):
        run("forward", target(backend=Elsewhere()))


@pytest.mark.parametrize(
    ("rates", "judges_speed", "codes"),
    [
        ([100] * 3 + [85] * 17, True, []),
        ([100] * 3 + [50] * 22, True, ["slows-when-hot"]),
        ([100] * 15 + [50] * 5 + [90] * 5, True, []),
        ([100] * 3 + [50] * 17, False, []),
    ],
    ids=["power cap", "overheats", "recovers when measured again", "shared cores"],
)
def test_burn_judges_the_hot_rate_against_the_cold(monkeypatch, rates, judges_speed, codes):
    windows = iter(rates)
    monkeypatch.setattr(test_endurance._Burn, "window", lambda self: next(windows))
    assert [finding.code for finding in run("burn", target(judges_speed=judges_speed)).findings] == codes


def test_compiled_function_is_compared(monkeypatch):
    eager = target(traits=replace(HOST, compiler="eager"))
    assert run("compile", eager).metrics["relative_error"] < 1e-6
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda values: function(values) * 1.01)
    with pytest.raises(WrongValues):
        run("compile", eager)


def test_missing_compiler_is_a_warning_about_the_environment():
    def no_compiler(graph, inputs):
        raise RuntimeError("No working C++ compiler found")

    device = target(traits=replace(HOST, compiler=no_compiler))
    with pytest.raises(NotApplicable):
        run("compile", device)
    (finding,) = device.seen.findings
    assert (finding.code, finding.severity, finding.blame) == ("compile-failed", "warn", "environment")


def test_references_agree_with_torch():
    left, right = reference.normal(1, 70, 300), reference.normal(2, 300, 50)
    torch.testing.assert_close(reference.product(left, right), left @ right)
    images, kernels = reference.normal(3, 2, 3, 9, 8), reference.normal(4, 5, 3, 3, 3)
    torch.testing.assert_close(reference.convolution(images, kernels), torch.conv2d(images, kernels))


@pytest.mark.parametrize("wrong", [float("nan"), float("inf"), 1.01])
def test_one_wrong_element_among_a_million_is_not_close(wrong):
    expected = torch.ones(1000, 1000)
    actual = expected.clone()
    actual[1, 2] = wrong
    with pytest.raises(WrongValues, match=r"1 of 1000000 elements; at \[1, 2\]"):
        compare.expect_close("it", actual, expected, 1e-3)


def test_nan_is_not_even_close_to_nan():
    nan = torch.tensor([1.0, float("nan")])
    with pytest.raises(WrongValues):
        compare.expect_close("it", nan, nan, 1.0)
