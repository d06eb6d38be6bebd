"""Text as people save it, and text that is safe to show."""

import json
import re
from collections.abc import Iterable

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")


def strip_colours(text: str) -> str:
    return _ESCAPE_SEQUENCE.sub("", text)


def one_line(text: str, limit: int | None = None) -> str:
    """`text` on one line, with no character that a terminal would obey, cut at `limit` characters."""
    words = " ".join(strip_colours(text).split())
    if not words.isprintable():
        words = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in words)
    return words if limit is None or len(words) <= limit else words[: limit - 3] + "..."


def decode(data: bytes) -> str:
    """The text of a file, whatever its BOM, line ends, colour codes and invalid bytes."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    return strip_colours(text).replace("\r\n", "\n").replace("\r", "\n")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return the end of an error message that names the choice nearest to a mistyped word, if any is near."""
    import difflib

    return "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(word, list(choices), 1, 0.5))
