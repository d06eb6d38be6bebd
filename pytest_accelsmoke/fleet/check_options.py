"""Reads and removes single options of `accelsmoke check`, leaving the rest for the check itself to judge."""

from itertools import pairwise

from pytest_accelsmoke.options import OPTIONS


def option_value(options: list[str], name: str) -> str | None:
    """The last value of `--name=VALUE` or `--name VALUE`."""
    values = _split(options, (name,))[0]
    return values[-1] if values else None


def without(options: list[str], *names: str) -> list[str]:
    return _split(options, names)[1]


def only_ours(options: list[str]) -> list[str]:
    """Return the options without pytest's own, such as `-k matmul`."""
    takes_value = {option.flag: option.metavar is not None for option in OPTIONS}
    return [
        word
        for before, word in pairwise(["", *options])
        if word.startswith("--accel") or takes_value.get(before, False)
    ]


def _split(options: list[str], names: tuple[str, ...]) -> tuple[list[str], list[str]]:
    values, others = [], []
    words = iter(options)
    for word in words:
        name, equals, value = word.partition("=")
        if name in names:
            values.append(value if equals else next(words, ""))
        else:
            others.append(word)
    return values, others
