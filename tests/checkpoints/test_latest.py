import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_accelsmoke.checkpoints.formats.file_names import last_number, named_step, weights_name
from pytest_accelsmoke.checkpoints.verify import inspect_checkpoint
from tests.checkpoints.making import TAG, cut, save_trainer_step, save_zero, saved, weights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": []}
DIVERGED = weights() | {"gain": torch.tensor([torch.nan])}


@pytest.fixture
def latest(run, tmp_path):
    def latest(*options):
        result = run("latest", tmp_path, *options, text=True)
        assert result.status == (0 if result.out else 1)
        return result.out and str(Path(result.out.removesuffix("\n")).relative_to(tmp_path))

    return latest


def save_lightning(path, step, **changes):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"pytorch-lightning_version": "2.5", "global_step": step, "state_dict": weights()}
    content |= {"optimizer_states": [OPTIMIZER], "lr_schedulers": []} | changes
    return saved(path, {key: value for key, value in content.items() if value is not None})


def test_steps_go_by_number_and_each_skip_is_explained(run, latest, tmp_path):
    steps = {number: save_trainer_step(tmp_path, number) for number in (1000, 200, 90, 8)}
    shutil.copytree(steps[8], tmp_path / "tmp-checkpoint-3000")
    (tmp_path / "runs").mkdir()
    assert latest() == "checkpoint-1000"
    (tmp_path / "checkpoint-2000").mkdir()
    cut(steps[1000] / "optimizer.pt")
    (steps[200] / "scheduler.pt").unlink()
    saved(steps[90] / "model.safetensors", DIVERGED)
    result = run("latest", tmp_path, text=True)
    assert result.out == f"{steps[8]}\n"
    reasons = ["holds no checkpoint", "optimizer.pt", "scheduler.pt", "NaN"]
    assert all(reason in line for reason, line in zip(reasons, result.err.splitlines(), strict=False)), result.err
    assert [each["step"] for each in run("latest", tmp_path).json["skipped"]] == [2000, 1000, 200, 90]
    assert latest("--quick") == "checkpoint-90"


def test_no_step(run, latest, tmp_path):
    assert (latest(), run("latest", tmp_path).codes) == ("", ["no-resumable-step"])
    run("latest", tmp_path / "absent").assert_usage_error("No such file")
    step = save_trainer_step(tmp_path, 4, save_only_model=True)
    assert latest() == ""
    for name in ("training_args.bin", "trainer_state.json"):  # As after a kill in the first save.
        (step / name).unlink()
    assert latest() == ""


def test_deepspeeds_own_pointer_is_not_trusted(latest, tmp_path):
    for step in (9, 10):
        save_zero(tmp_path, 2, step=step)
        (tmp_path / TAG).rename(tmp_path / f"global_step{step}")
    (tmp_path / "latest").write_text("global_step9")
    assert latest() == "global_step10"
    (tmp_path / "latest").write_text("global_step10")
    next(tmp_path.glob("global_step10/*rank_1_*")).unlink()
    assert latest() == "global_step9"
    save_zero(tmp_path, 2, step=11)
    (tmp_path / TAG).rename(tmp_path / "best")
    assert latest() == "best"


def test_distributed_checkpoints_below_a_checkpoint_folder(latest, tmp_path):
    folder = tmp_path / "checkpoint"
    for step in (5, 20, 100):
        dcp.save({"app": {"model": weights(), "optim": OPTIMIZER["state"]}}, checkpoint_id=folder / f"step-{step}")
    dcp.save(weights(), checkpoint_id=folder / "step-200")
    assert latest() == "checkpoint/step-100"
    (folder / "step-100" / ".metadata").unlink()
    cut(folder / "step-20" / "__0_0.distcp")
    assert latest() == "checkpoint/step-5"


def test_lightning_over_versions_and_names_without_a_step(latest, tmp_path):
    logs = tmp_path / "lightning_logs"
    save_lightning(logs / "version_0/checkpoints/epoch=9-step=90.ckpt", 90)
    save_lightning(logs / "version_1/checkpoints/epoch=10-step=100.ckpt", 100)
    last = save_lightning(logs / "version_1/checkpoints/last.ckpt", 100)
    assert latest().endswith("step=100.ckpt")
    save_lightning(last.with_name("epoch=11-val_loss=0.31.ckpt"), 110)
    save_lightning(last, 120)
    assert latest().endswith("last.ckpt")
    save_lightning(last, 120, optimizer_states=None)
    assert latest().endswith("0.31.ckpt")
    cut(last)
    assert latest().endswith("0.31.ckpt")


def test_lightning_with_fsdp_or_deepspeed(latest, tmp_path):
    sharded, zero = tmp_path / "epoch=0-step=4.ckpt", tmp_path / "epoch=0-step=8.ckpt"
    dcp.save({"model": weights(), "optimizer_0": OPTIMIZER["state"]}, checkpoint_id=sharded)
    assert latest() == ""
    saved(sharded / "meta.pt", {"global_step": 4})
    save_zero(zero, 3)
    assert latest() == zero.name
    (zero / "latest").unlink()
    assert latest() == sharded.name


@pytest.mark.parametrize("name", ["step_{}/{}.pt", "{1}_{0}.pt", "epoch{}/actor/{}.pt"])
@pytest.mark.parametrize("lost", ["optimizer", "scheduler"])
def test_a_scripts_own_step_needs_what_the_steps_before_have(latest, tmp_path, name, lost):
    name = name.replace("actor/{}.pt", "actor/{}_world_size_1_rank_0.pt")
    for step in (9, 10):
        for kind, content in (("model", weights()), ("optimizer", OPTIMIZER), ("scheduler", {"last_epoch": step})):
            (path := tmp_path / name.format(step, kind)).parent.mkdir(parents=True, exist_ok=True)
            saved(path, content)
    assert "10" in latest()
    (tmp_path / name.format(10, lost)).unlink()
    assert "9" in latest()


def test_a_run_that_saves_only_weights_gets_its_newest_with_a_note(run, tmp_path):
    for epoch in (2, 10):
        saved(tmp_path / f"net-{epoch}.pth", weights())
    result = run("latest", tmp_path)
    assert (result.json["path"], result.codes) == (str(tmp_path / "net-10.pth"), ["weights-only"])


def test_the_path_is_printed_as_it_is(capfdbinary, tmp_path):
    from pytest_accelsmoke.cli.main import main

    step = save_trainer_step(tmp_path, 4)
    (folder := tmp_path / os.fsdecode(b"a  b\xff")).mkdir()
    step = step.rename(folder / step.name)
    assert main(["checkpoint", "latest", str(folder)]) == 0
    assert capfdbinary.readouterr().out == os.fsencode(step) + b"\n"


def test_the_readiness_run_takes_a_run_folder(run, tmp_path):
    def seen():
        return [(found.code, found.severity) for found in inspect_checkpoint(tmp_path).findings]

    older, newer = (save_trainer_step(tmp_path, number) for number in (4, 8))
    run("verify", tmp_path).assert_usage_error("checkpoint latest")
    assert seen() == []
    cut(newer / "optimizer.pt")
    assert seen() == [("skipped-step", "warn")]
    assert str(older) in inspect_checkpoint(tmp_path).not_checked[-1]
    cut(older / "optimizer.pt")
    assert seen()[0] == ("no-resumable-step", "fail")


@pytest.mark.parametrize(
    ("name", "step", "number"),
    [
        ("checkpoint-500", 500, 500),
        ("epoch=2-step=500-v1.ckpt", 500, 500),
        ("iter_0000500", 500, 500),
        ("500.pt", 500, 500),
        ("gpt2-epoch7-loss0.25.pt", None, 7),
        ("optim_000500_rank3.pt", None, 500),
        ("last.ckpt", None, None),
    ],
)
def test_the_numbers_in_a_name(name, step, number):
    assert (named_step(name, epochs=False), last_number(name)) == (step, number)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.sampled_from(["model", "pytorch_model"]), st.from_regex(r"[a-z][a-z0-9_]{1,5}", fullmatch=True) | st.none())
def test_each_name_of_a_variant_reads_back(stem, variant):
    mark = f".{variant}" if variant else ""
    names = [f"{stem}{mark}.bin", f"{stem}{mark}-00001-of-00002.bin", f"{stem}-00001-of-00002{mark}.bin"]
    names += [f"{stem}.bin.index{mark}.json", f"{stem}.bin{mark}.index.json"]
    assert {weights_name(name)[:2] for name in names} == {(f"{stem}.bin", variant)}


def test_numbered_parts_of_one_checkpoint_are_no_steps(latest, tmp_path):
    step = save_trainer_step(tmp_path, 8)
    dcp.save({"model": weights()}, checkpoint_id=step / "pytorch_model_fsdp_0")
    cut(step / "trainer_state.json")
    assert [found.code for found in inspect_checkpoint(step).findings] == ["cut-off-file"]


def test_a_run_folder_that_is_named_by_a_job_number(run, tmp_path):
    step = save_trainer_step(tmp_path / "123456", 8)
    (step.parent / "final").mkdir()
    saved(step.parent / "final" / "model.safetensors", weights())
    assert run("latest", step.parent).json["path"] == str(step)


def test_the_readiness_run_needs_a_finished_model_whole_and_only_warns_of_its_steps(tmp_path):
    cut(save_trainer_step(tmp_path, 8) / "optimizer.pt")
    model = saved(tmp_path / "model.safetensors", weights())
    assert {found.severity for found in inspect_checkpoint(tmp_path).findings} == {"warn"}
    save_trainer_step(tmp_path, 12)
    cut(model)
    assert [(found.code, found.severity) for found in inspect_checkpoint(tmp_path).findings] == [
        ("cut-off-file", "fail")
    ]


@pytest.mark.parametrize("name", ["ep1-ba{}-rank{}.pt", "checkpoint_{}_rank{}.pt"])
@pytest.mark.parametrize("damage", [cut, Path.unlink, lambda path: saved(path, {"model": DIVERGED})])
def test_steps_side_by_side_with_a_file_for_each_rank(latest, tmp_path, name, damage):
    for step in (100, 90):
        for rank in (0, 1):
            saved(tmp_path / name.format(step, rank), {"model": weights(), "optimizer": OPTIMIZER})
    saved(tmp_path / "log_step200_rank0.pt", {"loss": 0.5})
    assert latest() == name.format(100, 0)
    damage(tmp_path / name.format(100, 1))
    assert latest() == name.format(90, 0)


@pytest.mark.parametrize(
    ("older", "newer"),
    [("epoch_0_step_900", "epoch_1_step_100"), ("epoch_3_step_900", "epoch_0_step_1000"), ("step_900", "step_1k")],
)
def test_other_ways_to_count_steps(latest, tmp_path, older, newer):
    for time, name in enumerate((older, newer)):
        os.utime(saved(tmp_path / f"{name}.pt", weights()), (time, time))
    assert latest() == f"{newer}.pt"


@pytest.mark.parametrize(
    ("lost", "shows_alone"),
    [("model.safetensors", True), ("optimizer.bin", True), ("model_1.safetensors", False), ("optimizer_1.bin", False)],
)
def test_accelerate_with_two_models(run, latest, tmp_path, lost, shows_alone):
    for number in (0, 1):
        (step := tmp_path / f"checkpoint_{number}").mkdir()
        saved(step / "random_states_0.pkl", {"step": 0})
        for mark in ("", "_1"):
            saved(step / f"model{mark}.safetensors", weights())
            saved(step / f"optimizer{mark}.bin", OPTIMIZER)
    assert latest() == "checkpoint_1"
    (step / lost).unlink()
    assert latest() == "checkpoint_0"
    if shows_alone:
        run("verify", step).assert_fault("missing-file", lost)


def test_a_ranks_own_state_beside_the_models_is_no_step(latest, tmp_path):
    for step in (100, 200):
        saved(tmp_path / f"model_step{step}.pt", weights())
        saved(tmp_path / f"train_step{step}_rank0.pt", {"rng": torch.get_rng_state()})
    assert latest() == "model_step200.pt"
    cut(tmp_path / "model_step200.pt")
    assert latest() == "model_step100.pt"
