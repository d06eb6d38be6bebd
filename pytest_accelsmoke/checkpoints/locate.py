"""From the PATH that a user gives to the checkpoint that is meant, read by its indexes."""

import re
from dataclasses import dataclass
from pathlib import Path

from pytest_accelsmoke.checkpoints.causes import PLACEHOLDER
from pytest_accelsmoke.checkpoints.findings import Damage, any_failure, finding
from pytest_accelsmoke.checkpoints.folders import (
    PIPELINE_INDEX,
    RunFolder,
    has_variant,
    holds_ranks,
    is_distributed,
    is_step_folder,
    model_folders,
    pipeline_folders,
    refuse_foreign_folder,
    tags_in,
    weight_files,
)
from pytest_accelsmoke.checkpoints.formats.deepspeed import read_deepspeed
from pytest_accelsmoke.checkpoints.formats.deepspeed_names import is_deepspeed_name, role_of
from pytest_accelsmoke.checkpoints.formats.distributed import METADATA, read_distributed
from pytest_accelsmoke.checkpoints.formats.file_names import (
    WEIGHT_SUFFIXES,
    RankFamily,
    is_index_name,
    is_loaders_name,
    is_shard_name,
    last_number,
    rank_name,
    state_kind,
    weights_name,
)
from pytest_accelsmoke.checkpoints.formats.opening import file_kind
from pytest_accelsmoke.checkpoints.formats.rank_files import rank_families, read_rank_files
from pytest_accelsmoke.checkpoints.formats.sharded import read_index, read_single_file
from pytest_accelsmoke.checkpoints.keys import fold, listed
from pytest_accelsmoke.checkpoints.tensors import Checkpoint
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import read_text

MAX_TAG_BYTES = 4096
# verl keeps the config and the tokenizer of its rank files here.
_CONFIG_FOLDER = "huggingface"
_MAIN_FILE = re.compile(r"(pytorch_)?model|weights|net|checkpoint|ckpt|state")


@dataclass(frozen=True)
class _Request:
    with_blocks: bool
    variant: str | None


def open_checkpoint(
    path: Path, tag: str | None = None, *, with_blocks: bool = True, variant: str | None = None
) -> Checkpoint:
    """Read a checkpoint's indexes. Damage becomes findings; a path that names no checkpoint is an `InputError`.

    Without `with_blocks`, the tensors of some formats have a shape and a dtype but cannot be read.
    """
    checkpoint, request = Checkpoint(path), _Request(with_blocks, variant)
    try:
        path.stat()
        if tag is not None and not path.is_dir():
            raise InputError(f"--tag needs the folder above the tag folders, and {path} is a file")
        with checkpoint.noting_damage():
            if path.is_dir():
                checkpoint.path = _tag_folder(path, tag, checkpoint)
                _read_folder(checkpoint.path, checkpoint, request)
            else:
                _read_file(path, checkpoint, request)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    if not any_failure(checkpoint.findings) and not checkpoint.components:
        _judge_weights(checkpoint)
    return checkpoint


def open_rank_files(family: RankFamily, files: dict[int, Path]) -> Checkpoint:
    """Read the files of one save's ranks, in a folder that may hold other saves."""
    checkpoint = Checkpoint(files[min(files)])
    with checkpoint.noting_damage():
        read_rank_files(family, files, checkpoint)
    if not any_failure(checkpoint.findings):
        _judge_weights(checkpoint)
    return checkpoint


def folders_beside(checkpoint: Checkpoint) -> list[Path]:
    """Where its config and tokenizer files may be, the nearest first."""
    folder = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent
    above = folder.resolve().parent
    in_tag_folder = (
        checkpoint.format.startswith(("DeepSpeed", "torch.distributed", "FSDP"))
        or is_deepspeed_name(checkpoint.path.name)
        or (above / "latest").is_file()
    )
    below = [folder / _CONFIG_FOLDER] if (folder / _CONFIG_FOLDER).is_dir() else []
    return [folder, *below, above] if in_tag_folder else [folder]


def _tag_folder(folder: Path, tag: str | None, checkpoint: Checkpoint) -> Path:
    if tag is not None:
        if (folder / tag).is_dir():
            return folder / tag
        if folder.resolve().name == tag:
            return folder
        raise InputError(f"{folder} has no tag {tag}; it has {listed(tags_in(folder)) or 'none'}")
    if holds_ranks(folder) or (folder / PIPELINE_INDEX).exists():
        return folder
    latest, universal = folder / "latest", folder / "latest_universal"
    own_weights = weight_files(folder)
    if latest.is_dir():
        return latest
    if latest.is_file():
        tag = read_text(latest, MAX_TAG_BYTES).strip()
        if universal.is_file() and read_text(universal, MAX_TAG_BYTES).strip() == tag:
            raise Damage("unsupported-layout", universal, "shows a universal checkpoint")
        if tag and tag.isprintable() and (folder / tag).is_dir():
            if latest.read_bytes().strip() != tag.encode():
                detail = f"DeepSpeed takes the byte-order mark or other bytes in `latest` as a part of the tag {tag}"
                fix = "Write the tag alone into it, as UTF-8."
                checkpoint.loader_faults.append(finding("unloadable-file", detail, latest, fix=fix))
            _leave_unread(own_weights, f"`latest` points to {tag}", checkpoint)
            return folder / tag
        if not own_weights and not tag:
            raise Damage("empty-file", latest, "names no tag")
        if not own_weights:
            raise Damage("missing-file", latest, f"names the folder {tag}, which is not there")
        checkpoint.findings.append(finding("no-latest", f"it names `{tag}`, which is not there", latest))
    if own_weights:
        return folder
    if universal.is_file():
        raise Damage("unsupported-layout", universal, "shows a universal checkpoint")
    if models := model_folders(folder):
        return models[0] if len(models) == 1 else folder
    tags = tags_in(folder)
    if len(tags) > 1:
        raise RunFolder(f"{folder} has no `latest` file; choose with --tag from {listed(tags)}")
    if tags and not is_distributed(folder / tags[0]):
        checkpoint.findings.append(finding("no-latest", f"took the only tag, {tags[0]}", latest))
    return folder / tags[0] if tags else folder


def _read_folder(folder: Path, checkpoint: Checkpoint, request: _Request) -> None:
    if any(is_deepspeed_name(path.name) for path in folder.iterdir()):
        read_deepspeed(folder, checkpoint)
        return
    refuse_foreign_folder(folder)
    if is_distributed(folder):
        read_distributed(folder, checkpoint, request.with_blocks)
    elif (folder / PIPELINE_INDEX).exists():
        checkpoint.format = "diffusers pipeline"
        _read_components(pipeline_folders(folder, checkpoint), checkpoint, request)
    elif files := weight_files(folder):
        _read_weight_files(folder, files, checkpoint, request)
    elif models := model_folders(folder):
        checkpoint.format = "several models"
        _read_components(models, checkpoint, request)
    elif (folder.parent / "latest").is_file():
        raise Damage("missing-file", folder, "holds no model or optimizer files")
    elif any(state_kind(path.name) or path.name == "trainer_state.json" for path in folder.iterdir()):
        raise Damage("missing-file", folder, "has training state, and no file of weights such as model.safetensors")
    else:
        raise RunFolder(f"{folder} holds no checkpoint: no weights, no index and no `latest`")


def _read_components(folders: list[Path], checkpoint: Checkpoint, request: _Request) -> None:
    for folder in folders:
        # As in diffusers, a component that was not saved in the variant is taken as it is.
        variant = request.variant if request.variant and has_variant(folder, request.variant) else None
        component = open_checkpoint(folder, with_blocks=request.with_blocks, variant=variant)
        checkpoint.components[folder.name] = component
        checkpoint.include(component, f"{folder.name}.")
    if request.variant and not any(has_variant(folder, request.variant) for folder in folders):
        raise InputError(f"{checkpoint.path} has no weights of the variant {request.variant}")


def _read_weight_files(folder: Path, files: list[Path], checkpoint: Checkpoint, request: _Request) -> None:
    chosen = _of_variant(folder, files, request.variant)
    whole = [path for path in chosen if not is_shard_name(path.name)]
    families = rank_families(whole)
    if not whole and (shard := weights_name(chosen[0].name)):
        raise Damage("missing-file", folder / shard.index_file, f"is not beside {chosen[0].name}")
    if families and not is_loaders_name(whole[0].name):
        family = min(families, key=lambda each: (not _MAIN_FILE.match(each.head), each.head))
        taken = list(families[family].values())
        read_rank_files(family, families[family], checkpoint)
    else:
        taken = [_main_file(folder, whole)]
        _read_file(taken[0], checkpoint, request)
    others = [path for path in files if path not in (*checkpoint.files, *taken)]
    _leave_unread(others, f"{taken[0].name} was taken", checkpoint)


def _of_variant(folder: Path, files: list[Path], wanted: str | None) -> list[Path]:
    """Of the files that from_pretrained knows, keep one variant: the wanted, the plain or the only one."""
    variants = {path: name.variant for path in files if (name := weights_name(path.name)) and name.is_loaders}
    there = set(variants.values())
    if wanted is None and len(there) == 1:
        (wanted,) = there
    if wanted not in there and (wanted or there):
        choices = listed(sorted(variant for variant in there if variant))
        raise InputError(f"choose with --variant from {choices}" if choices else f"{folder} has no variant {wanted}")
    return [path for path, variant in variants.items() if variant == wanted] or files


def _main_file(folder: Path, whole: list[Path]) -> Path:
    if is_loaders_name(whole[0].name):
        return whole[0]
    candidates = [path for path in whole if is_index_name(path.name)] or whole
    if len(candidates) > 1 and is_step_folder(folder) and all(last_number(path.name) is None for path in candidates):
        return min(candidates, key=lambda path: (not _MAIN_FILE.match(path.name), len(path.name)))
    if len(candidates) > 1:
        raise RunFolder(f"{folder} holds several checkpoints; name one of {listed([p.name for p in candidates])}")
    return candidates[0]


def _read_file(path: Path, checkpoint: Checkpoint, request: _Request) -> None:
    if path.name == METADATA or path.suffix == ".distcp":
        checkpoint.path = path.parent
        read_distributed(path.parent, checkpoint, request.with_blocks)
    elif path.name in ("latest", PIPELINE_INDEX):
        checkpoint.path = _tag_folder(path.parent, None, checkpoint)
        _read_folder(checkpoint.path, checkpoint, request)
    elif path.suffix == ".json" or (path.suffix not in WEIGHT_SUFFIXES and file_kind(path) == "json"):
        checkpoint.source = path
        read_index(path, checkpoint)
    else:
        checkpoint.source = path
        checkpoint.weights = read_single_file(path, checkpoint)
        if is_part_of_a_save(path):
            checkpoint.leave_out(f"the other files of this save: only {path.name} was given")
            checkpoint.merge_obstacle = "one file of a larger save; give its folder"


def is_part_of_a_save(path: Path) -> bool:
    ranked = rank_name(path.name)
    return bool(role_of(path.name) or is_shard_name(path.name) or (ranked and (ranked[0].ranks or 1) > 1))


def _leave_unread(files: list[Path], why: str, checkpoint: Checkpoint) -> None:
    if whole := [path for path in files if not is_shard_name(path.name)]:
        entry = f"{listed([path.name for path in whole])}: {why}; give the file's own path"
        checkpoint.unread[entry] = whole
        checkpoint.leave_out(entry)


def _judge_weights(checkpoint: Checkpoint) -> None:
    weights, file = checkpoint.weights, checkpoint.source or checkpoint.path
    if parts := checkpoint.distributed & checkpoint.opaque:
        detail = f"{file.name} has only a part of {listed(fold(parts), 3)}, each as a distributed tensor (DTensor)"
        checkpoint.findings.append(finding("one-rank-shard", detail, file, min(parts)))
    elif checkpoint.opaque:
        checkpoint.could_not_check(f"{listed(fold(checkpoint.opaque))}: they are not dense tensors of a known dtype")
    elif not weights and not role_of(checkpoint.path.name):
        checkpoint.findings.append(finding("no-weights", f"{file.name} has no tensors", file))
    empty = [name for name, tensor in weights.items() if tensor.shape == PLACEHOLDER and name.endswith("weight")]
    # Parameters below ZeRO's persistence threshold are saved whole, so not all need be empty.
    if empty and 4 * len(empty) >= sum(name.endswith("weight") for name in weights):
        blocks = weights[empty[0]].blocks
        file = blocks[0].storage.path if blocks else checkpoint.path
        detail = f"{file.name} has shape [0] for {listed(fold(empty, weights.keys() - set(empty)))}"
        checkpoint.findings.append(finding("zero3-placeholders", detail, file, empty[0]))
