"""Checkpoints that the tests make themselves. The ZeRO layout is written here with torch, apart from the reader."""

import json
import math
import os
import random
import zipfile
from argparse import Namespace
from contextlib import contextmanager

import numpy as np
import torch
from safetensors.torch import load_file, save_file

TAG = "global_step3"
FROZEN = "layers.0.mlp.weight"


def weights(seed=0, layers=2):
    """Odd sizes, so that partitions need padding."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"gain": (1,), "embed.weight": (37, 13)}
    for layer in range(layers):
        shapes |= {f"layers.{layer}.{name}": (29, 13) for name in ("attn.q.weight", "attn.k.weight", "mlp.weight")}
        shapes[f"layers.{layer}.mlp.bias"] = (29,)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def optimizer_file(folder, rank):
    return folder / TAG / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def model_file(folder, rank=None):
    prefix = "" if rank is None else f"zero_pp_rank_{rank}_"
    return folder / TAG / f"{prefix}mp_rank_00_model_states.pt"


def padded(tensor, multiple):
    return torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % multiple))


def save_zero(folder, stage, ranks=2, *, seed=0, step=3, dtype=torch.float32, values=None):
    """Two parameter groups, a frozen parameter, two buffers and a tie. Returns what a merge must give."""
    trained = weights(seed) | (values or {})
    frozen = trained.pop(FROZEN).to(dtype)
    buffers = {"scale": torch.tensor([0.5, 2.0]), "positions": torch.arange(5)}
    groups = [{name: value for name, value in trained.items() if value.dim() == dim} for dim in (2, 1)]
    module = {name: value.to(dtype) for name, value in trained.items()} | {FROZEN: frozen}
    module = {name: torch.empty(0) if stage == 3 else value for name, value in module.items()}
    module["head.weight"] = module["embed.weight"]
    (folder / TAG).mkdir(parents=True)
    (folder / "latest").write_text(TAG)
    for rank in range(ranks):
        model = {
            "module": module | buffers,
            "buffer_names": list(buffers),
            "param_shapes": [{name: value.shape for name, value in group.items()} for group in groups],
            "frozen_param_shapes": {FROZEN: frozen.shape} if stage > 1 else None,
            "frozen_param_fragments": {
                1: None,
                2: {FROZEN: frozen},
                3: {FROZEN: padded(frozen, ranks).chunk(ranks)[rank].clone()},
            }[stage],
            "shared_params": {"head.weight": "embed.weight"} if rank == 0 else {},
            "global_steps": step,
            "dp_world_size": ranks,
            "mp_world_size": 1,
        }
        if stage == 3 or rank == 0:
            torch.save(model, model_file(folder, rank if stage == 3 else None))
        torch.save({"optimizer_state_dict": _partition(groups, stage, rank, ranks, step)}, optimizer_file(folder, rank))
    return trained | buffers | {FROZEN: frozen.float(), "head.weight": trained["embed.weight"]}


def _partition(groups, stage, rank, ranks, step):
    if stage == 3:
        flat = [torch.cat([padded(value, ranks).chunk(ranks)[rank] for value in group.values()]) for group in groups]
    else:
        whole = [torch.cat([value.flatten() for value in group.values()]) for group in groups]
        shares = [2 * math.ceil(vector.numel() / (2 * ranks)) for vector in whole]
        flat = [vector[rank * share :][:share].clone() for vector, share in zip(whole, shares, strict=True)]
    adam = {"state": {i: {"step": torch.tensor(float(step)), "exp_avg": part / 9} for i, part in enumerate(flat)}}
    if stage == 3:
        return {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": flat, "optimizer_state_dict": adam}
    counts = [ranks] * len(groups)
    own = {"single_partition_of_fp32_groups": flat, "base_optimizer_state": adam}
    return {"zero_stage": stage, "partition_count": counts} | own


def save_sharded(folder, tensors, suffix="safetensors"):
    """Three shards and their index. Returns the shards' paths."""
    stem = "model" if suffix == "safetensors" else "pytorch_model"
    paths = [folder / f"{stem}-0000{number}-of-00003.{suffix}" for number in (1, 2, 3)]
    folder.mkdir(exist_ok=True)
    where = {name: paths[position % 3] for position, name in enumerate(tensors)}
    for path in paths:
        shard = {name: tensors[name] for name in tensors if where[name] == path}
        (save_file if suffix == "safetensors" else torch.save)(shard, path)
    index = {
        "metadata": {"total_size": sum(value.nbytes for value in tensors.values())},
        "weight_map": {name: path.name for name, path in where.items()},
    }
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps(index))
    return paths


def saved(path, content, **options):
    if path.suffix == ".safetensors":
        save_file(content, path)
    else:
        torch.save(content, path, **options)
    return path


def resave(path, change):
    content = torch.load(path, weights_only=False)
    change(content)
    torch.save(content, path)


def swap(first, second):
    held = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(held)


def overwrite_storage(path, replacement):
    """Change the middle of the largest storage, and leave its CRC as it was."""
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if "/data/" in member.filename]
        content = archive.read(max(members, key=lambda member: member.file_size))
    data = bytearray(path.read_bytes())
    middle = data.index(content) + len(content) // 8 * 4
    data[middle : middle + len(replacement)] = replacement
    path.write_bytes(data)


def load_merged(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (value.dtype, value.shape), name
        assert torch.equal(actual[name].flatten().view(torch.uint8), value.flatten().view(torch.uint8)), name


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_trainer_step(run, step, processes=1, **arguments):
    """One step as the transformers Trainer lays it out. tests/heavy/checkpoints has the real Trainer write them."""
    folder = run / f"checkpoint-{step}"
    folder.mkdir(parents=True)
    tensors, rate = weights(step), 1 / step
    saved(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text('{"model_type": "llama", "transformers_version": "5.0.0"}')
    (folder / "tokenizer.json").write_text('{"model": {}}')
    arguments = {"save_only_model": False, "distributed_state": Namespace(num_processes=processes)} | arguments
    saved(folder / "training_args.bin", Namespace(**arguments))
    if not arguments["save_only_model"]:
        state = {i: {"step": torch.tensor(float(step)), "exp_avg": each / 9} for i, each in enumerate(tensors.values())}
        saved(folder / "optimizer.pt", {"state": state, "param_groups": [{"lr": rate, "params": list(state)}]})
        saved(folder / "scheduler.pt", {"last_epoch": step, "_last_lr": [rate]})
        generators = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
        for name in [f"rng_state_{rank}.pth" for rank in range(processes)] if processes > 1 else ["rng_state.pth"]:
            saved(folder / name, generators)
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": [{"loss": math.nan}]}))
    return folder


@contextmanager
def as_rank(rank, ranks):
    """A process group in which nothing is sent, so that one process can play each rank in turn."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def save_rank_files(folder, tensors, mesh_shape, placements):
    """What each rank writes with torch.save. torch cuts the shards; `placements` is asked for each tensor's."""
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    folder.mkdir(parents=True, exist_ok=True)
    ranks, paths = math.prod(mesh_shape), []
    for rank in range(ranks):
        with as_rank(rank, ranks):
            mesh = init_device_mesh("cpu", mesh_shape)
            state = {
                name: distribute_tensor(value, mesh, how, src_data_rank=None) if (how := placements(value)) else value
                for name, value in tensors.items()
            }
            paths.append(saved(folder / f"model_world_size_{ranks}_rank_{rank}.pt", state))
    return paths


SIZES = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 9}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2}


def pretrained(class_name, **settings):
    import transformers

    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**SIZES | TOKENS | {"architectures": [class_name]} | settings))


def loaded_from(folder, like, **options):
    return type(like).from_pretrained(folder, use_kernels=False, **options)


def prefixed(prefix, tensors):
    return {prefix + name: value for name, value in tensors.items()}


def without(state, *parts):
    return {name: value for name, value in state.items() if not any(part in name for part in parts)}
