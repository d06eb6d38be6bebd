"""Adds a LoRA adapter to its base model's weights, piece by piece as they are read."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from pytest_accelsmoke.checkpoints.adapters import ADAPTER_CONFIG, PEFT_PREFIX, LoraConfig, is_lora, lora_pairs
from pytest_accelsmoke.checkpoints.config_files import CONFIG, find_config_files, is_saved_adapter, read_config
from pytest_accelsmoke.checkpoints.findings import Damage
from pytest_accelsmoke.checkpoints.keys import HEAD
from pytest_accelsmoke.checkpoints.model_names import model_names
from pytest_accelsmoke.checkpoints.quantization import quantized_layers
from pytest_accelsmoke.checkpoints.streaming import MAX_THREADS, Piece
from pytest_accelsmoke.checkpoints.tensors import Checkpoint, Tensor
from pytest_accelsmoke.checkpoints.values import CASTABLE, Array, read_bits, to_numbers
from pytest_accelsmoke.errors import InputError

_OWN_BASE = "Give the base model that it was trained on."
_WITH_PEFT = "Merge it with peft's merge_and_unload."
# The ends of the names of the two tensors that a config ties.
_TIED = ("lm_head.weight", "embed_tokens.weight", "wte.weight", "word_embeddings.weight", "shared.weight")
# With any other start, such as PiSSA's, peft may change the base model's weights when it loads the adapter.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")
_NOT_A_SUM = ("alora_invocation_tokens", "layer_replication", "use_qalora", "use_bdlora", "arrow_config")


@dataclass(frozen=True)
class Update:
    """The product that is added to one weight: `scale * up @ down`, or its transpose."""

    down: Tensor
    up: Tensor
    scale: float
    transposed: bool

    def added_to(self, piece: Piece) -> Array:
        """Return a piece of the weight with the update in it, as the bits of float32."""
        left, right = _factors(self)
        width, stop = right.shape[1], piece.start + len(piece.bits)
        top = piece.start // width
        with np.errstate(all="ignore"):
            rows = (left[top : -(-stop // width)] @ right).reshape(-1) * np.float32(self.scale)
            values = rows[piece.start - top * width : stop - top * width] + to_numbers(piece.bits, piece.tensor.dtype)
            bits: Array = values.astype(np.float32).view(np.uint32)
        return bits


@lru_cache(maxsize=MAX_THREADS)
def _factors(update: Update) -> tuple[Array, Array]:
    up, down = (
        to_numbers(read_bits(tensor, 0, tensor.numel), tensor.dtype).astype(np.float32).reshape(tensor.shape[0], -1)
        for tensor in (update.up, update.down)
    )
    return (down.T, up.T) if update.transposed else (up, down)


def apply_adapter(adapter: Checkpoint, base: Checkpoint) -> dict[str, Update]:
    """Put the tensors that the adapter saved whole into `base`, and return the update of each adapted weight."""
    _factors.cache_clear()
    if adapter.source is None or not is_saved_adapter(adapter):
        raise InputError(f"--base needs an adapter as peft saves it; merge {adapter.path} without --base first")
    file, path = adapter.source, adapter.source.with_name(ADAPTER_CONFIG)
    config = LoraConfig(path, read_config(path))
    pairs = lora_pairs(adapter.weights)
    paired = {name for halves in pairs.values() for name in halves.values()}
    whole = {
        name.removeprefix(PEFT_PREFIX).replace(".base_layer.", "."): tensor
        for name, tensor in adapter.weights.items()
        if name not in paired
    }
    others = [name for name in whole if ".lora_" in name or "token_adapter" in name]
    if not is_lora(config.settings) or others:
        what = f"has {others[0]}, which plain LoRA has not" if others else "is not of plain LoRA"
        raise Damage("unsupported-layout", file, what, fix=_WITH_PEFT)
    _refuse_other_kinds(config)
    if base.components or quantized_layers(base.weights):
        raise Damage("unsupported-layout", base.path, "is quantized or has several models", fix=_WITH_PEFT)
    changed = [*whole, *(f"{module}.weight" for module in pairs)]
    _refuse_tied(base, changed, adapter)
    keys = _keys_in(base, changed)
    if unknown := [name for name in changed if name not in keys]:
        name = unknown[0]
        if name in whole and HEAD.search(name):
            detail = f"has the new head {name}, for which the base model's config names no class or labels"
            raise Damage("unsupported-layout", file, detail, name, fix=_WITH_PEFT)
        detail = f"changes {name}, which {base.path} does not have under that name"
        raise Damage("unexpected-keys", file, detail, name, fix=f"{_OWN_BASE} {_WITH_PEFT}")
    for name, tensor in whole.items():
        key = keys[name]
        if tensor.shape != base.weights[key].shape:
            detail = f"has {name} as {list(tensor.shape)}, and the base model as {list(base.weights[key].shape)}"
            raise Damage("shape-mismatch", file, detail, name, fix=_OWN_BASE)
        base.weights[key] = tensor
    updates = {}
    for module, halves in pairs.items():
        key = keys[f"{module}.weight"]
        is_table = "lora_embedding" in halves["A"]
        update = Update(adapter.weights[halves["A"]], adapter.weights[halves["B"]], config.scale(module), is_table)
        updates[key] = _oriented(update, base.weights[key], bool(config.settings.get("fan_in_fan_out")), key, adapter)
    return updates


def _oriented(update: Update, weight: Tensor, fan_in_fan_out: bool, key: str, adapter: Checkpoint) -> Update:
    shape = (*update.up.shape[:1], *update.down.shape[1:])
    if not update.transposed:
        # Only a square weight does not show which way round it is stored.
        update = replace(update, transposed=fan_in_fan_out if shape == shape[::-1] else weight.shape == shape[::-1])
    fits = weight.shape == (shape[::-1] if update.transposed else shape) and weight.dtype.name in CASTABLE
    if not fits or update.up.numel != shape[0] * update.down.shape[0]:
        detail = f"would add {list(shape)} to {key}, which is {list(weight.shape)} in {weight.dtype.name}"
        raise Damage("shape-mismatch", adapter.source or adapter.path, detail, key, fix=_OWN_BASE)
    return update


def _keys_in(base: Checkpoint, names: list[str]) -> dict[str, str]:
    """Return the base model's key for each name that it has, if need be through transformers' renames."""
    keys = {name: key for name in names if (key := _key_in(base, name))}
    if len(keys) < len(names) and (config := find_config_files(base).get(CONFIG)):
        with suppress(InputError):
            model = model_names(config, base.weights)
            saved = {model.loaded_as(key): key for key in base.weights}
            return {name: key for name in names if (key := saved.get(model.loaded_as(name)))} | keys
    return keys


def _key_in(base: Checkpoint, name: str) -> str | None:
    """Either side may have been saved without the base model's prefix."""
    if name in base.weights:
        return name
    found = [key for key in base.weights if name.partition(".")[2] == key or key.partition(".")[2] == name]
    return found[0] if len(found) == 1 else None


def _refuse_other_kinds(config: LoraConfig) -> None:
    start = str(config.settings.get("init_lora_weights", True))
    if start.lower() not in _PLAIN_STARTS:
        detail = f"has init_lora_weights={start}, with which the base model's own weights may change"
        raise Damage("unsupported-layout", config.path, detail, fix=_WITH_PEFT)
    if setting := next((name for name in _NOT_A_SUM if config.settings.get(name)), None):
        raise Damage("unsupported-layout", config.path, f"uses {setting}, which plain LoRA does not", fix=_WITH_PEFT)


def _refuse_tied(base: Checkpoint, changed: list[str], adapter: Checkpoint) -> None:
    """While it was trained, the change applied to one of the two names only."""
    path = find_config_files(base).get(CONFIG)
    if path and read_config(path).get("tie_word_embeddings") is False and not base.ties():
        return
    tied = [name for name in changed if f".{name}".endswith(tuple(f".{end}" for end in _TIED))]
    # A head with no embedding of its shape, as in a speech model, has nothing to be tied to.
    if (head := base.weights.get(_TIED[0])) and sum(each.shape == head.shape for each in base.weights.values()) == 1:
        tied = [name for name in tied if name != _TIED[0]]
    if tied:
        detail = f"changes {tied[0]}, which the base model may tie"
        fix = "Merge the base with --untie first, if it stores both names, or use peft's merge_and_unload."
        raise Damage("unsupported-layout", adapter.source or adapter.path, detail, tied[0], fix=fix)
