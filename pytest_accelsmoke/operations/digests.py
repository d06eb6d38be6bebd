"""Digests of a tensor's bits: a CRC on the host, and a weighted sum where a device computes them itself.

A change of one bit always changes either, and equal changes in several places do not cancel, as they would in an XOR.
"""

import ctypes
import zlib
from functools import cache

import torch
from torch import Tensor

# The sign bits of two 64-bit words would cancel, so no word is wider than 32 bits.
_WORDS = {1: torch.int8, 2: torch.int16}
# Longer tensors are summed in blocks of this many words.
_BLOCK = 1 << 21
_BLOCK_WEIGHT = 0x2545F4914F6CDD1D
_LONGEST_STRING = (1 << 31) - 1


class Digests:
    """Takes digests one by one and gives their values all together, so that the device is waited for only once.

    With `sums`, those of a device's tensors are weighted sums. With `on_device` too, the device computes them.
    """

    def __init__(self, sums: bool, on_device: bool) -> None:
        self._sums, self.on_device = sums, sums and on_device
        self._values: list[int] = []
        self._pending: dict[int, Tensor] = {}

    def take(self, value: Tensor | float) -> int:
        """Return the place in `read` of the digest of a tensor or a number."""
        place = len(self._values)
        if not isinstance(value, Tensor):
            self._values.append(zlib.crc32(repr(value).encode()))
        elif not self._sums or value.is_cpu or value.numel() == 0:
            self._values.append(checksum(value))
        elif self.on_device:
            self._values.append(0)
            self._pending[place] = weighted_sum(value)
        else:
            self._values.append(int(weighted_sum(value.cpu())))
        return place

    def read(self) -> list[int]:
        if self._pending:
            for place, digest in zip(self._pending, torch.stack([*self._pending.values()]).tolist(), strict=True):
                self._values[place] = digest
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


def checksum(tensor: Tensor) -> int:
    """It uses none of torch's arithmetic, which on the `cpu` back end is the thing under test."""
    return zlib.crc32(bytes_of(tensor))


def weighted_sum(tensor: Tensor) -> Tensor:
    """Return the sum of the tensor's words, each times an odd weight of its own, as a scalar on its device."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    # One element is contiguous whatever its stride, but only a stride of 1 can be viewed as another dtype.
    words = flat.as_strided(flat.shape, (1,)).view(_WORDS.get(tensor.element_size(), torch.int32))
    weights = _weights(tensor.device, _BLOCK)
    total = (words[:_BLOCK] * weights[: len(words)]).sum()
    for start in range(_BLOCK, len(words), _BLOCK):
        block = words[start : start + _BLOCK]
        total = total * _BLOCK_WEIGHT + (block * weights[: len(block)]).sum()
    return total


@cache
def _weights(device: torch.device, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    halves = torch.randint(-(1 << 62), 1 << 62, (count,), generator=generator, dtype=torch.int64, device="cpu")
    return (2 * halves + 1).to(device)
