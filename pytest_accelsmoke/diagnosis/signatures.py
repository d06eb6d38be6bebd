"""Signatures: phrases that are matched word by word, whatever the letter case and the punctuation between words.

`...` skips any text, `#` is a number, `word*` is any word that starts so, `{a|b}` is a choice, and `^` and `$` are
the ends of the line. The sign of `-9` counts. Unlike a regular expression, no signature can stall on a long line.
"""

import re
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

_CHOICE = re.compile(r"\{([^{}]*)\}")
_TOKEN = re.compile(r"[a-z]+\*?|(?:(?<= )-)?[0-9]+|[#^$]")
_WHOLE_WORD = re.compile(rb"[a-z]+(?![a-z*])")
_BETWEEN_WORDS = "[^a-z0-9]+"
_BESIDE_NUMBER = "[^a-z0-9]*"


def _lower_letter(char: str) -> str:
    if char in "\r\n":
        return "\n"
    return char.lower() if char in string.ascii_letters else " "


_WORDS_TABLE = "".join(_lower_letter(chr(byte)) for byte in range(256)).encode()
_NOT_IN_SHAPE = bytes(byte for byte in range(256) if _WORDS_TABLE[byte] in b" abcdef")


def words_of(text: bytes) -> bytes:
    """The text in lower case, with a space for all that is not a letter or a line end."""
    return text.translate(_WORDS_TABLE)


def shape_of(text: bytes) -> bytes:
    """The letters that are no hexadecimal digits. Lines that differ only in times, ranks and addresses share them."""
    return text.translate(_WORDS_TABLE, _NOT_IN_SHAPE)


def expand_choices(phrase: str) -> list[str]:
    choice = _CHOICE.search(phrase)
    if choice is None:
        return [phrase]
    before, after = phrase[: choice.start()], phrase[choice.end() :]
    return [full for option in choice[1].split("|") for full in expand_choices(before + option + after)]


class Signature:
    """One choice of a phrase. Most are never tried, so all but its words is worked out on first use."""

    def __init__(self, phrase: str, choice: str) -> None:
        self.phrase = phrase
        self._text = choice.lower()
        self.words = frozenset(_WHOLE_WORD.findall(self._text.encode()))

    @cached_property
    def _parts(self) -> list[list[str]]:
        return [_TOKEN.findall(part) for part in self._text.split("...")]

    @cached_property
    def _patterns(self) -> list[re.Pattern[bytes]]:
        return [_compile(part) for part in self._parts]

    @cached_property
    def _anchor(self) -> re.Pattern[bytes]:
        runs = [[token for token in part if token[0].isalpha()] for part in self._parts]
        words = max(runs, key=lambda run: sum(map(len, run)))
        return re.compile(" +".join(map(_token_pattern, words)).encode() + b".*")

    @cached_property
    def numbers(self) -> list[bytes]:
        return [token.encode() for part in self._parts for token in part if token[-1].isdigit()]

    def possible_spans(self, words: bytes) -> Iterator[tuple[int, int]]:
        """Where the lines that may match start and end, in a text from `words_of`."""
        for match in self._anchor.finditer(words):
            yield words.rfind(b"\n", 0, match.start()) + 1, match.end()

    def possible_shapes(self, words: bytes) -> Iterator[bytes]:
        return (shape_of(words[start:end]) for start, end in self.possible_spans(words))

    def find(self, line: bytes) -> int | None:
        """Where the signature starts in a lower-case line."""
        start, position = None, 0
        for pattern in self._patterns:
            match = pattern.search(line, position)
            if match is None:
                return None
            start = match.start() if start is None else start
            position = match.end()
        return start

    def partition(self, lines: list[bytes]) -> tuple[list[bytes], list[bytes]]:
        """The lines that match and those that do not. All must have one shape."""
        if not self.numbers:
            return ([], lines) if self.find(lines[0].lower()) is None else (lines, [])
        number = max(self.numbers, key=len)
        found: list[bytes] = []
        others: list[bytes] = []
        for line in lines:
            (found if number in line and self.find(line.lower()) is not None else others).append(line)
        return found, others


class SignatureSet:
    """Many phrases, indexed by their words."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self.signatures = [Signature(phrase, choice) for phrase in phrases for choice in expand_choices(phrase)]
        self._vocabulary = {word for signature in self.signatures for word in signature.words}
        self._by_word: dict[bytes, list[int]] = defaultdict(list)
        for index, signature in enumerate(self.signatures):
            self._by_word[max(sorted(signature.words), key=len)].append(index)

    def matches(self, line: bytes) -> bool:
        lower = line.lower()
        return any(signature.find(lower) is not None for signature in self.possible_in(words_of(line)))

    def possible_in(self, text: bytes) -> list[Signature]:
        """The signatures whose words all occur in a text from `words_of`, in their given order."""
        words = self._vocabulary.intersection(text.split())
        indices = sorted(index for word in self._by_word.keys() & words for index in self._by_word[word])
        return [self.signatures[index] for index in indices if self.signatures[index].words <= words]


def _compile(tokens: list[str]) -> re.Pattern[bytes]:
    pattern = ""
    for previous, token in zip(["", *tokens], tokens, strict=False):
        if previous:
            pattern += _BETWEEN_WORDS if previous[0].isalpha() and token[0].isalpha() else _BESIDE_NUMBER
        pattern += _token_pattern(token)
    return re.compile(pattern.encode())


def _token_pattern(token: str) -> str:
    if token in ("^", "$"):
        return token
    if token == "#":
        return "(?<![0-9])[0-9]+(?![0-9])"
    # Each look-behind comes after its text, so that a search can skip ahead to that text.
    if token[-1].isdigit():
        return f"{token}(?<![0-9]{token})(?![0-9])"
    word = token.rstrip("*")
    return f"{word}(?<![a-z]{word}){'[a-z]*' if token != word else ''}(?![a-z])"
