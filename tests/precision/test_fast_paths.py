"""The fast paths must give just what the long way gives."""

import ctypes
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from pytest_accelsmoke.precision import Recorder
from pytest_accelsmoke.precision.record import bindings, dispatch, session
from pytest_accelsmoke.precision.record.memory import MOST_ELEMENTS, is_surely_finite, summarise_memory
from pytest_accelsmoke.precision.record.storages import KNOWS_SHARING
from tests.precision.resnet import small_resnet, train
from tests.precision.support import operations, overflows_on_both_paths

needs_fast_paths = pytest.mark.skipif(not KNOWS_SHARING, reason="this torch always takes the long way")


def fit(model, batch, optimizer_type=torch.optim.AdamW, **options):
    optimizer = optimizer_type(model.parameters(), **options)

    def closure():
        optimizer.zero_grad()
        result = model(batch)
        loss = (result[0] if isinstance(result, tuple) else result).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        return loss

    for _ in range(2):
        optimizer.step(closure)


def transformer(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    fit(nn.Sequential(nn.Embedding(9, 8), layer, nn.GELU()), torch.randint(9, (2, 5)), **options)


def normalisation():
    layers = nn.BatchNorm2d(4, affine=False, track_running_stats=False), nn.GroupNorm(2, 4), nn.BatchNorm2d(4).eval()
    model = nn.Sequential(nn.Conv2d(3, 4, 3), *layers, nn.InstanceNorm2d(4, track_running_stats=True))
    model[0].bias.requires_grad = model[2].weight.requires_grad = False
    fit(model, torch.randn(2, 3, 6, 6).to(memory_format=torch.channels_last), torch.optim.LBFGS, max_iter=2)


def recomputation():
    x = torch.randn(3, 3, requires_grad=True)
    (gradient,) = torch.autograd.grad(
        checkpoint(nn.Linear(3, 3), x, use_reentrant=False).sin().sum(), x, create_graph=True
    )
    gradient.sum().backward()


class Tagged(torch.Tensor):
    pass


def unusual_tensors():
    x, z = torch.randn(3, 3), torch.randn(3, 3, dtype=torch.complex64)
    z @ z.conj(), x.sum(), torch._neg_view(x).clone(), x.as_subclass(Tagged) + 1, 2 - x, torch.mul(2, 3)
    x.t() + x[:, :1], x[1:] * 1e-30, x.log(), x.half() * 2, x.double().sum(), x > 0, torch.ones(0) + 1
    torch.ones(3, device="meta") * 2, x.to_sparse().mul_(2)._values() + 1, torch.cat([torch.empty(0), x[0]])
    torch.add(x, 1, out=torch.empty(3, 3)).sum(), torch.empty(2, 3)[0].copy_(x[0]).clone(), x.sort()
    x.view(torch.int32) + 1, torch.view_copy(x, (9,)) + 1, torch.ones(MOST_ELEMENTS + 1).neg_()
    x.numpy()[0] = 5
    x.sum()
    with FakeTensorMode():
        torch.ones(3) * 2
    with torch.inference_mode():
        nn.Linear(3, 2)(x.t().reshape(1, 3, 3)).contiguous()


WORK = {
    "resnet": lambda: train(small_resnet(), 2),
    "autocast": lambda: train(small_resnet(), 1, autocast=torch.bfloat16),
    "transformer": transformer,
    "foreach": lambda: transformer(foreach=True),
    "recurrent": lambda: fit(nn.LSTM(3, 4), torch.randn(2, 2, 3), torch.optim.RMSprop),
    "normalisation": normalisation,
    "recomputation": recomputation,
    "unusual tensors": unusual_tensors,
}


@needs_fast_paths
@pytest.mark.parametrize("name", WORK)
def test_the_fast_path_writes_the_same_dump(tmp_path, monkeypatch, name):
    dumps, went_fast = [], []
    for way in ("fast", "long"):
        with Recorder(tmp_path / way, seed=0):
            torch.ones(2, 2) @ torch.ones(2, 2)
            went_fast.append(dispatch.current_sessions()[0].fast_step == 0)
            WORK[name]()
        dumps.append(operations(tmp_path / way))
        monkeypatch.setattr(session, "_has_fast_path", lambda options: False)
    assert went_fast == [True, False]
    assert dumps[0] == dumps[1]


@pytest.mark.parametrize("name", [name for name in WORK if name != "unusual tensors"])
def test_the_fast_path_counts_the_same_operations(tmp_path, name):
    counts = []
    for out in (None, tmp_path):
        with Recorder(out, overflow=True, seed=0) as recorder:
            WORK[name]()
        counts.append(recorder.operations)
    assert counts[0] == counts[1]
    assert not recorder.failures


@pytest.mark.filterwarnings("ignore:put_ does not have")
@pytest.mark.parametrize("options", [{"overflow": True}, {"out": "dump"}])
def test_a_kernel_that_is_not_deterministic_is_reported_and_runs_once(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    with Recorder(seed=0, **options) as recorder:
        x = torch.ones(2, 2) @ torch.ones(2, 2)
        x.put_(torch.tensor([0]), torch.ones(1))
    assert [(finding.code, finding.op) for finding in recorder.findings] == [("not-deterministic", "aten.put_.default")]
    assert (x.flatten().tolist(), recorder.operations) == ([1, 2, 2, 2], 6)


@pytest.mark.parametrize("factor", [1.5, -1.5, torch.tensor(1.5)])
def test_a_product_in_place_is_scanned_if_it_can_grow(factor):
    (finding,) = overflows_on_both_paths(lambda: torch.full((3,), 3e38).mul_(0.9).relu_().mul_(factor), 1)
    assert (finding.code, finding.op) == ("overflow", "aten.mul_.Tensor")


class Hidden(torch.optim.SGD):
    """Like an optimizer with a kernel of its own, it ends with a write that the dispatcher does not see."""

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        weight.mul_(0.5)
        ctypes.c_float.from_address(weight.data_ptr()).value = 7


@pytest.mark.parametrize(("optimizer_type", "after"), [(torch.optim.SGD, 0), (Hidden, 7)])
def test_a_weight_is_read_in_the_next_step_as_the_optimizer_left_it(tmp_path, optimizer_type, after):
    weight = nn.Parameter(torch.ones(1))
    optimizer = optimizer_type([weight], lr=1)
    with Recorder(tmp_path):
        for _ in range(2):
            weight.sum().backward()
            optimizer.step()
    assert [op.inputs[0].summary.max for op in operations(tmp_path) if op.kind == "reduction"] == [1, after]


def test_a_write_that_is_not_seen_shows_in_the_next_step(tmp_path):
    with Recorder(tmp_path) as recorder:
        x = torch.ones(1)
        x.sum()
        ctypes.c_float.from_address(x.data_ptr()).value = 7
        recorder.step()
        x.sum()
    assert [op.inputs[0].summary.max for op in operations(tmp_path)[1:]] == [1, 7]


class Spy(TorchDispatchMode):
    """Runs each call through its binding, to see where that arrives."""

    def __init__(self, inner=False):
        super().__init__()
        self.inner, self.calls, self.checked = inner, [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, repr([id(a) if isinstance(a, torch.Tensor) else a for a in args]), kwargs))
        if self.inner or str(func) not in bindings.OPERATORS:
            return func(*args, **kwargs)
        with Spy(inner=True) as spy:
            result = bindings.kernel_of(func)(*args, **kwargs)
        assert spy.calls == self.calls[-1:]
        self.checked.add(str(func))
        return result


@needs_fast_paths
def test_each_binding_comes_to_its_operator():
    with Spy() as spy:
        for work in ("resnet", "transformer"):
            WORK[work]()
        x = torch.ones(2, 2)
        torch.sub(x.softmax(0), x, alpha=2), torch.div(2, x), torch.mul(2, 3), x.add_(True), x.addmm(x, x, beta=0)
    assert spy.checked == set(bindings.OPERATORS)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from([1, 2, 100, 8191, 8192, 8193, 16384, 40000]), st.integers(0, 40000), st.floats(width=32))
def test_any_element_anywhere_is_measured(count, at, value):
    # The neighbours would show if it read past either end.
    x = torch.full((count + 2,), math.nan)[1:-1].copy_(torch.linspace(-1, 2, count))
    x[at % count] = value
    if abs(value) < 1e18 or not math.isfinite(value):
        assert is_surely_finite(x.data_ptr(), count) == math.isfinite(value)
    summary, wide = summarise_memory(x.data_ptr(), count), x.double()
    if summary is None:
        assert not 1e-15 < wide.abs().max() < 1e15
    else:
        assert summary[:2] == (x.min().item(), x.max().item())
        assert summary[2:4] == pytest.approx((wide.mean().item(), wide.norm().item()), rel=1e-4, abs=1e-6)
