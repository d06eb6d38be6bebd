"""One pass over a checkpoint's bytes, in which the CRCs are checked and the tensors' values handed on.

The files set the order, not the tensors: a CRC needs its bytes in sequence, and ZeRO scatters each tensor over all
ranks. So nothing is read twice, and memory is one buffer per thread.
"""

import os
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pytest_accelsmoke.checkpoints.findings import Damage
from pytest_accelsmoke.checkpoints.formats.opening import reading
from pytest_accelsmoke.checkpoints.keys import fold, listed
from pytest_accelsmoke.checkpoints.progress import Progress
from pytest_accelsmoke.checkpoints.tensors import Block, Storage, Tensor
from pytest_accelsmoke.checkpoints.values import Array, as_bits, read_bits
from pytest_accelsmoke.results import Finding

# Small enough to stay in the processor's cache between the checksum, the scan and the cast.
CHUNK_BYTES = 1 << 20
MAX_THREADS = 8


class Piece(NamedTuple):
    """Some of a tensor's elements, from `start` on. `bits` is valid only during the call that receives it."""

    name: str
    tensor: Tensor
    start: int
    bits: Array
    path: Path


Receiver = Callable[[Piece], None]


class _Subscription(NamedTuple):
    """A block in a storage, and who wants its values."""

    begin: int
    end: int
    block: Block
    name: str
    tensor: Tensor
    start: int
    receiver: Receiver


class StreamReader:
    def __init__(self, storages: Iterable[Storage]) -> None:
        self._subscriptions: dict[Storage, list[_Subscription]] = defaultdict(
            list, {storage: [] for storage in storages}
        )
        self._strided: list[tuple[str, Tensor, Receiver]] = []
        self._stopped = threading.Event()

    def watch(self, name: str, tensor: Tensor, receiver: Receiver) -> None:
        """`receiver` will be given every element of `tensor` once, from any thread and in any order."""
        if not tensor.is_sequential:
            self._strided.append((name, tensor, receiver))
        start = 0
        for block in tensor.blocks:
            subscriptions = self._subscriptions[block.storage]
            if tensor.is_sequential and block.numel:
                begin, end = block.start * block.dtype.size, (block.start + block.numel) * block.dtype.size
                subscriptions.append(_Subscription(begin, end, block, name, tensor, start, receiver))
            start += block.numel

    def run(self, activity: str) -> list[Finding]:
        total = sum(storage.size for storage in self._subscriptions) + sum(
            tensor.nbytes for _, tensor, _ in self._strided
        )
        # The largest first, so that no thread is left alone with one at the end.
        storages = sorted(self._subscriptions, key=lambda storage: -storage.size)
        jobs = [partial(self._read_storage, storage) for storage in storages]
        jobs += [partial(self._read_strided, *watched) for watched in self._strided]
        queue, findings = iter(jobs), list[Finding]()

        def work(progress: Progress) -> None:
            buffer = memoryview(bytearray(CHUNK_BYTES))
            try:
                for job in queue:
                    try:
                        for size in job(buffer):
                            progress.advance(size)
                            if self._stopped.is_set():
                                return
                    except Damage as damage:
                        findings.append(damage.finding)
            except BaseException:
                self._stopped.set()
                raise

        threads = min(MAX_THREADS, len(os.sched_getaffinity(0)))
        with Progress(activity, total) as progress, ThreadPoolExecutor(threads) as pool:
            try:
                for worker in [pool.submit(work, progress) for _ in range(threads)]:
                    worker.result()
            finally:
                self._stopped.set()
        return sorted(findings, key=lambda found: found.message)

    def _read_storage(self, storage: Storage, buffer: memoryview) -> Iterator[int]:
        waiting = sorted(self._subscriptions[storage], key=lambda each: -each.begin)
        active: list[_Subscription] = []
        crc = position = 0
        for chunk in _chunks(storage, buffer):
            if storage.crc is not None:
                crc = zlib.crc32(chunk, crc)
            end = position + len(chunk)
            while waiting and waiting[-1].begin < end:
                active.append(waiting.pop())
            for each in active:
                begin, dtype = max(each.begin, position), each.block.dtype
                bits = as_bits(chunk[begin - position : each.end - position], dtype)
                start = each.start + (begin - each.begin) // dtype.size
                each.receiver(Piece(each.name, each.tensor, start, bits, storage.path))
            active = [each for each in active if each.end > end]
            position = end
            yield len(chunk)
        if storage.crc not in (None, crc):
            names = {each.name for each in self._subscriptions[storage]}
            where = f"in {listed(fold(names), 3)}" if names else f"after byte {storage.offset}"
            raise Damage("bad-crc", storage.path, f"has changed bytes {where}", min(names) if len(names) == 1 else None)

    @staticmethod
    def _read_strided(name: str, tensor: Tensor, receiver: Receiver, buffer: memoryview) -> Iterator[int]:
        step = len(buffer) // tensor.dtype.size
        for start in range(0, tensor.numel, step):
            bits = read_bits(tensor, start, min(tensor.numel, start + step))
            receiver(Piece(name, tensor, start, bits, tensor.blocks[0].storage.path))
            yield bits.nbytes


def _chunks(storage: Storage, buffer: memoryview) -> Iterator[memoryview]:
    with reading(storage.path), storage.path.open("rb") as file:
        file.seek(storage.offset)
        for position in range(0, storage.size, len(buffer)):
            chunk = buffer[: storage.size - position]
            if file.readinto(chunk) < len(chunk):
                raise Damage("cut-off-file", storage.path, "became shorter while it was read")
            yield chunk
