"""From any checkpoint to a folder that from_pretrained loads, in the one pass that also verifies it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pytest_accelsmoke.checkpoints.config_files import CONFIG, check_saved_adapter
from pytest_accelsmoke.checkpoints.findings import any_failure, finding, in_folder
from pytest_accelsmoke.checkpoints.folders import PIPELINE_INDEX
from pytest_accelsmoke.checkpoints.formats.opening import read_json
from pytest_accelsmoke.checkpoints.keys import fold, listed
from pytest_accelsmoke.checkpoints.locate import open_checkpoint
from pytest_accelsmoke.checkpoints.lora_merge import Update, apply_adapter
from pytest_accelsmoke.checkpoints.merge_plan import ADAPTER_STEM, MergeOptions, Plan, make_plan
from pytest_accelsmoke.checkpoints.output_folder import check_destination, check_room, draft_of, publish
from pytest_accelsmoke.checkpoints.quantization import check_quantized
from pytest_accelsmoke.checkpoints.report import Report, facts
from pytest_accelsmoke.checkpoints.scan import scan
from pytest_accelsmoke.checkpoints.shard_writer import ShardWriter, plan_shards
from pytest_accelsmoke.checkpoints.streaming import Piece
from pytest_accelsmoke.checkpoints.tensors import Checkpoint
from pytest_accelsmoke.checkpoints.values import all_finite, cast, to_numbers
from pytest_accelsmoke.dtypes import DTYPES
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted, size_text

__all__ = ["MergeOptions", "merge"]

# For headers, the index and the file system's own blocks.
SPARE_BYTES = 1 << 20


def merge(source: Path, out: Path, options: MergeOptions, tag: str | None = None) -> Report:
    checkpoint = opened = open_checkpoint(source, tag, variant=None if options.base else options.variant)
    if checkpoint.components and not (checkpoint.path / PIPELINE_INDEX).exists():
        raise InputError(f"{source} holds several models; name one of {listed(checkpoint.components)}")
    updates: dict[str, Update] = {}
    if options.base is not None:
        checkpoint = open_checkpoint(options.base, variant=options.variant)
        updates = _add_adapter(opened, checkpoint, options)
    check_destination(out, [source, *opened.files, *checkpoint.files], options.overwrite)
    for model in checkpoint.components.values() or [checkpoint]:
        if obstacle := model.merge_obstacle or (model.opaque and "tensors that are not dense"):
            if not any(found.code == "one-rank-shard" for found in model.findings):
                checkpoint.findings.append(finding("unsupported-layout", f"cannot merge {obstacle}", model.path))
        elif not any_failure(checkpoint.findings):
            checkpoint.findings += check_quantized(model.weights)
    try:
        written = {} if any_failure(checkpoint.findings) else _write(checkpoint, out.resolve(), options, updates)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    if written:
        tensors, shards = counted(written["tensors"], "tensor"), counted(len(written["shards"]), "shard")
        origin = checkpoint.format + (f", with an adapter on {counted(len(updates), 'weight')}" if options.base else "")
        summary = f"MERGED {out}: {tensors} ({size_text(written['bytes'])}) in {shards}, from {origin}"
    else:
        summary = f"NOT MERGED {opened.path}; nothing was written"
    details = {"source": facts(opened), "output": written or None}
    return Report(bool(written), summary, checkpoint.findings, checkpoint.not_checked, details)


def _add_adapter(adapter: Checkpoint, base: Checkpoint, options: MergeOptions) -> dict[str, Update]:
    check_saved_adapter(adapter)
    if not any_failure(adapter.findings):
        adapter.findings += scan(adapter, "verifying", allow_zeros=options.allow_zeros)
    base.findings += adapter.findings
    if not any_failure(base.findings):
        with base.noting_damage():
            return apply_adapter(adapter, base)
    return {}


def _write(checkpoint: Checkpoint, out: Path, options: MergeOptions, updates: dict[str, Update]) -> dict[str, Any]:
    """What was written; nothing if a fault was found on the way."""
    models = checkpoint.components or {"": checkpoint}
    plans = {name: make_plan(model, options) for name, model in models.items()}
    copies = {Path(name, file): path for name, plan in plans.items() for file, path in plan.config_files.items()}
    copies |= _rest_of_pipeline(checkpoint)
    total = sum(plan.nbytes for plan in plans.values())
    check_room(out, total + sum(path.stat().st_size for path in copies.values()) + SPARE_BYTES)
    shards: list[str] = []
    with draft_of(out) as draft:
        for name, plan in plans.items():
            (draft / name).mkdir(exist_ok=True)
            # peft reads one file only.
            limit = plan.nbytes if plan.stem == ADAPTER_STEM else options.max_shard_bytes
            files = plan_shards(plan.tensors, limit, plan.stem)
            writer = ShardWriter(draft / name, files, plan.dropped_ties, plan.stem)
            findings = _stream(models[name], plan, writer, options, updates)
            findings += [] if any_failure(findings) else _check_output(plan, writer)
            checkpoint.findings += [in_folder(name, found) for found in findings]
            if any_failure(findings):
                return {}
            shards += [str(Path(name, file)) for file in files]
        remarks = [remark for target, path in copies.items() for remark in _copy(path, draft / target)]
        for name, plan in plans.items():
            if plan.new_config:
                (draft / name / CONFIG).write_text(json.dumps(plan.new_config, indent=2) + "\n")
        publish(draft, out, options.overwrite)
    remarks = [*(remark for plan in plans.values() for remark in plan.remarks), *remarks]
    checkpoint.findings += [finding("merge-remark", remark) for remark in remarks]
    return {
        "path": str(out),
        "dtype": next(iter(plans.values())).dtype,
        "tensors": sum(len(plan.tensors) for plan in plans.values()),
        "bytes": total,
        "shards": shards,
        "copied": [str(target) for target in copies],
        "tied": {alias: name for plan in plans.values() for alias, name in plan.dropped_ties.items()},
    }


def _rest_of_pipeline(checkpoint: Checkpoint) -> dict[Path, Path]:
    """A pipeline's index, and the files of its components that have no weights."""
    if not checkpoint.components:
        return {}
    index = checkpoint.path / PIPELINE_INDEX
    names = read_json(index, checkpoint).keys() - checkpoint.components.keys()
    folders = [folder for folder in sorted(checkpoint.path.iterdir()) if folder.name in names]
    paths = [index, *(path for folder in folders for path in sorted(folder.rglob("*")) if path.is_file())]
    return {path.relative_to(checkpoint.path): path for path in paths}


def _copy(source: Path, target: Path) -> list[str]:
    """Copy a file, and return what is to be said of it. JSON gets the one encoding that its loaders take."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    if source.suffix != ".json":
        return []
    record = Checkpoint(source)
    with record.noting_damage():
        content = read_json(source, record)
        if record.loader_faults:
            target.write_text(json.dumps(content, indent=2) + "\n")
    return [f"a file was copied as it is, and will not load ({found.message})" for found in record.findings]


def _stream(
    checkpoint: Checkpoint, plan: Plan, writer: ShardWriter, options: MergeOptions, updates: dict[str, Update]
) -> list[Finding]:
    overflows: dict[str, tuple[float, Path]] = {}

    def write(piece: Piece) -> None:
        if (targets := plan.targets.get(piece.name)) is None:
            return
        source, target, values = piece.tensor.dtype, plan.tensors[targets[0]].dtype, piece.bits
        if update := updates.get(piece.name):
            source, values = DTYPES["float32"], update.added_to(piece)
        bits = cast(values, source, target)
        if source != target and not all_finite(bits, target):
            before = to_numbers(values, source)
            lost = before[np.isfinite(before) & ~np.isfinite(to_numbers(bits, target))]
            if lost.size:
                overflows[piece.name] = (float(np.abs(lost).max()), piece.path)
        for name in targets:
            writer.write(name, piece.start, bits)

    findings = scan(checkpoint, "merging", write, options.weights_only, options.allow_zeros)
    if overflows and not any_failure(findings):
        name = min(overflows)
        (value, path), dtype = overflows[name], plan.tensors[plan.targets[name][0]].dtype.name
        others = f"; in all {listed(fold(overflows))}" if len(overflows) > 1 else ""
        findings.append(
            finding("cast-overflow", f"{name} holds {value:.6g}, too large for {dtype}{others}", path, name)
        )
    return findings


def _check_output(plan: Plan, writer: ShardWriter) -> list[Finding]:
    output = open_checkpoint(writer.entry_file)
    layout = {name: replace(tensor, blocks=()) for name, tensor in output.weights.items()}
    if not output.findings and (layout != plan.tensors or writer.written_bytes != writer.total_bytes):
        detail = f"{writer.written_bytes} of {writer.total_bytes} bytes were written, for {len(layout)} tensors"
        return [finding("index-mismatch", f"in the output, {detail}", writer.entry_file, fix="Run the merge again.")]
    return output.findings
