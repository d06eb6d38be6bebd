"""`verify` reads all that a resume reads, as strictly as its loader."""

import argparse
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.checkpoints.making import (
    cut,
    edit_json,
    model_file,
    overwrite_storage,
    resave,
    save_sharded,
    save_trainer_step,
    save_zero,
    saved,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
STATE = ["optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json", "model.safetensors"]


@pytest.fixture
def step(tmp_path):
    return save_trainer_step(tmp_path, 8)


def test_a_whole_step_names_the_state_that_was_read(run, step):
    result = run("verify", step)
    assert (result.status, result.codes) == (0, [])
    assert result.json["training_state"] == ["optimizer.pt", "rng_state.pth", "scheduler.pt", "training_args.bin"]


@pytest.mark.parametrize("name", [*STATE, "config.json", "tokenizer.json", "training_args.bin"])
def test_a_cut_or_empty_file(run, step, name):
    cut(step / name)
    run("verify", step, "--quick").assert_fault("cut-off-file", name)
    (step / name).write_bytes(b"")
    run("verify", step, "--quick").assert_fault("empty-file", name)


@pytest.mark.parametrize("name", STATE)
def test_a_missing_file_under_any_folder_name(run, step, name):
    (step / name).unlink()
    run("verify", step.rename(step.with_name("copy"))).assert_fault("missing-file", name)


def test_each_process_needs_its_random_state_unless_each_node_saves_its_own(run, tmp_path):
    shared, local = save_trainer_step(tmp_path, 4, 3), save_trainer_step(tmp_path, 8, 3, save_on_each_node=True)
    for step in (shared, local):
        (step / "rng_state_2.pth").unlink()
    run("verify", shared).assert_fault("missing-file", "rng_state_2.pth")
    run("verify", local).assert_healthy()


def test_weights_that_were_meant_to_be_alone_are_whole(run, tmp_path):
    step = save_trainer_step(tmp_path, 8, save_only_model=True)
    result = run("verify", step)
    assert (result.status, result.codes) == (0, ["weights-only"])
    assert run("verify", step.rename(tmp_path / "final")).codes == []


def test_the_optimizers_values_are_read(run, step):
    overwrite_storage(step / "optimizer.pt", b"\1\2\3\4")
    run("verify", step).assert_fault("bad-crc", "optimizer.pt")
    resave(step / "optimizer.pt", lambda content: content["state"][1]["exp_avg"].fill_(torch.nan))
    run("verify", step).assert_fault("non-finite", "optimizer.pt")


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("scheduler.pt", lambda content: content.update(best=np.float64(1)), "numpy"),
        ("optimizer.pt", lambda content: content.update(args=argparse.Namespace()), "argparse.Namespace"),
        ("optimizer.pt", lambda content: content.pop("param_groups"), "param_groups"),
        ("rng_state.pth", lambda content: content.pop("cpu"), "cpu"),
    ],
)
def test_whole_files_that_the_trainer_refuses(run, step, name, change, words):
    resave(step / name, change)
    run("verify", step).assert_fault("unloadable-file", name, words)


def test_an_unknown_field_of_the_state_is_a_fault_only_in_a_known_release(run, step):
    edit_json(step / "trainer_state.json", tokens=3)
    run("verify", step).assert_fault("unloadable-file", "tokens")
    edit_json(step / "config.json", transformers_version="9.0.0")
    result = run("verify", step)
    assert (result.status, "tokens" in result.json["not_checked"][-1]) == (0, True)


def test_an_optimizer_of_another_step_or_model(run, step, tmp_path):
    saved(step / "model.safetensors", {"a.weight": torch.ones(5, 7)})
    run("verify", step).assert_fault("foreign-shard", "another model")
    later = save_trainer_step(tmp_path, 12)
    shutil.copyfile(step / "optimizer.pt", later / "optimizer.pt")
    run("verify", later).assert_fault("mixed-steps", "optimizer.pt is at step 8")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "tokenizer_config.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_json_in_an_encoding_that_its_loader_refuses(run, tmp_path, name, encoding):
    save_sharded(tmp_path / "model", weights())
    path = tmp_path / "model" / name
    text = json.dumps(json.loads(path.read_text()) if path.exists() else {}, indent=1).replace("\n", "\r\n")
    path.write_text(text)
    run("verify", path.parent).assert_healthy()
    path.write_text(text, encoding=encoding)
    run("verify", path.parent).assert_fault("unloadable-file", name)
    run("merge", path.parent, tmp_path / "out").assert_healthy()
    run("verify", tmp_path / "out").assert_healthy()


def test_a_file_whose_suffix_misleads_its_loader(run, tmp_path):
    saved(tmp_path / "w.pt", weights()).rename(tmp_path / "model.safetensors")
    run("verify", tmp_path).assert_fault("unloadable-file", "suffix")


def test_one_file_says_that_the_state_beside_it_was_not_read(run, step):
    cut(step / "optimizer.pt")
    result = run("verify", step / "model.safetensors")
    assert (result.status, "optimizer.pt" in result.json["not_checked"][-1]) == (0, True)


def test_the_trainer_with_deepspeed(run, tmp_path):
    step = save_trainer_step(tmp_path, 3, deepspeed="zero.json")
    for name in ("optimizer.pt", "scheduler.pt"):
        (step / name).unlink()
    save_zero(step, 2)
    run("verify", step).assert_fault("missing-file", "scheduler.pt")
    resave(model_file(step), lambda content: content.update(lr_scheduler={"last_batch_iteration": 3}))
    run("verify", step).assert_healthy()
    cut(step / "model.safetensors")
    run("verify", step).assert_fault("cut-off-file", "model.safetensors")
    saved(step / "model.safetensors", weights())
    (step / "latest").unlink()
    run("verify", step).assert_fault("missing-file", "latest")


def test_the_trainer_with_sharded_fsdp(run, step):
    for name in ("optimizer.pt", "model.safetensors"):
        (step / name).unlink()
    dcp.save({"model": weights()}, checkpoint_id=step / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": {"state": {"gain": {"exp_avg": torch.ones(9)}}}}, checkpoint_id=step / "optimizer_0")
    assert run("verify", step).json["tensors"] == len(weights())
    run("verify", step).assert_healthy()
    (step / "optimizer_0" / ".metadata").unlink()
    run("verify", step).assert_fault("missing-file", ".metadata", "optimizer_0")


def test_accelerate_writes_its_random_state_last(run, tmp_path):
    saved(tmp_path / "model.safetensors", weights())
    saved(tmp_path / "optimizer.bin", {"state": {}, "param_groups": []})
    run("verify", tmp_path).assert_fault("missing-file", "random_states_0.pkl")
    saved(tmp_path / "random_states_0.pkl", {"step": 1})
    run("verify", tmp_path).assert_healthy()


def test_a_scripts_own_files(run, tmp_path):
    for name in ("model.pt", "ema.pt"):
        saved(tmp_path / name, weights())
    saved(tmp_path / "args.pt", {"rate": 0.1})
    saved(tmp_path / "optim.pt", {"state": {}})
    (tmp_path / "rng.pkl").write_bytes(pickle.dumps([1]))
    result = run("verify", tmp_path)
    result.assert_healthy()
    assert all(name in " ".join(result.json["not_checked"]) for name in ("rng.pkl", "args.pt"))
    saved(tmp_path / "ema.pt", weights() | {"gain": torch.tensor([torch.nan])})
    run("verify", tmp_path).assert_fault("non-finite", "ema.pt")


def test_a_config_that_was_lost_beside_its_generation_config(run, tmp_path):
    saved(tmp_path / "model.safetensors", weights())
    (tmp_path / "generation_config.json").write_text("{}")
    run("verify", tmp_path).assert_fault("missing-file", "config.json")


@pytest.mark.parametrize("other", [4, 12])
def test_the_trainers_state_of_another_step(run, step, other):
    edit_json(step / "trainer_state.json", global_step=other)
    run("verify", step).assert_fault("mixed-steps", f"trainer_state.json at step {other}")
    # Under that step's name, the run may have reset its optimizer, or begun with an older one.
    result = run("verify", step.rename(step.with_name(f"checkpoint-{other}")))
    assert (result.status, result.codes) == (0, ["step-counts"])


def test_it_says_that_the_config_was_not_held_against_the_weights(run, step):
    assert any("`fit` tells" in entry for entry in run("verify", step).json["not_checked"])
