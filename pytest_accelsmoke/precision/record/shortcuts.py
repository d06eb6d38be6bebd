"""What the fast paths need to know of each operator, worked out once from its schema."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from pytest_accelsmoke.operations.calls import Operator, describe
from pytest_accelsmoke.operations.names import PRODUCT_KINDS
from pytest_accelsmoke.precision.record import scaling
from pytest_accelsmoke.precision.record.bindings import kernel_of
from pytest_accelsmoke.precision.record.sites import called_by_scaler

# The session must see these: they bring in memory, start a backward pass or end a step.
_NOTABLE = ("tensor", "set", "ones_like", scaling.UPDATE)

# Other views may have a storage of their own, which the session must note.
_TRUE_VIEWS = re.compile(
    r"(unsafe_)?(view|split|split_with_sizes)|detach|alias|t|transpose|permute|expand|(un)?squeeze|slice|select|unbind"
    r"|as_strided|reshape_alias|view_as_(real|complex)|unfold|diagonal|narrow"
)
# What a fast path returns for a call that it did not run.
LONG_WAY = object()

Arguments = tuple[Any, ...]


class Form(Enum):
    # Its result shares its input's storage.
    VIEW = auto()
    # It writes to no argument, or only to its first.
    FRESH = auto()
    IN_PLACE = auto()
    # It updates its running statistics, and gives its further results as work space.
    BATCH_NORM = auto()
    ALLOCATION = auto()
    OTHER = auto()


@dataclass(frozen=True, slots=True)
class Shortcut:
    operator: Operator
    kernel: Callable[..., Any]
    form: Form
    # It reads each tensor that it is given, and none is in a list. `Call` is not needed to sort them.
    is_simple: bool
    is_product: bool
    # Given the arguments, whether the overflow watch must see this call whatever its values.
    is_notable: Callable[[Arguments], bool] | None
    # Given the arguments of a call in place, whether it is certain that no element grows.
    only_shrinks: Callable[[Arguments], bool] | None


def shortcut_for(function: Any) -> Shortcut | None:
    """Return how to run and look at this operator, or None if it always takes the long way."""
    operator = describe(function)
    if (
        operator is None
        or not operator.is_builtin
        or operator.family in _NOTABLE
        or operator.name.startswith("aten.to.")
        or (operator.allocates and operator.written)
        or (operator.is_view and not _TRUE_VIEWS.fullmatch(operator.family))
    ):
        return None
    form = _form_of(operator)
    is_notable: Callable[[Arguments], bool] | None = None
    if operator.family == "item":
        is_notable = _may_read_loss
    elif operator.family == "mul" and not operator.written:
        is_notable = _may_scale_loss
    return Shortcut(
        operator,
        kernel_of(function),
        form,
        is_simple=form is Form.BATCH_NORM or (form in (Form.FRESH, Form.IN_PLACE) and _is_simple(operator)),
        is_product=operator.kind in PRODUCT_KINDS,
        is_notable=is_notable,
        only_shrinks=_SHRINKING.get(operator.name),
    )


def running_statistics(args: Arguments) -> Arguments:
    """Return the tensors that a call of Form.BATCH_NORM updates."""
    return args[3:5] if args[5] and args[3] is not None else ()


def _form_of(operator: Operator) -> Form:
    if operator.is_view:
        return Form.VIEW
    if operator.allocates:
        return Form.ALLOCATION
    if operator.name == "aten.native_batch_norm.default":
        return Form.BATCH_NORM
    if operator.family == "batch_norm" or operator.is_foreach or operator.has_work_space:
        return Form.OTHER
    if not operator.written:
        return Form.FRESH
    return Form.IN_PLACE if operator.written == operator.arguments[:1] else Form.OTHER


def _is_simple(operator: Operator) -> bool:
    """It returns one tensor, or the gradients that its last argument asks for."""
    schema = operator.function._schema
    types = [str(argument.type) for argument in schema.arguments if "Tensor" in str(argument.type)]
    if operator.seeded or operator.kind == "recurrent" or len(types) != len(operator.read) or "List" in "".join(types):
        return False
    returned = [str(result.type) for result in schema.returns]
    return returned == ["Tensor"] or (operator.arguments[-1:] == ("output_mask",) and not operator.keywords)


def _may_read_loss(args: Arguments) -> bool:
    return bool(args[0].requires_grad)


def _may_scale_loss(_args: Arguments) -> bool:
    return called_by_scaler(sys._getframe(2))


def _is_on_host(args: Arguments) -> bool:
    return bool(args[0].is_cpu)


def _is_decay(args: Arguments) -> bool:
    return type(args[1]) is float and -1 <= args[1] <= 1 and _is_on_host(args)


# Only the host's kernels are taken on trust.
_SHRINKING: dict[str, Callable[[Arguments], bool]] = {
    "aten.mul_.Tensor": _is_decay,
    "aten.relu_.default": _is_on_host,
}
