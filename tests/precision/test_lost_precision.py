"""A comparison names the operation that lost the precision, not the one that showed it."""

import pytest
import torch
from torch import nn

from pytest_accelsmoke.precision.compare.comparison import compare
from tests.precision.faults import WrongKernel
from tests.precision.resnet import small_resnet
from tests.precision.support import planted_line, record

FREQUENCIES = 10000 ** -(torch.arange(8) / 8)


def compared(tmp_path, work, dtypes=(torch.float32, torch.bfloat16), **options):
    dumps = [
        record(tmp_path / name, lambda d=d: work(d), seed=0, **options) for name, d in zip("ab", dtypes, strict=True)
    ]
    return compare(*dumps)


def rotate(angles):
    even, odd = torch.randn(2, *angles.shape)
    return even * angles.cos() - odd * angles.sin()


def cast_positions(dtype):
    positions = torch.arange(2048).to(dtype)  # planted: cast_positions
    rotate(torch.outer(positions, FREQUENCIES.to(dtype)))


def narrow_range(dtype):
    positions = torch.arange(4096, dtype=dtype)  # planted: narrow_range
    rotate(positions.float()[:, None] * FREQUENCIES)


def cast_angles(dtype):
    angles = torch.outer(torch.arange(2048.0), FREQUENCIES).to(dtype)  # planted: cast_angles
    rotate(angles.float())


def under_autocast(dtype):
    with torch.autocast("cpu", enabled=dtype is not torch.float32):
        angles = FREQUENCIES[:, None] @ torch.arange(2048.0)[None]  # planted: under_autocast
        rotate(torch.cat([angles, angles]))


def exponential(dtype):
    scores = (torch.rand(500) * 8 + 70).to(dtype)  # planted: exponential
    scores.float().exp().sum()


def large_logits(dtype):
    scores = (torch.randn(40, 40) + 300).to(dtype)  # planted: large_logits
    scores.softmax(-1)


def variance(dtype):
    x = (torch.randn(64, 64) + 100).to(dtype)  # planted: variance
    x.square().mean(0) - x.mean(0).square()


def offset_norm(dtype):
    x = (torch.randn(64, 64) + 1000).to(dtype)  # planted: offset_norm
    nn.functional.layer_norm(x.float(), [64])


def schedule(dtype):
    alphas = (1 - torch.linspace(1e-4, 2e-3, 1000)).to(dtype)  # planted: schedule
    alphas.cumprod(0)


def power(dtype):
    decay = (1 - torch.rand(500) / 100).to(dtype)  # planted: power
    decay.float() ** 200


TRIGONOMETRIC = [cast_positions, narrow_range, cast_angles, under_autocast]


@pytest.mark.parametrize(
    ("work", "tensors"),
    [(work, True) for work in (*TRIGONOMETRIC, exponential, large_logits, variance, offset_norm, schedule, power)]
    + [(work, False) for work in (*TRIGONOMETRIC, variance)],
)
def test_the_rounding_is_named(tmp_path, work, tensors):
    comparison = compared(tmp_path, work, tensors=tensors)
    (finding,) = [finding for finding in comparison.findings if finding.severity == "fail"]
    assert (finding.code, finding.source) == ("precision-lost", planted_line(work.__name__, __file__))
    assert "in dump B" in finding.message
    assert "bfloat16" in finding.message
    assert comparison.counts["differs"] == 1


def test_either_dump_may_be_the_narrow_one(tmp_path):
    finding = compared(tmp_path, narrow_range, (torch.float16, torch.float32), tensors=True).findings[0]
    assert "in dump A" in finding.message
    assert "cannot tell 2048 from 2049" in finding.message


def test_values_that_were_rounded_before_the_recording_are_said_to_be(tmp_path):
    angles = {dtype: (torch.arange(999.0) * 1.37).to(dtype) for dtype in (torch.float32, torch.bfloat16)}
    finding = compared(tmp_path, lambda dtype: angles[dtype].cos(), tensors=True).findings[0]
    assert (finding.code, finding.severity) == ("precision-lost", "fail")
    assert "from outside the recording" in finding.message


@pytest.mark.parametrize("tensors", [False, True])
def test_a_rounding_that_nothing_magnifies_passes(tmp_path, tensors):
    def work(dtype):
        rotate(torch.outer(torch.arange(2048.0), FREQUENCIES)).to(dtype).softmax(-1)
        torch.rand(500).to(dtype).cos()
        with torch.no_grad(), torch.autocast("cpu", enabled=dtype is not torch.float32):
            small_resnet()(torch.randn(4, 3, 64, 64))

    assert {finding.severity for finding in compared(tmp_path, work, tensors=tensors).findings} <= {"note"}


def test_a_wrong_cosine_is_still_named(tmp_path):
    def work(dtype):
        with WrongKernel(torch.ops.aten.cos.default, int(dtype is torch.bfloat16), lambda result: result.mul_(1.2)):
            record(tmp_path / str(dtype), lambda: (torch.rand(500) * 5).to(dtype).cos(), seed=0, tensors=True)
        return tmp_path / str(dtype)

    finding = compare(work(torch.float32), work(torch.bfloat16)).findings[0]
    assert (finding.code, finding.op) == ("differs", "aten.cos.default")


def test_a_cosine_that_magnifies_healthy_rounding_in_one_dtype_is_not_blamed(tmp_path):
    def work():
        rotate(torch.outer(torch.arange(0.0, 10**5, 50), FREQUENCIES))

    first = record(tmp_path / "a", work, seed=0, tensors=True)
    with WrongKernel(torch.ops.aten.mul.Tensor, 1, lambda result: result.mul_(1 + 1.2e-7)):
        comparison = compare(first, record(tmp_path / "b", work, seed=0, tensors=True))
    assert not comparison.differs
    assert comparison.counts["drift"]


@pytest.mark.parametrize("tensors", [False, True])
def test_gradients_that_a_cast_regroups_are_no_difference(tmp_path, tensors):
    class Norm(nn.Module):
        def forward(self, x):
            wide = x.float()
            return (wide * wide.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)

    def work(dtype):
        model = nn.Sequential(nn.Linear(32, 32), Norm(), nn.Linear(32, 32)).to(dtype)
        x = model[0](torch.randn(48, 32).to(dtype))
        (x + model[2](model[1](x))).float().square().sum().backward()

    assert not compared(tmp_path, work, tensors=tensors).differs
