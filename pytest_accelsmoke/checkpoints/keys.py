"""The structure in tensor names: layers, sub-blocks and prefixes, and how to list many names briefly."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, product
from typing import NamedTuple

from pytest_accelsmoke.checkpoints.tensors import Shape

# What torch.compile, FSDP and activation checkpointing put into a name, at any depth.
_INNER_WRAPPER = re.compile(r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER_WRAPPERS = {"module", "model", "pipe", "_forward_module", "base_model"}
HEAD = re.compile(r"(^|\.)(\w*head|classifier|cls|score|pooler|qa_outputs|embed_out)\.|^(fc|output)\.")
_LAYER = re.compile(r"((?:[^.]*\.)*?)([0-9]{1,6})\.(.+)")
_MAX_DEPTH = 16
_PREFIXES_TRIED = 10


class LayerKey(NamedTuple):
    """`encoder.layers.3.self_att.q.weight` is ("encoder.layers.", 3, "self_att.q.weight")."""

    stack: str
    number: int
    rest: str

    @property
    def block(self) -> str:
        """The sub-block, or "" for a tensor of the layer itself."""
        return self.rest.partition(".")[0] if "." in self.rest else ""


def layer_key(name: str) -> LayerKey | None:
    match = _LAYER.fullmatch(name)
    return LayerKey(match[1], int(match[2]), match[3]) if match else None


def by_layer(names: Iterable[str]) -> dict[str, dict[int, dict[str, LayerKey]]]:
    """The names that lie in numbered layers, by stack and layer."""
    stacks: dict[str, dict[int, dict[str, LayerKey]]] = {}
    for name in names:
        if key := layer_key(name):
            stacks.setdefault(key.stack, {}).setdefault(key.number, {})[name] = key
    return stacks


def absent_blocks(names: Iterable[str]) -> list[str]:
    """Patterns for the sub-blocks that some layers of a stack have and others lack."""
    patterns = []
    for stack, layers in by_layer(names).items():
        blocks = {number: {key.block for key in keys.values()} - {""} for number, keys in layers.items()}
        for block in sorted(set().union(*blocks.values())):
            if lacking := [number for number, own in blocks.items() if own and block not in own]:
                patterns.append(f"{stack}{_braced(lacking)}.{block}.*")
    return patterns


def absent_siblings(names: Iterable[str]) -> list[str]:
    """Where a layer has numbered parts, such as experts: the tensors that one part lacks and others have."""
    parts: dict[str, dict[int, set[str]]] = {}
    for name in names:
        if (outer := layer_key(name)) and (inner := layer_key(outer.rest)):
            stack = f"{outer.stack}{outer.number}.{inner.stack}"
            parts.setdefault(stack, {}).setdefault(inner.number, set()).add(inner.rest)
    return sorted(
        f"{stack}{number}.{rest}"
        for stack, members in parts.items()
        for rest in set().union(*members.values())
        for number, own in members.items()
        if rest not in own
    )


def unlike_siblings(shapes: Mapping[str, Shape]) -> dict[str, tuple[Shape, Shape]]:
    """Find the tensors of numbered parts, such as experts, whose shape is not that of most; give both shapes."""
    roles = defaultdict(list)
    for name in shapes:
        if (outer := layer_key(name)) and (inner := layer_key(outer.rest)):
            roles[outer.stack, inner.stack, inner.rest].append(name)
    odd: dict[str, tuple[Shape, Shape]] = {}
    for names in roles.values():
        ((usual, _),) = Counter(shapes[name] for name in names).most_common(1)
        odd |= {name: (shapes[name], usual) for name in names if shapes[name] != usual}
    return odd


def number_ranges(numbers: Iterable[int]) -> str:
    """`0-3,5,6`."""
    parts: list[str] = []
    for _, pairs in groupby(enumerate(sorted(set(numbers))), key=lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ",".join(parts)


def _braced(numbers: Collection[int]) -> str:
    return number_ranges(numbers) if len(numbers) == 1 else f"{{{number_ranges(numbers)}}}"


def _prefixes(name: str) -> Iterator[str]:
    prefix = ""
    for part in name.split(".", _MAX_DEPTH)[:-1]:
        prefix += f"{part}."
        yield prefix


def shared_prefixes(names: Collection[str]) -> list[str]:
    """Those that every name has, the shortest first."""
    return [prefix for prefix in _prefixes(min(names)) if max(names).startswith(prefix)]


def fold(names: Collection[str], others: Iterable[str] | None = None) -> list[str]:
    """Patterns such as `encoder.layers.{1,3,5}.self_att.*` that cover `names` and none of the `others`.

    Where the others are unknown, a star stands for no more than a layer's sub-block.
    """
    taken = {prefix for name in others or () for prefix in _prefixes(name)}
    members = defaultdict(list)
    for name in names:
        key = layer_key(name)
        # A star never swallows the layer's number, which is what a reader looks for.
        shortest = len(name) - len(key.rest) + (others is None) if key else 0
        free = (prefix for prefix in _prefixes(name) if prefix not in taken and len(prefix) >= shortest)
        members[next(free, name)].append(name)
    numbers = defaultdict(list)
    plain = []
    for prefix, group in members.items():
        pattern = f"{prefix}*" if len(group) > 1 else group[0]
        if key := layer_key(pattern):
            numbers[key.stack, key.rest].append(key.number)
        else:
            plain.append(pattern)
    return sorted(plain + [f"{stack}{_braced(found)}.{rest}" for (stack, rest), found in numbers.items()])


def listed(items: Collection[str], limit: int = 6) -> str:
    shown = ", ".join(list(items)[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


@dataclass
class Alignment:
    """Which name on the left is which on the right, and the prefix that each side had to lose for that."""

    pairs: dict[str, str]
    left_prefix: str = ""
    right_prefix: str = ""

    def describe(self, left: str, right: str) -> str:
        """Empty if the names matched as they were."""
        sides = ((left, self.left_prefix), (right, self.right_prefix))
        return " and ".join(f"{side} has the prefix `{prefix}`" for side, prefix in sides if prefix)


def align(left: Collection[str], right: Collection[str]) -> Alignment:
    """Pair the names of two sides, taking a prefix off either where that pairs more of them."""
    right_names = set(right)
    best = Alignment({name: name for name in left if name in right_names})
    fewer = min(len(left), len(right))
    if len(best.pairs) == fewer:
        return best
    choices = product(_without_each_prefix(left).items(), _without_each_prefix(right).items())
    for (left_prefix, lefts), (right_prefix, rights) in sorted(choices, key=lambda both: len(both[0][0] + both[1][0])):
        common = lefts.keys() & rights.keys()
        if len(common) <= len(best.pairs) or 2 * len(common) < fewer:
            continue
        # `query.weight` is not `key.weight` under another prefix.
        sibling_modules = left_prefix and right_prefix and not any("." in name for name in common)
        if sibling_modules and not set(f"{left_prefix}{right_prefix}".split(".")[:-1]) <= _OUTER_WRAPPERS:
            continue
        pairs = {name: rights[short] for short, name in lefts.items() if short in common}
        if not _only_wrappers(left_prefix, right_prefix) and _is_one_module(pairs, left_prefix, right_prefix):
            continue
        best = Alignment(pairs, _removed(pairs, left_prefix), _removed(pairs.values(), right_prefix))
    return best


def _only_wrappers(left_prefix: str, right_prefix: str) -> bool:
    return set(left_prefix.split(".")) ^ set(right_prefix.split(".")) <= _OUTER_WRAPPERS | {""}


def _is_one_module(pairs: dict[str, str], left_prefix: str, right_prefix: str) -> bool:
    """Whether the prefixes only pair two modules of other names, such as the heads of two tasks, and wrap nothing."""
    outside = [one for one, other in pairs.items() if _INNER_WRAPPER.sub("", one) == _INNER_WRAPPER.sub("", other)]
    # Only a head lies outside a base model. An `actor` and a `critic` beside one trunk are two modules.
    if left_prefix and right_prefix and not all(map(HEAD.search, outside)):
        return True
    return 2 * len(outside) >= len(pairs) or bool(HEAD.search(left_prefix) and HEAD.search(right_prefix))


def without_wrappers(names: Collection[str]) -> dict[str, str]:
    """Give each name without what DDP, FSDP, torch.compile and activation checkpointing have put into it."""
    bare = {name: _INNER_WRAPPER.sub("", name) for name in names}
    for _ in range(_MAX_DEPTH):
        if not bare or not all(name.startswith(("module.", "_forward_module.")) for name in bare.values()):
            break
        bare = {name: short.partition(".")[2] for name, short in bare.items()}
    return bare if len(set(bare.values())) == len(bare) else {name: name for name in names}


def without_prefix(name: str, prefix: str) -> str:
    return _INNER_WRAPPER.sub("", name).removeprefix(_INNER_WRAPPER.sub("", prefix))


def _without_each_prefix(names: Collection[str]) -> dict[str, dict[str, str]]:
    """For each likely prefix, the shortened names with their originals."""
    bare = {_INNER_WRAPPER.sub("", name): name for name in names}
    counts = Counter(prefix for name in bare for prefix in _prefixes(name) if not re.search(r"(^|\.)\d+\.", prefix))
    choices = {}
    for prefix in ["", *(prefix for prefix, _ in counts.most_common(_PREFIXES_TRIED))]:
        shortened = {short.removeprefix(prefix): name for short, name in bare.items()}
        if len(shortened) == len(names):
            choices[prefix] = shortened
    return choices


def _removed(names: Iterable[str], prefix: str) -> str:
    """`prefix` as the names spell it, with any inner wrapper."""
    for name in names:
        if wrapper := _INNER_WRAPPER.search(name):
            short = without_prefix(name, prefix)
            return name.removesuffix(short) if name.endswith(short) else prefix + wrapper[0]
    return prefix
