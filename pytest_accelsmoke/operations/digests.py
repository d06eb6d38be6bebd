"""A 64-bit digest of a tensor's bits, the same whether the host or the device computes it.

It is the sum of the tensor's words, each times an odd weight of its own. So a change of one word always changes it,
and equal changes of several words do not cancel, as they would in an XOR.
"""

import ctypes
import zlib
from functools import cache

import numpy as np
import torch
from torch import Tensor

# The sign bits of two 64-bit words would cancel, so no word is wider than 32 bits.
_WORDS = {1: torch.int8, 2: torch.int16}
_HOST_WORDS = {1: np.int8, 2: np.int16}
# Longer tensors are taken in blocks of this many words.
_BLOCK = 1 << 21
_FEW_WORDS = 1 << 14
_BLOCK_WEIGHT = 0x2545F4914F6CDD1D
_LONGEST_STRING = (1 << 31) - 1
_MASK = (1 << 64) - 1


class Digests:
    """Takes digests one by one and gives their values all together, so that the device is waited for only once."""

    def __init__(self, on_device: bool) -> None:
        self.on_device = on_device
        self._values: list[int] = []
        self._pending: dict[int, Tensor] = {}

    def take(self, value: Tensor | float) -> int:
        """Return the place in `read` of the digest of a tensor or a number."""
        place = len(self._values)
        if not isinstance(value, Tensor):
            self._values.append(zlib.crc32(repr(value).encode()))
        elif self.on_device and not value.is_cpu and value.numel():
            self._values.append(0)
            self._pending[place] = digest_on_device(value)
        else:
            self._values.append(digest_on_host(value))
        return place

    def read(self) -> list[int]:
        if self._pending:
            for place, digest in zip(self._pending, torch.stack([*self._pending.values()]).tolist(), strict=True):
                self._values[place] = digest & _MASK
            self._pending.clear()
        return self._values


def is_raw(tensor: object) -> bool:
    """Whether `ctypes.string_at` can read it as it is."""
    return (
        isinstance(tensor, Tensor)
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.nbytes <= _LONGEST_STRING
    )


def bytes_of(tensor: Tensor) -> bytes:
    """Return the elements of a tensor on any device, in order."""
    if is_raw(tensor):
        return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
    tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return bytes((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())) if tensor.numel() else b""


def digest_on_host(tensor: Tensor) -> int:
    words = np.frombuffer(bytes_of(tensor), _HOST_WORDS.get(tensor.element_size(), np.int32))
    if len(words) <= min(_FEW_WORDS, _BLOCK):
        return int(words.dot(_weights(_FEW_WORDS)[: len(words)])) & _MASK
    weights, total = _weights(min(1 << (len(words) - 1).bit_length(), _BLOCK)), 0
    for start in range(0, len(words), _BLOCK):
        block = words[start : start + _BLOCK]
        total = (total * _BLOCK_WEIGHT + int(block.dot(weights[: len(block)]))) & _MASK
    return total


def digest_on_device(tensor: Tensor) -> Tensor:
    """Return the digest as a scalar on the tensor's device, without waiting for it."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    # One element is contiguous whatever its stride, but only a stride of 1 can be viewed as another dtype.
    words = flat.as_strided(flat.shape, (1,)).view(_WORDS.get(tensor.element_size(), torch.int32))
    weights = _weights_on(tensor.device)
    total = (words[:_BLOCK] * weights[: len(words)]).sum()
    for start in range(_BLOCK, len(words), _BLOCK):
        block = words[start : start + _BLOCK]
        total = total * _BLOCK_WEIGHT + (block * weights[: len(block)]).sum()
    return total


@cache
def _weights(count: int) -> np.ndarray:
    """The first of one fixed sequence of odd numbers."""
    mixed = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(_BLOCK_WEIGHT)
    odd: np.ndarray = (mixed ^ (mixed >> np.uint64(29))) | np.uint64(1)
    return odd.view(np.int64)


@cache
def _weights_on(device: torch.device) -> Tensor:
    # Not `from_numpy`, which an old torch refuses beside a new numpy.
    return torch.frombuffer(_weights(_BLOCK), dtype=torch.int64).to(device)
