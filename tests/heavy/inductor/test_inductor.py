"""`--compiled` with the real Inductor, which needs a C++ compiler."""

import pytest
import torch
import transformers
from torch import nn
from torch._inductor import config

from pytest_accelsmoke.precision import Recorder


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    with config.patch(compile_threads=1):
        yield


@config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})
def test_a_wrong_generated_kernel_is_traced_to_its_module():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Sequential(nn.Linear(8, 8), nn.ReLU()), nn.Linear(8, 2))
    with Recorder(compiled=True, seed=0) as recorder:
        torch.compile(model)(torch.randn(4, 8)).sum().backward()
    assert [(finding.op, finding.module) for finding in recorder.findings] == [("relu", "Sequential.2.1")]


def test_a_healthy_transformer_with_dropout_in_bfloat16_passes():
    sizes = {"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}
    with Recorder(compiled=True, seed=0) as recorder:
        model = torch.compile(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).train())
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            tokens = torch.randint(64, (2, 12))
            with torch.autocast("cpu"):
                loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert recorder.findings == []
