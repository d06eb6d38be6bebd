"""Infinities that no operation made, and losses that are infinite."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_accelsmoke.precision import Recorder
from tests.precision.support import overflows_on_both_paths, planted_line

LAST = torch.arange(5) == 4
ALL_LABELS, OPEN_LABELS = torch.arange(10) % 5, torch.arange(10) % 4


def found(work):
    return overflows_on_both_paths(work, 5)


def features(value=np.inf):
    array = np.ones((8, 4), np.float32)
    array[2, 1] = value
    return torch.from_numpy(array)


def logits():
    return nn.Linear(4, 5)(torch.randn(10, 4))


def masked(value=-torch.inf):
    return logits().masked_fill(LAST, value)  # planted: mask


def standardised(x):
    return (x - x.mean(0)) / x.std(0)


LOADED = features()


@pytest.mark.parametrize(
    "work",
    [
        lambda: nn.Linear(4, 5)(features()).sum().backward(),
        lambda: nn.Linear(4, 5)(features(-np.inf)).sum().backward(),
        lambda: nn.Linear(4, 5)(LOADED),
        lambda: nn.Linear(4, 5).half()((features() / 255).half().t().contiguous().t()),
        lambda: nn.Conv1d(8, 2, 3)(features()),
        lambda: nn.LayerNorm(4)(features()),
        lambda: nn.Linear(4, 5)(standardised(features())),
        lambda: nn.Linear(4, 5)(features().mul_(2)),
        lambda: nn.Linear(4, 5)(next(iter(torch.utils.data.DataLoader(features(), batch_size=4)))),
        lambda: functional.linear(torch.ones(3, 4), LOADED),
    ],
)
def test_an_infinity_in_the_data_or_the_weights_blames_the_data(work):
    (finding,) = found(work)
    assert (finding.code, finding.blame) == ("inf-input", "data")
    assert "came in with the data" in finding.message


def test_a_mask_that_reaches_a_layer_is_traced_to_its_line():
    (finding,) = found(lambda: nn.Linear(5, 2)(masked()))
    assert (finding.code, finding.headline) == ("inf-input", "infinity from a mask")
    assert planted_line("mask", __file__) in finding.message


def test_a_fully_masked_row_names_its_mask():
    (finding,) = found(lambda: masked()[:, 4:].softmax(-1))
    assert (finding.code, finding.op) == ("nan", "aten._softmax.default")
    assert planted_line("mask", __file__) in finding.message


def without_gradients(work):
    return torch.no_grad()(work)


@pytest.mark.parametrize(
    "work",
    [
        lambda: functional.cross_entropy(masked(), ALL_LABELS).backward(),
        lambda: functional.cross_entropy(masked(), OPEN_LABELS, label_smoothing=0.1).backward(),
        lambda: functional.cross_entropy(logits() + torch.tensor([0, 0, 0, 0, -np.inf]), ALL_LABELS).backward(),
        without_gradients(lambda: functional.cross_entropy(masked(), ALL_LABELS)),
        without_gradients(lambda: functional.cross_entropy(masked(), ALL_LABELS, reduction="none").mean()),
        without_gradients(lambda: -masked().log_softmax(-1).gather(1, ALL_LABELS[:, None]).mean()),
        lambda: (masked().logsumexp(-1) - masked()[:, 4]).mean().backward(),
        without_gradients(lambda: (masked().logsumexp(-1) - masked()[:, 4]).mean()),
        without_gradients(lambda: (logits()[:8, :4] - features()).square().mean()),
        lambda: masked().sum().backward(),
        lambda: functional.mse_loss(logits()[:8, :4], features()).backward(),
        lambda: (logits()[:8, :4] - features()).abs().mean().backward(),
        lambda: (logits()[:8, :4] - features()).abs().mean().item(),
    ],
)
def test_an_infinite_loss_that_no_operation_made_is_reported(work):
    assert [(finding.code, finding.blame) for finding in found(work)] == [("infinite-loss", "data")]


def test_an_infinite_loss_under_a_loss_scaler_is_reported():
    def work():
        torch.amp.GradScaler("cpu").scale(functional.cross_entropy(masked(), ALL_LABELS)).backward()

    assert [finding.code for finding in found(work)] == ["infinite-loss"]


@pytest.mark.parametrize(
    ("work", "op"),
    [
        (lambda: functional.cross_entropy(logits() + (~LAST).float().log(), ALL_LABELS).backward(), "log"),
        (lambda: functional.cross_entropy((logits() * 1e6).half(), ALL_LABELS).backward(), "_to_copy"),
        (lambda: nn.Linear(4, 5)(features(1e38) * 10), "mul"),
        (lambda: nn.Linear(4, 5)(features(1e38).mul_(10)), "mul_"),
        (lambda: masked().softmax(-1).mul(1e6).half(), "_to_copy"),
    ],
)
def test_an_infinity_that_an_operation_made_is_still_its_own(work, op):
    assert [(finding.code, finding.op.split(".")[1]) for finding in found(work)] == [("overflow", op)]


def test_a_loss_that_overflows_on_a_finite_mask_says_so():
    (finding,) = found(lambda: functional.cross_entropy(masked(torch.finfo().min), ALL_LABELS))
    assert "as a mask writes it" in finding.message


def attend():
    mask = torch.from_numpy(np.triu(np.full((4, 4), -np.inf, np.float32), 1))
    x = torch.randn(2, 4, 8, requires_grad=True)
    functional.scaled_dot_product_attention(x, x, x, attn_mask=mask).sum().backward()
    nn.MultiheadAttention(8, 2, batch_first=True)(x, x, x, attn_mask=mask)[0].sum().backward()


def ctc():
    scores = torch.randn(2, 1, 4, requires_grad=True).log_softmax(-1)
    functional.ctc_loss(scores, torch.tensor([[1, 2, 3]]), [2], [3], zero_infinity=True).backward()


@pytest.mark.parametrize(
    "work",
    [
        attend,
        ctc,
        lambda: functional.cross_entropy(masked(), OPEN_LABELS).backward(),
        lambda: functional.cross_entropy(logits() + (~LAST).float().log(), OPEN_LABELS).backward(),
        lambda: functional.cross_entropy(masked(), ALL_LABELS, reduction="none")[ALL_LABELS < 4].mean().backward(),
        lambda: nn.Linear(4, 5)(features().nan_to_num(posinf=0)).sum().backward(),
        lambda: nn.Linear(4, 5)(features().clamp(-5, 5)).sum().backward(),
        lambda: masked().min().item(),
        lambda: masked().log_softmax(-1).topk(2).values.sum().backward(),
        lambda: torch.minimum(torch.tensor(torch.inf), logits().sum()).backward(),
        lambda: features().mean().item(),
        lambda: (features() - torch.ones(4)).mean().item(),
        lambda: (logits()[:8, :4] - features())[features().isfinite()].square().mean().backward(),
    ],
)
def test_an_infinity_that_does_no_harm_is_no_alarm(work):
    assert found(work) == []


def test_under_a_narrow_scope_an_infinity_from_outside_only_warns():
    with Recorder(overflow=True, kinds="matmul") as recorder:
        nn.Linear(4, 5)(features(1e38) * 10)
    assert [(finding.code, finding.severity) for finding in recorder.findings] == [("inf-input", "warn")]
