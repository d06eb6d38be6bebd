"""Files that peft, diffusers and bitsandbytes write, and what they make of ours."""

import shutil
import warnings

import diffusers
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

from tests.checkpoints.making import assert_same_bits, edit_json, loaded_from, pretrained, saved

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = torch.arange(8)[None]
CAUSAL = {"task_type": "CAUSAL_LM"}
ADAPTERS = {
    "plain": ("LlamaForCausalLM", CAUSAL),
    "all linear": ("LlamaForCausalLM", CAUSAL | {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": (
        "LlamaForCausalLM",
        {"target_modules": r".*\.(q|up)_proj", "rank_pattern": {"up_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 3}},
    ),
    "some layers": ("LlamaForCausalLM", CAUSAL | {"layers_to_transform": [1, 3], "exclude_modules": ["v_proj"]}),
    "embedding and head": ("LlamaForCausalLM", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
    "transposed layers": ("GPT2LMHeadModel", CAUSAL | {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
    "dora": ("LlamaForCausalLM", CAUSAL | {"use_dora": True}),
    "classifier": ("BertForSequenceClassification", {"task_type": "SEQ_CLS"}),
    "seq2seq": ("T5ForConditionalGeneration", {"task_type": "SEQ_2_SEQ_LM"}),
}


def peft_loads(base, adapter):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            peft.PeftModel.from_pretrained(base, adapter)
        except (RuntimeError, ValueError, KeyError):
            return False
    return not any("adapter keys" in str(warning.message) for warning in caught)


@pytest.fixture(params=ADAPTERS)
def adapted(request, tmp_path):
    class_name, settings = ADAPTERS[request.param]
    base = pretrained(class_name, d_ff=8, d_kv=4)
    base.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(loaded_from(tmp_path / "base", base), peft.LoraConfig(r=4, **settings))
    model.save_pretrained(tmp_path / "fresh")
    for value in model.parameters():
        if value.requires_grad:
            value.data += torch.randn_like(value) / 9
    model.save_pretrained(tmp_path / "adapter")
    return base, model


def test_fit_agrees_with_peft(run, adapted, tmp_path):
    base, _ = adapted
    run("verify", tmp_path / "fresh").assert_healthy()
    run("fit", tmp_path / "adapter").assert_healthy()
    outcomes = set()
    for changes in ({}, {"num_hidden_layers": 3}, {"num_hidden_layers": 5}, {"hidden_size": 32}, {"vocab_size": 40}):
        other = pretrained(type(base).__name__, d_ff=8, d_kv=4, **changes)
        other.config.save_pretrained(tmp_path / "other")
        outcomes.add(loads := peft_loads(other, tmp_path / "adapter"))
        assert run("fit", tmp_path / "adapter", "--base", tmp_path / "other").status == (0 if loads else 1), changes
    assert outcomes == {True, False}


def test_peft_loads_the_adapter_that_is_merged_from_a_live_state(run, adapted, tmp_path):
    base, model = adapted
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "step")
    shutil.copy(tmp_path / "adapter" / "adapter_config.json", tmp_path / "step")
    run("merge", tmp_path / "step", tmp_path / "out").assert_healthy()
    loaded = peft.PeftModel.from_pretrained(loaded_from(tmp_path / "base", base), tmp_path / "out")
    assert_same_bits(loaded.state_dict(), model.state_dict())


def test_an_adapter_is_added_to_its_base_as_peft_does(run, adapted, tmp_path):
    base, model = adapted
    result = run("merge", tmp_path / "adapter", tmp_path / "out", "--base", tmp_path / "base")
    if model.peft_config["default"].use_dora:
        result.assert_fault("unsupported-layout", "magnitude")
        return
    result.assert_healthy()
    torch.testing.assert_close(loaded_from(tmp_path / "out", base).state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    "settings",
    [{"load_in_8bit": True}, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}],
)
def test_bitsandbytes(run, tmp_path, settings):
    model = pretrained("LlamaForCausalLM", hidden_size=64, intermediate_size=128, num_hidden_layers=1)
    model.save_pretrained(tmp_path / "plain")
    config = transformers.BitsAndBytesConfig(**settings)
    loaded_from(tmp_path / "plain", model, quantization_config=config, device_map="cpu").save_pretrained(
        tmp_path / "small"
    )
    for command in ("verify", "fit"):
        run(command, tmp_path / "small").assert_healthy()
    run("merge", tmp_path / "small", tmp_path / "out", "--max-shard-size=9KB").assert_healthy()
    before, after = (loaded_from(tmp_path / name, model, device_map="cpu")(TOKENS).logits for name in ("small", "out"))
    assert torch.equal(before, after)
    edit_json(tmp_path / "small" / "config.json", intermediate_size=64)
    run("fit", tmp_path / "small").assert_fault("shape-mismatch")


def test_a_diffusers_pipeline(run, tmp_path):
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8, 8], layers_per_block=1, norm_num_groups=2, **blocks)
    pipeline, folder = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()), tmp_path / "pipeline"
    pipeline.save_pretrained(folder, variant="ema", max_shard_size="20KB")
    for command in ("verify", "fit"):
        run(command, folder).assert_healthy()
    for number, size in enumerate(("5GB", "20KB")):
        run("merge", folder, out := tmp_path / f"out{number}", "--max-shard-size", size).assert_healthy()
        assert_same_bits(diffusers.DiffusionPipeline.from_pretrained(out).unet.state_dict(), unet.state_dict())
    file = tmp_path / "out0" / "unet" / "diffusion_pytorch_model.safetensors"
    saved(file, {name.replace(".to_q.", ".query."): value.clone() for name, value in load_file(file).items()})
    assert_same_bits(diffusers.UNet2DModel.from_pretrained(file.parent).state_dict(), unet.state_dict())
    run("fit", tmp_path / "out0").assert_healthy()
    edit_json(file.with_name("config.json"), layers_per_block=2)
    assert run("fit", tmp_path / "out0").status == 1


def test_a_new_controlnet_is_no_alarm(run, tmp_path):
    blocks = {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "block_out_channels": [8, 8]}
    sizes = {"norm_num_groups": 2, "cross_attention_dim": 8, "conditioning_embedding_out_channels": [4, 8]}
    diffusers.ControlNetModel(**blocks, **sizes).save_pretrained(tmp_path)
    run("verify", tmp_path).assert_healthy()


VISION = {"image_size": 8, "patch_size": 4}
SPEECH = {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2, "pad_token_id": 0}


@pytest.mark.parametrize(
    ("class_name", "sizes", "head"),
    [("ViTForImageClassification", VISION, "classifier"), ("Wav2Vec2ForCTC", SPEECH, "lm_head")],
)
def test_an_adapter_of_a_model_with_renamed_keys_or_no_embedding(run, tmp_path, class_name, sizes, head):
    base = pretrained(class_name, **sizes)
    base.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=[head], init_lora_weights=False)
    model = peft.get_peft_model(loaded_from(tmp_path / "base", base), config)
    model.save_pretrained(tmp_path / "adapter")
    run("merge", tmp_path / "adapter", tmp_path / "out", "--base", tmp_path / "base").assert_healthy()
    torch.testing.assert_close(loaded_from(tmp_path / "out", base).state_dict(), model.merge_and_unload().state_dict())
    # The adapter records the class that it was trained on, which the base's config need not name.
    edit_json(tmp_path / "base" / "config.json", architectures=[type(base.base_model).__name__])
    run("fit", tmp_path / "adapter").assert_healthy()


def test_diffusers_loads_shards_of_torch_files_only_when_told(run, tmp_path):
    diffusers.AutoencoderKL().save_pretrained(tmp_path, safe_serialization=False, max_shard_size="500KB")
    assert "use_safetensors=False" in run("fit", tmp_path).json["findings"][0]["message"]
    with pytest.raises(OSError, match="no file named"):
        diffusers.AutoencoderKL.from_pretrained(tmp_path)
    diffusers.AutoencoderKL.from_pretrained(tmp_path, use_safetensors=False)
