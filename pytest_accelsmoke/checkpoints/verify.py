"""Whether a checkpoint is whole, with all that a resume reads beside it."""

from dataclasses import fields, replace
from pathlib import Path

from pytest_accelsmoke.checkpoints.findings import (
    CheckpointFinding,
    any_failure,
    as_note,
    by_importance,
    finding,
    in_folder,
)
from pytest_accelsmoke.checkpoints.folders import RunFolder, weight_files
from pytest_accelsmoke.checkpoints.formats.deepspeed_names import role_of
from pytest_accelsmoke.checkpoints.formats.file_names import is_loaders_name, rank_name
from pytest_accelsmoke.checkpoints.keys import absent_blocks, listed
from pytest_accelsmoke.checkpoints.report import Report, described, facts, faultless
from pytest_accelsmoke.checkpoints.resume.saved_step import SavedStep, open_step
from pytest_accelsmoke.checkpoints.resume.steps import find_steps, is_one_checkpoint
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.results import Finding, Inspection
from pytest_accelsmoke.text import counted


def verify(
    path: Path, tag: str | None = None, quick: bool = False, variant: str | None = None, allow_zeros: bool = False
) -> Report:
    try:
        step = open_step(path, tag, with_blocks=not quick, variant=variant)
    except RunFolder as error:
        if _has_steps(path):
            raise RunFolder(f"{error}; for a run's folder, `accelsmoke checkpoint latest` finds the step") from None
        raise
    return verify_step(step, quick, allow_zeros)


def verify_step(step: SavedStep, quick: bool, allow_zeros: bool = False) -> Report:
    checkpoint, name = step.checkpoint, step.path.name
    # One rank's file that is given alone is whole, though it does not hold the weights.
    expected = {"zero3-placeholders": role_of(name), "one-rank-shard": rank_name(name)}
    findings = [as_note(found) if expected.get(found.code) else found for found in step.findings]
    if any_failure(findings):
        if not checkpoint.weights and not quick:
            checkpoint.could_not_check("NaN and infinity in the weights: they cannot be put together")
    elif not checkpoint.components and (uneven := absent_blocks(checkpoint.weights)):
        findings.append(finding("uneven-layers", f"there is no {listed(uneven)}"))
    if quick:
        checkpoint.could_not_check("CRCs and values: only the indexes were read")
    else:
        from pytest_accelsmoke.checkpoints.scan import scan  # The quick form does without numpy.

        for part in step.parts:
            folder = part.path.name if part is not checkpoint and part.path != step.path and part.path.is_dir() else ""
            findings += [in_folder(folder, found) for found in scan(part, "verifying", allow_zeros=allow_zeros)]
    beside = [path.name for state in step.states for path in (*state.paths, *(each.path for each in state.models))]
    if faultless(findings):
        summary = f"OK {checkpoint.path}: {described(checkpoint)}" + (f", with {listed(beside)}" if beside else "")
    elif all(found.code == "unsupported-layout" or found.severity == "note" for found in findings):
        summary = f"NOT VERIFIED {checkpoint.path}"
    else:
        summary = f"FAULTY {checkpoint.path}: {counted(sum(found.severity != 'note' for found in findings), 'fault')}"
    details = facts(checkpoint) | {"quick": quick, "training_state": beside}
    return Report(faultless(findings), summary, findings, step.not_checked, details)


def inspect_checkpoint(path: Path) -> Inspection:
    """Verify a checkpoint by its indexes for the readiness run; in a run's folder, the step that `latest` picks."""
    try:
        report = _quick_report(path)
    except InputError as error:
        report = Report(False, "", [finding("unreadable-file", str(error), path)])
    inspection = Inspection(not_checked=[f"checkpoint, {entry}" for entry in report.not_checked])
    for found in by_importance(report.findings):
        file = Path(found.file or "") if isinstance(found, CheckpointFinding) else path
        if found.code == "unsupported-layout" and not is_loaders_name(file.name):
            # The job's own framework may well load it, so it is no reason to hold the job back.
            inspection.not_checked.append(f"checkpoint, {found.message}")
            found = as_note(found)
        # The record's findings have no fields for a file and a tensor; the message names both.
        plain = {field.name: getattr(found, field.name) for field in fields(Finding)}
        inspection.findings.append(Finding(**plain))
    return inspection


def _quick_report(path: Path) -> Report:
    from pytest_accelsmoke.checkpoints.resume.latest import latest  # It is built on `verify_step`.

    # A job that is given a folder with DeepSpeed's `latest` file loads the tag that it names, whole or not.
    if not path.is_dir() or (path / "latest").exists() or not _has_steps(path):
        return verify(path, quick=True)
    report = latest(path, quick=True)
    if report.ok:
        report.not_checked.append(f"the other steps: {report.details['path']} is the one to resume from")
    elif all(set(each["codes"]) == {"unsupported-layout"} for each in report.details["skipped"]):
        report = verify(Path(report.details["skipped"][0]["path"]), quick=True)
    if any(is_loaders_name(file.name) for file in weight_files(path)):
        # A finished model lies beside its steps. The job may want either, and only the model must be whole.
        model = verify(path, quick=True)
        steps = [replace(found, severity="warn") if found.severity == "fail" else found for found in report.findings]
        return replace(
            model, findings=model.findings + steps, not_checked=sorted({*model.not_checked, *report.not_checked})
        )
    return report


def _has_steps(folder: Path) -> bool:
    try:
        return not is_one_checkpoint(folder) and any(find_steps(folder))
    except OSError:
        return False
