"""Folders as transformers and diffusers lay them out: what `diff` takes for one model, and what `merge` makes."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.checkpoints.making import (
    assert_same_bits,
    cut,
    edit_json,
    load_merged,
    loaded_from,
    prefixed,
    pretrained,
    saved,
    weights,
    without,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(scope="module")
def llama():
    return pretrained("LlamaForCausalLM", dtype="float32")


def test_variants_side_by_side(run, llama, tmp_path):
    llama.save_pretrained(tmp_path, variant="fp16", max_shard_size="9KB")
    run("verify", tmp_path).assert_healthy()
    assert 'variant="fp16"' in run("fit", tmp_path).json["findings"][0]["message"]
    saved(tmp_path / "model.ema.safetensors", llama.state_dict())
    run("verify", tmp_path).assert_usage_error("ema, fp16")
    saved(tmp_path / "model.safetensors", llama.state_dict())
    cut(shard := min(tmp_path.glob("model.fp16-*")))
    assert "index.fp16.json" in " ".join(run("verify", tmp_path).json["not_checked"])
    run("verify", tmp_path, "--variant", "fp16").assert_fault("cut-off-file", shard.name)
    (tmp_path / "model.safetensors.index.fp16.json").unlink()
    run("verify", tmp_path, "--variant", "fp16").assert_fault("missing-file", "model.safetensors.index.fp16.json")


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [("GPTNeoXForCausalLM", {}), ("MixtralForCausalLM", {"num_key_value_heads": 2, "num_local_experts": 11})],
)
def test_a_saved_model_equals_the_state_of_the_live_one(run, tmp_path, class_name, settings, small_chunks):
    model = pretrained(class_name, num_hidden_layers=1, **settings)
    model.save_pretrained(tmp_path / "saved")
    live = saved(tmp_path / "live.pt", prefixed("module.", model.state_dict()))
    for options in ([], ["--keys-only"]):
        result = run("diff", tmp_path / "saved", live, *options)
        assert (result.status, "renamed-keys" in result.codes) == (0, True)
    name = max(model.state_dict(), key=lambda name: (model.state_dict()[name].dim(), "head" in name))
    model.state_dict()[name].view(-1)[-1] += 1
    run("diff", tmp_path / "saved", saved(live, model.state_dict())).assert_fault("values-differ", name)
    (tmp_path / "saved" / "config.json").unlink()
    assert "renames" in run("diff", tmp_path / "saved", live).json["not_checked"][-1]


def test_old_names_and_computed_buffers_need_no_config(run, tmp_path):
    value = torch.rand(3)
    old = {"LayerNorm.gamma": value, "conv.weight_g": value + 1, "embeddings.position_ids": torch.arange(3)}
    new = {"LayerNorm.weight": value, "conv.parametrizations.weight.original0": value + 1}
    result = run("diff", saved(tmp_path / "a.pt", old), saved(tmp_path / "b.pt", new))
    assert (result.status, result.codes) == (0, ["renamed-keys", "stale-buffers"])


@pytest.mark.parametrize("names", [("classifier", "qa_outputs"), ("policy", "value")])
def test_equal_values_in_modules_of_other_names_are_not_one_model(run, tmp_path, names):
    head = {"weight": torch.rand(2, 3), "bias": torch.rand(2)}
    paths = [saved(tmp_path / f"{name}.pt", weights() | prefixed(f"{name}.", head)) for name in names]
    assert run("diff", *paths).codes == ["only-in-a", "only-in-b"]


def test_another_setting_is_noted(run, llama, tmp_path):
    for name in "ab":
        llama.save_pretrained(tmp_path / name)
    edit_json(tmp_path / "b" / "config.json", rms_norm_eps=0.5, transformers_version="4.0")
    (note,) = run("diff", tmp_path / "a", tmp_path / "b").json["findings"]
    assert note["message"].endswith("rms_norm_eps is 1e-06 in A and 0.5 in B")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"app": {"model": state, "optim": {"state": {"w": {"exp_avg": torch.ones(1)}}}}},
        lambda state: {"job": {"trainer": {"model": state}, "step": torch.tensor(1)}},
        lambda state: {"app": {"policy": state, "optimizer": {"lr": torch.ones(1)}}, "step": torch.tensor(1)},
        lambda state: {"state_dict": prefixed("model.", state)},
        lambda state: {"model": prefixed("module._orig_mod.", state)},
        lambda state: {"model": {key.replace(".mlp", "._checkpoint_wrapped_module.mlp"): state[key] for key in state}},
    ],
)
def test_a_wrapped_model_is_merged_so_that_it_loads(run, llama, tmp_path, wrap):
    dcp.save(wrap(llama.state_dict()), checkpoint_id=tmp_path / "step")
    llama.config.save_pretrained(tmp_path / "step")
    run("merge", tmp_path / "step", tmp_path / "out").assert_healthy()
    assert_same_bits(load_merged(tmp_path / "out"), llama.state_dict())


def test_a_prefix_is_kept_when_asked(run, llama, tmp_path):
    llama.config.save_pretrained(tmp_path / "step")
    state = prefixed("module.", llama.state_dict())
    run("merge", saved(tmp_path / "step" / "w.pt", state), tmp_path / "out", "--keep-prefix").assert_healthy()
    assert load_merged(tmp_path / "out").keys() == state.keys()


def test_the_config_gets_the_dtype_of_the_weights(run, llama, tmp_path):
    llama.save_pretrained(tmp_path / "model")
    run("merge", tmp_path / "model", tmp_path / "half", "--dtype=bf16").assert_healthy()
    assert loaded_from(tmp_path / "half", llama, dtype="auto").dtype == torch.bfloat16
    (tmp_path / "half" / "config.json").write_text('{"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}')
    run("merge", tmp_path / "half", tmp_path / "full").assert_healthy()
    expected = {"torch_dtype": "float32", "text_config": {"dtype": "float32"}}
    assert json.loads((tmp_path / "full" / "config.json").read_text()) == expected


UNET = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture
def pipeline(tmp_path):
    folder = tmp_path / "pipeline"
    index = {"_class_name": "Pipeline", "safety_checker": [None, None], "unet": ["diffusers", "UNet2DModel"]}
    index |= {"text_encoder": ["transformers", "CLIPTextModel"], "scheduler": ["diffusers", "DDIMScheduler"]}
    texts = {"model_index.json": index, "unet/config.json": {"_class_name": "UNet2DModel"}}
    for name, content in (texts | {"text_encoder/config.json": {}, "scheduler/scheduler_config.json": {}}).items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(json.dumps(content))
    for seed, name in enumerate((UNET, "text_encoder/model.safetensors")):
        saved(folder / name, weights(seed))
    return folder


@pytest.mark.parametrize(
    ("name", "damage", "code"),
    [
        (UNET, cut, "cut-off-file"),
        (UNET, lambda path: path.unlink(), "missing-file"),
        (UNET, lambda path: saved(path, {"w": torch.tensor(torch.nan)}), "non-finite"),
        ("unet/config.json", cut, "cut-off-file"),
        ("unet/config.json", lambda path: path.unlink(), "missing-file"),
        ("scheduler/scheduler_config.json", cut, "cut-off-file"),
        ("scheduler", shutil.rmtree, "missing-file"),
    ],
)
def test_each_component_of_a_pipeline_is_verified(run, pipeline, name, damage, code):
    run("verify", pipeline).assert_healthy()
    damage(pipeline / name)
    run("verify", pipeline).assert_fault(code, name.partition("/")[0])


def test_a_pipeline_is_merged_and_compared_whole(run, pipeline, tmp_path):
    out = tmp_path / "out"
    for options in (["--dtype=fp16"], ["--overwrite"]):
        run("merge", pipeline, out, *options).assert_healthy()
    assert {path.relative_to(pipeline) for path in pipeline.rglob("*")} < {
        path.relative_to(out) for path in out.rglob("*")
    }
    run("diff", pipeline, out).assert_healthy()
    saved(out / UNET, weights() | {"gain": torch.zeros(1)})
    run("diff", pipeline, out).assert_fault("values-differ", "unet.gain")


def test_a_variant_with_a_version_in_its_name(run, llama, tmp_path):
    llama.save_pretrained(tmp_path, variant="v1.5", max_shard_size="9KB")
    run("verify", tmp_path).assert_healthy()
    run("verify", tmp_path, "--variant", "v1.5").assert_healthy()


@pytest.mark.parametrize(("class_name", "kept"), [("BertModel", ""), ("LlamaForCausalLM", "model.")])
def test_only_a_class_without_a_head_loses_a_prefix_that_all_its_keys_have(run, tmp_path, class_name, kept):
    config = {"model_type": "any", "architectures": [class_name]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    run("merge", saved(tmp_path / "w.pt", prefixed("model.", weights())), tmp_path / "out").assert_healthy()
    assert load_merged(tmp_path / "out").keys() == prefixed(kept, weights()).keys()


@pytest.mark.parametrize("class_name", ["DebertaV2ForMaskedLM", "DebertaV2ForSequenceClassification"])
@pytest.mark.parametrize(
    ("file", "wrap"),
    [
        ("last.ckpt", lambda state: {"state_dict": prefixed("model.", state)}),
        ("pytorch_model.bin", lambda state: prefixed("model.", state)),
        ("swa.pt", lambda state: {"n_averaged": torch.tensor(3)} | prefixed("module.", state)),
        ("two.pt", lambda state: prefixed("ema.", {k: v + 1 for k, v in state.items()}) | prefixed("net.", state)),
    ],
)
def test_the_model_tells_a_prefix_that_the_keys_do_not_show(run, tmp_path, class_name, file, wrap):
    model = pretrained(class_name, num_hidden_layers=1)
    model.config.save_pretrained(tmp_path)
    run("merge", saved(tmp_path / file, wrap(model.state_dict())), tmp_path / "out").assert_healthy()
    assert_same_bits(loaded_from(tmp_path / "out", model).state_dict(), model.state_dict())


def test_a_doubtful_prefix_is_named_if_the_model_cannot_be_built(run, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "unknown"}')
    result = run("merge", saved(tmp_path / "w.pt", prefixed("model.", weights())), tmp_path / "out")
    assert "--strip-prefix" in result.json["findings"][0]["message"]


@pytest.mark.parametrize("class_name", ["LlamaForCausalLM", "GPT2LMHeadModel", "BertForMaskedLM"])
def test_untie_writes_the_names_that_save_pretrained_left_out(run, tmp_path, class_name):
    model = pretrained(class_name, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "tied")
    run("merge", tmp_path / "tied", tmp_path / "out", "--untie").assert_healthy()
    assert_same_bits(load_merged(tmp_path / "out"), model.state_dict())
    edit_json(tmp_path / "tied" / "config.json", model_type="unknown")
    file = tmp_path / "tied" / "model.safetensors"
    saved(file, load_merged(file.parent) | {"v_head.weight": torch.rand(1, 16)})
    run("merge", tmp_path / "tied", tmp_path / "no", "--untie").assert_usage_error("--untie needs the model")


def test_the_bias_that_chooses_experts_is_not_rounded(run, tmp_path):
    bias = {"layers.0.mlp.gate.e_score_correction_bias": 5 + torch.rand(4) / 20}
    source = saved(tmp_path / "w.pt", bias | {"w": torch.ones(2)})
    run("merge", source, tmp_path / "out", "--dtype=bf16").assert_healthy()
    assert_same_bits(load_merged(tmp_path / "out"), bias | {"w": torch.ones(2).bfloat16()})


def test_a_table_that_the_model_computes_and_does_not_save_is_no_difference(run, tmp_path):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = pretrained("MarianMTModel", pad_token_id=0, decoder_start_token_id=0, **sizes)
    model.save_pretrained(tmp_path / "saved")
    result = run("diff", tmp_path / "saved", saved(tmp_path / "live.pt", model.state_dict()))
    assert (result.status, "stale-buffers" in result.codes) == (0, True)


@pytest.mark.parametrize("name", ["vocab.txt", "tokenizer.model", "source.spm", "tekken.json"])
def test_a_tokenizer_needs_its_vocabulary(run, tmp_path, name):
    (folder := tmp_path / "model").mkdir()
    saved(folder / "model.safetensors", weights())
    (folder / "tokenizer_config.json").write_text('{"backend": "custom", "tokenizer_class": "ByT5Tokenizer"}')
    run("verify", folder).assert_healthy()
    edit_json(folder / "tokenizer_config.json", backend="tokenizers")
    run("verify", folder).assert_fault("missing-file", "tokenizer.json")
    for text, code in (("version https://git-lfs.github.com/spec/v1", "lfs-pointer"), ("<!DOCTYPE html>", "html-page")):
        (folder / name).write_text(text)
        run("verify", folder).assert_fault(code, name)
    (folder / name).write_text("{}" if name.endswith(".json") else "<s>\n<pad>\n")
    run("verify", folder).assert_healthy()
    assert name in run("merge", folder, tmp_path / "out").json["output"]["copied"]


def test_a_trained_weight_that_the_model_does_not_save_is_a_difference(run, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(type(llama), "_keys_to_ignore_on_save", ["lm_head.weight"])
    llama.config.save_pretrained(tmp_path)
    state = llama.state_dict()
    paths = saved(tmp_path / "a.pt", without(state, "lm_head")), saved(tmp_path / "b.pt", state)
    run("diff", *paths).assert_fault("only-in-b", "lm_head")


def test_a_jobs_own_files_are_not_taken_for_a_tokenizers(run, tmp_path):
    saved(tmp_path / "model.safetensors", weights())
    (tmp_path / "label_vocab.json").write_text('["cat", "dog"]')
    (tmp_path / "preprocessing_steps.py").touch()
    run("verify", tmp_path).assert_healthy()
