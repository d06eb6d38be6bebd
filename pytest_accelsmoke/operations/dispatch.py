"""The dispatch mode that hands each operation with real values to a subclass."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_accelsmoke.operations import xla
from pytest_accelsmoke.operations.calls import Operator, describe


class OperationMode(TorchDispatchMode):
    """Calls `on_operation` for the operations of the thread that enters it, and for their backward pass."""

    # Let `torch.cond` and flex attention through rather than refuse them.
    supports_higher_order_operators = True

    def on_operation(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], execute: Callable[[], Any]
    ) -> Any:
        """Must call `execute` once and return its result. Views and allocations come here too."""
        raise NotImplementedError

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(kind.__module__.startswith("torch.distributed.") for kind in types):
            return NotImplemented  # DTensor comes back with the operations on its local shards.
        run = xla.create_wrapped if kwargs and xla.creates_tensor(args, kwargs) else _call
        operator = describe(func)
        if operator is None or has_no_values():
            return run(func, args, kwargs)
        return self.on_operation(operator, args, kwargs, lambda: run(func, args, kwargs))

    # torch wraps this name to keep torch.compile out. A subclass with its own entry point calls the bare `dispatch`.
    __torch_dispatch__ = dispatch


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def has_no_values() -> bool:
    """While a CUDA graph is captured, and while DTensor works out shapes on fake tensors."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return True
    active_mode = getattr(torch._C, "_get_dispatch_mode", None)  # From torch 2.2.
    return active_mode is not None and active_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
