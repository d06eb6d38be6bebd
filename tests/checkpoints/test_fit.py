import argparse
import json
import socket
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.tensor import Shard

from tests.checkpoints.making import (
    SIZES,
    TOKENS,
    cut,
    edit_json,
    prefixed,
    pretrained,
    save_rank_files,
    save_zero,
    saved,
    swap,
    without,
)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"{host} was looked up"))


@pytest.fixture(scope="module")
def llama():
    return pretrained("LlamaForCausalLM", architectures=["LlamaForCausalLM"])


@pytest.fixture
def fit_llama(run, tmp_path, llama):
    def fit(state, **settings):
        (tmp_path / "config.json").write_text(json.dumps(llama.config.to_dict() | settings))
        return run("fit", saved(tmp_path / "pytorch_model.bin", state))

    return fit


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("LlamaForCausalLM", {"tie_word_embeddings": True}),
        ("GPT2LMHeadModel", {}),
        ("BertForMaskedLM", {}),
        ("T5ForConditionalGeneration", {"d_ff": 8, "d_kv": 4}),
        ("GPTNeoXForCausalLM", {}),
        ("MixtralForCausalLM", {"num_key_value_heads": 2, "num_local_experts": 3}),
    ],
)
def test_ties_and_renamed_keys_are_no_alarm_and_a_lost_key_is(run, tmp_path, class_name, settings):
    pretrained(class_name, **settings).save_pretrained(tmp_path)
    run("fit", tmp_path).assert_healthy()
    state = {name: value.clone() for name, value in load_file(tmp_path / "model.safetensors").items()}
    lost = max(name for name in state if ".1." in name and name.endswith("weight"))
    saved(tmp_path / "model.safetensors", without(state, lost))
    result = run("fit", tmp_path)
    assert (result.status, result.json["missing"]) == (1, [lost])


def test_a_base_model_fits_the_model_with_a_tied_head(run, tmp_path):
    pretrained("GPT2Model").save_pretrained(tmp_path / "base")
    pretrained("GPT2LMHeadModel").save_pretrained(tmp_path / "head")
    run("fit", tmp_path / "base", "--config", tmp_path / "head").assert_healthy()


def test_an_old_bert_file_fits(run, tmp_path):
    model = pretrained("BertForPreTraining", architectures=["BertForMaskedLM"])
    model.config.save_pretrained(tmp_path)
    state = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): value for name, value in model.state_dict().items()}
    saved(tmp_path / "pytorch_model.bin", state | {"bert.embeddings.position_ids": torch.arange(9)})
    run("fit", tmp_path).assert_healthy()


def test_a_lost_expert(run, tmp_path):
    pretrained("MixtralForCausalLM", num_key_value_heads=2, num_local_experts=3).save_pretrained(tmp_path)
    state = without(load_file(tmp_path / "model.safetensors"), "layers.1.block_sparse_moe.experts.2.w1")
    run("fit", saved(tmp_path / "lost.pt", state)).assert_fault("missing-keys", "experts.2.w1")


@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ({"num_hidden_layers": 40}, "layer-count", "the checkpoint has 4 layers and the model 40"),
        ({"num_hidden_layers": 2}, "layer-count", "the model has 2 layers and the checkpoint 4"),
        ({"vocab_size": 50}, "vocabulary-size", "37 tokens and the model 50"),
        ({"intermediate_size": 10}, "shape-mismatch", "mlp"),
    ],
)
def test_another_config(fit_llama, llama, settings, code, words):
    fit_llama(llama.state_dict(), **settings).assert_fault(code, words)


@pytest.mark.parametrize(
    ("lost", "code", "words"),
    [
        (["1.self_attn", "3.self_attn"], "pruned-blocks", "model.layers.{1,3}.self_attn.*"),
        (["1.input_layernorm"], "missing-keys", "input_layernorm"),
        (["lm_head"], "missing-head", "lm_head.weight"),
        (["2.mlp.up_proj"], "missing-keys", "model.layers.2.mlp.up_proj.weight"),
        (["embed", "mlp", "self_attn"], "partial-weights", "10 of 39 keys"),
    ],
)
def test_absent_keys_get_their_cause(fit_llama, llama, lost, code, words):
    fit_llama(without(llama.state_dict(), *lost)).assert_fault(code, words)


def test_a_prefix_does_not_hide_a_second_cause(fit_llama, llama):
    state = {f"module.{name}": value for name, value in llama.state_dict().items()}
    fit_llama(state).assert_fault("key-prefix", "`module.`")
    assert fit_llama(state, vocab_size=50).codes == ["key-prefix", "vocabulary-size"]


def test_a_prefix_on_keys_that_transformers_renames(run, tmp_path):
    text = SIZES | TOKENS
    config = transformers.LlavaConfig(text_config=text | {"model_type": "llama"}, vision_config=SIZES)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    state = {f"module.{name}": value for name, value in load_file(tmp_path / "model.safetensors").items()}
    assert run("fit", saved(tmp_path / "wrapped.pt", state)).codes == ["key-prefix"]


def test_an_adapter_with_or_without_a_config(run, fit_llama, tmp_path):
    state = {f"base_model.model.model.layers.0.self_attn.q_proj.lora_{side}.weight": torch.ones(2) for side in "AB"}
    run("fit", saved(tmp_path / "adapter_model.bin", state)).assert_fault("adapter-only")
    fit_llama(state).assert_fault("adapter-only")


def test_placeholders(fit_llama, llama):
    state = {name: torch.empty(0) if value.dim() > 1 else value for name, value in llama.state_dict().items()}
    fit_llama(state).assert_fault("zero3-placeholders")


def test_remote_code_is_not_run(fit_llama, llama, tmp_path):
    (tmp_path / "custom.py").write_text("raise SystemExit('ran')")
    result = fit_llama(llama.state_dict(), model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    result.assert_usage_error("remote code is never run")


@pytest.mark.parametrize("options", [[], ["--untie", "--max-shard-size=9KB"]])
def test_transformers_loads_a_merged_model(run, tmp_path, options):
    model = pretrained("LlamaForCausalLM", tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path / "run")
    run("merge", saved(tmp_path / "run" / "w.pt", model.state_dict()), tmp_path / "out", *options).assert_healthy()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", use_kernels=False)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_nested_weights_fail_only_under_the_name_that_from_pretrained_loads(run, fit_llama, llama, tmp_path):
    fit_llama({"net": llama.state_dict(), "epoch": 3}).assert_fault("nested-state", "`net`")
    wrapped = fit_llama({"state_dict": prefixed("lm.", llama.state_dict())})
    assert wrapped.codes == ["nested-state", "key-prefix"]
    in_parts = {"model": llama.model.state_dict(), "lm_head": llama.lm_head.state_dict()}
    assert fit_llama(in_parts).codes[0] == "nested-state"
    assert fit_llama({"a": llama.state_dict(), "b": llama.state_dict()}).codes[0] == "nested-state"
    own_name = run("fit", saved(tmp_path / "last.pt", {"net": llama.state_dict(), "epoch": 3}))
    assert (own_name.status, own_name.codes) == (0, ["load-hint"])


def test_a_pickle_that_weights_only_refuses(fit_llama, llama):
    fit_llama(llama.state_dict() | {"args": argparse.Namespace()}).assert_fault("unloadable-file", "argparse.Namespace")


@pytest.mark.parametrize("ranks", [1, 3])
def test_distributed_tensors_are_no_model(run, llama, tmp_path, ranks):
    first, *_ = save_rank_files(tmp_path, llama.state_dict(), (ranks,), lambda _: [Shard(0)])
    llama.config.save_pretrained(tmp_path)
    run("fit", tmp_path).assert_healthy()
    first.rename(tmp_path / "pytorch_model.bin")
    run("fit", tmp_path).assert_fault("one-rank-shard" if ranks > 1 else "unloadable-file", "DTensor")


def test_one_ranks_rows_as_plain_tensors(fit_llama, llama):
    fit_llama({name: value.chunk(4)[0] for name, value in llama.state_dict().items()}).assert_fault("one-rank-shard")


def test_a_transposed_weight(fit_llama, llama):
    state, name = llama.state_dict(), "model.layers.2.mlp.down_proj.weight"
    fit_llama(state | {name: state[name].T}).assert_fault("transposed", name)


@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification"])
def test_the_head_of_another_task_is_no_prefix(fit_llama, task):
    result = fit_llama(pretrained(f"LlamaFor{task}").state_dict())
    assert result.codes == ["missing-head", "unused-head"]


def test_unused_keys_are_a_fault_only_inside_the_models_layers(fit_llama, llama):
    extras = {
        "vision.proj.weight": torch.ones(2, 2),
        "model.layers.0.input_layernorm.num_batches_tracked": torch.ones(1),
    }
    result = fit_llama(llama.state_dict() | extras | {"model.layers.0.self_attn.bias": torch.ones(1, 1, 4, 4)})
    assert (result.status, result.codes) == (0, ["stale-buffers", "unused-keys"])
    biases = {f"model.layers.{layer}.self_attn.q_proj.bias": torch.ones(16) for layer in range(4)}
    fit_llama(llama.state_dict() | biases).assert_fault("unexpected-keys", "q_proj.bias")


def test_the_files_are_judged_as_from_pretrained_reads_them(run, llama, tmp_path):
    llama.save_pretrained(tmp_path, max_shard_size="9KB")
    first, second, *_ = sorted(tmp_path.glob("model-*"))
    swap(first, second)
    cut(tmp_path / "generation_config.json")
    run("fit", tmp_path).assert_healthy()
    edit_json(tmp_path / "model.safetensors.index.json", metadata=None)
    assert "unloadable-file" in run("fit", tmp_path).codes
    saved(tmp_path / "model.safetensors", llama.state_dict())
    run("fit", tmp_path).assert_healthy()
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    run("fit", tmp_path).assert_fault("unloadable-file", "config.json", "byte-order mark")


FACTORIES = """
import json
import torch
from torch import nn

def build(config):
    print("building")
    model = nn.Module()
    model.gain = nn.Parameter(torch.ones(1))
    assert model.gain.is_meta
    model.embed, model.head, model.layers = nn.Embedding(37, 13), nn.Linear(13, 37, bias=False), nn.ModuleList()
    model.head.weight = model.embed.weight
    model.register_buffer("scale", torch.ones(2))
    model.register_buffer("positions", torch.arange(5), persistent=False)
    with open(config) as file:
        for _ in range(json.load(file)["layers"]):
            attention = nn.ModuleDict({name: nn.Linear(13, 29, bias=False) for name in "qk"})
            model.layers.append(nn.ModuleDict({"attn": attention, "mlp": nn.Linear(13, 29)}))
    return model

def tied():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.Embedding(3, 2), nn.Linear(2, 3))
    model[2].weight = model[1].weight
    return model

def broken():
    raise KeyError("width")
"""


def test_a_factory_is_given_the_configs_path(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    save_zero(tmp_path / "run", 3)
    (tmp_path / "own_models.py").write_text(FACTORIES)
    (tmp_path / "deeper.json").write_text('{"layers": 3}')
    run("fit", "run").assert_usage_error("pass --config or --model")
    (tmp_path / "run" / "config.json").write_text('{"layers": 2}')
    run("merge", "run", "out")
    for path in ("run", "out"):
        run("fit", path, "--model", "own_models:build").assert_healthy()
    run("fit", "run", "--model", "own_models.py:build", "--config", "deeper.json").assert_fault("layer-count")
    run("fit", "run", "--model", "own_models:broken").assert_usage_error("KeyError: 'width'")
    run("fit", "run", "--model", "own_models:absent").assert_usage_error("has no absent")
    run("fit", "run", "--model", "own_models").assert_usage_error("module:factory")


def test_a_torch_file_is_judged_as_a_strict_load_state_dict_does(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "own.py").write_text(FACTORIES)
    table = torch.ones(3, 2)
    old = {"0.weight_g": torch.ones(2, 1), "0.weight_v": torch.ones(2, 2), "0.bias": torch.ones(2)}
    state = old | {"1.weight": table, "2.weight": table, "2.bias": torch.ones(3)}

    def fit(name, content):
        return run("fit", saved(tmp_path / name, content), "--model", f"{tmp_path}/own.py:tied")

    fit("w.pt", state).assert_healthy()
    fit("w.pt", state | {"epoch": 3}).assert_fault("unexpected-keys", "epoch")
    fit("w.pt", without(state, "2.weight")).assert_fault("missing-keys", "2.weight")
    fit("w.safetensors", without(state, "2.weight")).assert_healthy()


def test_a_head_of_any_name_is_known_by_lying_outside_the_base_model(run, tmp_path):
    pretrained("DistilBertForSequenceClassification", hidden_dim=8).save_pretrained(tmp_path / "classes")
    pretrained("DistilBertForMaskedLM", hidden_dim=8).save_pretrained(tmp_path / "words")
    for one, other in (("classes", "words"), ("words", "classes")):
        run("fit", tmp_path / one, "--config", tmp_path / other).assert_fault("missing-head")


def test_one_transposed_expert_is_named(run, tmp_path):
    pretrained("MixtralForCausalLM", num_key_value_heads=2, num_local_experts=3).save_pretrained(tmp_path)
    state = {name: value.clone() for name, value in load_file(tmp_path / "model.safetensors").items()}
    name = min(name for name in state if ".experts.1." in name)
    saved(tmp_path / "model.safetensors", state | {name: state[name].T.contiguous()})
    run("fit", tmp_path).assert_fault("transposed", name)
