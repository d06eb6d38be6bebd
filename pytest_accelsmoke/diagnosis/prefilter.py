"""Rules signatures out for a whole block at once, several times faster than splitting it into words.

numpy is slow to import, so this is loaded only for a large log whose lines do not repeat.
"""

import string
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from pytest_accelsmoke.diagnosis.signatures import Signature

_OTHER, _LETTER, _DIGIT = range(3)
_KINDS = bytes(
    _LETTER if char in string.ascii_letters else _DIGIT if char in string.digits else _OTHER
    for char in map(chr, range(256))
)
_KEY_BYTES = 8
# By a token's length, the bits of its key that count: none past its end, and not the one for the letter case.
_KEY_MASKS = np.array([int.from_bytes(b"\xdf" * length, "little") for length in range(_KEY_BYTES + 1)], np.uint64)
_HASH_BITS = 20
_FIBONACCI_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# Arrays for this much text stay in the processor's cache.
_PIECE_BYTES = 32 * 1024


class Prefilter:
    def __init__(self, signatures: Sequence[Signature]) -> None:
        self._signatures = signatures
        tokens = [[*signature.words, *signature.numbers] for signature in signatures]
        self._hashes = _token_hashes(b" ".join(token for own in tokens for token in own))
        self._starts = np.array([0, *accumulate(map(len, tokens[:-1]))])
        # Kept, since fresh pages for each block cost more than clearing these.
        self._present = np.zeros(1 << _HASH_BITS, np.bool_)

    def possible_in(self, block: bytes) -> list[Signature]:
        """Every signature whose words and numbers all occur in the block, and by chance a few others."""
        present = self._present
        present.fill(False)
        for start in range(0, len(block), _PIECE_BYTES):
            # The overlap holds the whole key of a token that starts at the end of a piece.
            present[_token_hashes(block[start : start + _PIECE_BYTES + _KEY_BYTES])] = True
        complete = np.logical_and.reduceat(present[self._hashes], self._starts)
        return [self._signatures[index] for index in np.flatnonzero(complete).tolist()]


def _token_hashes(text: bytes) -> NDArray[np.int64]:
    """A hash of the first bytes of each run of letters and each run of digits."""
    kinds = np.frombuffer((b" %b " % text).translate(_KINDS), np.uint8)
    edges = np.flatnonzero(kinds[1:] != kinds[:-1])
    runs = np.flatnonzero(kinds[1:].take(edges) != _OTHER)
    starts = edges.take(runs)
    lengths = edges[1:].take(runs) - starts
    # Item N of this view is the eight bytes that start at byte N.
    windows: NDArray[np.uint64] = np.ndarray(len(text), "<u8", text + bytes(_KEY_BYTES), strides=(1,))
    keys = windows[starts] & _KEY_MASKS.take(lengths, mode="clip")
    hashes: NDArray[np.uint64] = (keys * _FIBONACCI_MULTIPLIER) >> np.uint64(64 - _HASH_BITS)
    return hashes.view(np.int64)
