"""Asks a model's real loader which keys it would miss, with tensors on the meta device in place of the values."""

import re
import sys
from collections.abc import Mapping
from typing import Any

from pytest_accelsmoke.checkpoints.causes import KeyGap
from pytest_accelsmoke.checkpoints.model_building import INSTALL_HINT, library, shapes_of
from pytest_accelsmoke.checkpoints.tensors import Tensor
from pytest_accelsmoke.errors import InputError


class LoadRefused(Exception):
    """The loader could not convert the checkpoint's tensors to the model's."""


def is_pretrained(model: Any) -> bool:
    """Tell whether transformers' from_pretrained would build this very model: a factory may have changed it."""
    transformers = sys.modules.get("transformers")
    if not transformers or not isinstance(model, transformers.PreTrainedModel):
        return False
    try:
        with library("torch").device("meta"):
            return shapes_of(type(model)(model.config)) == shapes_of(model)
    except TypeError:
        return False


def find_gap(model: Any, weights: Mapping[str, Tensor], exact: bool = False) -> KeyGap:
    """Compare weights with a model as from_pretrained does, if the model has that, or else as load_state_dict does.

    Unless `exact`, load_state_dict is forgiven a tied weight that is stored once, and a buffer that is not persistent.
    """
    by_names = _gap_by_names(model, weights)
    diffusers = sys.modules.get("diffusers")
    if diffusers and isinstance(model, diffusers.ModelMixin):
        return _diffusers_gap(model, weights)
    if is_pretrained(model):
        return _transformers_gap(model, weights) if by_names else KeyGap(matched=by_names.matched, strict=False)
    gap = _state_dict_gap(model, weights, by_names)
    if not exact:
        state = model.state_dict(keep_vars=True)
        loaded = {id(value) for name, value in state.items() if name not in gap.missing}
        gap.missing = {name for name in gap.missing if id(state.get(name)) not in loaded}
        gap.unexpected -= {name for name, _ in model.named_buffers(remove_duplicate=False)}
    return gap


def meta_tensors(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    torch = library("torch")
    return {
        name: torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype.name, torch.uint8), device="meta")
        for name, tensor in weights.items()
    }


def _gap_by_names(model: Any, weights: Mapping[str, Tensor]) -> KeyGap:
    is_lazy = library("torch").nn.parameter.is_lazy
    state, shapes = model.state_dict(keep_vars=True), shapes_of(model)
    matched = shapes.keys() & weights.keys()
    mismatched = {
        name: (weights[name].shape, shape)
        for name, shape in shapes.items()
        # load_state_dict takes a vector of one element for a scalar.
        if name in matched and weights[name].shape not in (shape, shape or (1,)) and not is_lazy(state[name])
    }
    return KeyGap(shapes.keys() - matched, weights.keys() - state.keys(), mismatched, matched)


def _state_dict_gap(model: Any, weights: Mapping[str, Tensor], by_names: KeyGap) -> KeyGap:
    """Modules have hooks that rename, drop or supply keys, as weight norm and batch norm do. So they are asked."""
    gap, shapes = by_names, shapes_of(model)
    if gap.missing or gap.unexpected:
        loadable = {name: each for name, each in weights.items() if name not in gap.mismatched and not _is_extra(name)}
        try:
            outcome = model.load_state_dict(meta_tensors(loadable), strict=False)
            gap.missing = set(outcome.missing_keys) & gap.missing
            gap.unexpected = set(outcome.unexpected_keys)
            gap.matched = shapes.keys() - gap.missing
        except Exception as error:
            if "size mismatch" in str(error):
                raise LoadRefused(str(error)) from None
            # A hook that needs the values cannot be asked, and the names have to do.
    gap.unexpected = {name for name in gap.unexpected if not _is_extra(name)}
    return gap


def _is_extra(name: str) -> bool:
    return "._extra_state." in f".{name}"


def _diffusers_gap(model: Any, weights: Mapping[str, Tensor]) -> KeyGap:
    renamed = dict(weights)
    model._fix_state_dict_keys_on_load(renamed)  # The attention blocks of the first releases had other names.
    gap = _gap_by_names(model, renamed)
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    gap.unexpected = {name for name in gap.unexpected if not any(re.search(each, name) for each in ignored)}
    gap.strict = False
    return gap


def _transformers_gap(model: Any, weights: Mapping[str, Tensor]) -> KeyGap:
    # Left on, transformers 5 would look for kernels on the Hub.
    no_kernels = {"use_kernels": False} if hasattr(library("transformers").PreTrainedModel, "use_kernels") else {}
    try:
        _, info = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=meta_tensors(weights),
            device_map="meta",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **no_kernels,
        )
    except Exception as error:
        if isinstance(error, ImportError) or "`accelerate`" in str(error):
            raise InputError(f"fit needs more than is installed ({error}); {INSTALL_HINT}") from None
        raise LoadRefused(f"{type(error).__name__}: {error}") from None
    shapes = shapes_of(model)
    mismatched = {}
    for entry in info["mismatched_keys"]:
        if isinstance(entry, str):  # Some releases give the name alone.
            entry = (entry, weights[entry].shape if entry in weights else (), shapes.get(entry, ()))
        mismatched[entry[0]] = (tuple(entry[1]), tuple(entry[2]))
    # A batch norm's counter that starts again from zero changes no result.
    missing = {name for name in info["missing_keys"] if not name.endswith("num_batches_tracked")}
    base_prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    unexpected, matched = set(info["unexpected_keys"]), shapes.keys() - missing
    return KeyGap(missing, unexpected, mismatched, matched, strict=False, base_prefix=base_prefix)
