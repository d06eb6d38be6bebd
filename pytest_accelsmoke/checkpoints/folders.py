"""What a folder holds, told from the names in it: weights, tags, one step's files, or the parts of a pipeline."""

import re
from pathlib import Path

from pytest_accelsmoke.checkpoints.findings import finding
from pytest_accelsmoke.checkpoints.formats.deepspeed_names import role_of
from pytest_accelsmoke.checkpoints.formats.distributed import METADATA
from pytest_accelsmoke.checkpoints.formats.file_names import (
    LOADER_NAMES,
    WEIGHT_SUFFIXES,
    is_index_name,
    is_loaders_name,
    is_shard_name,
    named_step,
    rank_name,
    state_kind,
    weights_name,
)
from pytest_accelsmoke.checkpoints.formats.foreign import foreign_folder, has_foreign_name
from pytest_accelsmoke.checkpoints.formats.opening import file_beside, other_format, read_json
from pytest_accelsmoke.checkpoints.tensors import Checkpoint
from pytest_accelsmoke.errors import InputError

PIPELINE_INDEX = "model_index.json"

# The classes of a pipeline's components that have settings and no weights.
_WITHOUT_WEIGHTS = re.compile(r"Scheduler|Tokenizer|Processor|FeatureExtractor|Guid(ance|er)")


class RunFolder(InputError):
    """A folder is not one checkpoint. It may hold the steps of a run."""


def weight_files(folder: Path) -> list[Path]:
    """List the files of weights: first those that from_pretrained looks for, in its order, and numbered shards last."""
    names = [path.name for path in folder.iterdir() if not path.is_dir() and not path.name.startswith(".")]
    found = [
        name
        for name in names
        if (name.lower().endswith(WEIGHT_SUFFIXES) or is_index_name(name))
        and not (state_kind(name) or name.startswith("training_args"))
    ]

    def order(name: str) -> tuple[bool, int, bool, str]:
        parsed = weights_name(name)
        place = LOADER_NAMES.index(parsed.plain) if parsed and parsed.is_loaders else len(LOADER_NAMES)
        return is_shard_name(name), place, not is_index_name(name), name

    # Another tool's file is opened only when it is all there is, so that it can be named.
    return [folder / name for name in sorted(found, key=order) or sorted(filter(has_foreign_name, names))[:1]]


def has_variant(path: Path, variant: str) -> bool:
    """Tell whether a folder, or a component in it, has weights that were saved as this variant."""
    files = [*path.glob("*"), *path.glob("*/*")] if (path / PIPELINE_INDEX).exists() else path.glob("*")
    return any((name := weights_name(file.name)) and name.variant == variant for file in files)


def refuse_foreign_folder(folder: Path) -> None:
    for path in sorted(folder.iterdir()):
        if description := foreign_folder(path.name):
            raise other_format(path, f"a part of {description}")


def is_distributed(folder: Path) -> bool:
    return (folder / METADATA).is_file() or any(folder.glob("*.distcp"))


def holds_ranks(folder: Path) -> bool:
    return any(role_of(path.name) for path in folder.glob("*.pt")) or is_distributed(folder)


def tags_in(folder: Path) -> list[str]:
    return [path.name for path in subfolders(folder) if not state_kind(path.name) and holds_ranks(path)]


def subfolders(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(".")]


def is_step_folder(folder: Path) -> bool:
    """Tell whether a folder is one step of a run: it has a step's name, or training state that is of no other step."""
    return named_step(folder.resolve().name) is not None or any(
        state_kind(path.name) and named_step(path.name) is None for path in folder.iterdir()
    )


def model_folders(folder: Path) -> list[Path]:
    """List the folders in a step's that hold a model each, such as `actor` and `critic`, or `pytorch_model_fsdp_0`."""
    if not is_step_folder(folder):
        return []
    return [
        path
        for path in subfolders(folder)
        if not state_kind(path.name) and named_step(path.name) is None
        if is_distributed(path)
        or any(is_loaders_name(file.name) or rank_name(file.name) for file in weight_files(path))
    ]


def pipeline_folders(folder: Path, checkpoint: Checkpoint) -> list[Path]:
    """List the components of a diffusers pipeline that have weights, and note those that are not there."""
    index, found = folder / PIPELINE_INDEX, []
    for name, entry in read_json(index, checkpoint).items():
        # A component is a library and a class; one that the pipeline does without has null for both.
        if name.startswith("_") or not isinstance(entry, list) or [type(part) for part in entry] != [str, str]:
            continue
        path = file_beside(index, name)
        needs_weights = not _WITHOUT_WEIGHTS.search(entry[1])
        if path.is_dir() and weight_files(path):
            found.append(path)
            if needs_weights and not (path / "config.json").exists():
                checkpoint.findings.append(finding("missing-file", f"{name}/config.json", path / "config.json"))
        elif (
            not path.is_dir()
            or not any(path.iterdir())
            or (needs_weights and entry[0] in ("diffusers", "transformers"))
        ):
            detail = (
                f"{PIPELINE_INDEX} names {name}, and there {'are no weights in' if needs_weights else 'is nothing in'}"
            )
            checkpoint.findings.append(finding("missing-file", f"{detail} {path}", path, fix="Copy that folder again."))
    if not found and not checkpoint.findings:
        checkpoint.findings.append(finding("no-weights", f"{PIPELINE_INDEX} names no model", index))
    return found
