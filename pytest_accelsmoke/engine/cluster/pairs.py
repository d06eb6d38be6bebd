"""Which pairs of nodes to test next, and what their results prove."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Pair = tuple[int, int]

# With no sound node to compare with, this many partners are tried before a node is given up on.
_PARTNERS_WITHOUT_A_SOUND_ONE = 3


@dataclass(frozen=True)
class Conclusion:
    # They fail with several partners that work with others.
    nodes: list[int]
    # Both ends work with others.
    links: list[Pair]
    # They fail, but nothing tells them apart from their partners.
    undecided: list[int]
    # A worker of theirs died in the whole group, and no pair failed.
    crashed: Sequence[int] = ()

    @property
    def involved(self) -> set[int]:
        return {*self.nodes, *self.undecided, *self.crashed, *(end for link in self.links for end in link)}


def next_pairs(nodes: Sequence[int], works: Mapping[Pair, bool], must_find: bool = True) -> list[Pair]:
    """Disjoint pairs for one round; none once the search is over. `must_find`: the whole group is known to fail."""
    sound = _sound(works)
    doubtful = [node for node in nodes if node not in sound and not _is_settled(node, works, sound)]
    if not doubtful and must_find and all(works.values()):
        doubtful = list(nodes)  # Every node works with some partner, so it must be one link.
    pairs: list[Pair] = []
    free = sorted(nodes, key=lambda node: node not in sound)
    for node in doubtful:
        untried = (other for other in free if other != node and _pair(node, other) not in works)
        if node in free and (partner := next(untried, None)) is not None:
            pairs.append(_pair(node, partner))
            free.remove(node)
            free.remove(partner)
    return pairs


def conclude(nodes: Sequence[int], works: Mapping[Pair, bool]) -> Conclusion:
    sound = _sound(works)
    failing = [node for node in nodes if node not in sound and _failed_with(node, works)]
    guilty = [node for node in failing if len(_failed_with(node, works) & sound) >= 2]
    links = [pair for pair, passed in works.items() if not passed and sound.issuperset(pair)]
    return Conclusion(guilty, links, [node for node in failing if node not in guilty])


def _is_settled(node: int, works: Mapping[Pair, bool], sound: set[int]) -> bool:
    partners = _failed_with(node, works)
    return len(partners & sound) >= 2 if sound else len(partners) >= _PARTNERS_WITHOUT_A_SOUND_ONE


def _sound(works: Mapping[Pair, bool]) -> set[int]:
    return {node for pair, passed in works.items() if passed for node in pair}


def _failed_with(node: int, works: Mapping[Pair, bool]) -> set[int]:
    return {other for pair, passed in works.items() if not passed and node in pair for other in pair} - {node}


def _pair(one: int, other: int) -> Pair:
    return min(one, other), max(one, other)
