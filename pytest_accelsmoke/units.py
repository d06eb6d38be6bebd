"""Sizes and durations as users type them."""

import math
import re

from pytest_accelsmoke.errors import InputError

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*(?:([kmgt])(i)?)?b?")
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
MOST_SECONDS = 1e12


def parse_size(text: str, kilo: int = 1000) -> int:
    """Return the bytes in text such as `5GB` or `1.5 GiB`. `kilo` is the base of the units that have no `i`."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        raise InputError(f"{text!r} is not a size such as 5GB or 500MiB")
    return int(float(match[1]) * (1024 if match[3] else kilo) ** " kmgt".index(match[2] or " "))


def parse_duration(text: str) -> float:
    """Return the seconds in text such as `90`, `1.5s`, `15m` or `26h`."""
    word = text.strip().lower()
    number, unit = (word[:-1], word[-1]) if word.endswith(tuple(_SECONDS_PER_UNIT)) else (word, "s")
    try:
        seconds = float(number) * _SECONDS_PER_UNIT[unit]
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= MOST_SECONDS:
        raise InputError(f"{text!r} is not a time above zero, such as 90, 15m or 26h")
    return seconds
