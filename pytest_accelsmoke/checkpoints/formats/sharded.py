"""A single file of either format, and the index that transformers writes for several."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from pytest_accelsmoke.checkpoints.findings import Damage, any_failure, finding
from pytest_accelsmoke.checkpoints.formats.file_names import is_loaders_name, weights_name
from pytest_accelsmoke.checkpoints.formats.opening import file_beside, file_kind, read_json, reading
from pytest_accelsmoke.checkpoints.formats.safetensors_file import read_safetensors
from pytest_accelsmoke.checkpoints.formats.state_dicts import named_tensors, names_optimizer, recorded_step
from pytest_accelsmoke.checkpoints.formats.torch_file import read_torch_file
from pytest_accelsmoke.checkpoints.keys import fold, listed
from pytest_accelsmoke.checkpoints.tensors import Checkpoint, Tensor
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted


def read_single_file(path: Path, checkpoint: Checkpoint) -> dict[str, Tensor]:
    is_safetensors = file_kind(path) == "safetensors"
    checkpoint.format = "safetensors" if is_safetensors else "torch"
    if is_safetensors:
        tensors, refused = read_safetensors(path, checkpoint), []
    else:
        file = read_torch_file(path, checkpoint)
        with reading(path):
            tensors, refused = named_tensors(file, file.root, checkpoint, unwrap=True), file.refused_by_weights_only
            checkpoint.step = recorded_step(file)
        if isinstance(file.root, dict):
            checkpoint.entries |= {entry for entry in file.root if isinstance(entry, str)}
        checkpoint.has_optimizer = bool(checkpoint.moments) or any(map(names_optimizer, checkpoint.entries))
    if is_loaders_name(path.name) and is_safetensors != (path.suffix == ".safetensors"):
        detail = f"{path.name} is a {checkpoint.format} file, and from_pretrained goes by the suffix"
        checkpoint.loader_faults.append(finding("unloadable-file", detail, path, fix="Give it its format's name."))
    elif is_loaders_name(path.name) and refused:
        checkpoint.loader_faults.append(weights_only_finding(path, refused))
    return tensors


def weights_only_finding(path: Path, refused: list[str]) -> Finding:
    detail = f"{path.name} is loaded with weights_only=True, which does not allow {listed(refused, 3)}"
    return finding("unloadable-file", detail, path, fix="Save it again with only tensors and plain Python values.")


def read_index(index: Path, checkpoint: Checkpoint) -> None:
    content = read_json(index, checkpoint)
    if not isinstance(content.get("weight_map"), dict) or not content["weight_map"]:
        raise Damage("damaged-header", index, "is no index of shards, since it has no weight_map")
    if is_loaders_name(index.name) and not isinstance(content.get("metadata"), dict):
        detail = f'{index.name} has no "metadata" object, which from_pretrained needs'
        checkpoint.loader_faults.append(finding("unloadable-file", detail, index, fix='Add "metadata": {} to it.'))
    promised = defaultdict(set)
    with reading(index):
        for name, file_name in content["weight_map"].items():
            promised[file_name].add(name)
        shards = {file_beside(index, file_name): names for file_name, names in sorted(promised.items())}
        total_size = (content.get("metadata") or {}).get("total_size")
    held = {}
    for shard in shards:
        with checkpoint.noting_damage():
            known_opaque = set(checkpoint.opaque)
            tensors = read_single_file(shard, checkpoint)
            held[shard] = tensors.keys() | (checkpoint.opaque - known_opaque)
            checkpoint.weights |= tensors
    checkpoint.files.append(index)
    checkpoint.format = f"sharded {checkpoint.format}"
    checkpoint.findings += [found for shard in held if (found := _judge_shard(shard, held, shards))]
    checkpoint.findings += _unlisted_files(index, shards)
    if not any_failure(checkpoint.findings):
        checkpoint.findings += _judge_total(index, total_size, checkpoint)
    if len(shards) > 1:
        checkpoint.could_not_check("a shard of another step or run: these files record neither")


def _judge_shard(shard: Path, held: dict[Path, set[str]], promised: dict[Path, set[str]]) -> Finding | None:
    names = held[shard]
    if names == promised[shard]:
        return None
    if owner := next((other for other in promised if promised[other] == names), None):
        code = "duplicated-shard" if held.get(owner) == names else "swapped-shard"
        return finding(code, f"{shard.name} holds the tensors that the index gives to {owner.name}", shard)
    if absent := promised[shard] - names:
        detail = f"{shard.name} lacks {listed(fold(absent, names))} ({counted(len(absent), 'tensor')})"
        return finding("index-mismatch", detail, shard, min(absent))
    extra = names - promised[shard]
    detail = f"{shard.name} holds {listed(fold(extra, promised[shard]))}, which the index does not give it"
    return finding("index-mismatch", detail, shard, min(extra))


def single_file_beside(index: Path) -> Path | None:
    """Return the whole file of the same name as an index, which transformers loads in its place."""
    name = weights_name(index.name)
    return single if name and name.is_index and (single := index.with_name(name.single_file)).exists() else None


def _unlisted_files(index: Path, shards: dict[Path, set[str]]) -> list[Finding]:
    findings: list[Finding] = []
    if (single := single_file_beside(index)) and single not in shards:
        detail = f"transformers would load {single.name}, not the shards of {index.name}"
        findings.append(finding("stray-file", detail, single))
    own = weights_name(index.name)
    series = {weights_name(shard.name) for shard in shards}
    for path in sorted(index.parent.iterdir()):
        if path not in shards and (name := weights_name(path.name)) and name.shards is not None:
            if name in series:
                findings.append(finding("index-mismatch", f"{index.name} does not list {path.name}", path))
            elif own and name.single_file == own.single_file:
                findings.append(finding("stray-file", f"{path.name} is left from another save", path, severity="note"))
    return findings


def _judge_total(index: Path, total_size: Any, checkpoint: Checkpoint) -> list[Finding]:
    with_ties = sum(tensor.nbytes for tensor in checkpoint.weights.values())
    without_ties = with_ties - sum(checkpoint.weights[name].nbytes for name in checkpoint.ties())
    # Writers differ in what they count.
    files = sum(path.stat().st_size for path in checkpoint.files if path != index)
    counts = (with_ties, without_ties, files)
    if checkpoint.opaque or total_size is None or total_size in counts or total_size in map(str, counts):
        return []
    detail = f"{index.name} gives a total_size of {total_size}, and the tensors have {with_ties} bytes"
    return [finding("index-mismatch", detail, index, severity="warn", fix="Check that it was saved with these shards.")]
