"""Gives a checkpoint's tensors the names, and the layout, that they have once transformers has loaded them."""

import copy
import re
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any

from pytest_accelsmoke.checkpoints.keys import without_wrappers
from pytest_accelsmoke.checkpoints.model_building import library
from pytest_accelsmoke.checkpoints.model_loading import meta_tensors
from pytest_accelsmoke.checkpoints.tensors import Tensor
from pytest_accelsmoke.checkpoints.values import Array, ComputedTensor, as_bits, read_bits
from pytest_accelsmoke.dtypes import DTYPES

# What transformers renames in every model.
_LEGACY = (
    (re.compile(r"LayerNorm\.gamma$"), "LayerNorm.weight"),
    (re.compile(r"LayerNorm\.beta$"), "LayerNorm.bias"),
    (re.compile(r"\bweight_g$"), "parametrizations.weight.original0"),
    (re.compile(r"\bweight_v$"), "parametrizations.weight.original1"),
)
# Gives a key's name in the model, and the converter with its pattern if the key is one of a converter's sources.
Renamer = Callable[[str], tuple[str, Any, str | None]]


def with_legacy_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Apply the renames that need no model. Keys stay as they are if two would get one name."""
    renamed = {}
    for name, tensor in weights.items():
        for pattern, replacement in _LEGACY:
            name = pattern.sub(replacement, name)
        renamed[name] = tensor
    return renamed if len(renamed) == len(weights) else weights


def renamer_of(model: Any) -> Renamer:
    """Return the function by which from_pretrained finds each key's place in this model."""
    state = model.state_dict()
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # transformers 4 has only a table of patterns.
        return partial(_rename_by_table, getattr(model, "_checkpoint_conversion_mapping", None) or {})
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def rename(key: str) -> tuple[str, Any, str | None]:
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        return (key, None, None) if name not in state and key in state else (name, by_pattern.get(pattern), pattern)

    return rename


def _rename_by_table(table: dict[str, str], key: str) -> tuple[str, Any, str | None]:
    renamed = (re.sub(pattern, replacement, key) for pattern, replacement in table.items())
    return next((name for name in renamed if name != key), key), None, None


def as_loaded(weights: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Rename the weights for a model. Those that its loader fuses or splits are computed when they are read."""
    rename, bare = renamer_of(model), without_wrappers(weights)
    loaded: dict[str, Tensor] = {}
    groups: dict[str, tuple[Any, dict[str, str]]] = {}
    # Experts are stacked in the order of their numbers.
    for key in sorted(weights, key=_natural_order):
        name, converter, pattern = rename(bare[key])
        if pattern is None:
            loaded[key if name in loaded else name] = weights[key]
        else:
            groups.setdefault(name, (converter, {}))[1][key] = pattern

    def convert(name: str, tensors: dict[str, Any]) -> dict[str, Any]:
        template, patterns = groups[name]
        converter = copy.deepcopy(template)
        for key, pattern in patterns.items():
            converter.add_tensor(name, key, pattern, tensors[key])
        results = converter.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    @lru_cache(maxsize=1)
    def converted(name: str) -> dict[str, Array]:
        results = convert(name, {key: _to_torch(weights[key]) for key in groups[name][1]})
        return {key: _to_bits(value) for key, value in results.items()}

    def values(name: str, result: str) -> Array:
        return converted(name)[result]

    for name, (_, patterns) in groups.items():
        sources = {key: weights[key] for key in patterns}
        try:
            results = convert(name, meta_tensors(sources))
        except Exception:  # A source is missing or has another shape, so these keys are left as they are.
            loaded |= sources
            continue
        for result, value in results.items():
            dtype = DTYPES[str(value.dtype).removeprefix("torch.")]
            loaded[result] = ComputedTensor(dtype, tuple(value.shape), (), compute=partial(values, name, result))
    return loaded


def tied_groups(model: Any) -> Collection[list[str]]:
    """Return the sets of names under which a model has one tensor."""
    groups: dict[int, list[str]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        groups.setdefault(id(value), []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def _natural_order(key: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in key.split(".")]


def _to_torch(tensor: Tensor) -> Any:
    torch = library("torch")
    data = torch.from_numpy(read_bits(tensor, 0, tensor.numel).view("u1").copy())
    return data.view(getattr(torch, tensor.dtype.name)).reshape(tensor.shape)


def _to_bits(value: Any) -> Array:
    data = value.contiguous().reshape(-1).view(library("torch").uint8).numpy()
    return as_bits(data, DTYPES[str(value.dtype).removeprefix("torch.")])
