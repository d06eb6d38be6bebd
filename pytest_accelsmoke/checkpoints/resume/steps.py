"""Finds the steps in a run's folder, and puts them in order."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

from pytest_accelsmoke.checkpoints.folders import PIPELINE_INDEX, holds_ranks, model_folders, weight_files
from pytest_accelsmoke.checkpoints.formats.file_names import (
    WEIGHT_SUFFIXES,
    is_loaders_name,
    is_shard_name,
    last_number,
    named_epoch,
    named_step,
    rank_name,
    state_kind,
)

MAX_DEPTH = 3

# Where Lightning, accelerate and torchtitan put the steps, below the folder that a job is given.
_CONTAINER = re.compile(r"checkpoints?|ckpts?|lightning_logs|version_\d+")
# A save that is still to be renamed, or that its framework has marked as not finished.
_UNFINISHED = re.compile(r"^\.|(^|[._-])(tmp|temp|partial|incomplete|unfinished)([._-]|$)")
_RANDOM_STATE = re.compile(r"rng_state(_\d+)?\.pth|random_states_\d+\.pkl")
_ROLLING = re.compile(r"(last|latest|checkpoint|ckpt|snapshot|final)\b", re.IGNORECASE)


def is_one_checkpoint(folder: Path) -> bool:
    """Tell a step or a model from a run's folder. Either may have numbered files and folders in it."""
    if holds_ranks(folder) or (folder / PIPELINE_INDEX).exists() or folder.resolve().suffix == ".ckpt":
        return True
    if any(_RANDOM_STATE.fullmatch(path.name) for path in folder.iterdir()):
        return True
    steps = list(find_steps(folder))
    if any(named_step(path.name) is not None or path.suffix == ".ckpt" for path in steps):
        return False
    return _holds_one_checkpoint(folder) or bool(model_folders(folder) or (weight_files(folder) and not steps))


def find_steps(folder: Path, depth: int = 0) -> Iterator[Path]:
    """Yield each file or folder that is, or was to become, one step's checkpoint."""
    steps = list(_candidates(folder, depth))
    # Beside other steps, a rank's file holds only that rank's own state.
    yield from [path for path in steps if not rank_name(path.name)] or steps


def _candidates(folder: Path, depth: int) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if _UNFINISHED.search(path.name) or state_kind(path.name):
            continue
        if not path.is_dir():
            if _is_step_file(path.name):
                yield path
        elif _CONTAINER.fullmatch(path.name) and not _holds_one_checkpoint(path):
            yield from find_steps(path, depth + 1) if depth < MAX_DEPTH else ()
        elif _is_step_folder(path):
            yield path


def _is_step_file(name: str) -> bool:
    if not name.lower().endswith(WEIGHT_SUFFIXES) or is_loaders_name(name) or is_shard_name(name):
        return False
    if ranked := rank_name(name):
        return ranked[1] == 0 and named_step(name) is not None
    return not name.endswith("_states.pt") and bool(
        name.endswith(".ckpt") or last_number(name) is not None or _ROLLING.match(name.replace("_", "-"))
    )


def _is_step_folder(path: Path) -> bool:
    if re.fullmatch(r"(checkpoint|ckpt|(global_?)?step|iter|epoch)?[-_=]?\d+", path.name) or path.suffix == ".ckpt":
        return True
    try:
        looks_like_one = last_number(path.name) is not None or _ROLLING.match(path.name.replace("_", "-"))
        return holds_ranks(path) or bool(looks_like_one and (weight_files(path) or model_folders(path)))
    except OSError:  # Such as lost+found.
        return False


def _holds_one_checkpoint(folder: Path) -> bool:
    return holds_ranks(folder) or any(is_loaders_name(path.name) for path in weight_files(folder))


def newest_first(steps: list[Path], recorded: Callable[[Path], int | None]) -> list[tuple[Path, int | None]]:
    """Order steps by number: the step in the name, else the one that `recorded` reads, else any number in the name.

    One that has no number goes before the steps that were written earlier than it.
    """
    numbers = {path: named_step(path.name, epochs=False) for path in steps}
    read = {path: recorded(path) for path, number in numbers.items() if number is None}
    # Epochs and steps cannot be compared, so other numbers count only where nothing else is known.
    by_name = all(number is None for path, number in (numbers | read).items() if last_number(path.name) is not None)
    if by_name and any(last_number(path.name) is not None for path in steps):
        numbers = {
            path: last_number(path.name) if (epoch := named_step(path.name)) is None else epoch for path in steps
        }
    else:
        numbers |= read
    times = {path: _written(path) for path in steps}
    # Of two with one number, `last.ckpt` is the one that the job will overwrite.
    ordered = sorted(
        (path for path in steps if numbers[path] is not None),
        key=lambda path: (numbers[path], path not in read, times[path]),
        reverse=True,
    )
    ordered = _by_epoch(ordered, times) or ordered
    for path in sorted((path for path in steps if numbers[path] is None), key=times.__getitem__):
        ordered.insert(
            next((at for at, other in enumerate(ordered) if times[other] <= times[path]), len(ordered)), path
        )
    return [(path, numbers[path]) for path in ordered]


def _by_epoch(by_step: list[Path], times: dict[Path, float]) -> list[Path] | None:
    """Order by epoch first, if the times of writing agree. Some scripts count the steps from 0 in each epoch."""
    if any(named_epoch(path.name) is None for path in by_step):
        return None
    ordered = sorted(by_step, key=lambda path: named_epoch(path.name) or 0, reverse=True)
    return ordered if all(times[newer] > times[older] for newer, older in pairwise(ordered)) else None


def _written(path: Path) -> float:
    try:
        return max(each.stat().st_mtime for each in (path, *(path.iterdir() if path.is_dir() else ())))
    except OSError:  # The job has just deleted it, or it is a broken link.
        return 0
