"""From the keys that do not match between a checkpoint and a model, to the reason why."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from pytest_accelsmoke.checkpoints.findings import finding
from pytest_accelsmoke.checkpoints.keys import (
    HEAD,
    Alignment,
    LayerKey,
    align,
    by_layer,
    fold,
    layer_key,
    listed,
)
from pytest_accelsmoke.checkpoints.tensors import Shape
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted

Layers = dict[int, dict[str, LayerKey]]

PLACEHOLDER: Shape = (0,)
# Entries under which trainers keep the weights, the likeliest first.
WRAPPERS = ("state_dict", "module", "model", "model_state_dict", "model_state", "net", "network", "weights", "params")

_ADAPTER = re.compile(r"lora[_.]|ia3_l|(^|\.)adapters?[_.]|^prompt_embeddings$", re.IGNORECASE)
_VOCABULARY = re.compile(r"embed|(^|\.)(wte|shared|lm_head|head|output|output_layer|predictions)\.")
_NOT_VOCABULARY = re.compile(r"pos|token_type|segment|patch")
_WRAPPER_PREFIX = re.compile(rf"(({'|'.join(WRAPPERS)}|base_model|_orig_mod|_\w+_module)\.)+")
COMPUTED_BUFFER = re.compile(r"(position_ids|rotary_emb\.inv_freq|(attn|attention)\.masked_bias|num_batches_tracked)$")
_LEARNED = re.compile(r"(weight|bias|_proj)$")
_NORM = re.compile(r"(norm|ln_?)\w*\.\w+$", re.IGNORECASE)
_ATTENTION = re.compile(r"att")
_FEED_FORWARD = re.compile(r"mlp|ff|feed_forward|fc|linear|intermediate|moe")


@dataclass
class KeyGap:
    """What a load complains of."""

    missing: set[str] = field(default_factory=set)
    unexpected: set[str] = field(default_factory=set)
    # Each name's shape in the checkpoint, and in the model.
    mismatched: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    # The names that both sides have. An error message does not tell them.
    matched: set[str] | None = None
    cut_off: bool = False
    # load_state_dict stops at a key that it has no use for; from_pretrained goes on.
    strict: bool = True
    # The prefix of the base model's keys, in a model of transformers that has a head around one.
    base_prefix: str = ""

    def __len__(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.mismatched)

    def take(self, side: set[str], names: Collection[str]) -> str:
        """Strike explained names from `side`, and list them."""
        side.difference_update(names)
        others = None if self.matched is None else self.matched | side
        return f"{listed(fold(names, others))} ({counted(len(names), 'key')})"


def find_causes(gap: KeyGap) -> list[Finding]:
    """Each rule strikes from `gap` the keys that it explains, and the last one lists what is left."""
    of_shapes = (_placeholders, _rank_shard, _transposed, _shapes)
    rules = (_nesting, _adapter, _prefix, *of_shapes, _buffers, _partial, _layers, _heads, _unused, _leftovers)
    return [found for rule in rules for found in rule(gap)]


def is_adapter(names: Collection[str]) -> bool:
    """Whether these are an adapter's tensors, with at most a few whole modules that were trained with it."""
    own = sum(bool(_ADAPTER.search(name)) for name in names)
    return 2 * own > len(names) and not any(".base_layer." in name for name in names)


def prefix_finding(alignment: Alignment) -> Finding:
    saved, wanted = max(alignment.pairs.items(), key=lambda pair: pair[0] != pair[1])
    detail = f"{alignment.describe('the checkpoint', 'the model')}, so {saved} should be {wanted}"
    return finding("key-prefix", detail, tensor=saved)


def _nesting(gap: KeyGap) -> Iterator[Finding]:
    entry = next((name for name in WRAPPERS if name in gap.unexpected), None)
    if entry and gap.missing:
        yield finding("nested-state", f"they are under `{entry}`, in a dict of {listed(sorted(gap.unexpected))}")
        gap.missing.clear()
        gap.unexpected.clear()


def _adapter(gap: KeyGap) -> Iterator[Finding]:
    saved, wanted = ({name for name in side if _ADAPTER.search(name)} for side in (gap.unexpected, gap.missing))
    if bool(saved) == bool(wanted):
        return
    if saved and gap.missing and is_adapter(gap.unexpected | (gap.matched or set())):
        yield finding("adapter-only", f"the checkpoint has {gap.take(gap.unexpected, saved)} and no base weights")
    elif saved:
        yield finding("adapter-mismatch", f"only the checkpoint has {gap.take(gap.unexpected, saved)}")
    else:
        yield finding("adapter-mismatch", f"only the model has {gap.take(gap.missing, wanted)}")
    # Wrapping a model for an adapter renames its other keys too.
    gap.missing.clear()
    gap.unexpected.clear()


def _prefix(gap: KeyGap) -> Iterator[Finding]:
    matched = gap.matched or set()
    alignment = align(sorted(gap.unexpected | matched), sorted(gap.missing | matched))
    if not (alignment.left_prefix or alignment.right_prefix):
        return
    only_a_head = gap.matched is None and len(gap.missing) < 8 and all(HEAD.search(name) for name in gap.missing)
    if only_a_head and not _WRAPPER_PREFIX.fullmatch(alignment.left_prefix + alignment.right_prefix):
        return  # The heads of two tasks often differ in their first word alone.
    yield prefix_finding(alignment)
    gap.unexpected.difference_update(alignment.pairs)
    gap.missing.difference_update(alignment.pairs.values())
    gap.matched = set(alignment.pairs.values())
    if gap.cut_off:
        gap.missing.clear()
        gap.unexpected.clear()


def _placeholders(gap: KeyGap) -> Iterator[Finding]:
    for side, code, holder in ((0, "zero3-placeholders", "checkpoint"), (1, "partitioned-model", "model")):
        if names := {name for name, shapes in gap.mismatched.items() if shapes[side] == PLACEHOLDER}:
            gap.mismatched = {name: shapes for name, shapes in gap.mismatched.items() if name not in names}
            yield finding(code, f"the {holder} has shape [0] for {listed(fold(names))}", tensor=min(names))


def _rank_shard(gap: KeyGap) -> Iterator[Finding]:
    if flat := {name for name in gap.unexpected if name.endswith("flat_param")}:
        yield finding("one-rank-shard", f"the checkpoint has FSDP's flat parameters, {gap.take(gap.unexpected, flat)}")
        gap.missing.clear()
    shapes = list(gap.mismatched.values())
    # Another config would change the second dimension of some matrix too.
    if not all(saved and wanted and saved[0] < wanted[0] and saved[1:] == wanted[1:] for saved, wanted in shapes):
        return
    modules = {name.rpartition(".")[0] for name in gap.mismatched}
    most = 2 * len(shapes) > len(gap.matched) if gap.matched else any(map(_NORM.search, gap.mismatched))
    if len(modules) > 1 and most and any(len(saved) > 1 for saved, _ in shapes):
        name = max(gap.mismatched, key=lambda name: gap.mismatched[name][0])
        saved, wanted = gap.mismatched[name]
        if all(_VOCABULARY.search(name) for name in gap.mismatched) or 2 * saved[0] > wanted[0] + 1:
            return
        detail = (
            f"{counted(len(shapes), 'tensor')} have only some of their rows, as {name} has {saved[0]} of {wanted[0]}"
        )
        yield finding("one-rank-shard", detail, tensor=name)
        gap.mismatched = {}


def _transposed(gap: KeyGap) -> Iterator[Finding]:
    def is_transposed(saved: Shape, wanted: Shape) -> bool:
        return len(saved) > 1 and (saved[::-1] == wanted or (*saved[:-2], saved[-1], saved[-2]) == wanted)

    # Beside other mismatches, two sizes of the config may have changed places.
    if gap.mismatched and all(is_transposed(*shapes) for shapes in gap.mismatched.values()):
        name, (saved, wanted) = min(gap.mismatched.items())
        more = f"; in all {listed(fold(gap.mismatched))}" if len(gap.mismatched) > 1 else ""
        detail = f"{name} is {list(saved)} in the checkpoint and {list(wanted)} in the model{more}"
        yield finding("transposed", f"{detail}. A square matrix would not show it", tensor=name)
        gap.mismatched = {}


def _shapes(gap: KeyGap) -> Iterator[Finding]:
    def describe(name: str) -> str:
        saved, wanted = gap.mismatched[name]
        return f"{name} is {list(saved)} in the checkpoint and {list(wanted)} in the model"

    rows_only = {
        name
        for name, (saved, wanted) in gap.mismatched.items()
        if saved and wanted and saved[1:] == wanted[1:] and not layer_key(name)
        if _VOCABULARY.search(name) and not _NOT_VOCABULARY.search(name)
    }
    # Alone, a plain `head` or a bias with other rows tells of other classes or another width.
    telling = sorted(name for name in rows_only if len(gap.mismatched[name][0]) == 2 and not name.startswith("head."))
    if telling:
        saved, wanted = gap.mismatched[telling[0]]
        detail = f"the checkpoint has {saved[0]} tokens and the model {wanted[0]}, in {listed(sorted(rows_only))}"
        yield finding("vocabulary-size", detail, tensor=telling[0])
    if others := [name for name in gap.mismatched if not telling or name not in rows_only]:
        more = f"; in all {listed(fold(others))}" if len(others) > 1 else ""
        yield finding("shape-mismatch", describe(others[0]) + more, tensor=others[0])


def _buffers(gap: KeyGap) -> Iterator[Finding]:
    names = {name for name in gap.unexpected if COMPUTED_BUFFER.search(name)}
    # The counters of whole layers that the model lacks go with those layers.
    if names := {
        name
        for name in names
        if not (name.endswith("tracked") and name.replace("num_batches_tracked", "running_var") in gap.unexpected)
    }:
        yield finding("stale-buffers", gap.take(gap.unexpected, names), severity="fail" if gap.strict else "note")


def _partial(gap: KeyGap) -> Iterator[Finding]:
    outside_layers = any(not layer_key(name) and not HEAD.search(name) for name in gap.missing)
    if gap.matched and outside_layers and not gap.unexpected and len(gap.missing) > 2 * len(gap.matched):
        have, total = len(gap.matched), len(gap.matched) + len(gap.missing)
        held = listed(fold(gap.matched, gap.missing))
        yield finding("partial-weights", f"{have} of {total} keys, as when only trainable weights are saved ({held})")
        gap.missing.clear()


def _layers(gap: KeyGap) -> Iterator[Finding]:
    common = by_layer(gap.matched or ())
    for side, lacks, has in ((gap.missing, "checkpoint", "model"), (gap.unexpected, "model", "checkpoint")):
        renamed = by_layer(gap.unexpected if side is gap.missing else gap.missing)
        pruned: set[str] = set()
        for stack, layers in by_layer(side).items():
            if renamed.get(stack, {}).keys() >= layers.keys():
                continue  # Both sides have something else in these layers: other names, not fewer blocks.
            shared = None if gap.matched is None else common.get(stack, {})
            if last := _last_layers(layers, shared, gap.cut_off):
                names = [name for number in last for name in layers.pop(number)]
                depth = f"{'at least ' if gap.cut_off else ''}{last[-1] + 1}"
                detail = f"the {lacks} has {counted(last[0], 'layer')} and the {has} {depth}"
                yield finding("layer-count", f"{detail}; the {lacks} lacks {gap.take(side, names)}")
            pruned |= _whole_blocks(layers, shared)
        # Nobody prunes only a norm.
        if not all(_NORM.search(name) for name in pruned):
            yield finding("pruned-blocks", f"the {lacks} lacks {gap.take(side, pruned)}")


def _last_layers(layers: Layers, shared: Layers | None, cut_off: bool) -> list[int]:
    """The layers at the end of a stack that one side lacks altogether."""
    numbers = sorted(layers)
    if shared is not None:
        return [number for number in numbers if number > max(shared)] if shared else []
    if numbers[0] == 0 or numbers[-1] - numbers[0] >= len(numbers):
        return []
    first, *later = ({key.rest for key in layers[number].values()} for number in numbers)
    if cut_off and later and later[-1] <= first:
        later.pop()
    blocks = {key.block for key in layers[numbers[0]].values()}
    attention, feed_forward = (any(map(kind.search, blocks)) for kind in (_ATTENTION, _FEED_FORWARD))
    whole = attention == feed_forward and len(first) > 1 and (len(blocks) > 1 or blocks == {""})
    return numbers if whole and all(rests == first for rests in later) else []


def _whole_blocks(layers: Layers, shared: Layers | None) -> set[str]:
    """The names that make up sub-blocks which some layers lack entirely."""
    keys = {name: key for layer in layers.values() for name, key in layer.items() if key.block}
    if shared is not None:
        present = {(key.number, key.block) for layer in shared.values() for key in layer.values()}
        usual = {block for _, block in present}
        return {name for name, key in keys.items() if key.block in usual and (key.number, key.block) not in present}
    # With only the complaints to go by: several weights of one block, and not in every layer alike.
    weights = [(key.number, key.block) for key in keys.values() if key.rest.endswith("weight")]
    in_every_layer = sorted(layers) == list(range(len(layers))) and (
        len({frozenset(key.block for key in layer.values()) for layer in layers.values()}) == 1
    )
    scattered = bool(weights) and max(layers) - min(layers) >= len(layers)
    return set(keys) if (len(set(weights)) < len(weights) or scattered) and not in_every_layer else set()


def _heads(gap: KeyGap) -> Iterator[Finding]:
    def only_heads(names: set[str]) -> bool:
        return bool(names) and all(HEAD.search(name) for name in names)

    outside_base = gap.base_prefix and not any(name.startswith(gap.base_prefix) for name in gap.missing)
    if only_heads(gap.missing) or (gap.missing and outside_base):
        lacking = gap.take(gap.missing, set(gap.missing))
        yield finding("missing-head", f"the checkpoint lacks {lacking}; it is of another task, or a tie was lost")
    if only_heads(gap.unexpected) and not gap.strict:
        yield finding("unused-head", gap.take(gap.unexpected, set(gap.unexpected)))


def _unused(gap: KeyGap) -> Iterator[Finding]:
    """from_pretrained drops what it has no place for. That is a fault only if it belongs to the model's layers."""
    if gap.strict or gap.missing or gap.matched is None:
        return
    matched = gap.matched
    stacks = {f".{stack}" for stack in by_layer(matched)}
    modules = {f".{name.rpartition('.')[0]}" for name in gap.matched}

    def changes_the_model(name: str) -> bool:
        key = layer_key(name)
        place, places = (f".{key.stack}", stacks) if key else (f".{name.rpartition('.')[0]}", modules)
        # A `bias` with no weight beside it is the causal mask of GPT-J and its kin.
        weight = name.removesuffix("bias") + "weight"
        if (
            name.endswith(".bias")
            and weight not in gap.unexpected
            and not any(each.endswith(weight) for each in matched)
        ):
            return False
        # Either side may lack the base model's prefix.
        return bool(_LEARNED.search(name)) and any(other.endswith(place) or _is_below(place, other) for other in places)

    if names := {name for name in gap.unexpected if not changes_the_model(name)}:
        yield finding("unused-keys", gap.take(gap.unexpected, names))


def _is_below(name: str, other: str) -> bool:
    return f".{name[1:].partition('.')[2]}" == other and name.startswith((".model.", ".transformer."))


def _leftovers(gap: KeyGap) -> Iterator[Finding]:
    for side, code in ((gap.missing, "missing-keys"), (gap.unexpected, "unexpected-keys")):
        if names := set(side):
            yield finding(code, gap.take(side, names), tensor=min(names) if len(names) == 1 else None)
