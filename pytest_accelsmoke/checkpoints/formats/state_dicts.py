"""Finds the weights in whatever a trainer saved around them."""

import re
from collections.abc import Iterator
from typing import Any

from pytest_accelsmoke.checkpoints.causes import WRAPPERS
from pytest_accelsmoke.checkpoints.formats.pickles import Stub
from pytest_accelsmoke.checkpoints.formats.sharded_tensors import is_distributed, local_tensors, rank_part
from pytest_accelsmoke.checkpoints.formats.torch_file import TorchFile
from pytest_accelsmoke.checkpoints.keys import listed
from pytest_accelsmoke.checkpoints.tensors import Checkpoint, Tensor

MAX_NESTING = 32
MAX_TENSORS = 1_000_000

Key = tuple[str, ...]

_TRAINING_STATE = re.compile(
    r"optim\w*|opt|\w*_optim\w*|\w*(scheduler|scaler)\w*|\w*rng\w*|callbacks|loops|train_state|dataloader"
)
# What torch's optimizers, Adafactor and the 8-bit ones keep for each parameter.
_MOMENT = re.compile(r"exp_avg|momentum_buffer|^(exp_inf|square_avg|grad_avg|acc_delta|(row|col)_var|absmax[12])$")
_STEP_ENTRIES = ("global_step", "global_steps", "step", "iteration", "iter_num")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


def tensor_entries(root: Any) -> dict[Key, Stub]:
    """Everything in a pickle that rebuilds a tensor, by the keys that lead to it."""
    found: dict[Key, Stub] = {}
    # A pickle may hold one container in many places, itself included. One without tensors is walked only once.
    skipped: set[int] = set()
    leaves = 0

    def walk(key: Key, value: Any) -> None:
        nonlocal leaves
        if len(key) > MAX_NESTING or leaves > MAX_TENSORS:
            raise ValueError(f"more than {MAX_NESTING} levels or {MAX_TENSORS} tensors")
        if isinstance(value, Stub) and (value.name.startswith("_rebuild_") or value.name == "ShardedTensor"):
            found[key] = value
            leaves += 1
        elif id(value) not in skipped:
            skipped.add(id(value))
            before = leaves
            for name, child in _children(value):
                walk((*key, name), child)
            if leaves > before:
                skipped.remove(id(value))

    walk((), root)
    return found


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Stub):
        value = _module_entries(value.state) or value.items
    if isinstance(value, (dict, list, tuple)):
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(name, (str, int)) and isinstance(child, (Stub, dict, list, tuple)):
                yield str(name), child


def _module_entries(state: Any) -> dict[Any, Any]:
    """What `state_dict()` would visit in a whole pickled nn.Module."""
    if not isinstance(state, dict) or "_modules" not in state:
        return {}
    unsaved = state.get("_non_persistent_buffers_set") or []
    unsaved = unsaved.arguments[0] if isinstance(unsaved, Stub) else unsaved
    return {name: child for part in _MODULE_PARTS for name, child in state[part].items() if name not in unsaved}


def _name_weights(keys: list[Key]) -> tuple[str, dict[Key, str]]:
    """The entry that holds the weights ("" for the top), and the name of each weight below it."""
    depth = 0
    keys = [key for key in keys if not _is_training_state(key)] or keys
    while keys:
        nested = {key[depth] for key in keys if len(key) > depth + 1}
        entry = next((name for name in WRAPPERS if name in nested), None)
        if (entry := entry or _only_holder(keys, depth)) is None:
            break
        keys = [key for key in keys if len(key) > depth + 1 and key[depth] == entry]
        depth += 1
    return ".".join(keys[0][:depth]) if keys else "", {key: ".".join(key[depth:]) or "tensor" for key in keys}


def _only_holder(keys: list[Key], depth: int) -> str | None:
    """The entry of any name that holds the weights, such as `app` in torch's tutorial on distributed checkpoints."""
    nested = [key for key in keys if len(key) > depth + 1]
    beside = [key[depth] for key in keys if len(key) == depth + 1]
    # Dotted names show that this level is the state dict itself, and that what is nested is some extra state.
    if any("." in name or name in ("weight", "bias") for name in beside):
        return None
    holders = {key[depth] for key in nested if "." in key[-1] or key[-1] == "weight"} or {key[depth] for key in nested}
    if len(holders) != 1:
        return None
    (holder,) = holders
    own = [key for key in nested if key[depth] == holder]
    is_state_dict = all(len(key) == depth + 2 for key in own) and len(own) == len(keys)
    has_one_below = any("." in key[-1] or set(key[depth + 1 : -1]) & set(WRAPPERS) for key in own)
    return holder if is_state_dict or has_one_below else None


def pick_weights(keys: list[Key], checkpoint: Checkpoint) -> dict[Key, str]:
    """The name of each weight. The checkpoint is told where they were found, and what lay beside them."""
    checkpoint.wrapper, names = _name_weights(keys)
    beside = (key for key in keys if key not in names and not _is_training_state(key))
    if entries := sorted({_entry_beside(key, checkpoint.wrapper) for key in beside}):
        checkpoint.leave_out(f"the values under {listed(entries)}: they are not taken for weights")
    return names


def _entry_beside(key: Key, wrapper: str) -> str:
    """The entry at which a key parts from the wrapper: `state_dict.ema` beside `state_dict.model`."""
    shared = sum(f"{wrapper}.".startswith(".".join(key[:depth]) + ".") for depth in range(1, len(key)))
    return ".".join(key[: shared + 1])


def _is_training_state(key: Key) -> bool:
    return any(_TRAINING_STATE.fullmatch(part) for part in key[:-1][:3])


def is_moment(key: Key) -> bool:
    return bool(key and (_MOMENT.search(key[-1]) or (key[-1] == "sum" and "state" in key)))


def names_optimizer(entry: str) -> bool:
    return bool(re.search(r"(^|[._])(optim\w*|opt|param_groups)(\.|$)", entry))


def recorded_step(file: TorchFile) -> int | None:
    """Return the training step that a trainer saved beside the weights."""
    values = (file.root.get(entry) for entry in _STEP_ENTRIES if isinstance(file.root, dict))
    return next((step for step in map(file.number, values) if step is not None), None)


def add_moments(file: TorchFile, value: Any, checkpoint: Checkpoint) -> None:
    for key, entry in tensor_entries(value).items():
        if is_moment(key):
            checkpoint.moments += [(".".join(key), tensor) for tensor in local_tensors(file, entry)]


def named_tensors(file: TorchFile, value: Any, checkpoint: Checkpoint, unwrap: bool = False) -> dict[str, Tensor]:
    """The tensors in `value` by dotted name; with `unwrap`, only the weights among them."""
    entries = tensor_entries(value)
    names = {key: ".".join(key) for key in entries}
    # A whole module's `model` is a part of it, not a wrapper.
    if unwrap and not (isinstance(value, Stub) and _module_entries(value.state)):
        names = pick_weights(list(entries), checkpoint)
        add_moments(file, value, checkpoint)
    tensors = {name: file.tensor(entries[key], name) for key, name in names.items()}
    for key, name in names.items():
        if is_distributed(entries[key]):
            checkpoint.distributed.add(name)
            part = rank_part(file, entries[key], name)
            if part and part.is_whole:
                (tensors[name],) = part.pieces.values()
            else:  # The values can still be scanned.
                checkpoint.moments += [(name, tensor) for tensor in local_tensors(file, entries[key])]
    checkpoint.opaque |= {name for name, tensor in tensors.items() if tensor is None}
    return {name: tensor for name, tensor in tensors.items() if tensor}
