"""The newest step of a run that is whole and resumable."""

import re
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from pytest_accelsmoke.checkpoints.config_files import CONFIG
from pytest_accelsmoke.checkpoints.findings import any_failure, by_importance, finding
from pytest_accelsmoke.checkpoints.folders import holds_ranks
from pytest_accelsmoke.checkpoints.formats.file_names import state_kind
from pytest_accelsmoke.checkpoints.keys import listed
from pytest_accelsmoke.checkpoints.report import Report
from pytest_accelsmoke.checkpoints.resume.saved_step import SavedStep, open_step
from pytest_accelsmoke.checkpoints.resume.steps import find_steps, is_one_checkpoint, newest_first
from pytest_accelsmoke.checkpoints.verify import verify_step
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted

# How many of the steps before one show which files a step of this run has.
STEPS_COMPARED = 2


class _Run:
    def __init__(self, folder: Path) -> None:
        self.outline = cache(self._outline)
        try:
            paths = [folder] if is_one_checkpoint(folder) else list(find_steps(folder))
        except OSError as error:
            raise InputError(f"cannot read {error.filename or folder}: {error.strerror}") from None
        self.steps = newest_first(paths, lambda path: step.number if (step := self.outline(path)) else None)

    @staticmethod
    def _outline(path: Path) -> SavedStep | None:
        """A step by its indexes alone."""
        try:
            return open_step(path, with_blocks=False, in_run=True)
        except InputError:
            return None

    def why_not_resumable(self, step: SavedStep, findings: list[Finding]) -> str | None:
        """Tell what keeps a job from going on with a step whose files are all whole."""
        for found in findings:
            if found.code == "weights-only" or (found.code == "no-latest" and step.checkpoint.path != step.path):
                return found.message if found.code == "weights-only" else "it has no `latest` file for DeepSpeed"
        paths = [path for path, _ in self.steps]
        others = [path for path in paths if path != step.path]
        if not step.has_optimizer:
            if witness := next((path for path in others if (each := self.outline(path)) and each.has_optimizer), None):
                return f"it has no optimizer state, as {witness.name} has"
            # One file, or a distributed checkpoint, is whole by itself. A folder may have been left half written.
            if not others and step.path.is_dir() and not holds_ranks(step.path):
                return "it has no optimizer state, so its save may not have finished"
        outlines = map(self.outline, paths[paths.index(step.path) + 1 :])
        whole = (each for each in outlines if each and not any_failure(each.findings))
        alike = (each for each in whole if each.checkpoint.format == step.checkpoint.format)
        if not (before := list(islice(alike, STEPS_COMPARED))):
            return None
        usual = set.intersection(*(each.contents for each in before))
        # Somebody may have exported weights into one older step.
        if len(before) < STEPS_COMPARED and step.has_optimizer and (step.path / "trainer_state.json").exists():
            usual = {name for name in usual if state_kind(Path(name).name) or name == CONFIG}
        lacking = sorted(usual - step.contents)
        return f"it has no {listed(lacking)}, as {before[0].path.name} has" if lacking else None


def latest(folder: Path, quick: bool = False, allow_zeros: bool = False) -> Report:
    """Verify the steps of a run from the newest down, until one passes. The report's `path` names that one."""
    run, skipped = _Run(folder), list[Finding]()
    details: dict[str, Any] = {"path": None, "step": None, "skipped": [], "quick": quick}
    for path, number in run.steps:
        try:
            step = open_step(path, with_blocks=not quick, in_run=True)
            report = verify_step(step, quick, allow_zeros)
            faults = [found for found in by_importance(report.findings) if found.severity == "fail"]
            why = _first_faults(faults) or run.why_not_resumable(step, report.findings)
        except InputError as error:
            why, faults = re.sub(r"^.*? (?=holds no checkpoint)", "it ", str(error)), []
        if why is None:
            if not step.has_optimizer:
                report.findings.append(finding("weights-only", f"no step of {folder} has an optimizer's", path))
            details |= {"path": str(path), "step": number}
            return Report(True, f"LATEST {path}", skipped + report.findings, report.not_checked, details)
        skipped.append(finding("skipped-step", f"{path}: {why}", path))
        details["skipped"].append({"path": str(path), "step": number, "codes": [found.code for found in faults]})
    detail = f"{folder} has {counted(len(skipped), 'step')}, and none is whole and resumable"
    nothing = finding("no-resumable-step", detail if skipped else f"{folder} holds no checkpoint", folder)
    return Report(False, f"NO STEP in {folder}", [nothing, *skipped], details=details)


def _first_faults(faults: list[Finding]) -> str:
    more = f"; and {len(faults) - 2} more" if len(faults) > 2 else ""
    return "; ".join(found.message for found in faults[:2]) + more
