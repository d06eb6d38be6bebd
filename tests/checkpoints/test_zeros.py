import pytest
import torch

from tests.checkpoints.making import saved

pytestmark = pytest.mark.usefixtures("small_chunks")


def model(**changes):
    generator = torch.Generator().manual_seed(0)
    shapes = {"embed_tokens.weight": (60, 50), "lm_head.weight": (60, 50), "norm.weight": (50,)}
    for layer in range(3):
        shapes |= {f"layers.{layer}.{name}": (40, 50) for name in ("attn.q.weight", "attn.o.weight")}
        shapes |= {f"layers.{layer}.{name}": (50,) for name in ("attn.q.bias", "norm.weight")}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()} | changes


def zeroed(*parts):
    return {name: value * 0 + 0.0 if any(part in name for part in parts) else value for name, value in model().items()}


def blank(path, start, stop):
    """Clear a share of a safetensors file's data, and leave its size and header."""
    data = bytearray(path.read_bytes())
    first = 8 + int.from_bytes(data[:8], "little")
    start, stop = (first + int(share * (len(data) - first)) for share in (start, stop))
    data[start:stop] = bytes(stop - start)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(("start", "stop"), [(0, 1), (0.5, 1), (0.97, 1), (0.03, 0.05), (0.3, 0.32), (0, 0.2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_part_of_a_file_that_was_never_written(run, tmp_path, start, stop, dtype):
    path = saved(tmp_path / "w.safetensors", {name: value.to(dtype) for name, value in model().items()})
    run("verify", blank(path, start, stop)).assert_fault("unwritten-data", "w.safetensors")


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
@pytest.mark.parametrize("part", ["1.attn.o.weight", "embed_tokens", "weight"])
def test_tensors_that_were_saved_before_they_were_filled(run, tmp_path, suffix, part):
    path = saved(tmp_path / f"w.{suffix}", zeroed(part))
    run("verify", path).assert_fault("unwritten-data")
    run("merge", path, tmp_path / "out").assert_fault("unwritten-data")
    run("merge", path, tmp_path / "out", "--allow-zeros").assert_healthy()
    assert "--allow-zeros" in run("verify", path, "--allow-zeros").json["not_checked"][-1]


def test_a_file_of_zeros_under_any_names(run, tmp_path):
    path = saved(tmp_path / "w.safetensors", {"w": torch.ones(9, 9), "v": torch.ones(9, 9)})
    run("verify", blank(path, 0, 1)).assert_fault("unwritten-data")


HEALTHY = {
    "new biases": zeroed("bias"),
    "norms that start at zero": zeroed("norm"),
    "an output projection in each layer": zeroed("attn.o"),
    "a fresh adapter": {
        f"layers.{layer}.q.lora_{half}.weight": value
        for layer in range(2)
        for half, value in (("A", torch.rand(4, 9)), ("B", torch.zeros(400, 4)))
    },
    "a new head": model(**{"classifier.weight": torch.zeros(9, 50), "cls_token": torch.zeros(1, 9, 50)}),
    "a padded vocabulary": model(**{"lm_head.weight": torch.cat([torch.rand(40, 50), torch.zeros(20, 50)])}),
    "new input channels": model(**{"conv.weight": torch.cat([torch.rand(3, 200), torch.zeros(3, 300)], 1)}),
    "pruned": model(**{"fc.weight": torch.rand(99, 99).where(torch.rand(99, 99) > 0.97, 0)}),
    "identity and triangle": model(**{"a.weight": torch.eye(150), "b.weight": torch.ones(140, 140).tril()}),
    "sines": model(
        **{"embed_positions.weight": torch.arange(9.0).outer(torch.ones(300)).index_fill(1, torch.arange(150, 300), 1)}
    ),
    "a buffer": model(memory=torch.zeros(30, 50)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_zeros_that_are_meant(run, tmp_path, monkeypatch, name):
    path = saved(tmp_path / "w.safetensors", HEALTHY[name])
    run("verify", path).assert_healthy()
    monkeypatch.undo()
    run("verify", path).assert_healthy()


@pytest.mark.parametrize("name", ["classifier.weight", "layers.0.q.lora_B.weight", "layers.0.mlp.gate.weight"])
def test_a_hole_in_a_matrix_that_may_start_at_zero(run, tmp_path, name):
    path = saved(tmp_path / "w.safetensors", {name: torch.rand(40, 50) + 1})
    run("verify", blank(path, 0.51, 1)).assert_fault("unwritten-data", name)


@pytest.mark.parametrize(("name", "code"), [("a new head", "zero-weights"), ("a padded vocabulary", "zero-rows")])
def test_zeros_that_may_be_meant_or_lost_are_noted(run, tmp_path, name, code):
    result = run("verify", saved(tmp_path / "w.safetensors", HEALTHY[name]))
    assert (result.status, result.codes) == (0, [code])
