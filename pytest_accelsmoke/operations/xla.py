"""What a dispatch mode must mind on XLA, whose tensors are wrappers that turn writes and views into plain functions."""

from typing import Any

import torch
from torch import Tensor

# XLA leaves the `total_weight` that these are given at 1 and works it out again, so the host cannot repeat them.
NOT_REPEATABLE = ("nll_loss_backward", "nll_loss2d_backward")


def is_xla(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == "xla"


def creates_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call makes an XLA tensor out of nothing, or out of host tensors."""
    device = kwargs.get("device")
    if not isinstance(device, torch.device) or device.type != "xla":
        return False
    return not any(map(is_xla, args))


def create_wrapped(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inside a mode XLA would leave the wrapper off, and a later write to a slice of the tensor would be lost."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False):
        return function(*args, **kwargs)


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor that later operations will be seen to read."""
    return torch._from_functional_tensor(tensor) if torch._is_functional_tensor(tensor) else tensor
