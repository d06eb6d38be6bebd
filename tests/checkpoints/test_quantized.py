"""Quantized layouts, with random bits. tests/heavy/checkpoints has bitsandbytes write real ones."""

import json

import pytest
import torch

from tests.checkpoints.making import assert_same_bits, edit_json, load_merged, pretrained, saved, without


def bits(*shape, dtype=torch.int32):
    return torch.randint(1, 100, shape).to(dtype)


def four_bit(rows, columns):
    state = torch.tensor(list(json.dumps({"shape": [rows, columns]}).encode()), dtype=torch.uint8)
    scales = {"weight.absmax": torch.rand(8), "weight.quant_map": torch.rand(16)}
    return scales | {
        "weight": bits(rows * columns // 2, 1, dtype=torch.uint8),
        "weight.quant_state.bitsandbytes__nf4": state,
    }


def grouped(rows):
    return {"scales": torch.rand(1, rows).half(), "qzeros": bits(1, rows // 8)}


# By method: the parts of a layer with a weight of this shape, and the one that holds its scale.
LAYOUTS = {
    "bitsandbytes": (four_bit, "weight.absmax"),
    "gptq": (lambda rows, columns: grouped(rows) | {"qweight": bits(columns // 8, rows)}, "scales"),
    "awq": (lambda rows, columns: grouped(rows) | {"qweight": bits(columns, rows // 8)}, "scales"),
    "fp8": (
        lambda *shape: {"weight": bits(*shape, dtype=torch.float8_e4m3fn), "weight_scale_inv": torch.rand(1, 1)},
        "weight_scale_inv",
    ),
    "compressed-tensors": (
        lambda rows, columns: {
            "weight_packed": bits(rows, columns // 8),
            "weight_scale": torch.rand(rows, 1),
            "weight_shape": torch.tensor([rows, columns]),
        },
        "weight_scale",
    ),
}


@pytest.fixture(scope="module")
def llama():
    return pretrained("LlamaForCausalLM", intermediate_size=32, num_hidden_layers=2)


@pytest.fixture(params=LAYOUTS)
def quantized(request, llama, tmp_path):
    (parts, scale), tensors = LAYOUTS[request.param], {}
    for name, value in llama.state_dict().items():
        stem = name.removesuffix("weight")
        tensors |= (
            {stem + part: each for part, each in parts(*value.shape).items()} if "_proj" in name else {name: value}
        )
    llama.config.save_pretrained(folder := tmp_path / "model")
    edit_json(folder / "config.json", quantization_config={"quant_method": request.param, "bits": 4})
    saved(folder / "model.safetensors", tensors)
    return folder, tensors, f"model.layers.1.mlp.up_proj.{scale}"


def test_fit_compares_the_shapes_that_the_packed_weights_stand_for(run, quantized):
    folder, *_ = quantized
    run("fit", folder).assert_healthy()
    edit_json(folder / "config.json", intermediate_size=64)
    run("fit", folder).assert_fault("shape-mismatch", "layers.{0,1}.mlp.*")
    edit_json(folder / "config.json", intermediate_size=32, quantization_config=None)
    run("fit", folder).assert_fault("quantization-mismatch")


def test_a_lost_scale(run, quantized):
    folder, tensors, scale = quantized
    run("verify", folder).assert_healthy()
    saved(folder / "model.safetensors", without(tensors, scale))
    for command in ("verify", "fit"):
        run(command, folder).assert_fault("broken-quantization", scale)


def test_merge_casts_no_scale(run, quantized, tmp_path):
    folder, tensors, _ = quantized
    run("merge", folder, tmp_path / "same").assert_healthy()
    assert_same_bits(load_merged(tmp_path / "same"), tensors)
    run("merge", folder, tmp_path / "half", "--dtype=bf16").assert_healthy()
    expected = {name: value if "_proj" in name else value.bfloat16() for name, value in tensors.items()}
    assert_same_bits(load_merged(tmp_path / "half"), expected)


def test_plain_weights_under_a_quantized_config(run, llama, tmp_path):
    llama.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "gptq"})
    run("fit", tmp_path).assert_fault("quantization-mismatch", "no weight is quantized")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "hqq"})
    run("fit", tmp_path).assert_usage_error("hqq")
