"""An operation that a back end does not have is no fault. The host does it instead, so that the step can go on."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from pytest_accelsmoke.operations.calls import Call

# torch's own words, those of gloo, of CUDA's libraries and of CANN, and XLA's status.
_LACKS = re.compile(
    r"not[ _](currently |yet )?(implemented|supported)|(does|do) ?n[o']t support"
    r"|no support|unsupported|only support|unimplemented|invalid scalar type",
    re.IGNORECASE,
)


def is_lack(error: BaseException) -> bool:
    """Whether the error says that the back end has no kernel for an operation, or for its dtype."""
    return isinstance(error, NotImplementedError) or (
        isinstance(error, RuntimeError) and bool(_LACKS.search(str(error)))
    )


def run_on_host(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> Any:
    """Return the call's result on `device`, and write what the call writes, with the host's kernel."""
    copies: dict[int, Tensor] = {}

    def to_host(value: Any) -> Any:
        if isinstance(value, Tensor):
            return copies.setdefault(id(value), value.cpu())
        return torch.device("cpu") if isinstance(value, torch.device) else value

    result = call.operator.function(*tree_map(to_host, args), **tree_map(to_host, kwargs))
    written = {id(copies[id(tensor)]): tensor.copy_(copies[id(tensor)]) for tensor in call.written}

    def to_device(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return written[id(value)] if id(value) in written else value.to(device)

    return tree_map(to_device, result)
