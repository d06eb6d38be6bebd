"""One file for each FSDP rank. torch itself cuts the shards and pickles them."""

import shutil

import pytest
import torch
from torch.distributed._shard import sharded_tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

from tests.checkpoints.making import as_rank, assert_same_bits, cut, load_merged, save_rank_files, saved, swap, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*ShardedTensor", "ignore:Please use DTensor")
WHOLE = weights() | {"steps": torch.tensor(3)}


def by_rows(value):
    return value.dim() and [Shard(0)]


@pytest.mark.parametrize(
    ("mesh", "placements"),
    [
        pytest.param((3,), by_rows, id="uneven rows"),
        pytest.param((12,), by_rows, id="empty shards and ranks of two digits"),
        pytest.param((2,), lambda value: value.dim() and [Shard(value.dim() - 1)], id="columns"),
        pytest.param((2, 2), lambda value: value.dim() and [Replicate(), Shard(0)], id="hybrid"),
        pytest.param((2, 3), lambda value: value.dim() == 2 and [Shard(0), Shard(1)], id="rows and columns"),
        pytest.param((2, 2), lambda value: value.dim() and [_StridedShard(0, split_factor=2), Shard(0)], id="with TP"),
        pytest.param((2,), lambda value: None, id="whole on each rank"),
    ],
)
def test_the_ranks_are_joined_bit_for_bit(run, tmp_path, mesh, placements, small_chunks):
    whole = WHOLE
    if "Strided" in str(placements(torch.ones(4))):
        whole = {"w": torch.randn(24, 5), "b": torch.randn(8)}
    save_rank_files(tmp_path / "actor", whole, mesh, placements)
    run("merge", tmp_path / "actor", tmp_path / "out").assert_healthy()
    assert_same_bits(load_merged(tmp_path / "out"), whole)


def save_each_rank(folder, make):
    folder.mkdir()
    for rank in range(2):
        with as_rank(rank, 2):
            saved(folder / f"model_world_size_2_rank_{rank}.pt", {"w": make(rank)})
    return folder


def test_uneven_parts_whose_whole_shape_was_guessed(run, tmp_path):
    whole = torch.randn(7, 3)

    def part(rank):
        return DTensor.from_local(whole.chunk(2)[rank].clone(), init_device_mesh("cpu", (2,)), [Shard(0)])

    run("merge", save_each_rank(tmp_path / "actor", part), tmp_path / "out").assert_healthy()
    assert_same_bits(load_merged(tmp_path / "out"), {"w": whole})


def test_the_sharded_tensors_of_the_first_fsdp(run, tmp_path):
    whole = torch.randn(7, 3)
    places = [sharded_tensor.ShardMetadata([4 * rank, 0], [4 - rank, 3], f"rank:{rank}/cpu") for rank in range(2)]

    def part(rank):
        metadata = sharded_tensor.ShardedTensorMetadata(places, whole.shape)
        own = [sharded_tensor.Shard(whole.chunk(2)[rank].clone(), places[rank])]
        return sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata(own, metadata)

    run("merge", save_each_rank(tmp_path / "actor", part), tmp_path / "out").assert_healthy()
    assert_same_bits(load_merged(tmp_path / "out"), {"w": whole})


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (lambda _: DTensor.from_local(torch.rand(3), init_device_mesh("cpu", (2,)), [Partial()]), "Partial"),
        (lambda _: torch.rand(3), "how they were cut"),
    ],
)
def test_what_cannot_be_joined_is_refused(run, tmp_path, part, words):
    run("merge", save_each_rank(tmp_path / "actor", part), tmp_path / "out").assert_fault("unsupported-layout", words)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("actor")
    save_rank_files(folder, WHOLE, (3,), by_rows)
    for rank in range(3):
        state = {"state": {0: {"step": torch.tensor(5.0), "exp_avg": torch.rand(9)}}, "param_groups": []}
        saved(folder / f"optim_world_size_3_rank_{rank}.pt", state)
    (folder / "huggingface").mkdir()
    (folder / "huggingface" / "config.json").write_text("{}")
    return folder


@pytest.fixture
def actor(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "global_step_5" / "actor")


@pytest.mark.parametrize("kind", ["model", "optim"])
@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda paths: paths[2].unlink(), "missing-file"),
        (lambda paths: cut(paths[2]), "cut-off-file"),
        (lambda paths: swap(paths[0], paths[2]), "swapped-shard"),
        (lambda paths: shutil.copyfile(paths[0], paths[2]), "duplicated-shard"),
    ],
)
def test_damage_to_a_ranks_file(run, actor, kind, damage, code):
    assert run("latest", actor.parents[1]).json["path"] == str(actor.parent)
    damage(sorted(actor.glob(f"{kind}_*")))
    run("verify", actor.parent, "--quick").assert_fault(code, f"{kind}_world_size_3_rank_2.pt")
    assert run("latest", actor.parents[1]).status == 1


def test_an_optimizer_of_another_step(run, actor):
    saved(actor / "optim_world_size_3_rank_1.pt", {"state": {0: {"step": 4}}, "param_groups": []})
    run("verify", actor).assert_fault("mixed-steps", "rank_1.pt is at step 4")


def test_the_config_comes_from_the_folder_below(run, actor, tmp_path):
    assert run("merge", actor, tmp_path / "out").json["output"]["copied"] == ["config.json"]


def test_one_ranks_file_is_whole_under_its_own_name_and_no_model_under_another(run, actor, tmp_path):
    own = actor / "model_world_size_3_rank_0.pt"
    run("verify", own).assert_healthy()
    run("merge", own, tmp_path / "out").assert_fault("one-rank-shard")
    run("verify", own.rename(tmp_path / "model.pt")).assert_fault("one-rank-shard")


def test_the_mesh_tells_of_a_last_rank_that_the_names_do_not(run, actor, tmp_path):
    for rank in range(2):
        (actor / f"model_world_size_3_rank_{rank}.pt").rename(tmp_path / f"model_rank{rank}.pt")
    run("verify", tmp_path).assert_fault("missing-file", "model_rank2.pt")
