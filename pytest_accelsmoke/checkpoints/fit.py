"""Whether a checkpoint will load into a model, and if not, why."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_accelsmoke.checkpoints import models
from pytest_accelsmoke.checkpoints.causes import KeyGap, find_causes, is_adapter, prefix_finding
from pytest_accelsmoke.checkpoints.config_files import CONFIG, find_config_files
from pytest_accelsmoke.checkpoints.findings import any_failure, finding
from pytest_accelsmoke.checkpoints.keys import (
    Alignment,
    absent_siblings,
    align,
    fold,
    listed,
    shared_prefixes,
    without_prefix,
)
from pytest_accelsmoke.checkpoints.locate import open_checkpoint
from pytest_accelsmoke.checkpoints.report import Report, described, facts, faultless
from pytest_accelsmoke.checkpoints.tensors import Checkpoint, Tensor
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.results import Finding

MAX_WRAPPERS = 2


def fit(path: Path, factory: str | None = None, config: Path | None = None, tag: str | None = None) -> Report:
    checkpoint = open_checkpoint(path, tag, with_blocks=False)
    findings, details = checkpoint.findings, facts(checkpoint)
    config = _config_path(config, checkpoint)
    if config is None and factory is None and is_adapter(checkpoint.weights):
        findings.append(finding("adapter-only", f"it has {listed(fold(checkpoint.weights), 3)} and no base weights"))
    if any_failure(findings):
        return Report(False, f"DOES NOT FIT {checkpoint.path} cannot be loaded as a model", findings, details=details)
    with models.offline_and_quiet():
        model = _build(factory, config, checkpoint)
        gap = _gap_after_renaming(model, checkpoint.weights, findings)
    gap.missing -= checkpoint.opaque
    details |= {
        "model": type(model).__name__,
        "config": config and str(config),
        "missing": sorted(gap.missing),
        "unexpected": sorted(gap.unexpected),
        "mismatched": {
            name: {"checkpoint": saved, "model": wanted} for name, (saved, wanted) in gap.mismatched.items()
        },
    }
    findings += find_causes(gap)
    fits = faultless(findings)
    summary = (
        f"{'FITS' if fits else 'DOES NOT FIT'} {type(model).__name__} and {checkpoint.path}: {described(checkpoint)}"
    )
    not_checked = ["values and CRCs: `verify` reads them"]
    if checkpoint.opaque:
        not_checked.append(f"the shapes of {listed(fold(checkpoint.opaque))}: they are not dense tensors")
    return Report(fits, summary, findings, not_checked, details)


def _config_path(given: Path | None, checkpoint: Checkpoint) -> Path | None:
    if given is None:
        return find_config_files(checkpoint).get(CONFIG)
    path = given / CONFIG if given.is_dir() else given
    if not path.is_file():
        raise InputError(f"--config: there is no file {path}")
    return path


def _build(factory: str | None, config: Path | None, checkpoint: Checkpoint) -> Any:
    if factory is not None:
        return models.build_from_factory(factory, config)
    if config is None:
        raise InputError(f"there is no {CONFIG} beside {checkpoint.path}; pass --config or --model")
    return models.build_from_config(config, checkpoint.weights)


def _gap_after_renaming(model: Any, weights: dict[str, Tensor], findings: list[Finding]) -> KeyGap:
    """A prefix hides every other difference, so it is reported and taken off before the rest is judged."""
    try:
        gap = models.find_gap(model, weights)
        renamings = _renamings(weights, models.shapes_of(model)) if gap.missing and gap.unexpected else []
        outcomes = [
            (models.find_gap(model, {new: weights[old] for old, new in renaming.pairs.items()}), renaming)
            for renaming in renamings
        ]
    except models.LoadRefused as refusal:
        # transformers fuses a layer's experts, and then tells only that it could not.
        if lost := absent_siblings(weights):
            return KeyGap(missing=set(lost), matched=set(weights))
        findings.append(finding("load-refused", str(refusal)))
        return KeyGap()
    remaining, renaming = min(outcomes, key=lambda outcome: len(outcome[0]), default=(gap, None))
    if renaming is None or len(remaining.missing) >= len(gap.missing):
        return gap
    findings.append(prefix_finding(renaming))
    return remaining


def _renamings(saved: Collection[str], wanted: Collection[str]) -> list[Alignment]:
    """Ways to rename all the saved keys: by lining them up with the model's, and by dropping a wrapper's prefix.

    The second serves where transformers renames the keys too, so that they never line up.
    """
    found = align(saved, wanted)
    renamings = []
    if found.left_prefix or found.right_prefix:
        pairs = {name: found.right_prefix + without_prefix(name, found.left_prefix) for name in saved}
        renamings.append(replace(found, pairs=pairs | found.pairs))
    for prefix in shared_prefixes(saved)[:MAX_WRAPPERS]:
        renamings.append(Alignment({name: name.removeprefix(prefix) for name in saved}, prefix))
    return [each for index, each in enumerate(renamings) if index == 0 or each.pairs != renamings[0].pairs]
