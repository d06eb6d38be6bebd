"""The model files and optimizer files of DeepSpeed, each by itself."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_accelsmoke.checkpoints.findings import Damage
from pytest_accelsmoke.checkpoints.formats.opening import as_sizes
from pytest_accelsmoke.checkpoints.formats.state_dicts import add_moments, named_tensors
from pytest_accelsmoke.checkpoints.formats.torch_file import TorchFile
from pytest_accelsmoke.checkpoints.tensors import Block, Checkpoint, Shape, Tensor

MAX_RANKS = 100_000


@dataclass
class ModelFile:
    path: Path
    # None in a pipeline, whose weights are in the layer files.
    module: dict[str, Tensor] | None
    # Per parameter group, the trained parameters in the order of the flat tensors. Empty without ZeRO.
    groups: list[dict[str, Shape]]
    frozen_shapes: dict[str, Shape]
    frozen_parts: dict[str, Tensor]
    buffers: set[str]
    aliases: dict[str, str]
    ranks: int
    parts: int
    step: int | None
    skipped_steps: int
    bf16: bool
    has_experts: bool
    # How many tensors its own optimizer had, without ZeRO.
    optimized_tensors: int
    has_scheduler: bool


@dataclass
class OptimizerFile:
    path: Path
    # None for the bf16 optimizer, which partitions in a way of its own.
    stage: int | None
    ranks: int
    flat: list[Block]
    gaps: list[list[int]] | None
    step: int | None
    has_experts: bool


def parse_model_file(file: TorchFile, checkpoint: Checkpoint) -> ModelFile:
    root = file.root
    groups = root.get("param_shapes") or []
    optimizer = root.get("optimizer")
    add_moments(file, optimizer, checkpoint)
    own_groups = optimizer.get("param_groups", []) if isinstance(optimizer, dict) else []
    config = root.get("ds_config")
    bf16 = config.get("bf16") if isinstance(config, dict) else None
    aliases = root.get("shared_params") or {}
    return ModelFile(
        path=file.path,
        module=None if root["module"] is None else named_tensors(file, root["module"], checkpoint),
        groups=[_shapes(group) for group in ([groups] if isinstance(groups, dict) else groups)],
        frozen_shapes=_shapes(root.get("frozen_param_shapes") or {}),
        frozen_parts=named_tensors(file, root.get("frozen_param_fragments"), checkpoint),
        buffers={_text(name) for name in root.get("buffer_names") or ()},
        aliases={_text(a): _text(b) for a, b in (aliases.items() if isinstance(aliases, dict) else aliases)},
        ranks=_rank_count(root.get("dp_world_size", 1)),
        parts=_rank_count(root.get("mp_world_size", 1)),
        step=file.number(root.get("global_steps")),
        skipped_steps=file.number(root.get("skipped_steps")) or 0,
        bf16=isinstance(bf16, dict) and bf16.get("enabled") is True,
        has_experts=any(root.get(key) for key in ("num_experts", "ds_autoep_layers", "autoep_layers")),
        optimized_tensors=sum(len(group["params"]) for group in own_groups),
        has_scheduler=root.get("lr_scheduler") is not None,
    )


def parse_optimizer_file(file: TorchFile, checkpoint: Checkpoint) -> OptimizerFile:
    state = file.root["optimizer_state_dict"]
    stage: int | None
    if "fp32_flat_groups" in state:
        stage, entries = 3, state["fp32_flat_groups"]
    else:
        entries = state["single_partition_of_fp32_groups"]
        stage = _early_stage(state["zero_stage"]) if "zero_stage" in state else None
    flat = []
    for entry in entries:
        tensor = file.tensor(entry, "a flat partition")
        if tensor is None or len(tensor.shape) != 1 or not tensor.is_sequential:
            raise Damage("unsupported-layout", file.path, "holds no flat fp32 partition, as with NVMe offload")
        flat.append(tensor.blocks[0])
    inner = state.get("base_optimizer_state") or state.get("optimizer_state_dict")
    add_moments(file, inner, checkpoint)
    counts = state["partition_count"]
    counts = {_rank_count(count) for count in (counts if isinstance(counts, list) else [counts])}
    gaps = state.get("param_alignment_paddings")
    return OptimizerFile(
        path=file.path,
        stage=stage,
        ranks=max(counts),
        flat=flat,
        gaps=None if gaps is None else [[as_sizes([gap])[0] for gap in group] for group in gaps],
        step=optimizer_step(file, inner, state.get("base_optimizer_state_step")),
        has_experts=len(counts) > 1,
    )


def _early_stage(value: Any) -> int:
    """1 or 2, which are laid out alike. Python versions pickle the enum by value or by name."""
    label = value if isinstance(value, int) else value.arguments[-1]
    return 1 if label in (1, "optimizer_states") else 2


def optimizer_step(file: TorchFile, inner: Any, shared_step: Any = None) -> int | None:
    """Optimizers keep it per parameter or per group; an elastic checkpoint keeps a plain list of the states."""
    holders = [*inner.get("state", {}).values(), *inner.get("param_groups", [])] if isinstance(inner, dict) else inner
    values = [shared_step, *(holder.get("step") for holder in holders or () if isinstance(holder, dict))]
    return max((step for step in map(file.number, values) if step is not None), default=None)


def _shapes(entries: Any) -> dict[str, Shape]:
    return {_text(name): as_sizes(shape) for name, shape in entries.items()}


def _text(name: Any) -> str:
    if not isinstance(name, str):
        raise ValueError("a parameter's name is not text")
    return name


def _rank_count(value: Any) -> int:
    if not isinstance(value, int) or not 1 <= value <= MAX_RANKS:
        raise ValueError(f"a number of ranks outside 1 to {MAX_RANKS}")
    return value
