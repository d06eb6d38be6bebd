"""What the judges make of real operations, with three devices played in turn by this process."""

import contextlib
import random

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_accelsmoke.analysis import votes
from pytest_accelsmoke.analysis.trace import GROUPS, Kernels, Scrutiny
from pytest_accelsmoke.operations import assessment
from pytest_accelsmoke.operations.judge import Judge, Repeats

aten = torch.ops.aten
HOST = Kernels(GROUPS, "float32")
WITH_ATOMICS = Kernels(GROUPS - {"accumulations"}, "float32")


class Fault(TorchDispatchMode):
    def __init__(self, operator, damage, every=1, calls=None):
        super().__init__()
        self.operator, self.damage, self.every, self.only, self.calls = operator, damage, every, calls, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is self.operator:
            self.calls += 1
            if self.calls % self.every == 0 and (self.only is None or self.calls in self.only):
                self.damage((args[0][0] if result is None else result).view(-1))
        return result


def low_bit(values, place=5):
    values.view(torch.int32)[place] ^= 1


def any_low_bit(values):
    low_bit(values, random.SystemRandom().randrange(len(values)))


def five_percent(values):
    values.mul_(1.05)


def step():
    torch.manual_seed(0)
    values = torch.randn(16, 32)
    odds = functional.dropout(values.softmax(1) * 3, 0.1)
    sums = torch.zeros(4, 32).index_add(0, torch.arange(16) % 4, odds)
    torch._foreach_mul_([sums], 1.5)
    return sums.tanh()


def trace_of(work, fault=None, kernels=HOST, repeats=2):
    with (
        fault or contextlib.nullcontext(),
        Judge(torch.device("cpu"), kernels, Scrutiny(), Repeats(repeats, 1, 1)) as judge,
    ):
        work()
    return judge.trace()


def ruling(*faults, looks=1, work=step, **how):
    return votes.rule(
        [{f"cpu:{n}": trace_of(work, fault, **how) for n, fault in enumerate(faults)} for _ in range(looks)]
    )


def named(ruled):
    return [(fault.device, fault.entry.operation, fault.judge, fault.evidence) for fault in ruled.faults]


def test_judging_changes_no_result():
    expected, results = step(), []
    trace = trace_of(lambda: results.append(step()), repeats=5)

    assert torch.equal(results[0], expected)
    assert not votes.is_suspicious({"a": trace, "b": trace_of(step)})
    assert all(entry.repeats and entry.inputs is not None for entry in trace.entries)


@pytest.mark.parametrize("operator", [aten._softmax.default, aten._foreach_mul_.Scalar, aten.randn.default])
def test_the_vote_names_one_low_bit_and_not_what_follows_from_it(operator):
    assert named(ruling(None, Fault(operator, low_bit), None)) == [("cpu:1", str(operator), "vote", "contrast")]


def test_two_devices_that_differ_in_a_low_bit_are_a_tie():
    ruled = ruling(None, Fault(aten._softmax.default, low_bit))

    assert (ruled.faults, ruled.tie.entry.operation) == ([], "aten._softmax.default")


@pytest.mark.parametrize(("operator", "damage"), [(aten._softmax.default, five_percent), (aten.mul.Tensor, low_bit)])
def test_the_reference_breaks_a_tie(operator, damage):
    ruled = ruling(Fault(operator, damage), None)

    assert (named(ruled), ruled.tie) == ([("cpu:0", str(operator), "vote", "contrast")], None)


def test_the_reference_overrules_a_majority():
    wrong = [Fault(aten.tanh.default, five_percent) for _ in range(2)]

    assert [fault.device for fault in ruling(*wrong, None).faults] == ["cpu:0", "cpu:1"]


@pytest.mark.parametrize("devices", [1, 3])
def test_wrong_bits_that_all_share_are_no_evidence(devices):
    ruled = ruling(*(Fault(aten.tanh.default, five_percent) for _ in range(devices)))

    assert [fault[1:] for fault in named(ruled)] == [("aten.tanh.default", "reference", None)] * devices


@pytest.mark.parametrize("operator", [aten._softmax.default, aten._foreach_mul_.Scalar, aten.bernoulli_.float])
def test_the_repeat_names_a_lone_device_that_slips_once_in_fifty_calls(operator):
    ruled = ruling(Fault(operator, low_bit, every=50), repeats=50)

    assert named(ruled) == [("cpu:0", str(operator), "repeat", "unrepeatable")]


def test_a_slip_in_the_first_look_alone_is_still_named():
    once = Fault(aten._softmax.default, low_bit, calls=[1])
    ruled = ruling(None, once, looks=2, repeats=0)

    assert (named(ruled), ruled.tie) == ([("cpu:1", "aten._softmax.default", "repeat", "unrepeatable")], None)


def test_atomics_raise_no_alarm_and_what_follows_them_is_still_voted_on():
    def look(*more):
        faults = [Fault(aten.index_add.default, any_low_bit) for _ in range(3)]
        with contextlib.ExitStack() as stack:
            traces = {str(n): trace_of(step, fault, WITH_ATOMICS) for n, fault in enumerate(faults[:2])}
            for fault in more:
                stack.enter_context(fault)
            return traces | {"2": trace_of(step, faults[2], WITH_ATOMICS)}

    assert not votes.is_suspicious(look())
    assert named(votes.rule([look(Fault(aten.tanh.default, low_bit))])) == [
        ("2", "aten.tanh.default", "vote", "contrast")
    ]


def test_a_rare_gross_error_among_atomics_is_found_by_the_reference():
    ruled = ruling(None, Fault(aten.index_add.default, five_percent, every=50), kernels=WITH_ATOMICS, repeats=50)

    assert named(ruled) == [("cpu:1", "aten.index_add.default", "reference", "contrast")]


def test_a_kernel_wrongly_believed_deterministic_condemns_nobody():
    ruled = ruling(*(Fault(aten._softmax.default, any_low_bit) for _ in range(2)), repeats=10)

    assert ruled == votes.Ruling([], None, ["aten._softmax.default"])


def test_a_step_whose_data_differ_by_device_is_not_voted_on():
    def work():
        torch.seed()
        (torch.randn(8, 8) * random.SystemRandom().random()).exp()

    assert ruling(None, None, None, work=work) == votes.Ruling([], None, [])


def awkward_step():
    values = torch.randn(40, 40)
    torch.add(values, 1, out=values.view(40, 40))
    torch.add(values, 1, out=torch.empty(0))
    torch.empty(100).exp()
    (values * 1e30).norm(), (values * 1e-30).norm(), (values * 1e4).half().sum(0), values.log().softmax(0)
    values.bfloat16().div(0.1, rounding_mode="floor"), values.log().nan_to_num(), values.round().topk(5)
    values.to_sparse().mul(2), torch.fft.fft(values).conj().mul(2), values[:0].sum(0), values.nonzero()
    torch.linalg.qr(values), values.sum().item(), torch.ones(3, device="meta") + 1
    torch.rand(3, generator=torch.Generator().manual_seed(1))
    with torch.inference_mode():
        functional.batch_norm(values, values[0].clone(), values[1].abs()).relu_()


@pytest.mark.parametrize("devices", [1, 2])
def test_awkward_but_healthy_operations_raise_no_alarm(devices):
    assert ruling(*[None] * devices, work=awkward_step) == votes.Ruling([], None, [])


def test_large_operations_are_sampled_and_the_trace_says_so(monkeypatch):
    monkeypatch.setattr(assessment, "_SMALL", 10)
    values = torch.ones(20)
    trace = trace_of(lambda: [values.exp(), values.exp()])

    assert ([entry.error is not None for entry in trace.entries], trace.is_sampled) == ([True, False], True)
