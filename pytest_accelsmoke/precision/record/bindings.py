"""torch's own functions for the commonest operators. They take their arguments faster than the operators do."""

from collections.abc import Callable
from typing import Any

import torch

# Not `torch.add` or `Tensor.add_`, which libraries replace with wrappers.
_FUNCTIONS = torch._C._VariableFunctions
_METHODS = torch.Tensor.__base__

# Given an operator's arguments, the function of the same name must come to that very operator.
OPERATORS = (
    "aten._softmax.default",
    "aten.add.Tensor",
    "aten.add_.Tensor",
    "aten.addcdiv_.default",
    "aten.addcmul_.default",
    "aten.addmm.default",
    "aten.bmm.default",
    "aten.convolution.default",
    "aten.detach.default",
    "aten.div.Tensor",
    "aten.lerp_.Scalar",
    "aten.mm.default",
    "aten.mul.Tensor",
    "aten.mul_.Tensor",
    "aten.native_batch_norm.default",
    "aten.native_layer_norm.default",
    "aten.relu.default",
    "aten.relu_.default",
    "aten.sqrt.default",
    "aten.sub.Tensor",
    "aten.t.default",
    "aten.transpose.int",
)


def kernel_of(function: Any) -> Callable[..., Any]:
    """Return the fastest way to call an operator."""
    if str(function) not in OPERATORS:
        return function._op  # type: ignore[no-any-return]
    name = function.overloadpacket.__name__
    return getattr(_METHODS if name.endswith("_") else _FUNCTIONS, name)  # type: ignore[no-any-return]
