"""Where one rank's part of a DTensor or a ShardedTensor lies in the whole tensor."""

import math
from dataclasses import dataclass
from typing import Any

from pytest_accelsmoke.checkpoints.findings import Damage
from pytest_accelsmoke.checkpoints.formats.opening import as_sizes
from pytest_accelsmoke.checkpoints.formats.pickles import Stub, attributes_of
from pytest_accelsmoke.checkpoints.formats.torch_file import TorchFile
from pytest_accelsmoke.checkpoints.tensors import Shape, Tensor

MAX_SPLIT_FACTOR = 4096


@dataclass
class RankPart:
    # Of the whole tensor.
    shape: Shape
    # What this rank holds, by where each piece begins in the whole.
    pieces: dict[Shape, Tensor]
    # How many ranks share the tensor, and which of them saved this part.
    ranks: int
    saved_by: int | None

    @property
    def is_whole(self) -> bool:
        return [piece.shape for piece in self.pieces.values()] == [self.shape]


def local_tensors(file: TorchFile, entry: Stub) -> list[Tensor]:
    """Return the values that an entry has in this file, whether it is a plain tensor or a rank's part of one."""
    kind, state = _unpack(entry)
    if kind == "DTensor":
        values = [state["_local_tensor"]]
    else:
        values = [shard.attributes["tensor"] for shard in state[0]] if kind == "ShardedTensor" else [entry]
    return [tensor for value in values if (tensor := file.tensor(value))]


def is_distributed(entry: Stub) -> bool:
    return _unpack(entry)[0] in ("DTensor", "ShardedTensor")


def rank_part(file: TorchFile, entry: Stub, name: str, rank: int | None = None) -> RankPart | None:
    """Place an entry's values as those of `rank`, or else of the rank that saved them. None if it is not sharded."""
    kind, state = _unpack(entry)
    if kind not in ("DTensor", "ShardedTensor"):
        return None
    local = local_tensors(file, entry)
    if len(local) != (1 if kind == "DTensor" else len(state[0])):
        raise Damage("unsupported-layout", file.path, f"has {name} as a distributed tensor that is not dense", name)
    if kind == "DTensor":
        return _dtensor_part(file, name, state["_spec"].attributes, as_sizes(entry.arguments[2][2]), local[0], rank)
    shards, metadata, group = state[:3]
    origins = [as_sizes(shard.attributes["metadata"].attributes["shard_offsets"]) for shard in shards]
    ranks, saved_by = as_sizes([group.attributes["local_world_size"], group.attributes["global_rank"]])
    return RankPart(as_sizes(metadata.attributes["size"]), dict(zip(origins, local, strict=True)), ranks, saved_by)


def _unpack(entry: Stub) -> tuple[str, Any]:
    """The class of a tensor subclass and its state."""
    if entry.name != "_rebuild_from_type_v2":
        return entry.name, entry.state
    kind, state = entry.arguments[1].name, entry.arguments[3]
    return kind, attributes_of(state) if kind == "DTensor" else state


def _dtensor_part(
    file: TorchFile, name: str, spec: dict[str, Any], shape: Shape, local: Tensor, rank: int | None
) -> RankPart:
    mesh = spec["mesh"].attributes
    sizes = _mesh_shape(file, mesh)
    members = list(mesh.get("_flatten_rank_map") or mesh.get("_flatten_mesh_list") or ())
    if mesh.get("_coordinate_on_dim") is None:  # A rank outside the mesh holds nothing.
        return RankPart(shape, {}, math.prod(sizes), None)
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    position = sum(at * stride for at, stride in zip(as_sizes(mesh["_coordinate_on_dim"]), strides, strict=True))
    # A slice of a larger mesh may list all the ranks of that one.
    listed = len(members) == math.prod(sizes)
    saved_by = members[position] if listed else mesh.get("_rank")
    if listed and rank in members:
        position = members.index(rank)
    held = [[range(size)] for size in shape]
    for placement, size, stride in zip(spec["placements"], sizes, strides, strict=True):
        if placement.name in ("Shard", "_StridedShard", "StridedShard"):
            settings = placement.attributes
            factor, axis = settings.get("split_factor", 1), settings["dim"]
            if not 1 <= factor <= MAX_SPLIT_FACTOR or len(held[axis]) > MAX_SPLIT_FACTOR:
                raise ValueError(f"a tensor is split in more than {MAX_SPLIT_FACTOR} strides")
            strips = [_chunk(held[axis], factor, index) for index in range(factor)]
            held[axis] = [run for strip in strips for run in _chunk(strip, size, position // stride % size)]
        elif placement.name != "Replicate":
            raise Damage("unsupported-layout", file.path, f"has {name} with the placement {placement.name}", name)
    if not local.numel:
        return RankPart(shape, {}, math.prod(sizes), saved_by)
    if any(runs and sum(map(len, runs)) != runs[-1].stop - runs[0].start for runs in held):
        raise Damage("unsupported-layout", file.path, f"has {name} in interleaved shards", name)
    return RankPart(shape, {tuple(runs[0].start if runs else 0 for runs in held): local}, math.prod(sizes), saved_by)


def _mesh_shape(file: TorchFile, mesh: dict[str, Any]) -> Shape:
    """Older releases of torch keep the ranks as a tensor of the mesh's shape, and newer ones keep a layout."""
    if "_layout" not in mesh:
        ranks = file.tensor(mesh["mesh"])
        if ranks is None:
            raise ValueError("a device mesh has no ranks")
        return ranks.shape
    layout = mesh["_layout"].attributes
    axes = [axis.attributes["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return tuple(_product(axis) for axis in (axes if isinstance(axes, (list, tuple)) else [axes]))


def _product(sizes: Any) -> int:
    return math.prod(map(_product, sizes)) if isinstance(sizes, (list, tuple)) else as_sizes([sizes])[0]


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """Cut the indices in `runs` as torch.chunk does, with the last chunks short or empty, and return one chunk."""
    width = -(-sum(map(len, runs)) // count)
    start, chunk = index * width, []
    for run in runs:
        if part := run[max(0, start) : max(0, start + width)]:
            chunk.append(part)
        start -= len(run)
    return chunk
