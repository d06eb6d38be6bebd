"""Describes tensors of any layout and device, and reads their values without changing them."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# A context in which operations go past every dispatch mode, since one of them may be the thing that is wrong.
past_other_modes = torch._C._DisableTorchDispatch


def is_dense(value: object) -> bool:
    """Whether it is an ordinary strided tensor with values, on any device."""
    return (
        isinstance(value, Tensor)
        and type(value) in _PLAIN_TYPES
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_meta)
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are simply the bytes of its storage."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
        and (tensor.is_cpu or tensor.device.type not in ("xla", "meta"))
    )


def on_host(tensor: Tensor) -> Tensor | None:
    """A plain tensor with the same values, which may share their memory. None if there are none to read."""
    if tensor.is_cpu and is_plain(tensor):
        return tensor
    if tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
        return None
    try:
        if tensor._is_zerotensor():  # Autograd's stand-in for a gradient of zeros has no memory.
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
        elif tensor.is_quantized:
            tensor = tensor.dequantize()
        elif tensor.is_nested:
            tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
        elif tensor.is_sparse:
            tensor = tensor.coalesce().values()
        elif tensor.layout is not torch.strided:
            tensor = tensor.to_dense() if "mkldnn" in str(tensor.layout) else tensor.values()
        tensor = tensor.cpu()
        if type(tensor) in _PLAIN_TYPES:
            return tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    except (NotImplementedError, TypeError):
        return None


def is_inexact(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], int):
            found += tensors_in(value)
    return found


def dtype_name(tensor: Tensor) -> str:
    return _name_of(tensor.dtype)


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)
