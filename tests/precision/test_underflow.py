import pytest
import torch
from torch import nn

from pytest_accelsmoke.precision import Recorder


def train(weight, dtype=torch.float16, scale=None, model=None, autocast=True):
    torch.manual_seed(0)
    model = model or nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    optimizer = torch.optim.SGD(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=bool(scale))
    with Recorder(overflow=True) as recorder:
        for step_weight in weight if isinstance(weight, list) else [weight] * 2:
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=autocast):
                output = model(torch.randn(64, 16, dtype=next(model.parameters()).dtype))
            scaler.scale(step_weight * output.float().square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    return recorder.findings


def test_gradients_that_are_all_flushed_fail_the_run():
    (finding,) = train(1e-6)
    assert (finding.code, finding.severity, finding.phase) == ("underflow", "fail", "backward")
    assert "flushed 100% of its gradient" in finding.message
    assert "4 of 4 parameters" in finding.message
    assert "GradScaler" in finding.fix


def test_a_model_in_float16_is_watched_too():
    (finding,) = train(1e-6, model=nn.Linear(16, 16).half(), autocast=False)
    assert (finding.code, finding.severity) == ("underflow", "fail")


def test_a_part_that_is_flushed_only_warns():
    assert [(finding.code, finding.severity) for finding in train(5e-5)] == [("underflow", "warn")]


def test_an_underflow_that_starts_later_has_its_step():
    assert [(finding.code, finding.step) for finding in train([1, 1, 1, 1e-6])] == [("underflow", 3)]


def test_the_layer_that_flushes_is_named():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16))
    nn.init.constant_(model[1].weight, 1e-7)
    (finding,) = train(1, model=model)
    assert (finding.op, finding.module, finding.severity) == ("aten.mm.default", "Sequential.1", "warn")


def test_a_loss_scale_that_is_too_small_is_named():
    (finding,) = train(1e-7, scale=2)
    assert "at a loss scale of 2" in finding.message


@pytest.mark.parametrize("options", [{"weight": 1}, {"scale": 2.0**24}, {"dtype": torch.bfloat16}, {"weight": 0}])
def test_healthy_gradients_are_no_alarm(options):
    assert train(**{"weight": 1e-6, **options}) == []


def test_gradients_that_are_truly_zero_are_no_alarm():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 16))
    nn.init.zeros_(model[3].weight)
    assert train(1, model=model, scale=2.0**16) == []
