"""Fills a device's memory with a pattern that depends on the address, and reads it back."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from pytest_accelsmoke.checks import compare
from pytest_accelsmoke.checks.reference import random_bits
from pytest_accelsmoke.checks.spec import WrongValues
from pytest_accelsmoke.checks.target import Target

if TYPE_CHECKING:
    from torch import Tensor

_WORDS_PER_ROW = 1 << 14
_ROW_BYTES = 4 * _WORDS_PER_ROW
_LARGEST_BLOCK = 256 << 20
# Comparing a block takes room for one more and for a mask.
_BLOCKS_OF_WORKSPACE = 2


class MemoryTest:
    """Each word is the XOR of a random number for its row and one for its column, so no two rows are alike."""

    def __init__(self, device: Target, size: int) -> None:
        self._device = device
        block_bytes = min(_LARGEST_BLOCK, max(1 << 20, size // 64))
        rows_per_block = block_bytes // _ROW_BYTES
        self.block_bytes = rows_per_block * _ROW_BYTES
        self._rows = random_bits(40, max(1, size // self.block_bytes), rows_per_block, 1)
        self._columns = random_bits(41, _WORDS_PER_ROW)
        self._columns_on_device = device.put(self._columns)
        self.blocks: list[Tensor] = []

    def fill(self) -> None:
        """Takes what it can get: running out of memory ends the filling, not the check."""
        for number in range(len(self._rows)):
            try:
                self.blocks.append(self._pattern(number))
                self._device.synchronize()
            except RuntimeError as error:
                if not _is_out_of_memory(error) or len(self.blocks) <= _BLOCKS_OF_WORKSPACE:
                    raise
                del self.blocks[-_BLOCKS_OF_WORKSPACE:]
                return
            self._report_progress("writing", number)

    def invert(self) -> None:
        # Not `bitwise_not`, which an Ascend runs on a slow control processor.
        all_ones = self._device.put(self._columns.new_full(self._columns.shape, -1))
        for number, block in enumerate(self.blocks):
            block.bitwise_xor_(all_ones)
            self._device.synchronize()
            self._report_progress("inverting", number)
        self._rows = ~self._rows

    def verify(self, what: str) -> None:
        for number, block in enumerate(self.blocks):
            if self._device.fetch((block != self._pattern(number)).any()):
                expected = self._rows[number] ^ self._columns
                compare.expect_same_bits(what, self._device.fetch(block), expected, number * self.block_bytes)
                offset = number * self.block_bytes
                raise WrongValues(
                    f"{what} read wrong once, in the block at offset {offset:#x}, and right when reread",
                    proof="unrepeatable",
                )
            self._report_progress("reading", number)

    def _pattern(self, number: int) -> Tensor:
        return self._device.put(self._rows[number]) ^ self._columns_on_device

    def _report_progress(self, activity: str, number: int) -> None:
        if number % 32 == 0:
            self._device.still_working(f"{activity} at offset {number * self.block_bytes:#x}")


def _is_out_of_memory(error: RuntimeError) -> bool:
    # torch_xla 2.9 leaves the status, RESOURCE_EXHAUSTED, out of its errors.
    signs = "out of memory|resource_exhausted|attempting to (allocate|reserve) .*that was not possible"
    return bool(re.search(signs, str(error).lower())) or "OutOfMemory" in type(error).__name__
