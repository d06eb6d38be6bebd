"""Brings two checkpoints to the same names before they are compared, and compares the configs beside them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_accelsmoke.checkpoints.adapters import ADAPTER_CONFIG, LoraConfig, is_lora, lora_pairs
from pytest_accelsmoke.checkpoints.config_files import CONFIG, find_config_files, is_saved_adapter, read_config
from pytest_accelsmoke.checkpoints.findings import finding
from pytest_accelsmoke.checkpoints.keys import align, listed
from pytest_accelsmoke.checkpoints.model_building import build_from_config, offline_and_quiet
from pytest_accelsmoke.checkpoints.renames import as_loaded, tied_groups, with_legacy_names
from pytest_accelsmoke.checkpoints.tensors import Checkpoint, Tensor
from pytest_accelsmoke.checkpoints.values import same_bits
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.results import Finding

# Settings that say how a model was saved or is run, and not what it computes.
_INCIDENTAL = {"transformers_version", "dtype", "torch_dtype", "use_cache", "architectures", "base_model_name_or_path"}


def with_ties(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return {alias: checkpoint.weights[name] for alias, name in checkpoint.dropped_ties.items()} | checkpoint.weights


def with_legacy_renames(a: Checkpoint, b: Checkpoint) -> tuple[Checkpoint, Checkpoint] | None:
    """Return both under the renames that transformers applies to every model, if that pairs more of their keys."""
    return _if_closer(a, b, *(with_legacy_names(with_ties(side)) for side in (a, b)))


def with_model_renames(a: Checkpoint, b: Checkpoint, read_values: bool) -> tuple[Checkpoint, Checkpoint] | None:
    """Return both as the model of their configs would hold them, if that pairs more of their keys.

    A side without a config is read by the other's. An `InputError` says why no model could be built.
    """
    paths = [find_config_files(side).get(CONFIG) for side in (a, b)]
    known = [path for path in paths if path and "model_type" in read_config(path)]
    if not known:
        raise InputError(f"there is no {CONFIG} of transformers beside either")
    sides = []
    with offline_and_quiet():
        for side, path in zip((a, b), paths, strict=True):
            model = build_from_config(path if path in known else known[0], side.weights)
            side.computed |= _fixed_tables(model)
            sides.append(_with_copies_tied(as_loaded(with_ties(side), model), model, read_values))
    return _if_closer(a, b, *sides)


def _fixed_tables(model: Any) -> set[str]:
    """Return the names that a model neither saves nor trains, such as those of sinusoidal positions."""
    state = model.state_dict(keep_vars=True)
    return {name for name in model._keys_to_ignore_on_save or () if name in state and not state[name].requires_grad}


def _with_copies_tied(weights: dict[str, Tensor], model: Any, read_values: bool) -> dict[str, Tensor]:
    """Give each name of a tie the one tensor, unless the checkpoint has other values under some of them."""
    for names in tied_groups(model):
        saved = [weights[name] for name in names if name in weights]
        if saved and (not read_values or all(same_bits(saved[0], other) for other in saved[1:])):
            weights |= dict.fromkeys(names, saved[0])
    return weights


def _if_closer(
    a: Checkpoint, b: Checkpoint, left: dict[str, Tensor], right: dict[str, Tensor]
) -> tuple[Checkpoint, Checkpoint] | None:
    if _distance(left, right) >= _distance(with_ties(a), with_ties(b)):
        return None
    return replace(a, weights=left, dropped_ties={}), replace(b, weights=right, dropped_ties={})


def _distance(left: dict[str, Tensor], right: dict[str, Tensor]) -> int:
    pairs = align(left, right).pairs
    return len(left) + len(right) - 2 * sum(left[name].shape == right[other].shape for name, other in pairs.items())


def compare_configs(a: Checkpoint, b: Checkpoint) -> Iterator[Finding]:
    """Note the settings that differ between the configs. Another scale makes an adapter another one, and fails."""
    files = [find_config_files(side) for side in (a, b)]
    name = ADAPTER_CONFIG if is_saved_adapter(a) and is_saved_adapter(b) else CONFIG
    paths: list[Path] = [each[name] for each in files if name in each]
    with suppress(InputError):  # `verify` names a config that cannot be read.
        if len(paths) < 2:
            return
        first, second = map(read_config, paths)
        if name == ADAPTER_CONFIG and is_lora(first) and is_lora(second):
            for module in lora_pairs(a.weights):
                scales = LoraConfig(paths[0], first).scale(module), LoraConfig(paths[1], second).scale(module)
                if scales[0] != scales[1]:
                    detail = f"{name} scales the adapter of {module} by {scales[0]:g} in A and {scales[1]:g} in B"
                    yield finding("config-differs", detail, severity="fail")
                    return
        elif settings := list(_differing(first, second)):
            yield finding("config-differs", f"in {name}, {listed(settings, 4)}")


def _differing(first: dict[str, Any], second: dict[str, Any], above: str = "") -> Iterator[str]:
    for key in sorted(first.keys() & second.keys() - _INCIDENTAL):
        one, other = first[key], second[key]
        if isinstance(one, dict) and isinstance(other, dict):
            yield from _differing(one, other, f"{above}{key}.")
        elif one != other and not key.startswith("_"):
            yield f"{above}{key} is {str(one)[:40]} in A and {str(other)[:40]} in B"
