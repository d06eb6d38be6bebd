"""Describes the tensors of an operation for the dump, measuring each once however often it is read."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from math import prod
from weakref import ref

import torch
from torch import Tensor, float32
from torch.nn import Parameter

from pytest_accelsmoke.operations.tensors import shape_of
from pytest_accelsmoke.precision.dump import encode_end, encode_summary, encode_type
from pytest_accelsmoke.precision.record.statistics import quick_summary, summarise
from pytest_accelsmoke.precision.record.storages import Block, Storages, has_no_gaps, layout_key, summary_key

_MAX_VIEWS_REMEMBERED = 64


def describe_usual(tensors: Iterable[Tensor], storages: Storages, written_by: int | None = None) -> list[str] | None:
    """Describe plain, real tensors on the host whose elements have no gaps. None if any needs `describe_any`.

    They are inputs, or else the outputs of the operation `written_by`. This is the hottest code of a recording.
    """
    operands = []
    for tensor in tensors:
        if type(tensor) is not Tensor and type(tensor) is not Parameter:
            return None
        try:
            storage, shape = tensor.untyped_storage(), tensor.shape
        except RuntimeError:  # Sparse and nested tensors lack one or the other.
            return None
        block = storages.blocks.get(ref(storage))
        if block is None:
            block = storages.add(storage) if tensor.dtype is float32 and tensor.is_cpu else storages.block(tensor)
        if block.volatile or not storage.resizable() or tensor.is_neg():
            return None
        if not tensor.is_contiguous() and not has_no_gaps(shape, tensor.stride()):
            return None
        measured = block.measured
        dtype, offset, _ = view = tensor.dtype, tensor.storage_offset(), shape
        if written_by is not None:
            measured.clear()
            block.producer = written_by
        elif text := measured.get(view):
            operands.append(text)
            continue
        if block.uninitialised or not tensor.is_cpu or dtype.is_complex or len(measured) > _MAX_VIEWS_REMEMBERED:
            return None
        start, count = _type_and_count(shape, dtype)
        elements = dtype, offset, count
        summary = "" if block.work_space else measured.get(elements)
        if summary is None:
            summary = encode_summary(quick_summary(tensor, dtype, count) or summarise([tensor])[0])
            measured[elements] = summary
        producer = block.producer
        text = f"{start}{summary}}}" if producer is None else f'{start}{summary},"producer":{producer}}}'
        measured[view] = text
        operands.append(text if written_by is None else f"{start}{summary}}}")
    return operands


def describe_any(
    tensors: list[Tensor],
    blocks: list[Block],
    *,
    measure: bool,
    are_inputs: bool,
    store: Callable[[Tensor], str | None] | None,
) -> list[str]:
    """Describe tensors of any layout and device, with one wait. `store` saves the values and names their file."""
    summaries = _summaries(tensors, blocks) if measure else [""] * len(tensors)
    operands = []
    for tensor, block, summary in zip(tensors, blocks, summaries, strict=True):
        file = None
        if summary and store:
            key = "file", layout_key(tensor)
            file = block.measured[key] = block.measured.get(key) or store(tensor)
        end = encode_end(block.producer if are_inputs else None, file)
        operands.append(f"{_type_and_count(shape_of(tensor), tensor.dtype)[0]}{summary}{end}")
    return operands


def _summaries(tensors: list[Tensor], blocks: list[Block]) -> list[str]:
    keys = [summary_key(tensor) for tensor in tensors]
    texts = [block.measured.get(key) for block, key in zip(blocks, keys, strict=True)]
    missing = [at for at, text in enumerate(texts) if text is None and not blocks[at].work_space]
    for at, summary in zip(missing, summarise([tensors[at] for at in missing]), strict=True):
        if len(blocks[at].measured) > _MAX_VIEWS_REMEMBERED:
            blocks[at].measured.clear()
        texts[at] = blocks[at].measured[keys[at]] = encode_summary(summary)
    return [text or "" for text in texts]


@lru_cache(maxsize=1 << 12)
def _type_and_count(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[str, int]:
    return encode_type(shape, str(dtype).removeprefix("torch.")), prod(shape)
