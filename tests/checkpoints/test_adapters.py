"""LoRA adapters that are written by hand here. tests/heavy/checkpoints compares with peft itself."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.checkpoints.making import assert_same_bits, edit_json, load_merged, prefixed, pretrained, saved, without

SETTINGS = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "target_modules": ["up_proj"]}
MODULES = [f"model.layers.{layer}.mlp.up_proj" for layer in range(4)]
ADAPTER = {
    f"base_model.model.{module}.lora_{half}.weight": torch.randn(shape)
    for module in MODULES
    for half, shape in (("A", (4, 16)), ("B", (9, 4)))
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    pretrained("LlamaForCausalLM").save_pretrained(folder, max_shard_size="9KB")
    return folder


@pytest.fixture
def adapter(tmp_path, base):
    def save(tensors=ADAPTER, name="adapter", **settings):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        settings = SETTINGS | {"base_model_name_or_path": str(base)} | settings
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        saved(folder / "adapter_model.safetensors", tensors)
        return folder

    return save


def test_verify_holds_an_adapter_against_its_config(run, adapter):
    run("verify", adapter()).assert_healthy()
    run("verify", adapter(without(ADAPTER, "2.mlp.up_proj.lora_B"))).assert_fault("broken-adapter", "other half")
    run("verify", adapter(r=8)).assert_fault("broken-adapter", "rank 8")
    run("verify", adapter(r=8, rank_pattern={"up_proj": 4})).assert_healthy()
    run("verify", adapter(rank_pattern={"(": 4})).assert_fault("damaged-header", "adapter_config.json")
    live = {name.replace(".weight", ".default.weight"): value for name, value in ADAPTER.items()}
    run("verify", adapter(live)).assert_fault("broken-adapter", "`default`")


def test_an_adapter_without_its_config(run, adapter):
    ((folder := adapter()) / "adapter_config.json").unlink()
    run("verify", folder).assert_fault("missing-file", "adapter_config.json")


def test_fit_finds_the_base_or_is_given_it(run, adapter, base):
    run("fit", adapter()).assert_healthy()
    elsewhere = adapter(base_model_name_or_path="/no/such/folder")
    run("fit", elsewhere).assert_fault("adapter-only")
    run("fit", elsewhere, "--base", base).assert_healthy()


@pytest.mark.parametrize(
    ("of_base", "of_adapter", "code", "words"),
    [
        ({"intermediate_size": 10}, {}, "shape-mismatch", "[10, 4]"),
        ({"num_hidden_layers": 5}, {}, "missing-keys", "layers.4"),
        ({"num_hidden_layers": 3}, {}, "unexpected-keys", "layers.3"),
        ({}, {"layers_to_transform": [0, 1, 2]}, "unexpected-keys", "layers.3"),
        ({}, {"modules_to_save": ["lm_head"]}, "missing-keys", "lm_head.weight"),
        ({}, {"peft_type": "IA3"}, "unsupported-layout", "IA3"),
    ],
)
def test_an_adapter_of_another_base_or_config(run, adapter, base, tmp_path, of_base, of_adapter, code, words):
    (config := tmp_path / "other.json").write_text((base / "config.json").read_text())
    edit_json(config, **of_base)
    run("fit", adapter(**of_adapter), "--base", config).assert_fault(code, words)


def test_merge_writes_the_one_file_that_peft_reads(run, adapter, tmp_path):
    run("merge", adapter(), tmp_path / "out", "--max-shard-size=300B").assert_healthy()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    assert_same_bits(load_merged(tmp_path / "out"), ADAPTER)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_merge_takes_the_adapter_out_of_a_live_models_state(run, tmp_path):
    live = {name.replace(".weight", ".default.weight"): value for name, value in ADAPTER.items()}
    live[f"base_model.model.{MODULES[0]}.base_layer.weight"] = torch.rand(9, 16)
    dcp.save({"model": prefixed("_orig_mod.", live)}, checkpoint_id=tmp_path / "step")
    (tmp_path / "step" / "adapter_config.json").write_text(json.dumps(SETTINGS))
    run("merge", tmp_path / "step", tmp_path / "out").assert_healthy()
    assert_same_bits(load_merged(tmp_path / "out"), ADAPTER)


def test_merge_adds_an_adapter_to_its_base(run, adapter, base, tmp_path, small_chunks):
    run("merge", adapter(), tmp_path / "out", "--base", base).assert_healthy()
    expected = load_merged(base)
    for module in MODULES:
        up, down = (ADAPTER[f"base_model.model.{module}.lora_{half}.weight"] for half in "BA")
        expected[f"{module}.weight"] = expected[f"{module}.weight"] + 2 * up @ down
    torch.testing.assert_close(load_merged(tmp_path / "out"), expected)
    run("merge", adapter(), base, "--base", base, "--overwrite").assert_usage_error("holds the source")
    other = {name.replace("up_proj", "down_projection"): value for name, value in ADAPTER.items()}
    run("merge", adapter(other), tmp_path / "no", "--base", base).assert_fault("unexpected-keys", "down_projection")


def test_equal_matrices_with_another_scale_are_another_adapter(run, adapter):
    run("diff", adapter(), adapter(name="same", lora_dropout=0.1)).assert_healthy()
    run("diff", adapter(), adapter(name="other", lora_alpha=16)).assert_fault("config-differs", "2 in A and 4 in B")


@pytest.mark.parametrize(
    "settings",
    [{"init_lora_weights": "pissa_niter_4"}, {"init_lora_weights": "olora"}, {"layer_replication": [[0, 2], [0, 2]]}],
)
def test_an_adapter_that_changes_its_base_is_not_added(run, adapter, base, tmp_path, settings):
    run("merge", adapter(**settings), tmp_path / "out", "--base", base).assert_fault("unsupported-layout", *settings)
    run("merge", adapter(init_lora_weights="Gaussian"), tmp_path / "out", "--base", base).assert_healthy()


def test_a_new_head_is_not_blamed_on_the_base(run, adapter, base, tmp_path):
    folder = adapter(ADAPTER | {"base_model.model.score.weight": torch.rand(2, 16)}, task_type="SEQ_CLS")
    run("merge", folder, tmp_path / "out", "--base", base).assert_fault("unsupported-layout", "new head")
