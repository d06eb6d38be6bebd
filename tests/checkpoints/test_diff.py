import pytest
import torch
import torch.distributed.checkpoint as dcp

from pytest_accelsmoke.checkpoints.locate import open_checkpoint
from pytest_accelsmoke.checkpoints.tensors import Tensor
from pytest_accelsmoke.checkpoints.values import read_bits
from tests.checkpoints.making import save_sharded, save_zero, saved, weights

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.fixture
def diff(run, tmp_path):
    return lambda a, b, *options, **how: run(
        "diff", saved(tmp_path / "a.pt", a), saved(tmp_path / "b.pt", b), *options, **how
    )


def prefixed(prefix):
    return {prefix + name: value for name, value in weights().items()}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_every_format_gives_the_same_weights(run, tmp_path):
    expected = save_zero(tmp_path / "zero", 3, ranks=3)
    expected = {name: value.clone() for name, value in expected.items()}
    save_sharded(tmp_path / "sharded", expected)
    dcp.save({"app": {"model": expected, "optim": {"step": torch.ones(1)}}}, checkpoint_id=tmp_path / "dcp")
    saved(tmp_path / "legacy.pt", expected, _use_new_zipfile_serialization=False)
    for other in ("sharded", "dcp", "legacy.pt"):
        result = run("diff", tmp_path / "zero", tmp_path / other)
        assert (result.status, result.json["common"]) == (0, len(expected))


@pytest.mark.parametrize("entry", ["state_dict", "module", "model", "generator"])
def test_weights_are_found_beside_the_optimizer(diff, entry):
    optimizer = {"state": {0: {"exp_avg": torch.ones(3)}}}
    result = diff({entry: weights(), "optimizer": optimizer, "epoch": 2}, weights())
    assert (result.status, result.codes, result.json["a"]["under"]) == (0, [], entry)


def test_a_whole_pickled_module_and_views(diff):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 9, 3), torch.nn.BatchNorm2d(9))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    plain = {name: value.clone() for name, value in model.state_dict().items()}
    diff(model.to(memory_format=torch.channels_last), plain).assert_healthy()


def test_chunks_that_split_columns_are_put_together(tmp_path):
    whole = torch.arange(70, dtype=torch.int32).view(7, 10)
    parts = {(0, 0): whole[:4, :3], (0, 3): whole[:4, 3:], (4, 0): whole[4:].clone()}
    stored = open_checkpoint(saved(tmp_path / "parts.pt", {str(at): part for at, part in parts.items()})).weights
    blocks = tuple(tensor.blocks[0] for tensor in stored.values())
    assert read_bits(Tensor(blocks[0].dtype, (7, 10), blocks, tuple(parts)), 13, 58).tolist() == list(range(13, 58))


@pytest.mark.parametrize(
    ("a", "b"), [("module.", ""), ("", "_orig_mod."), ("pipe.", "module."), ("module._orig_mod.", "transformer.")]
)
def test_equal_weights_under_another_prefix_are_equal(diff, a, b):
    result = diff(prefixed(a), prefixed(b))
    assert (result.status, result.codes) == (0, ["prefix-aligned"])
    assert (result.json["prefix_a"], result.json["prefix_b"]) == (a, b)


def test_a_subset_is_recognised_and_accepted_when_asked(diff):
    full = {f"pipe.{name}": value for name, value in weights(layers=6).items()}
    trained = {
        name: value for name, value in weights(layers=6).items() if not name.startswith(("layers.1.a", "layers.3.a"))
    }
    diff(full, trained).assert_fault("subset", "pipe.layers.{1,3}.attn.*")
    diff(full, trained, "--subset").assert_healthy()
    diff(trained, full, "--subset").assert_fault("only-in-b")
    diff(full, trained | {"gain": torch.zeros(1)}, "--subset").assert_fault("values-differ", "gain")


def test_differences_are_measured_and_the_worst_comes_first(diff):
    a, b = weights(), weights()
    b["embed.weight"][30, 2] += 0.5
    b["gain"] += 0.125
    first, second, *_ = diff(a, b).json["tensors"]
    assert (first["name"], second["name"]) == ("embed.weight", "gain")
    assert (first["max_abs"], first["mean_abs"]) == pytest.approx((0.5, 0.5 / (37 * 13)))
    assert diff(a, b, "--tolerance", "0.4").status == 1
    assert diff(a, b, "--atol", "0.6").status == diff(a, b, "--keys-only").status == 0
    assert diff(a, b, text=True).out.splitlines()[2].split() == ["5.000e-01", "1.040e-03", "embed.weight"]


def test_a_lower_precision_is_equal_within_its_rounding(diff):
    rounded = {name: value.bfloat16() for name, value in weights().items()}
    assert diff(weights(), rounded).codes == ["values-differ", "dtype-differs"]
    diff(weights(), rounded, "--rtol", 2**-8).assert_healthy()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_float8_value_is_decoded(diff, dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    diff({"w": every}, {"w": every.float()}).assert_healthy()


def test_no_tolerance_hides_nan(diff):
    result = diff({"w": torch.ones(2)}, {"w": torch.tensor([1, torch.nan])}, "--atol", "1e30")
    result.assert_fault("values-differ")
    assert result.json["tensors"][0]["max_abs"] is None


def test_large_integers_and_shapes(diff):
    diff({"n": torch.tensor(2**60)}, {"n": torch.tensor(2**60 + 1)}).assert_fault("values-differ")
    diff({"w": torch.ones(2, 3)}, {"w": torch.ones(3, 2)}).assert_fault("shape-mismatch", "[2, 3] in A", "[3, 2] in B")


def test_a_damaged_side_is_not_compared(run, tmp_path):
    (tmp_path / "b.pt").touch()
    run("diff", saved(tmp_path / "a.pt", weights()), tmp_path / "b.pt").assert_fault("empty-file", "(in B)")


@pytest.mark.parametrize("tolerance", ["nan", "-1", "small"])
def test_a_wrong_tolerance(diff, tolerance):
    diff({}, {}, f"--atol={tolerance}").assert_usage_error("not a number")


def test_what_lies_beside_the_weights_is_named_as_not_compared(diff):
    result = diff({"model": weights(), "ema": weights(), "optimizer": {"lr": torch.ones(1)}}, weights())
    result.assert_healthy()
    assert result.json["not_checked"][1:] == ["in A, the values under ema: they are not taken for weights"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("command", ["verify", "diff", "merge"])
def test_a_distributed_checkpoint_names_what_lies_beside_its_weights(run, tmp_path, command):
    dcp.save({"state_dict": {"model": weights(), "ema": weights()}}, checkpoint_id=tmp_path / "dcp")
    second = {"verify": [], "diff": [tmp_path / "dcp"], "merge": [tmp_path / "out"]}[command]
    assert "under state_dict.ema:" in " ".join(run(command, tmp_path / "dcp", *second).json["not_checked"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_tied_embedding_that_was_written_twice_equals_one_stored_once(run, diff, tmp_path):
    once = {"embed.weight": torch.arange(120.0).reshape(30, 4), "fc.weight": torch.eye(4)}
    dcp.save(once | {"lm_head.weight": once["embed.weight"]}, checkpoint_id=tmp_path / "dcp")
    result = run("diff", tmp_path / "dcp", saved(tmp_path / "once.pt", once))
    assert (result.status, result.codes) == (0, ["tied-key"])
    head = once["embed.weight"].clone()
    head[-1, -1] += 1
    diff(once, once | {"lm_head.weight": head}).assert_fault("only-in-b", "lm_head.weight")
    diff(once, once | {"fc2.weight": torch.eye(4)}).assert_fault("only-in-b", "fc2.weight")


def test_two_models_in_one_file_are_both_compared(diff):
    a = {"encoder": weights(), "head": {"weight": torch.ones(2)}}
    diff(a, a | {"head": {"weight": torch.zeros(2)}}).assert_fault("values-differ", "head.weight")


def test_two_modules_beside_one_trunk_are_no_prefix(diff):
    trunk, head = {"trunk.weight": torch.ones(2, 2)}, {"classifier.weight": torch.ones(2, 2)}
    actor, critic = (prefixed(name) for name in ("actor.", "critic."))
    assert diff(actor | trunk, critic | trunk).codes == ["only-in-a", "only-in-b"]
    diff(prefixed("bert.") | head, prefixed("roberta.") | head).assert_healthy()
