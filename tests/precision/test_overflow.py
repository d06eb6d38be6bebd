import numpy as np
import pytest
import torch
from torch import nn

from pytest_accelsmoke.precision import Recorder
from tests.precision.faults import WrongKernel
from tests.precision.resnet import small_resnet, train
from tests.precision.support import findings_of, overflows_on_both_paths, planted_line


def overflows(work, overflow=True, **options):
    return findings_of(work, overflow=overflow, **options)


def half(*values):
    return torch.tensor(values, dtype=torch.float16)


def test_the_line_that_overflows_is_named():
    (finding,) = overflows(lambda: train(small_resnet("overflow"), 2), overflow=5)
    assert (finding.code, finding.op, finding.module) == ("overflow", "aten.mul.Tensor", "ResNet.layer2.1")
    assert (finding.source, finding.step, finding.rank) == (planted_line("overflow"), 0, 0)


def test_an_overflow_in_the_backward_pass_is_traced_to_its_forward_line():
    (finding,) = overflows(lambda: train(small_resnet("backward")))
    assert (finding.phase, finding.module, finding.source) == ("backward", "ResNet.layer2.1", planted_line("backward"))


def test_a_hand_written_backward_is_traced_to_the_line_that_applies_it():
    class Boost(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 1e5  # planted: boost

    def work():
        y = Boost.apply(half(1.0).requires_grad_().sin())  # planted: apply
        y.cos().sum().backward()

    (finding,) = overflows(work)
    assert (finding.source, finding.within) == (planted_line("apply", __file__), planted_line("boost", __file__))


def test_the_first_n_are_named_and_what_they_spoil_is_not():
    def work():
        for _ in range(3):
            spoilt = half(300.0).square()
            (spoilt - spoilt).sum()

    assert [finding.op for finding in overflows(work, overflow=2)] == ["aten.pow.Tensor_Scalar"] * 2


MASK = torch.ones(4, 4).tril().bool()
LOWEST = torch.finfo(torch.float16).min


@pytest.mark.parametrize(
    ("work", "code", "op"),
    [
        (lambda: half(300.0).mul_(300), "overflow", "mul_"),
        (lambda: half(1.0, 300.0)[1:].mul_(-300), "overflow", "mul_"),
        (lambda: half(65504.0) * 2, "overflow", "mul"),
        (lambda: (half(300.0) * -300).relu(), "overflow", "mul"),
        (lambda: torch.tensor([1e6]).half(), "overflow", "_to_copy"),
        (lambda: half(0.0).copy_(torch.tensor([1e6])), "overflow", "copy_"),
        (lambda: torch._foreach_mul_([half(1.0), half(300.0)], 300), "overflow", "_foreach_mul_"),
        (lambda: -torch.zeros(1).log(), "overflow", "log"),
        (lambda: torch.zeros(1).log().isfinite(), "overflow", "log"),
        (lambda: torch.zeros(1) / 0, "nan", "div"),
        (lambda: torch.full((2, 2), -torch.inf).softmax(-1), "nan", "_softmax"),
        (lambda: torch.addmm(half(-torch.inf, 0), half(300.0)[None], half(1, 300)[None]), "overflow", "addmm"),
        (lambda: nn.Linear(1, 1)(torch.tensor([torch.nan]) * 2), "nan-input", "lift_fresh"),
    ],
)
def test_faults(work, code, op):
    assert [(finding.code, finding.op.split(".")[1]) for finding in overflows_on_both_paths(work, 3)] == [(code, op)]


def accumulate():
    weight = torch.ones(1, dtype=torch.float16, requires_grad=True)
    for _ in range(2):
        (weight * 40000).sum().backward()


def refilled_by_numpy():
    x = torch.ones(3) * 2
    x.numpy()[1] = np.inf
    nn.Linear(3, 1)(x.mul_(2))


def spoilt_through_a_view():
    x = torch.ones(3) * 2
    x[1:].fill_(torch.inf)
    nn.Linear(3, 1)(x.mul_(2))


def diverge(foreach):
    weight = torch.ones(99, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=2e38, foreach=foreach)
    for _ in range(2):
        optimizer.zero_grad()
        (-weight[0]).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("work", "code", "op"),
    [
        (accumulate, "overflow", "add_"),
        (refilled_by_numpy, "inf-input", "addmm"),
        (spoilt_through_a_view, "inf-input", "addmm"),
        (lambda: diverge(foreach=False), "overflow", "add_"),
        (lambda: diverge(foreach=True), "overflow", "_foreach_add_"),
        (lambda: (torch.ones(99) * 3e38).mul_(2), "overflow", "mul_"),
        (lambda: torch.mul(torch.ones(3) * 3e38, 2, out=torch.zeros(3)), "overflow", "mul"),
        (lambda: nn.BatchNorm1d(1).half()(half(6e4, -6e4)[:, None]), "overflow", "native_batch_norm"),
    ],
)
def test_a_write_in_place_is_blamed_only_if_its_target_was_finite(work, code, op):
    (finding,) = overflows_on_both_paths(work, 1)
    assert (finding.code, finding.op.split(".")[1]) == (code, op)


def garbage():
    buffer = torch.empty(4, 4)
    buffer.numpy()[:] = float("nan")
    buffer[0] = 1
    buffer.index_copy_(0, torch.tensor([1]), torch.ones(1, 4)).clone()
    return torch.addmm(buffer, torch.ones(4, 4), buffer.normal_(), beta=0)


@pytest.mark.parametrize(
    "work",
    [
        lambda: torch.randn(4, 4).masked_fill(~MASK, -torch.inf).softmax(-1),
        lambda: (torch.randn(4, 4) + torch.full((4, 4), -torch.inf).triu(1)).mul_(0.5).t().log_softmax(0),
        lambda: (torch.randn(4, 4) + MASK.float().log()).softmax(-1),
        lambda: ((~MASK).half() * LOWEST - 100).softmax(-1),
        lambda: (~MASK).half() * LOWEST + torch.full((4, 4), -100.0).half(),
        lambda: ((~MASK).float() * -1e9).half().softmax(-1),
        lambda: torch.full((2,), torch.finfo(torch.float32).min).bfloat16(),
        lambda: torch.minimum(torch.tensor(torch.inf), torch.ones(())),
        lambda: torch.arange(3.0).log().long(),
        lambda: torch.tensor([1e6]).clamp(max=65504).half().abs(),
        lambda: half(32752.0) * 2,
        lambda: torch.tensor([1.0, torch.nan]).mul(2).nanmean(),
        lambda: torch.full((4,), 3e38) * 1,
        lambda: nn.functional.normalize(torch.zeros(2, 2, requires_grad=True)).std().backward(),
        garbage,
    ],
)
def test_deliberate_extremes_are_no_alarm(work):
    assert overflows_on_both_paths(work, 1) == []


def test_a_result_cut_down_to_65504_is_found():
    with WrongKernel(torch.ops.aten.mul.Tensor, 1, lambda result: result.clamp_(max=65504)):
        (finding,) = overflows(lambda: train(small_resnet("overflow")))
    assert (finding.code, finding.source) == ("saturation", planted_line("overflow"))


def test_a_line_can_be_skipped():
    def work():
        one = torch.ones(1)
        torch.nan_to_num(one / 0)  # planted: skipped

    assert overflows(work, skip=planted_line("skipped", __file__).rpartition("/")[2]) == []


def train_scaled(model, loss_of, steps, scale):
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, backoff_factor=0.125)
    for _ in range(steps):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = loss_of(model)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


def test_a_backward_pass_that_no_loss_scale_can_save_is_found():
    def root_of_zero(model):
        return (model(torch.ones(1, 2)) * 0).sqrt().sum()  # planted: root

    with Recorder(overflow=True) as short:
        train_scaled(nn.Linear(2, 2), root_of_zero, 2, scale=65536)
    assert [(finding.severity, finding.code) for finding in short.findings] == [("note", "scaler-skipped")]
    (finding,) = overflows(lambda: train_scaled(nn.Linear(2, 2), root_of_zero, 8, scale=65536))
    assert (finding.source, finding.step) == (planted_line("root", __file__), 7)


def test_a_loss_scaler_does_not_excuse_the_forward_pass():
    (finding,) = overflows(lambda: train_scaled(nn.Linear(2, 2), lambda m: m(torch.full((1, 2), 1e5)).sum(), 1, 8))
    assert finding.phase == "forward"


@pytest.mark.parametrize(("family", "attention"), [("llama", "sdpa"), ("gpt2", "eager"), ("t5", "eager")])
def test_a_healthy_transformer_under_autocast_raises_no_alarm(family, attention):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    extras = {"llama": {"intermediate_size": 32}, "t5": {"d_ff": 32, "num_decoder_layers": 1}}.get(family, {})
    config = transformers.AutoConfig.for_model(family, **sizes, **extras, decoder_start_token_id=0)
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation=attention).train()
    tokens, mask = torch.randint(50, (2, 12)), torch.ones(2, 12, dtype=torch.long)
    mask[0, :4] = 0
    with Recorder(overflow=True, reference="cpu") as recorder:
        scale = train_scaled(model, lambda m: m(tokens, attention_mask=mask, labels=tokens).loss, 5, scale=2.0**21)
    assert 2.0**6 < scale < 2.0**21, "some steps were skipped, and some were not"
    assert recorder.failures == []
