"""Whether a checkpoint will load into a model, and if not, why."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_accelsmoke.checkpoints import model_building
from pytest_accelsmoke.checkpoints.adapter_fit import adapter_causes, adapter_gap, trained_class
from pytest_accelsmoke.checkpoints.adapters import ADAPTER_CONFIG, LoraConfig, is_lora
from pytest_accelsmoke.checkpoints.causes import KeyGap, find_causes, is_adapter, prefix_finding
from pytest_accelsmoke.checkpoints.config_files import (
    CONFIG,
    check_saved_adapter,
    find_config_files,
    is_saved_adapter,
    read_config,
)
from pytest_accelsmoke.checkpoints.findings import CheckpointFinding, Damage, any_failure, as_note, finding, in_folder
from pytest_accelsmoke.checkpoints.formats.file_names import is_loaders_name, weights_name
from pytest_accelsmoke.checkpoints.formats.opening import read_json
from pytest_accelsmoke.checkpoints.formats.sharded import single_file_beside
from pytest_accelsmoke.checkpoints.keys import (
    Alignment,
    absent_siblings,
    align,
    fold,
    listed,
    shared_prefixes,
    unlike_siblings,
    without_prefix,
)
from pytest_accelsmoke.checkpoints.locate import open_checkpoint
from pytest_accelsmoke.checkpoints.model_loading import LoadRefused, find_gap
from pytest_accelsmoke.checkpoints.quantization import unquantized
from pytest_accelsmoke.checkpoints.report import Report, described, facts, faultless
from pytest_accelsmoke.checkpoints.tensors import Checkpoint, Tensor
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.results import Finding

MAX_WRAPPERS = 2
VALUES_UNREAD = "values and CRCs: `verify` reads them"

# from_pretrained reads each shard that the index names, whichever keys the index gives to it.
_DISAGREEMENTS = ("index-mismatch", "swapped-shard", "duplicated-shard", "stray-file")


def fit(
    path: Path,
    factory: str | None = None,
    config: Path | None = None,
    tag: str | None = None,
    variant: str | None = None,
) -> Report:
    checkpoint = open_checkpoint(path, tag, with_blocks=False, variant=variant)
    with model_building.offline_and_quiet():
        if checkpoint.components and factory is None and config is None:
            return _fit_components(checkpoint)
        return _fit_one(checkpoint, factory, config)


def _fit_components(checkpoint: Checkpoint) -> Report:
    own = [found for found in checkpoint.findings + checkpoint.loader_faults if _is_outside(found, checkpoint)]
    reports = {name: _fit_one(component, None, None) for name, component in checkpoint.components.items()}
    findings = own + [in_folder(name, found) for name, report in reports.items() for found in report.findings]
    summary = f"{_verdict(findings)} {listed(reports)} of {checkpoint.path}: {described(checkpoint)}"
    details = facts(checkpoint) | {"components": {name: report.details for name, report in reports.items()}}
    not_checked = list(dict.fromkeys(entry for report in reports.values() for entry in report.not_checked))
    return Report(faultless(findings), summary, findings, not_checked, details)


def _is_outside(found: Finding, checkpoint: Checkpoint) -> bool:
    return not found.message.endswith(tuple(f"(in {name})" for name in checkpoint.components))


def _fit_one(checkpoint: Checkpoint, factory: str | None, given_config: Path | None) -> Report:
    checkpoint = _as_the_loader_picks(checkpoint)
    by_index = checkpoint.format.startswith("sharded")
    disagreements = [found for found in checkpoint.findings if by_index and found.code in _DISAGREEMENTS]
    checkpoint.findings = [found for found in checkpoint.findings if found not in disagreements]
    checkpoint.not_checked, details = [VALUES_UNREAD], facts(checkpoint)
    adapter = _adapter_config(checkpoint)
    config = _config_path(given_config, checkpoint, adapter)
    if config is None and factory is None and (adapter or is_adapter(checkpoint.weights)):
        detail = f"it has {listed(fold(checkpoint.weights), 3)} and no base weights"
        fix = "Name the folder of its base model with --base." if adapter else None
        checkpoint.findings.append(finding("adapter-only", detail, fix=fix))
    if config and factory is None and not any_failure(checkpoint.findings):
        _check_config(config, given_config is not None, checkpoint)
    name, gap = None, None
    if not any_failure(checkpoint.findings):
        with checkpoint.noting_damage():
            name, gap = (_fit_adapter if adapter else _fit_model)(checkpoint, factory, config)
    findings = checkpoint.findings + checkpoint.loader_faults
    findings = (list(map(as_note, disagreements)) if faultless(findings) else disagreements) + findings
    if gap is None:
        return Report(False, f"{_verdict(findings)} {checkpoint.path}", findings, details=details)
    details |= {
        "model": name,
        "config": config and str(config),
        "missing": sorted(gap.missing),
        "unexpected": sorted(gap.unexpected),
        "mismatched": {key: {"checkpoint": saved, "model": wanted} for key, (saved, wanted) in gap.mismatched.items()},
    }
    summary = f"{_verdict(findings)} {name} and {checkpoint.path}: {described(checkpoint)}"
    return Report(faultless(findings), summary, findings, checkpoint.not_checked, details)


def _verdict(findings: list[Finding]) -> str:
    codes = {found.code for found in findings if found.severity != "note"}
    return "FITS" if not codes else "NOT CHECKED" if codes == {"unsupported-layout"} else "DOES NOT FIT"


def _as_the_loader_picks(checkpoint: Checkpoint) -> Checkpoint:
    """In a folder with both, transformers takes the single file and not the index. diffusers takes the index."""
    index = checkpoint.source
    if index is None or index == checkpoint.path or index.name.startswith("diffusion_"):
        return checkpoint
    if (single := single_file_beside(index)) is None or single in checkpoint.files:
        return checkpoint
    picked = open_checkpoint(single)
    detail = f"transformers loads {single.name}, not the shards of {index.name}"
    picked.findings.append(finding("stray-file", detail, single, severity="note"))
    return picked


def _adapter_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    if checkpoint.source is None or not is_saved_adapter(checkpoint):
        return None
    if not (path := checkpoint.source.with_name(ADAPTER_CONFIG)).exists():
        return None
    check_saved_adapter(checkpoint)
    return None if any_failure(checkpoint.findings) else read_config(path)


def _config_path(given: Path | None, checkpoint: Checkpoint, adapter: dict[str, Any] | None) -> Path | None:
    if given is None:
        base = adapter and model_building.config_of_base(adapter.get("base_model_name_or_path"))
        return base or find_config_files(checkpoint).get(CONFIG)
    path = given / CONFIG if given.is_dir() else given
    if not path.is_file():
        raise InputError(f"--config: there is no file {path}")
    return path


def _check_config(path: Path, was_given: bool, checkpoint: Checkpoint) -> None:
    if was_given:
        read_config(path)  # A wrong option is the user's to mend, and no fault of the checkpoint.
    with checkpoint.noting_damage():
        read_json(path, checkpoint)
    if (generation := path.with_name("generation_config.json")).exists():
        ignored = Checkpoint(generation)
        with ignored.noting_damage():
            read_json(generation, ignored)
        for found in ignored.findings + ignored.loader_faults:
            detail = f"from_pretrained goes on without the generation settings ({found.message})"
            checkpoint.findings.append(finding("load-hint", detail, generation, fix=found.fix))


def _build(factory: str | None, config: Path | None, checkpoint: Checkpoint, preferred: str | None = None) -> Any:
    if factory is not None:
        return model_building.build_from_factory(factory, config)
    if config is None:
        raise InputError(f"there is no {CONFIG} beside {checkpoint.path}; pass --config or --model")
    return model_building.build_from_config(config, checkpoint.weights, preferred)


def _fit_adapter(checkpoint: Checkpoint, factory: str | None, config: Path | None) -> tuple[str, KeyGap]:
    path = (checkpoint.source or checkpoint.path).with_name(ADAPTER_CONFIG)
    settings = read_config(path)
    if not is_lora(settings):
        raise Damage("unsupported-layout", path, f"is of a {settings['peft_type']} adapter, and only LoRA is modelled")
    model = _build(factory, config, checkpoint, trained_class(settings))
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        model = model.unload()  # The factory has wrapped it already.
    gap = adapter_gap(model, checkpoint.weights, LoraConfig(path, settings))
    checkpoint.findings += adapter_causes(gap)
    checkpoint.could_not_check("the base model's own weights: `fit` on its folder checks them")
    return type(model).__name__, gap


def _fit_model(checkpoint: Checkpoint, factory: str | None, config: Path | None) -> tuple[str, KeyGap]:
    weights, findings = checkpoint.weights, checkpoint.findings
    if factory is None and config is not None:
        weights = unquantized(checkpoint, read_config(config).get("quantization_config"), config)
    model = _build(factory, config, checkpoint)
    findings += _file_findings(checkpoint)
    # A torch file goes to load_state_dict as it is. Other formats have loaders of their own, which are less strict.
    gap = _gap_after_renaming(model, weights, findings, exact=checkpoint.format == "torch")
    gap.missing -= checkpoint.opaque
    if gap.strict and checkpoint.format == "torch" and not checkpoint.wrapper:
        gap.unexpected |= checkpoint.entries - checkpoint.weights.keys() - model.state_dict().keys()
    if checkpoint.opaque:
        checkpoint.could_not_check(f"the shapes of {listed(fold(checkpoint.opaque))}: they are not dense tensors")
    findings += find_causes(replace(gap, missing=set(gap.missing), unexpected=set(gap.unexpected)))
    return type(model).__name__, gap


def _file_findings(checkpoint: Checkpoint) -> list[CheckpointFinding]:
    """What the keys do not show: where in the file the weights lie, and what kind of tensor they are."""
    file, findings = checkpoint.source, []
    if file is None:
        return []
    dicts = sorted(
        {name.partition(".")[0] for name in checkpoint.weights.keys() - checkpoint.entries} & checkpoint.entries
    )
    if (checkpoint.wrapper or dicts) and is_loaders_name(file.name):
        detail = (
            f"{file.name} has them under `{checkpoint.wrapper or listed(dicts)}`, where from_pretrained does not look"
        )
        findings.append(finding("nested-state", detail, file, fix=f"Save that entry alone as {file.name}."))
    elif checkpoint.wrapper:
        findings.append(
            finding("load-hint", f"pass the entry `{checkpoint.wrapper}` of {file.name}, not the whole", file)
        )
    if checkpoint.distributed:
        detail = f"{file.name} has distributed tensors (DTensor), which do not load into a model that is not sharded"
        fix = "`accelsmoke checkpoint merge` writes them as plain tensors."
        findings.append(finding("unloadable-file", detail, file, fix=fix))
    if (name := weights_name(file.name)) and name.is_loaders and name.variant:
        findings.append(finding("load-hint", f'pass variant="{name.variant}" to from_pretrained', file))
    if name and name.is_index and name.plain == "diffusion_pytorch_model.bin":
        findings.append(finding("load-hint", "pass use_safetensors=False to from_pretrained", file))
    return findings


def _gap_after_renaming(model: Any, weights: dict[str, Tensor], findings: list[Finding], exact: bool) -> KeyGap:
    """A prefix hides every other difference, so it is reported and taken off before the rest is judged."""
    try:
        gap = find_gap(model, weights, exact)
        renamings = _renamings(weights, model_building.shapes_of(model)) if gap.missing and gap.unexpected else []
        outcomes = [
            (find_gap(model, {new: weights[old] for old, new in renaming.pairs.items()}, exact), renaming)
            for renaming in renamings
        ]
    except LoadRefused as refusal:
        # transformers fuses a layer's experts, and then tells only that it could not.
        lost, odd = absent_siblings(weights), unlike_siblings({name: each.shape for name, each in weights.items()})
        if lost or odd:
            return KeyGap(missing=set(lost), mismatched=odd, matched=set(weights))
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
        unpaired = (name for name in saved if name not in found.pairs)
        guesses = {name: found.right_prefix + without_prefix(name, found.left_prefix) for name in unpaired}
        renamings.append(replace(found, pairs=found.pairs | guesses))
    for prefix in shared_prefixes(saved)[:MAX_WRAPPERS]:
        renamings.append(Alignment({name: name.removeprefix(prefix) for name in saved}, prefix))
    return [each for index, each in enumerate(renamings) if index == 0 or each.pairs != renamings[0].pairs]
