"""The optimizer, scheduler and random state in a step's folder, and any further model in it."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from pytest_accelsmoke.checkpoints.findings import Damage, finding, in_folder
from pytest_accelsmoke.checkpoints.folders import is_distributed, is_step_folder, model_folders
from pytest_accelsmoke.checkpoints.formats.deepspeed_files import optimizer_step
from pytest_accelsmoke.checkpoints.formats.distributed import read_distributed
from pytest_accelsmoke.checkpoints.formats.file_names import TRAINING_ARGS, is_loaders_name, state_kind
from pytest_accelsmoke.checkpoints.formats.opening import file_kind, reading
from pytest_accelsmoke.checkpoints.formats.rank_checks import odd_steps
from pytest_accelsmoke.checkpoints.formats.rank_files import (
    check_ranks,
    misplaced_ranks,
    rank_families,
    read_rank_files,
    saved_rank,
)
from pytest_accelsmoke.checkpoints.formats.safetensors_file import read_safetensors
from pytest_accelsmoke.checkpoints.formats.state_dicts import add_moments
from pytest_accelsmoke.checkpoints.formats.torch_file import TorchFile, read_torch_file
from pytest_accelsmoke.checkpoints.locate import open_checkpoint
from pytest_accelsmoke.checkpoints.tensors import Checkpoint
from pytest_accelsmoke.errors import InputError


@dataclass
class TrainingState:
    folder: Path
    # The state's files, as a checkpoint without weights. It collects the findings about them.
    record: Checkpoint
    # Each file or folder of state that is there, whole or not, and the content of the torch files that could be read.
    paths: list[Path] = field(default_factory=list)
    contents: dict[str, TorchFile] = field(default_factory=dict)
    damaged: set[Path] = field(default_factory=set)
    # Further models of the step, such as an average of the weights or a second adapter.
    models: list[Checkpoint] = field(default_factory=list)

    @property
    def kinds(self) -> set[str]:
        return {kind for path in self.paths if (kind := state_kind(path.name))}

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def require(self, name: str, why: str) -> None:
        if not self.has(name):
            fix = "Copy it from the host that wrote it, or resume from the step before."
            self.record.findings.append(finding("missing-file", f"{name}, {why}", self.folder / name, fix=fix))


def read_training_state(folder: Path, paths: list[Path], with_blocks: bool) -> TrainingState:
    """Read the indexes of these files and folders of state."""
    state = TrainingState(folder, Checkpoint(folder), paths)
    for path in paths:
        if path.is_dir():
            _read_state_folder(path, state, with_blocks)
        else:
            _read_state_file(path, state)
    for family, files in rank_families(paths).items():
        state.record.findings += check_ranks(family, files)
        read = {path: state.contents[path.name] for path in files.values() if path.name in state.contents}
        state.record.findings += misplaced_ranks({path: saved_rank(file) for path, file in read.items()})
        state.record.findings += odd_steps({path: step_of_optimizer(file) for path, file in read.items()})
    return state


def state_paths(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.iterdir())
        if (state_kind(path.name) or path.name == TRAINING_ARGS) and (not path.is_dir() or _holds_state(path))
    ]


def _holds_state(folder: Path) -> bool:
    """A diffusers pipeline has a `scheduler` folder too, with only a config in it."""
    return state_kind(folder.name) == "optimizer" or is_distributed(folder)


def step_of_optimizer(file: TorchFile) -> int | None:
    """Return how many updates an optimizer's state dict has seen, if it is one and counts them."""
    try:
        with reading(file.path):
            return optimizer_step(file, file.root) if isinstance(file.root, dict) else None
    except Damage:
        return None


def _read_state_file(path: Path, state: TrainingState) -> None:
    record = state.record
    try:
        if file_kind(path) == "safetensors":
            record.moments += read_safetensors(path, record).items()
            return
        file = read_torch_file(path, record)
        with reading(path):
            add_moments(file, file.root, record)
        state.contents[path.name] = file
    except Damage as damage:
        if damage.finding.code == "unsupported-layout":  # A script may pickle its own state as it likes.
            record.could_not_check(damage.finding.message.partition(": ")[2])
        else:
            record.findings.append(damage.finding)
            state.damaged.add(path)


def _read_state_folder(folder: Path, state: TrainingState, with_blocks: bool) -> None:
    if is_distributed(folder) or not any(folder.iterdir()):
        part = Checkpoint(folder)
        with part.noting_damage():
            read_distributed(folder, part, with_blocks)
        part.weights = {}
        state.record.include(part, f"{folder.name}.")
        return
    for path in sorted(folder.iterdir()):
        if path.suffix in (".pt", ".pth", ".bin", ".safetensors"):
            _read_state_file(path, state)


def add_other_models(state: TrainingState, checkpoint: Checkpoint, with_blocks: bool) -> None:
    """Open the other weights in a step's folder too, since there is no telling which of them a resume reads."""
    folder = state.folder
    if not state.kinds and not (is_step_folder(folder) and checkpoint.unread):
        return
    taken = {checkpoint.path, *(component.path for component in checkpoint.components.values())}
    paths = [path for path in model_folders(folder) if path not in taken]
    for entry, unread in list(checkpoint.unread.items()):
        if unread[0].parent == folder:
            checkpoint.not_checked.remove(entry)
            del checkpoint.unread[entry]
            paths += unread
    for family, files in rank_families(paths).items():
        paths = [path for path in paths if path not in files.values()]
        state.models.append(model := Checkpoint(files[min(files)]))
        with model.noting_damage():
            read_rank_files(family, files, model)
    for path in paths:
        try:
            model = open_checkpoint(path, with_blocks=with_blocks)
        except InputError as error:
            state.record.could_not_check(str(error))
            continue
        codes = {found.code for found in model.findings}
        if "unsupported-layout" in codes or ("no-weights" in codes and not is_loaders_name(path.name)):
            model.findings = []
            model.could_not_check(f"{path.name}: it holds no tensors that can be read")
        model.findings = [in_folder(path.name, found) if path.is_dir() else found for found in model.findings]
        state.models.append(model)


def numbers_in(state: TrainingState, pattern: str) -> set[int]:
    """Return the numbers that the pattern's group matches in the names of the state's files."""
    return {int(match[1]) for path in state.paths if (match := re.fullmatch(pattern, path.name))}
