"""`fit` against the real from_pretrained and load_state_dict, on models and faults that are put together at random."""

import json
import random
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.tensor import Shard

from tests.checkpoints.making import loaded_from, prefixed, pretrained, save_rank_files, saved

pytestmark = pytest.mark.filterwarnings("ignore")
VISION = {"image_size": 8, "patch_size": 4}
MODELS = {
    "llama": ("LlamaForCausalLM", {}),
    "tied llama": ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {}),
    "bert": ("BertForMaskedLM", {}),
    "t5": ("T5ForConditionalGeneration", {"d_ff": 8, "d_kv": 4, "num_decoder_layers": 2}),
    "neox": ("GPTNeoXForCausalLM", {}),
    "mixtral": ("MixtralForCausalLM", {"num_key_value_heads": 2, "num_local_experts": 3}),
    "vit": ("ViTForImageClassification", VISION),
    "wav2vec2": ("Wav2Vec2ForCTC", {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4}),
}


def a_matrix(state, choose):
    return choose(sorted(name for name, value in state.items() if value.dim() == 2 and len(set(value.shape)) == 2))


def old_names(state, _):
    names = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    names |= {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    for new, old in names.items():
        state = {name.replace(new, old): value for name, value in state.items()}
    return state


def changed(change):
    return lambda state, choose: state | {(name := a_matrix(state, choose)): change(state[name]).contiguous()}


def dropped(state, choose):
    lost = choose(sorted(state))
    return {name: value for name, value in state.items() if name != lost}


def ties_once(state, choose):
    groups = {}
    for name, value in state.items():
        groups.setdefault(value.data_ptr(), []).append(name)
    return {(name := choose(names)): state[name] for names in groups.values()}


CHANGES = {
    "nothing": lambda state, _: state,
    "half precision": lambda state, _: {n: v.half() if v.is_floating_point() else v for n, v in state.items()},
    "old names": old_names,
    "ties stored once": ties_once,
    "a key lost": dropped,
    "transposed": changed(lambda value: value.T),
    "a row more": changed(lambda value: torch.cat([value, value[:1]])),
    "an outside module": lambda state, _: state | {"probe.weight": torch.ones(2, 2)},
    "a wrapper": lambda state, choose: prefixed(choose(["module.", "_orig_mod.", "net.", "model."]), state),
    "the first prefix lost": lambda state, _: {n.partition(".")[2] or n: v for n, v in state.items()},
    "one rank's rows": lambda state, _: {n: v.chunk(2)[0].clone() if v.dim() else v for n, v in state.items()},
}


def cloned(state):
    return {name: value.clone() for name, value in state.items()}


def write_sharded(folder, state, variant=None, index=lambda content: content):
    mark, names = f".{variant}" if variant else "", list(state)
    where = {name: f"model{mark}-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(names)}
    for file in set(where.values()):
        saved(folder / file, {name: state[name].clone() for name in names if where[name] == file})
    (folder / f"model.safetensors.index{mark}.json").write_text(
        json.dumps(index({"metadata": {}, "weight_map": where}))
    )


def write_one_rank(folder, state):
    first, second = save_rank_files(folder, state, (2,), lambda value: value.dim() and [Shard(0)])
    first.rename(folder / "pytorch_model.bin")
    second.unlink()


LAYOUTS = {
    "safetensors": lambda folder, state: saved(folder / "model.safetensors", cloned(state)),
    "torch": lambda folder, state: saved(folder / "pytorch_model.bin", state),
    "sharded": write_sharded,
    "variant": lambda folder, state: write_sharded(folder, state, "fp16"),
}
BROKEN_LAYOUTS = {
    "nested": lambda folder, state: saved(folder / "pytorch_model.bin", {"model": state, "epoch": 1}),
    "nested alone": lambda folder, state: saved(folder / "pytorch_model.bin", {"generator": state}),
    "protocol 4": lambda folder, state: saved(folder / "pytorch_model.bin", state, pickle_protocol=4),
    "no metadata": lambda folder, state: write_sharded(
        folder, state, index=lambda all: {"weight_map": all["weight_map"]}
    ),
    "one rank": write_one_rank,
}


def from_pretrained_gives_the_model(model, folder, variant):
    """Each weight must come back: from_pretrained starts a missing one at random, and goes on."""
    try:
        loaded = loaded_from(folder, model, variant=variant, dtype=torch.float32).state_dict()
        torch.testing.assert_close(loaded, model.state_dict(), atol=2e-3, rtol=0)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("name", MODELS)
def test_fit_agrees_with_from_pretrained(run, tmp_path, name):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    class_name, settings = MODELS[name]
    model, generator = pretrained(class_name, num_hidden_layers=2, **settings), random.Random(name)
    for value in model.parameters():  # A lost bias or norm would otherwise come back by chance.
        value.data.uniform_(-1, 1)
    model.save_pretrained(tmp_path / "published")
    states = [model.state_dict(), load_file(tmp_path / "published" / "model.safetensors")]
    cases = [(change, generator.choice(list(LAYOUTS)), state) for change in CHANGES for state in states]
    cases += [("nothing", layout, states[0]) for layout in BROKEN_LAYOUTS]
    outcomes, wrong = set(), []
    for number, (change, layout, state) in enumerate(cases):
        model.config.save_pretrained(folder := tmp_path / str(number))
        (LAYOUTS | BROKEN_LAYOUTS)[layout](folder, CHANGES[change](dict(state), generator.choice))
        loads = from_pretrained_gives_the_model(model, folder, "fp16" if layout == "variant" else None)
        result = run("fit", folder)
        outcomes.add(loads)
        if result.status != (0 if loads else 1):
            wrong.append((number, change, layout, loads, result.err or result.json["findings"]))
    assert (wrong, outcomes) == ([], {True, False})


FACTORY = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8)) for _ in range(2))
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3))
        self.LayerNorm = nn.LayerNorm(6)
        self.register_buffer("scale", self.embed.weight.new_ones(()))
        self.register_buffer("positions", self.embed.weight.new_ones(3), persistent=False)
"""
STRICT_CHANGES = CHANGES | {
    "a buffer that is not persistent": lambda state, _: state | {"positions": torch.ones(3)},
    "no counters": lambda state, _: {name: value for name, value in state.items() if "tracked" not in name},
    "an old weight norm": lambda state, _: {
        name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): value
        for name, value in state.items()
    },
    "a scalar as a vector": lambda state, _: state | {"scale": torch.ones(1)},
}


def test_fit_agrees_with_load_state_dict(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (factory := tmp_path / "net.py").write_text(FACTORY)
    exec(FACTORY, names := {})
    generator, outcomes, wrong = random.Random(0), set(), []
    pairs = [generator.sample(list(STRICT_CHANGES), 2) for _ in range(150)]
    for changes in [*([change] for change in STRICT_CHANGES), *pairs]:
        state = dict(names["Net"]().state_dict())
        for change in changes:
            state = STRICT_CHANGES[change](state, generator.choice)
        path = saved(tmp_path / "w.pt", state)
        try:
            loads = bool(names["Net"]().load_state_dict(torch.load(path)))
        except RuntimeError:
            loads = False
        result = run("fit", path, "--model", f"{factory}:Net")
        outcomes.add(loads)
        if result.status != (0 if loads else 1):
            wrong.append((changes, loads, result.err or result.json["findings"]))
    assert (wrong, outcomes) == ([], {True, False})
