"""What is known of each block of memory, so that a tensor is measured once however often it is read.

Entries are keyed by storage, which views share, and go when the storage goes: no tensor is kept alive.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from pytest_accelsmoke.operations.tensors import is_plain, tensors_in
from pytest_accelsmoke.precision.dump import Summary
from pytest_accelsmoke.precision.record.calls import RecordedCall

# These pass elements on without looking at them, so they may handle memory that was never written.
_MOVING_KINDS = ("copy", "indexing")
_MAX_VIEWS_REMEMBERED = 64
_FIRST_SWEEP = 1024
_KEEPS_STORAGE_OBJECTS = torch.__version__ >= "2.2"


@dataclass(slots=True)
class Block:
    # The index of the recorded operation that wrote it last.
    producer: int | None = None
    uninitialised: bool = False
    # A kernel keeps it for its backward pass, in a form of its own.
    work_space: bool = False
    # It can change with no operation being seen: a collective is filling it, or numpy shares it.
    volatile: bool = False
    summaries: dict[Hashable, Summary | None] = field(default_factory=dict)
    files: dict[Hashable, str | None] = field(default_factory=dict)
    # For the overflow watch: where its NaNs and infinities come from.
    origin: Any = None

    def forget_values(self) -> None:
        self.summaries.clear()
        self.files.clear()


class _Reference(StorageWeakRef):
    """Unlike its base, it can be the key of a weak dictionary."""


class _StorageKeys:
    """A key that lives as long as the storage does. Older torch makes a new Python object for it at each call."""

    def __init__(self) -> None:
        self._references: dict[int, StorageWeakRef] = {}
        self._sweep_at = _FIRST_SWEEP

    def key(self, storage: Any) -> Any:
        if _KEEPS_STORAGE_OBJECTS:
            return storage
        if len(self._references) >= self._sweep_at:
            self._references = {address: one for address, one in self._references.items() if not one.expired()}
            self._sweep_at = _FIRST_SWEEP + 2 * len(self._references)
        if storage._cdata not in self._references:
            self._references[storage._cdata] = _Reference(storage)
        return self._references[storage._cdata]


class Storages:
    def __init__(self) -> None:
        self._keys = _StorageKeys()
        self._blocks: WeakKeyDictionary[Any, Block] = WeakKeyDictionary()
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

    def block(self, tensor: Tensor) -> Block:
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # Sparse and opaque tensors have none.
            return Block(volatile=True)
        key = self._keys.key(storage)
        block = self._blocks.get(key)
        if block is None:
            block = self._blocks[key] = Block(volatile=not is_plain(tensor))
        # A storage that numpy shares cannot be resized. Older torch does not tell, so there any may be shared.
        if not block.volatile and not (hasattr(storage, "resizable") and storage.resizable()):
            block.volatile = True
        if block.volatile or len(block.summaries) > _MAX_VIEWS_REMEMBERED:
            block.forget_values()
        return block

    def note_view(self, base: Any, result: Any) -> None:
        """On XLA and in tensor subclasses a view has a storage of its own."""
        if not isinstance(base, Tensor):
            return
        for view in tensors_in([result]):
            try:
                storage = self._keys.key(view.untyped_storage())
            except RuntimeError:
                continue
            if storage not in self._blocks:
                block = self.block(base)
                self._blocks[storage] = replace(block, summaries={}, files={}) if is_plain(view) else block

    def note_reads(self, call: RecordedCall) -> None:
        if call.operator.kind in _MOVING_KINDS:
            call.moves_garbage = any(self.block(tensor).uninitialised for tensor in call.inputs)

    def note_writes(self, call: RecordedCall, index: int | None) -> None:
        operator = call.operator
        garbage = operator.allocates or call.moves_garbage
        for tensor in call.outputs:
            block = self.block(tensor)
            block.forget_values()
            if self.ordinary and is_plain(tensor):
                self.ordinary.discard(tensor.untyped_storage().data_ptr())
            block.producer = index
            block.volatile |= operator.kind == "collective"
            if garbage or (block.uninitialised and fills_storage(tensor)):
                block.uninitialised = garbage
        for tensor in call.work_space:
            self.block(tensor).work_space = True

    def forget_all(self) -> None:
        self._blocks.clear()
        self.ordinary.clear()

    def forget_summaries(self) -> None:
        """Bounds the harm of a write that went unseen, such as that of a Triton kernel."""
        for reference in self._blocks.keyrefs():
            if (storage := reference()) is not None:
                self._blocks[storage].summaries.clear()
                self._blocks[storage].files.clear()


def fills_storage(tensor: Tensor) -> bool:
    """Whether the tensor holds each element of its storage once, in whatever order."""
    return not is_plain(tensor) or _fills_plain_storage(tensor)


def _fills_plain_storage(tensor: Tensor) -> bool:
    if tensor.nbytes != tensor.untyped_storage().nbytes():
        return False
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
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
    if is_plain(tensor) and _fills_plain_storage(tensor) and not tensor.dtype.is_complex:
        return tensor.dtype
    return layout_key(tensor)
