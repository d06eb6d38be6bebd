"""A DeepSpeed tag folder: without ZeRO, in stages 1 to 3, or as a pipeline."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from pytest_accelsmoke.checkpoints.findings import Damage, any_failure, finding
from pytest_accelsmoke.checkpoints.formats import rank_checks as checks
from pytest_accelsmoke.checkpoints.formats.deepspeed_files import (
    ModelFile,
    OptimizerFile,
    parse_model_file,
    parse_optimizer_file,
)
from pytest_accelsmoke.checkpoints.formats.deepspeed_names import FileRole, is_deepspeed_name, name_of, role_of
from pytest_accelsmoke.checkpoints.formats.opening import reading
from pytest_accelsmoke.checkpoints.formats.state_dicts import named_tensors
from pytest_accelsmoke.checkpoints.formats.torch_file import read_torch_file
from pytest_accelsmoke.checkpoints.formats.zero import add_zero_weights
from pytest_accelsmoke.checkpoints.keys import listed
from pytest_accelsmoke.checkpoints.tensors import Checkpoint, Tensor


@dataclass
class _Save:
    folder: Path
    # Every file with a role, readable or not; then what the readable ones hold, in the order of the ranks.
    present: dict[FileRole, Path] = field(default_factory=dict)
    models: list[ModelFile] = field(default_factory=list)
    shards: dict[int, list[OptimizerFile]] = field(default_factory=dict)
    layers: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    saved_as: dict[Path, str | None] = field(default_factory=dict)

    @property
    def is_pipeline(self) -> bool:
        return any(role.kind == "layer" for role in self.present) or any(model.module is None for model in self.models)


def read_deepspeed(folder: Path, checkpoint: Checkpoint) -> None:
    checkpoint.format, checkpoint.has_optimizer = "DeepSpeed", True
    save = _Save(folder)
    _refuse_by_names(folder)
    _list_files(save, checkpoint)
    _read_files(save, checkpoint)
    _refuse_by_content(save)
    checkpoint.findings += checks.misplaced_files(save.saved_as)
    _check_completeness(save, checkpoint)
    _check_one_save(save, checkpoint)
    if any_failure(checkpoint.findings):
        return
    first, shards = save.models[0], save.shards.get(0, [])
    checkpoint.buffers, checkpoint.step = first.buffers, first.step
    checkpoint.lacks_scheduler = not first.has_scheduler
    if save.is_pipeline:
        _add_pipeline_weights(save, checkpoint)
    elif shards and shards[0].stage:
        checkpoint.format = f"DeepSpeed ZeRO-{shards[0].stage}"
        with reading(first.path):
            add_zero_weights(save.models, shards, checkpoint)
        if shards[0].stage == 3:
            checkpoint.could_not_check("a shard of another run at the same step: stage 3 files cannot show it")
    else:
        checkpoint.weights = first.module or {}
        if shards:
            checkpoint.merge_obstacle = "the partitions of DeepSpeed's bf16 optimizer"


def _unsupported(path: Path, layout: str) -> Damage:
    return Damage("unsupported-layout", path, f"shows {layout}")


def _refuse_by_names(folder: Path) -> None:
    for path in sorted(folder.iterdir()):
        if is_deepspeed_name(path.name) and ("expert_" in path.name or path.name.startswith("expp_")):
            raise _unsupported(path, "a mixture of experts")
        if path.name == "offloaded_tensors":
            raise _unsupported(path, "NVMe offload")
        if path.name == "zero" and path.is_dir():
            raise _unsupported(path, "a universal checkpoint")


def _refuse_by_content(save: _Save) -> None:
    files: list[ModelFile | OptimizerFile] = [*save.models, *save.shards.get(0, [])]
    for file in files:
        if file.has_experts:
            raise _unsupported(file.path, "a mixture of experts")
    split = [
        path for role, path in save.present.items() if role.part and (role.kind == "layer" or not save.is_pipeline)
    ]
    split += [model.path for model in save.models if model.parts > 1 and not save.is_pipeline]
    if split:
        raise _unsupported(split[0], "tensor parallel training (model parallelism)")


def _list_files(save: _Save, checkpoint: Checkpoint) -> None:
    roles = {path: role_of(path.name) for path in sorted(save.folder.iterdir()) if is_deepspeed_name(path.name)}
    for path, role in roles.items():
        if role is None:
            # A dot file, such as the `._NAME` that macOS adds, escapes DeepSpeed's pattern.
            if not path.name.startswith("."):
                checkpoint.findings.append(finding("stray-file", f"DeepSpeed did not write {path.name}", path))
        elif (twin := save.present.setdefault(role, path)) != path:
            detail = f"{path.name} and {twin.name} are of the same rank"
            checkpoint.findings.append(finding("duplicated-shard", detail, path))
    save.present = dict(sorted(save.present.items(), key=lambda item: (item[0].kind, item[0].part, item[0].rank or 0)))


def _read_files(save: _Save, checkpoint: Checkpoint) -> None:
    for role, path in save.present.items():
        with checkpoint.noting_damage(), reading(path):
            file = read_torch_file(path, checkpoint)
            save.saved_as[path] = file.saved_as
            if role.kind == "model":
                save.models.append(parse_model_file(file, checkpoint))
            elif role.kind == "optimizer":
                shard = parse_optimizer_file(file, checkpoint)
                save.shards.setdefault(role.part, []).append(shard)
            else:
                save.layers[role.rank or 0] = named_tensors(file, file.root, checkpoint)
    if len(save.present) > 2 and not all(role_of(f"{stem}.pt") for stem in save.saved_as.values()):
        checkpoint.could_not_check("swapped shards: some files do not record the name that they were saved under")


def _check_completeness(save: _Save, checkpoint: Checkpoint) -> None:
    models, findings = save.models, checkpoint.findings
    shards = [shard for part in save.shards.values() for shard in part]
    optimizer_files = [path for role, path in save.present.items() if role.kind == "optimizer"]
    # The model file breaks a tie among the shards.
    counts = Counter([*(shard.ranks for shard in shards), *(model.ranks for model in models[:1])])
    ranks = max(counts, key=counts.__getitem__, default=1)
    bf16 = optimizer_files[0].name.startswith("bf16_") if optimizer_files else any(model.bf16 for model in models)
    model_per_rank = any(role.kind == "model" and role.rank is not None for role in save.present) or (
        bool(shards) and all(shard.stage == 3 for shard in shards)
    )
    for part in range(max((model.parts for model in models), default=1)):
        model_role = FileRole("model", None, part)
        if model_per_rank:
            findings += checks.rank_set(save.folder, save.present, model_role, ranks, bf16)
            if stale := save.present.get(model_role):
                findings.append(finding("foreign-shard", f"{stale.name} is not of ZeRO stage 3", stale))
        elif model_role not in save.present:
            findings.append(finding("missing-file", name_of(model_role), save.folder / name_of(model_role)))
        if optimizer_files or any(model.groups for model in models):
            findings += checks.rank_set(save.folder, save.present, FileRole("optimizer", None, part), ranks, bf16)
    if shards:
        findings += checks.odd_layouts(shards, ranks)


def _check_one_save(save: _Save, checkpoint: Checkpoint) -> None:
    steps = [shard.step for shard in save.shards.get(0, [])]
    checkpoint.findings += checks.odd_steps({model.path: model.step for model in save.models}, next(iter(steps), None))
    updates = next((model.step - model.skipped_steps for model in save.models if model.step is not None), None)
    for shards in save.shards.values():
        checkpoint.findings += checks.odd_steps({shard.path: shard.step for shard in shards}, likely=updates)
        if not any_failure(checkpoint.findings):
            checkpoint.findings += checks.equal_shards(shards)
    if len(set(steps)) == 1 and None not in (steps[0], updates) and steps[0] != updates:
        model = save.models[0].path
        detail = f"{model.name} has seen {updates} updates and the optimizer {steps[0]}"
        checkpoint.findings.append(finding("step-counts", detail, model))
    if len(steps) > 1 and None in steps:
        checkpoint.could_not_check("a shard of another step: the optimizer has no step count in these files")


def _add_pipeline_weights(save: _Save, checkpoint: Checkpoint) -> None:
    checkpoint.format = "DeepSpeed pipeline"
    checkpoint.merge_obstacle = "pipeline parallel layer files"
    checkpoint.weights = {
        f"{number}.{name}": tensor for number, tensors in save.layers.items() for name, tensor in tensors.items()
    }
    checkpoint.could_not_check("a layer file of another step: layer files record none")
    # A layer that is a plain function has no file, so a gap alone proves nothing. The optimizers know more.
    last = max(save.layers, default=-1)
    gaps = [number for number in range(last) if number not in save.layers]
    trained = {name.partition(".")[0] for model in save.models for group in model.groups for name in group}
    missing = sorted(int(number) for number in trained if number.isdecimal() and int(number) not in save.layers)
    if not missing and sum(model.optimized_tensors for model in save.models) > len(checkpoint.weights):
        missing = gaps or [last + 1]
    names = [f"layer_{number:02}-model_states.pt" for number in missing or gaps]
    if missing:
        detail = f"{listed(names, 3)} (the optimizer has parameters that no layer file holds)"
        checkpoint.findings.append(finding("missing-file", detail, save.folder / names[0]))
    elif gaps:
        detail = f"there is no {listed(names, 3)}, which is right for a layer that is a plain function"
        checkpoint.findings.append(finding("layer-gap", detail, save.folder / names[0]))
