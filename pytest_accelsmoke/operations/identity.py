"""What must be equal for two calls to owe the same bits, and which of their results hold those bits."""

import zlib
from typing import Any

import torch
from torch import Tensor

from pytest_accelsmoke.operations.calls import Call
from pytest_accelsmoke.operations.names import PRODUCT_KINDS
from pytest_accelsmoke.operations.rounding import rounding_of
from pytest_accelsmoke.operations.tensors import dtype_name, tensors_in
from pytest_accelsmoke.operations.xla import is_xla

# Libraries choose a kernel by how its operands are aligned. Every allocator aligns at least this far.
_ALIGNMENT = 64
# These fill all that they save for the backward pass. Attention on a GPU leaves the padding of its sums unwritten.
_FILLS_WORK_SPACE = ("max_pool2d",)
_FILLS_WORK_SPACE_ON_HOST = (*_FILLS_WORK_SPACE, "attention", "batch_norm", "nll_loss")


def layout_digest(call: Call) -> int:
    """Return a digest of the operator and its arguments, the values of its tensors aside."""
    described = [call.operator.name, *map(_described, call.arguments.values())]
    if call.operator.kind in PRODUCT_KINDS:
        described += [rounding_of(call), torch.get_num_threads()]
    elif call.operator.kind != "elementwise":
        described.append(torch.get_num_threads())  # The host splits a sum among its threads.
    text = repr(described).encode()
    return zlib.crc32(text) << 28 ^ zlib.adler32(text)


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        address = 0 if not value.is_cpu and is_xla(value) else value.data_ptr() % _ALIGNMENT
        return dtype_name(value), hash((*value.shape, *value.stride(), value.storage_offset(), address))
    if isinstance(value, (list, tuple)) and value and not isinstance(value[0], int):
        return [_described(item) for item in value]
    return None if isinstance(value, (torch.device, torch.Generator)) else value


def deciding_results(call: Call, result: Any) -> list[Any]:
    """Return the tensors of one result of a call whose every bit is defined, or the number that it is."""
    if type(result) is Tensor and not call.written:
        return [result]
    if call.operator.family == "item":
        return [result]
    outputs, family = call.outputs_of(result, call.written), call.operator.family
    on_host = bool(outputs) and outputs[0].is_cpu
    if family in (_FILLS_WORK_SPACE_ON_HOST if on_host else _FILLS_WORK_SPACE) and _is_training(call):
        # After its sums, attention returns tensors that only a GPU fills.
        return [*tensors_in([result])[: 2 if family == "attention" else None], *call.written]
    # Which of several equal values comes first is promised only by the host.
    return outputs[:1] if family in ("topk", "sort") and not on_host else outputs


def _is_training(call: Call) -> bool:
    return call.operator.family != "batch_norm" or bool(call.written)
