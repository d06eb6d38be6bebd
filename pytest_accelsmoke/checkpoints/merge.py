"""From ZeRO's shards to sharded safetensors, in the one pass that also verifies them."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pytest_accelsmoke.checkpoints.config_files import CONFIG, find_config_files, read_config, untied
from pytest_accelsmoke.checkpoints.findings import any_failure, finding
from pytest_accelsmoke.checkpoints.keys import fold, listed, without_prefix
from pytest_accelsmoke.checkpoints.locate import open_checkpoint
from pytest_accelsmoke.checkpoints.output_folder import check_destination, check_room, draft_of, publish
from pytest_accelsmoke.checkpoints.report import Report, facts
from pytest_accelsmoke.checkpoints.scan import scan
from pytest_accelsmoke.checkpoints.shard_writer import INDEX, ShardWriter, plan_shards
from pytest_accelsmoke.checkpoints.streaming import Piece
from pytest_accelsmoke.checkpoints.tensors import Checkpoint, Tensor
from pytest_accelsmoke.checkpoints.values import CASTABLE, all_finite, cast, to_numbers
from pytest_accelsmoke.dtypes import DTYPES
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted, size_text

# For headers, the index and the file system's own blocks.
SPARE_BYTES = 1 << 20


@dataclass
class MergeOptions:
    dtype: str = "float32"
    max_shard_bytes: int = 5 * 10**9
    untie: bool = False
    overwrite: bool = False
    weights_only: bool = False
    strip_prefix: str | None = None


@dataclass
class _Plan:
    # The output's tensors, and for each name in the source the output names that get its values.
    tensors: dict[str, Tensor]
    targets: dict[str, list[str]]
    dropped_ties: dict[str, str]


def merge(source: Path, out: Path, options: MergeOptions, tag: str | None = None) -> Report:
    checkpoint = open_checkpoint(source, tag)
    check_destination(out, [source, *checkpoint.files], options.overwrite)
    try:
        if obstacle := checkpoint.merge_obstacle or (checkpoint.opaque and "tensors that are not dense"):
            checkpoint.findings.append(finding("unsupported-layout", f"cannot merge {obstacle}", checkpoint.path))
        written = {} if any_failure(checkpoint.findings) else _write(checkpoint, out.resolve(), options)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    if written:
        tensors, shards = counted(written["tensors"], "tensor"), counted(len(written["shards"]), "shard")
        summary = f"MERGED {out}: {tensors} ({size_text(written['bytes'])}) in {shards}, from {checkpoint.format}"
    else:
        summary = f"NOT MERGED {checkpoint.path}; nothing was written"
    details = {"source": facts(checkpoint), "output": written or None}
    return Report(bool(written), summary, checkpoint.findings, checkpoint.not_checked, details)


def _write(checkpoint: Checkpoint, out: Path, options: MergeOptions) -> dict[str, Any]:
    """What was written; nothing if a fault was found on the way."""
    companions = find_config_files(checkpoint)
    config = read_config(companions[CONFIG]) if CONFIG in companions else {}
    new_config = untied(config) if options.untie and config else None
    plan = _plan(checkpoint, options, config)
    shards = plan_shards(plan.tensors, options.max_shard_bytes)
    total = sum(tensor.nbytes for tensor in plan.tensors.values())
    check_room(out, total + sum(path.stat().st_size for path in companions.values()) + SPARE_BYTES)
    with draft_of(out) as draft:
        writer = ShardWriter(draft, shards, plan.dropped_ties)
        checkpoint.findings += _stream(checkpoint, plan, writer, options.weights_only)
        if not any_failure(checkpoint.findings):
            checkpoint.findings += _check_output(draft, plan, writer)
        if any_failure(checkpoint.findings):
            return {}
        for name, path in companions.items():
            shutil.copyfile(path, draft / name)
        # transformers cannot read a config that an editor has given a byte-order mark.
        if new_config or (config and json.detect_encoding((draft / CONFIG).read_bytes()) != "utf-8"):
            (draft / CONFIG).write_text(json.dumps(new_config or config, indent=2) + "\n")
        publish(draft, out, options.overwrite)
    checkpoint.findings += _remarks(plan, config, options)
    return {
        "path": str(out),
        "dtype": options.dtype,
        "tensors": len(plan.tensors),
        "bytes": total,
        "shards": list(shards),
        "copied": list(companions),
        "tied": plan.dropped_ties,
    }


def _plan(checkpoint: Checkpoint, options: MergeOptions, config: dict[str, Any]) -> _Plan:
    names = _output_names(list(checkpoint.weights), options.strip_prefix)
    ties = checkpoint.ties() | checkpoint.dropped_ties
    # transformers ties only what the config says, and would start a dropped name from random values.
    store_all = options.untie or config.get("tie_word_embeddings") is False
    plan = _Plan({}, {}, {})
    for name in checkpoint.weights | checkpoint.dropped_ties:
        source, output_name = ties.get(name, name), names.get(name, name)
        if name != source and not store_all and name not in checkpoint.buffers:
            plan.dropped_ties[output_name] = names[source]
            continue
        tensor = checkpoint.weights[source]
        dtype = DTYPES[options.dtype] if tensor.dtype.name in CASTABLE else tensor.dtype
        plan.tensors[output_name] = replace(tensor, dtype=dtype, blocks=(), origins=None)
        plan.targets.setdefault(source, []).append(output_name)
    return plan


def _output_names(names: list[str], prefix: str | None) -> dict[str, str]:
    if prefix is None:
        return {name: name for name in names}
    renamed = {name: without_prefix(name, prefix.rstrip(".") + ".") for name in names}
    if list(renamed.values()) == names:
        raise InputError(f"--strip-prefix: no key starts with {prefix}")
    if len(set(renamed.values())) < len(names):
        raise InputError(f"--strip-prefix: without {prefix}, two keys would have the same name")
    return renamed


def _stream(checkpoint: Checkpoint, plan: _Plan, writer: ShardWriter, weights_only: bool) -> list[Finding]:
    overflows: dict[str, tuple[float, Path]] = {}

    def write(piece: Piece) -> None:
        targets = plan.targets[piece.name]
        source, target = piece.tensor.dtype, plan.tensors[targets[0]].dtype
        bits = cast(piece.bits, source, target)
        if source != target and not all_finite(bits, target):
            before = to_numbers(piece.bits, source)
            lost = before[np.isfinite(before) & ~np.isfinite(to_numbers(bits, target))]
            if lost.size:
                overflows[piece.name] = (float(np.abs(lost).max()), piece.path)
        for name in targets:
            writer.write(name, piece.start, bits)

    findings = scan(checkpoint, "merging", write, weights_only)
    if overflows and not any_failure(findings):
        name = min(overflows)
        (value, path), dtype = overflows[name], plan.tensors[plan.targets[name][0]].dtype.name
        others = f"; in all {listed(fold(overflows))}" if len(overflows) > 1 else ""
        findings.append(
            finding("cast-overflow", f"{name} holds {value:.6g}, too large for {dtype}{others}", path, name)
        )
    return findings


def _check_output(draft: Path, plan: _Plan, writer: ShardWriter) -> list[Finding]:
    output = open_checkpoint(draft / INDEX)
    layout = {name: replace(tensor, blocks=()) for name, tensor in output.weights.items()}
    if not output.findings and (layout != plan.tensors or writer.written_bytes != writer.total_bytes):
        detail = f"{writer.written_bytes} of {writer.total_bytes} bytes were written, for {len(layout)} tensors"
        return [finding("index-mismatch", f"in the output, {detail}", draft / INDEX, fix="Run the merge again.")]
    return output.findings


def _remarks(plan: _Plan, config: dict[str, Any], options: MergeOptions) -> list[Finding]:
    remarks = []
    if plan.dropped_ties:
        pairs = [f"{alias} as {name}" for alias, name in plan.dropped_ties.items()]
        remarks.append(f"tied weights are stored once, {listed(pairs)}")
    elif not options.untie and config.get("tie_word_embeddings") is False and len(plan.targets) < len(plan.tensors):
        remarks.append(f"tied weights are stored under each name, since {CONFIG} does not tie them")
    if not config:
        remarks.append(f"there was no {CONFIG} beside the source, and transformers needs one")
    elif (named := config.get("dtype") or config.get("torch_dtype")) not in (None, options.dtype):
        remarks.append(f"{CONFIG} names {named}, to which transformers may cast these {options.dtype} weights")
    if any("_orig_mod." in name for name in plan.tensors):
        remarks.append("the keys have torch.compile's `_orig_mod.`, which --strip-prefix=_orig_mod removes")
    return [finding("merge-remark", remark) for remark in remarks]
