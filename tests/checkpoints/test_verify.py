import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

from pytest_accelsmoke.checkpoints.verify import inspect_checkpoint
from tests.checkpoints.making import TAG, model_file, optimizer_file, save_sharded, save_zero, saved, swap, weights

LEGACY = {"_use_new_zipfile_serialization": False}


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda paths: paths[1].unlink(), "missing-file"),
        (lambda paths: paths[1].write_bytes(paths[1].read_bytes()[:-100]), "cut-off-file"),
        (lambda paths: shutil.copyfile(paths[0], paths[1]), "duplicated-shard"),
        (lambda paths: swap(paths[0], paths[1]), "swapped-shard"),
        (lambda paths: saved(paths[1], {"other": torch.ones(1)}), "index-mismatch"),
    ],
)
def test_a_damaged_shard_of_an_index(run, tmp_path, suffix, damage, code):
    paths = save_sharded(tmp_path, weights(), suffix)
    run("verify", tmp_path).assert_healthy()
    damage(paths)
    run("verify", tmp_path, "--quick").assert_fault(code, paths[1].name)


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        (lambda index: index["metadata"].update(total_size=7), "index-mismatch", "total_size"),
        (lambda index: index["weight_map"].pop("gain"), "index-mismatch", "gain"),
        (lambda index: index["weight_map"].update(gain="../outside"), "damaged-header", "outside its folder"),
        (lambda index: index.pop("weight_map"), "damaged-header", "weight_map"),
    ],
)
def test_a_wrong_index(run, tmp_path, change, code, words):
    save_sharded(tmp_path, weights())
    path = tmp_path / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    change(index)
    path.write_text(json.dumps(index))
    run("verify", path).assert_fault(code, words)


def test_shards_without_their_index(run, tmp_path):
    save_sharded(tmp_path, weights())
    (tmp_path / "model.safetensors.index.json").unlink()
    run("verify", tmp_path).assert_fault("missing-file", "index.json")


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2])
def test_a_value_that_is_not_finite_is_named(run, tmp_path, dtype, value, small_chunks):
    limits = torch.tensor([torch.finfo(dtype).min, torch.finfo(dtype).max], dtype=torch.float64)
    bad = torch.ones(999).index_fill(0, torch.tensor(777), value)
    path = saved(tmp_path / "w.safetensors", {"limits": limits.to(dtype), "bad": bad.to(dtype)})
    (fault,) = run("verify", path).faults
    assert (fault["code"], fault["file"], fault["tensor"]) == ("non-finite", str(path), "bad")
    assert "limits" not in fault["message"]


def test_only_the_view_of_a_storage_is_judged(run, tmp_path):
    storage = torch.tensor([[1.0, torch.nan], [2.0, torch.nan]])
    run("verify", saved(tmp_path / "a.pt", {"column": storage[:, 0], "first": storage[0, :1]})).assert_healthy()
    run("verify", saved(tmp_path / "b.pt", {"column": storage[:, 1]})).assert_fault("non-finite", "column")


def test_infinity_is_at_home_in_a_mask_and_beside_the_weights(run, tmp_path):
    mask = {"attn.causal_mask": torch.tensor([0, -torch.inf])}
    content = {"state_dict": weights() | mask, "callbacks": {"best": torch.tensor(torch.inf)}}
    result = run("verify", saved(tmp_path / "last.ckpt", content))
    assert (result.status, result.codes) == (0, ["infinite-buffer"])


def test_a_file_saved_without_crcs_is_healthy_and_says_so(run, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = saved(tmp_path / "w.pt", weights())
    finally:
        torch.serialization.set_crc32_options(True)
    result = run("verify", path)
    result.assert_healthy()
    assert "CRCs turned off" in result.json["not_checked"][0]


@pytest.mark.parametrize("kept", [300, -1])
def test_a_cut_legacy_file(run, tmp_path, kept):
    path = saved(tmp_path / "w.bin", weights(), **LEGACY)
    run("verify", path).assert_healthy()
    path.write_bytes(path.read_bytes()[:kept])
    run("verify", path).assert_fault("cut-off-file", "w.bin")


def test_files_are_told_by_content_not_by_suffix(run, tmp_path):
    path = saved(tmp_path / "w.safetensors", weights()).rename(tmp_path / "w.bin")
    assert run("verify", path).json["format"] == "safetensors"


def test_a_pickle_is_never_run(run, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for options in ({}, LEGACY, {"pickle_protocol": 5}):
        run("verify", saved(tmp_path / "w.pt", {"model": weights(), "args": Trap()}, **options)).assert_healthy()
    assert not (tmp_path / "ran").exists()


def test_uneven_layers_are_noted(run, tmp_path):
    kept = {
        name: value for name, value in weights(layers=4).items() if not name.startswith(("layers.1.a", "layers.3.a"))
    }
    result = run("verify", saved(tmp_path / "w.pt", kept))
    assert (result.status, result.codes) == (0, ["uneven-layers"])
    assert "layers.{1,3}.attn.*" in result.out


@pytest.mark.parametrize(
    ("content", "code"),
    [
        ({"a.weight": torch.empty(0), "a.bias": torch.ones(2)}, "zero3-placeholders"),
        ({"a.weight": torch.empty(3, device="meta")}, "no-weights"),
        ({"epoch": 3}, "no-weights"),
    ],
)
def test_a_file_without_values(run, tmp_path, content, code):
    run("verify", saved(tmp_path / "w.pt", content)).assert_fault(code, "w.pt")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("name", "damage", "code"),
    [
        (".metadata", lambda path: path.unlink(), "missing-file"),
        ("__0_0.distcp", lambda path: path.unlink(), "missing-file"),
        ("__0_0.distcp", lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut-off-file"),
        ("__0_0.distcp", lambda path: path.write_bytes(path.read_bytes().replace(b"\7" * 9, b"\6" * 9)), "bad-crc"),
    ],
)
def test_a_damaged_distributed_checkpoint(run, tmp_path, name, damage, code):
    dcp.save({"model": weights() | {"sevens": torch.full([9], 7, dtype=torch.uint8)}}, checkpoint_id=tmp_path)
    run("verify", tmp_path).assert_healthy()
    damage(tmp_path / name)
    run("verify", tmp_path).assert_fault(code, name)


def test_the_ways_to_name_a_tag(run, tmp_path):
    save_zero(tmp_path, 2)
    shutil.copytree(tmp_path / TAG, tmp_path / "best")
    (tmp_path / "latest").write_text(f"{TAG}\r\n", encoding="utf-16")
    assert run("verify", tmp_path).json["path"] == run("verify", tmp_path / TAG).json["path"] == str(tmp_path / TAG)
    assert run("verify", tmp_path, "--tag", "best").json["path"] == str(tmp_path / "best")
    run("verify", tmp_path, "--tag", "worst").assert_usage_error(f"best, {TAG}")
    assert "other files" in run("verify", model_file(tmp_path)).out
    (tmp_path / "latest").write_text("global_step9")
    run("verify", tmp_path).assert_fault("missing-file", "global_step9")
    (tmp_path / "latest").unlink()
    run("verify", tmp_path).assert_usage_error("--tag")


def test_a_path_without_a_checkpoint(run, tmp_path):
    run("verify", tmp_path / "absent").assert_usage_error("No such file")
    run("verify", tmp_path).assert_usage_error("holds no checkpoint")
    os.mkfifo(tmp_path / "pipe.pt")
    run("verify", tmp_path / "pipe.pt").assert_fault("unreadable-file", "not a regular file")


def test_long_work_shows_progress(run, tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_accelsmoke.checkpoints.progress.QUIET_SECONDS", 0)
    save_zero(tmp_path, 3)
    result = run("verify", tmp_path, text=True)
    assert result.err.startswith("verifying: ")
    assert result.out.splitlines()[-1].startswith("OK ")


def test_the_readiness_form_gives_findings_and_never_raises(tmp_path):
    save_zero(tmp_path, 2)
    healthy = inspect_checkpoint(tmp_path)
    assert (healthy.findings, len(healthy.not_checked)) == ([], 1)
    optimizer_file(tmp_path, 1).unlink()
    for path in (tmp_path, tmp_path / "absent"):
        assert [(found.severity, found.blame) for found in inspect_checkpoint(path).findings] == [("fail", "data")]


def test_an_unsupported_layout_does_not_hold_a_node_back(tmp_path):
    save_zero(tmp_path, 3)
    (tmp_path / TAG / "offloaded_tensors").mkdir()
    inspection = inspect_checkpoint(tmp_path)
    assert [found.severity for found in inspection.findings] == ["note"]
    assert "NVMe offload" in inspection.not_checked[-1]


def test_only_fit_imports_torch_and_quick_not_even_numpy(tmp_path):
    save_zero(tmp_path / "run", 3)
    script = """if True:
        import sys
        from pytest_accelsmoke.cli.main import main
        assert main(["checkpoint", "verify", "run", "--quick"]) == 0 and "numpy" not in sys.modules
        for action in (["verify", "run"], ["merge", "run", "out"], ["diff", "run", "out"]):
            assert main(["checkpoint", *action]) == 0
        assert not {"torch", "deepspeed", "safetensors"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
