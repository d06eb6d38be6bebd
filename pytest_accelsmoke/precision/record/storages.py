"""What is known of each block of memory, so that a tensor is measured once however often it is read.

Entries are keyed by storage, which views share, and go when the storage goes: no tensor is kept alive.
"""

import copy
from collections.abc import Hashable
from functools import lru_cache
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from pytest_accelsmoke.operations.calls import Call
from pytest_accelsmoke.operations.tensors import is_plain, tensors_in
from pytest_accelsmoke.precision.record.calls import RecordedCall

# These pass elements on without looking at them, so they may handle memory that was never written.
_MOVING_KINDS = ("copy", "indexing")
_FIRST_SWEEP = 1024
_MAX_ADDRESSES = 1 << 15
_KEEPS_STORAGE_OBJECTS = torch.__version__ >= "2.2"
# A storage that numpy shares cannot be resized. Older torch does not tell, so there any may be shared.
KNOWS_SHARING = hasattr(torch.UntypedStorage, "resizable")


class Block:
    """What is known of one storage."""

    __slots__ = ("measured", "origin", "producer", "uninitialised", "volatile", "work_space")

    def __init__(self, volatile: bool) -> None:
        # It can change with no operation being seen: a collective is filling it, or numpy shares it.
        self.volatile = volatile
        # The index of the recorded operation that wrote it last.
        self.producer: int | None = None
        self.uninitialised = False
        # A kernel keeps it for its backward pass, in a form of its own.
        self.work_space = False
        # For the overflow watch: where its NaNs and infinities come from.
        self.origin: Any = None
        # For the dump: the text of each view and of its summary, and the file of its values.
        self.measured: dict[Hashable, str | None] = {}


class _Reference(StorageWeakRef):
    """Unlike its base, it can be the key of a weak dictionary."""


class _StorageKeys:
    """A key that lives as long as the storage does, for older torch, which makes a new object for it at each call."""

    def __init__(self) -> None:
        self._references: dict[int, StorageWeakRef] = {}
        self._sweep_at = _FIRST_SWEEP

    def key(self, storage: Any) -> Any:
        if len(self._references) >= self._sweep_at:
            self._references = {address: one for address, one in self._references.items() if not one.expired()}
            self._sweep_at = _FIRST_SWEEP + 2 * len(self._references)
        if storage._cdata not in self._references:
            self._references[storage._cdata] = _Reference(storage)
        return self._references[storage._cdata]


class Storages:
    def __init__(self) -> None:
        self._keys = _StorageKeys()
        # As a WeakKeyDictionary, without its cost in Python: a dead reference takes itself out.
        self.blocks: dict[ref[Any], Block] = {}
        self._drop = self.blocks.pop
        # The addresses of storages in which every element was found finite. A write takes its address out.
        self.ordinary: set[int] = set()

    def is_ordinary(self, tensor: Tensor) -> bool:
        return not self.block(tensor).volatile and tensor.untyped_storage().data_ptr() in self.ordinary

    def mark_ordinary(self, tensor: Tensor) -> None:
        if fills_storage(tensor):
            block = self.block(tensor)
            block.origin = None
            if not block.volatile:
                self.ordinary.add(tensor.untyped_storage().data_ptr())

    def mark_unknown(self, tensor: Tensor) -> None:
        if is_plain(tensor):
            self.ordinary.discard(tensor.untyped_storage().data_ptr())

    def block(self, tensor: Tensor) -> Block:
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # Sparse and opaque tensors have none.
            return Block(volatile=True)
        key = storage if _KEEPS_STORAGE_OBJECTS else self._keys.key(storage)
        block = self.blocks.get(ref(key))
        if block is None:
            block = self.blocks[ref(key, self._drop)] = Block(not is_plain(tensor))
        if block.volatile or not (KNOWS_SHARING and storage.resizable()):
            block.volatile = True
            block.measured.clear()
        return block

    def add(self, storage: Any) -> Block:
        """Return a block for a plain tensor's storage that has none."""
        block = self.blocks[ref(storage, self._drop)] = Block(False)
        return block

    def note_view(self, base: Any, result: Any) -> None:
        """On XLA and in tensor subclasses a view has a storage of its own."""
        if not isinstance(base, Tensor):
            return
        for view in tensors_in([result]):
            try:
                storage = view.untyped_storage()
            except RuntimeError:
                continue
            key = storage if _KEEPS_STORAGE_OBJECTS else self._keys.key(storage)
            if ref(key) not in self.blocks:
                block = self.block(base)
                if is_plain(view):
                    block = copy.copy(block)
                    block.measured = {}
                self.blocks.setdefault(ref(key, self._drop), block)

    def note_reads(self, call: RecordedCall) -> None:
        if call.operator.kind in _MOVING_KINDS:
            call.moves_garbage = any(self.block(tensor).uninitialised for tensor in call.inputs)

    def note_writes(self, call: RecordedCall, index: int | None) -> list[Block]:
        """Return the blocks of the outputs."""
        blocks = []
        for tensor in call.outputs:
            block = self.block(tensor)
            blocks.append(block)
            block.measured.clear()
            block.producer = index
            if self.ordinary:
                self.mark_unknown(tensor)
            if call.operator.kind == "collective":
                block.volatile = True
            garbage = call.moves_garbage or (call.operator.allocates and tensor.numel() > 0)
            if garbage or (block.uninitialised and fills_storage(tensor)):
                block.uninitialised = garbage
        if type(call.result) is tuple:
            self.note_work_space(call)
        return blocks

    def note_work_space(self, call: Call) -> None:
        for tensor in call.work_space:
            self.block(tensor).work_space = True

    def forget_all(self) -> None:
        self.blocks.clear()
        self.ordinary.clear()

    def begin_step(self, update: range) -> None:
        """Forget the summaries, which bounds the harm of a write that went unseen, such as that of a Triton kernel.

        What the operations numbered `update` wrote is kept: it was measured a moment ago.
        """
        if len(self.ordinary) > _MAX_ADDRESSES:
            self.ordinary.clear()  # Nothing takes out the address of a storage that has gone.
        for block in list(self.blocks.values()):
            if block.producer is None or block.producer not in update:
                block.measured.clear()


def fills_storage(tensor: Tensor) -> bool:
    """Whether the tensor holds each element of its storage once, in whatever order."""
    return not is_plain(tensor) or _fills_plain_storage(tensor)


def _fills_plain_storage(tensor: Tensor) -> bool:
    if tensor.nbytes != tensor.untyped_storage().nbytes():
        return False
    return tensor.is_contiguous() or has_no_gaps(tensor.shape, tensor.stride())


@lru_cache(maxsize=1 << 10)
def has_no_gaps(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether such a tensor holds each element of a stretch of memory once, in whatever order."""
    expected = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def layout_key(tensor: Tensor) -> Hashable:
    """The same for two tensors of one storage that hold the same elements in the same order."""
    if not is_plain(tensor):
        return id(tensor)
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def summary_key(tensor: Tensor) -> Hashable:
    """As `layout_key`, but in any order."""
    if is_plain(tensor) and _fills_plain_storage(tensor) and not (tensor.dtype.is_complex or tensor.is_neg()):
        return tensor.dtype, 0, tensor.numel()
    return layout_key(tensor)
