"""The findings about checkpoints, as data: each code with its severity, headline and fix."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_accelsmoke.results import SEVERITY_ORDER, Finding, Severity
from pytest_accelsmoke.text import one_line

MAX_MESSAGE = 1000

_COPY_AGAIN = "Copy the file again. If the original is the same, use the previous step."
_ONE_SAVE = "Gather the files of one save into a clean folder, under their own names."
_OWN_CONFIG = "Use the config that came with the weights."
_USE_MERGE = "Merge the DeepSpeed folder with `accelsmoke checkpoint merge`, and load the result."

CHECKPOINT_CODES: dict[str, tuple[Severity, str, str]] = {
    # One file
    "missing-file": ("fail", "checkpoint file missing", "Copy it from the host that wrote it (see --hosts)."),
    "unreadable-file": ("fail", "checkpoint unreadable", "Check the path, its permissions and its mount."),
    "empty-file": ("fail", "checkpoint file empty", _COPY_AGAIN),
    "cut-off-file": ("fail", "checkpoint file cut off", _COPY_AGAIN),
    "lfs-pointer": ("fail", "Git LFS pointer in place of weights", "Run `git lfs pull`."),
    "html-page": ("fail", "HTML page in place of weights", "Download the raw file, logged in if it needs that."),
    "damaged-header": ("fail", "checkpoint header damaged", _COPY_AGAIN),
    "bad-crc": ("fail", "checkpoint CRC failed", _COPY_AGAIN),
    "non-finite": ("fail", "NaN or infinity in the checkpoint", "Use a step from before the run diverged."),
    "unwritten-data": (
        "fail",
        "zeros in place of weights, as in space that was allocated and never written",
        f"{_COPY_AGAIN} If the zeros are meant, pass --allow-zeros.",
    ),
    "zero-weights": ("note", "weights that are zero, as some models start", ""),
    "zero-rows": ("note", "last rows are zero, as padding is, or the end of a copy that was cut short", ""),
    "unloadable-file": ("fail", "its loader refuses this file", "Save it again as its library writes it."),
    "infinite-buffer": ("note", "infinity in a buffer, as masks have", ""),
    "no-weights": ("fail", "no weights in the checkpoint", "Give the file or folder that holds the model's tensors."),
    "one-rank-shard": (
        "fail",
        "one rank's shard in place of the model",
        "Save a full state dict, or join the files of all ranks with `accelsmoke checkpoint merge`.",
    ),
    "broken-adapter": ("fail", "adapter incomplete or unlike its config", "Save it again with save_pretrained."),
    "broken-quantization": ("fail", "quantized weights incomplete", "Copy or quantize the model again."),
    # A set of files
    "duplicated-shard": ("fail", "checkpoint shard duplicated", _ONE_SAVE),
    "swapped-shard": ("fail", "checkpoint shards swapped", _ONE_SAVE),
    "mixed-steps": ("fail", "checkpoint shards of different steps", _ONE_SAVE),
    "foreign-shard": ("fail", "checkpoint shard does not belong", _ONE_SAVE),
    "stray-file": ("warn", "stray checkpoint file", "Move it out of the folder."),
    "index-mismatch": ("fail", "checkpoint index disagrees with its files", _ONE_SAVE),
    "unsaved-weights": ("warn", "weights without saved values", "Take them from the model that the run began with."),
    "no-latest": ("note", "no usable `latest` file", "To resume from this folder, give DeepSpeed the tag."),
    "uneven-layers": ("note", "layers lack sub-blocks that others have", "If it was pruned, its config must say so."),
    "step-counts": ("note", "step counts differ", "Unless the optimizer was reset, the files are of two saves."),
    "layer-gap": ("note", "gap among the layer files", "If that layer is a module, copy its file."),
    "unsupported-layout": ("fail", "layout not supported", "Convert it with the framework that wrote it."),
    # Resuming
    "weights-only": ("note", "no training state", ""),
    "skipped-step": ("warn", "step skipped", ""),
    "no-resumable-step": ("fail", "no step to resume from", "Start afresh, or restore a step from a copy."),
    # Against a model
    "load-hint": ("note", "how to load it", ""),
    "transposed": ("fail", "weights transposed", "Transpose them in the converter; Conv1D and Linear differ so."),
    "quantization-mismatch": ("fail", "quantized on one side only", _OWN_CONFIG),
    "unused-keys": ("note", "keys that from_pretrained leaves unused", ""),
    "key-prefix": ("fail", "keys under another prefix", "Rename the keys, or load into the module that was saved."),
    "nested-state": ("fail", "weights nested in a larger dict", "Pass that entry to load_state_dict, not the whole."),
    "layer-count": ("fail", "another layer count", _OWN_CONFIG),
    "vocabulary-size": ("fail", "another vocabulary size", f"{_OWN_CONFIG} Or resize the embeddings before loading."),
    "shape-mismatch": ("fail", "shapes differ", _OWN_CONFIG),
    "adapter-only": ("fail", "adapter weights only", "Load the base model first, then this file as its adapter."),
    "adapter-mismatch": ("fail", "adapter on one side only", "Wrap the model as it was saved, or merge the adapter."),
    "partial-weights": ("fail", "only a part of the weights", "Load the base weights, then these with strict=False."),
    "zero3-placeholders": ("fail", "ZeRO-3 placeholders in place of weights", _USE_MERGE),
    "partitioned-model": ("fail", "model already partitioned by ZeRO-3", "Load the weights before partitioning."),
    "pruned-blocks": (
        "fail",
        "whole sub-blocks absent from some layers, as in a pruned model",
        f"{_OWN_CONFIG} It must say which blocks were dropped (`mask_modules` in CPM-Bee). "
        "strict=False would leave them untrained.",
    ),
    "missing-head": ("fail", "head missing", "Use the class that was saved, restore the tie, or train a new head."),
    "unused-head": ("note", "head that this model does not use", ""),
    "stale-buffers": ("note", "buffers that the model computes itself", "Drop these keys before a strict load."),
    "missing-keys": ("fail", "keys missing from the checkpoint", f"Check that no shard was lost. {_OWN_CONFIG}"),
    "unexpected-keys": ("fail", "keys that the model does not have", _OWN_CONFIG),
    "load-refused": ("fail", "the loader refuses these weights", _OWN_CONFIG),
    # Against another checkpoint
    "prefix-aligned": ("note", "prefixes lined up", ""),
    "renamed-keys": ("note", "keys compared under the names that transformers gives them on load", ""),
    "config-differs": ("note", "configs differ", ""),
    "tied-key": ("note", "tied weights stored once on one side", ""),
    "subset": ("fail", "B is a subset of A", "Pass --subset if that is meant."),
    "only-in-a": ("fail", "keys only in A", ""),
    "only-in-b": ("fail", "keys only in B", ""),
    "dtype-differs": ("note", "dtypes differ", ""),
    "values-differ": ("fail", "values differ", ""),
    # Merging and gathering
    "cast-overflow": ("fail", "cast overflows", "Use --dtype fp32, or bf16 in place of fp16."),
    "merge-remark": ("note", "about the output", ""),
    "odd-host": ("fail", "host not as expected", "Repair it, or pass --lenient if the others hold a complete set."),
    "gather-failed": ("fail", "gather failed", "Run the same command again; it resumes."),
}


@dataclass
class CheckpointFinding(Finding):
    file: str | None = None
    tensor: str | None = None


def finding(
    code: str,
    detail: str,
    file: Path | None = None,
    tensor: str | None = None,
    severity: Severity | None = None,
    fix: str | None = None,
) -> CheckpointFinding:
    usual_severity, headline, usual_fix = CHECKPOINT_CODES[code]
    severity = severity or usual_severity
    return CheckpointFinding(
        code=code,
        severity=severity,
        blame="data",
        message=one_line(f"{headline}: {detail}", MAX_MESSAGE),
        fix=usual_fix if fix is None else fix,
        action="none" if severity == "note" else "inspect",
        file=None if file is None else str(file),
        tensor=tensor,
    )


class Damage(Exception):
    """A file cannot be read any further."""

    def __init__(
        self, code: str, file: Path, predicate: str, tensor: str | None = None, fix: str | None = None
    ) -> None:
        self.finding: Finding = finding(code, f"{file.name} {predicate}", file, tensor, fix=fix)
        super().__init__(self.finding.message)

    @classmethod
    def of(cls, found: Finding) -> "Damage":
        """Stop the work with a finding that is made already."""
        damage = cls(found.code, Path(), "")
        damage.finding, damage.args = found, (found.message,)
        return damage


def in_folder(folder: str, found: Finding) -> Finding:
    """Add to a finding's message which of several folders it is about."""
    return replace(found, message=one_line(f"{found.message} (in {folder})", MAX_MESSAGE)) if folder else found


def as_note(found: Finding) -> Finding:
    return replace(found, severity="note", action="none")


def any_failure(findings: Iterable[Finding]) -> bool:
    return any(found.severity == "fail" for found in findings)


def by_importance(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda found: SEVERITY_ORDER[found.severity])
