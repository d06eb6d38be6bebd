"""Node sets such as `tn[01-64]`, in the notation that Slurm and ClusterShell share.

`accelsmoke report` needs them without the `fleet` extra, and must fold any name that a record holds.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.text import one_line

MAX_HOSTS = 100_000

_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_TERM = re.compile(r"([,!]?)((?:\[[^\[\]]*\]|[^,!])*)")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18})(?:/([1-9][0-9]{0,8}))?)?")
_NUMBER = re.compile(r"([0-9]{1,18})")


def expand(node_set: str) -> list[str]:
    """The names in `tn[01-04,07],gpu1!tn02`, in the order written, each once."""
    names: dict[str, None] = {}
    written = 0
    for operator, pattern in _TERM.findall(node_set):
        expanded = _expand_pattern(pattern, MAX_HOSTS - written) if pattern else []
        written += len(expanded)
        for name in expanded:
            if operator == "!":
                names.pop(name, None)
            else:
                names[name] = None
    return list(names)


def fold(names: Iterable[str]) -> str:
    """`names` as one node set, ready for `scontrol` or `--exclude`."""
    families: defaultdict[tuple[str, str | None], list[str]] = defaultdict(list)
    for name in sorted(set(names), key=natural_order):
        prefix, number, suffix = _split_at_number(name)
        families[prefix, suffix if number else None].append(number)
    return ",".join(
        prefix + (numbers[0] if len(numbers) == 1 else f"[{_ranges(numbers)}]") + (suffix or "")
        for (prefix, suffix), numbers in families.items()
    )


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts tn9 before tn10."""
    return [int(part) if index % 2 else part for index, part in enumerate(_NUMBER.split(name))]


def _expand_pattern(pattern: str, room: int) -> list[str]:
    parts = _BRACKETS.split(pattern)
    if any("[" in text or "]" in text for text in parts[::2]):
        raise InputError(f"unmatched bracket in {one_line(pattern, 60)!r}")
    brackets = [[_parse_range(text, pattern) for text in part.split(",")] for part in parts[1::2]]
    if math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in brackets) > room:
        raise InputError(f"{one_line(pattern, 60)!r} goes past the limit of {MAX_HOSTS:,} hosts")
    choices = [[text] for text in parts]
    choices[1::2] = [[f"{n:0{width}}" for numbers, width in ranges for n in numbers] for ranges in brackets]
    return ["".join(choice) for choice in itertools.product(*choices)]


def _parse_range(text: str, pattern: str) -> tuple[range, int]:
    """The numbers, and the width to which they are padded."""
    match = _RANGE.fullmatch(text.strip())
    if match:
        first, last, step = match.groups()
        if numbers := range(int(first), int(last or first) + 1, int(step or 1)):
            return numbers, len(first)
    raise InputError(f"{one_line(text, 30)!r} in {one_line(pattern, 60)!r} is not a range such as 01-64")


def _split_at_number(name: str) -> tuple[str, str, str]:
    """The text before the name's last number, that number, and the rest. A domain's own digits do not count."""
    parts = _NUMBER.split(name if name.rpartition(".")[2].isdigit() else name.partition(".")[0])
    if len(parts) == 1:
        return name, "", ""
    prefix, number = "".join(parts[:-2]), parts[-2]
    return prefix, number, name[len(prefix) + len(number) :]


def _ranges(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in numbers:
        if runs and number == f"{int(runs[-1][-1]) + 1:0{len(runs[-1][0])}}":
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
