"""A checkpoint together with everything around it that a resume reads."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from pytest_accelsmoke.checkpoints.config_files import CONFIG, check_config_files, check_saved_adapter
from pytest_accelsmoke.checkpoints.findings import any_failure, finding, in_folder
from pytest_accelsmoke.checkpoints.folders import PIPELINE_INDEX, subfolders
from pytest_accelsmoke.checkpoints.formats.file_names import LIGHTNING_META, last_number, rank_name, state_kind
from pytest_accelsmoke.checkpoints.formats.rank_files import rank_families
from pytest_accelsmoke.checkpoints.formats.state_dicts import recorded_step
from pytest_accelsmoke.checkpoints.keys import listed
from pytest_accelsmoke.checkpoints.locate import folders_beside, is_part_of_a_save, open_checkpoint, open_rank_files
from pytest_accelsmoke.checkpoints.quantization import check_quantized
from pytest_accelsmoke.checkpoints.resume.frameworks import check_framework
from pytest_accelsmoke.checkpoints.resume.training_state import (
    TrainingState,
    add_other_models,
    read_training_state,
    state_paths,
)
from pytest_accelsmoke.checkpoints.tensors import Checkpoint
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.results import Finding

_LIGHTNING_MARK = "pytorch-lightning_version"
# accelerate numbers the files of a job's further models.
_FURTHER_PART = re.compile(r"((pytorch_)?model|optimizer|scheduler)_\d\d?\.(bin|safetensors)")


@dataclass
class SavedStep:
    path: Path
    checkpoint: Checkpoint
    states: list[TrainingState] = field(default_factory=list)
    # Where the steps of a run lie side by side with a file for each rank: the ranks that this one has.
    ranks: list[int] = field(default_factory=list)

    @property
    def parts(self) -> list[Checkpoint]:
        """Each model and each set of state files. No file is in two of them."""
        models = list(self.checkpoint.components.values()) or [self.checkpoint]
        return models + [part for state in self.states for part in (state.record, *state.models)]

    @property
    def findings(self) -> list[Finding]:
        parts = [self.checkpoint, *(part for state in self.states for part in (state.record, *state.models))]
        # A config may have been read for two purposes.
        return list({found.message: found for part in parts for found in part.findings + part.loader_faults}.values())

    @property
    def not_checked(self) -> list[str]:
        return list(dict.fromkeys(entry for part in (self.checkpoint, *self.parts) for entry in part.not_checked))

    @property
    def has_optimizer(self) -> bool:
        return any(part.has_optimizer for part in self.parts) or any("optimizer" in each.kinds for each in self.states)

    @property
    def number(self) -> int | None:
        """The training step that the files record."""
        metas = [state.contents[LIGHTNING_META] for state in self.states if LIGHTNING_META in state.contents]
        steps = [*(part.step for part in self.parts), *map(recorded_step, metas)]
        return next((step for step in steps if step is not None), None)

    @property
    def contents(self) -> set[str]:
        """What it is made of, in words that are the same for each step of a run."""
        paths = [path for state in self.states for path in state.paths if state_kind(path.name)]
        paths += [model.path for state in self.states for model in state.models]
        paths += [part.source or part.path for part in list(self.checkpoint.components.values()) or [self.checkpoint]]
        paths += [self.path / CONFIG] if (self.path / CONFIG).is_file() else []
        folder = self.path if self.path.is_dir() else self.path.parent
        inside = [path.relative_to(folder) for path in paths if path != self.path and path.is_relative_to(folder)]
        # The number of ranks, and with it the numbers in the names, may change within a run.
        names = {re.sub(r"[_-]?\d+|\.index\.json$", "", str(path)) for path in inside}
        if any("random_states" in state.kinds for state in self.states):
            names |= {path.name for path in inside if _FURTHER_PART.fullmatch(path.name)}
        return names | {f"file of rank {rank}" for rank in self.ranks}


def open_step(
    path: Path, tag: str | None = None, *, with_blocks: bool, variant: str | None = None, in_run: bool = False
) -> SavedStep:
    """Open a checkpoint and its training state. With `in_run`, a file's state is what has its number beside it."""
    try:
        step = _open_ranks(path) if in_run else None
        step = step or SavedStep(path, open_checkpoint(path, tag, with_blocks=with_blocks, variant=variant))
        checkpoint = step.checkpoint
        if checkpoint.path.is_dir():
            _add_folders(step, with_blocks)
        else:
            _add_state_beside(step, with_blocks, in_run)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    if _LIGHTNING_MARK in checkpoint.entries and not {"optimizer_states", "lr_schedulers"} <= checkpoint.entries:
        detail = f"{path.name} has no optimizer_states or lr_schedulers, so Lightning does not resume from it"
        checkpoint.findings.append(finding("weights-only", detail, path))
    return step


def _open_ranks(path: Path) -> SavedStep | None:
    """If this is a file such as `step_500_rank0.pt`, open it together with those of the other ranks."""
    parsed = rank_name(path.name)
    if parsed is None or not path.is_file():
        return None
    files = rank_families(path.parent.iterdir()).get(parsed[0], {parsed[1]: path})
    return SavedStep(path, open_rank_files(parsed[0], files), ranks=list(files))


def _add_folders(step: SavedStep, with_blocks: bool) -> None:
    checkpoint = step.checkpoint
    top = step.path if step.path.is_dir() else checkpoint.path
    inner = [checkpoint.path, *(component.path for component in checkpoint.components.values())]
    for folder in dict.fromkeys([top, *inner]):
        state = read_training_state(folder, state_paths(folder), with_blocks)
        step.states.append(state)
        check_framework(state, checkpoint)
        add_other_models(state, checkpoint, with_blocks)
        check_config_files(folder, state.record)
        for model in state.models:
            check_saved_adapter(model)
        if folder != top:
            for faults in (state.record.findings, state.record.loader_faults):
                faults[:] = [in_folder(folder.name, found) for found in faults]
    without_weights = subfolders(top) if (top / PIPELINE_INDEX).exists() else folders_beside(checkpoint)
    for folder in without_weights:
        if folder not in inner and folder.parent in (top, *inner):
            own = Checkpoint(folder)
            check_config_files(folder, own)
            step.states[0].record.include(own, f"{folder.name}.")
    if (top / CONFIG).is_file():
        checkpoint.could_not_check(f"whether {CONFIG} builds a model that takes these weights: `fit` tells")
    check_saved_adapter(checkpoint)
    _check_quantized(checkpoint)


def _add_state_beside(step: SavedStep, with_blocks: bool, in_run: bool) -> None:
    path, checkpoint = step.path, step.checkpoint
    beside = [other for other in state_paths(path.parent) if state_kind(other.name) and other != path]
    if not is_part_of_a_save(path):
        _check_quantized(checkpoint)
    if in_run:
        own = [other for other in beside if last_number(other.name) == last_number(path.name)]
        step.states.append(read_training_state(path.parent, own, with_blocks))
    elif beside:
        names = listed([other.name for other in beside])
        checkpoint.could_not_check(f"{names}: only {path.name} was given; give the folder to check the training state")


def _check_quantized(checkpoint: Checkpoint) -> None:
    if not any_failure(checkpoint.findings) and not checkpoint.opaque:
        checkpoint.findings += check_quantized(checkpoint.weights)
