"""One call of an operator: which tensors it reads and writes, as its schema tells."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from pytest_accelsmoke.operations import xla
from pytest_accelsmoke.operations.names import bare_name, family_of, kind_of
from pytest_accelsmoke.operations.tensors import tensors_in

_VIEWS_IN_EFFECT = re.compile(
    r"unsafe_(view|split\w*|chunk)|(view|t|transpose|permute|expand|(un)?squeeze|slice|select|split\w*|unbind|detach"
    r"|alias|as_strided|diagonal|unfold)_copy"
)
_ALLOCATORS = re.compile(r"(new_)?empty\w*|resize(_as)?")
# These take only a shape from their first argument. The second lot do so in their in-place form.
_BLIND_TO_FIRST = re.compile(r"new_\w+|\w+_like|copy|fill|zero|uniform|normal_functional")
_OVERWRITE_FIRST = re.compile(r"normal|bernoulli|random|exponential|cauchy|geometric|log_normal")
# Their further outputs are work space, which differs between back ends and may hold infinities or garbage.
_ONE_REAL_OUTPUT = re.compile(
    r"attention|max_pool[23]d|nll_loss(2d_forward)?|(cudnn_)?ctc_loss|log_sigmoid_forward|embedding_bag\w*|rrelu_with_noise"
)
_RUNNING_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True, slots=True)
class Operator:
    function: Any
    name: str
    family: str
    kind: str
    arguments: tuple[str, ...]
    keywords: frozenset[str]
    # The names of its tensor arguments that it reads, and that it writes.
    read: tuple[str, ...]
    written: tuple[str, ...]
    # It writes over an argument without reading it.
    overwrites: bool
    # It gives another name to the same values.
    is_view: bool
    # Its result is uninitialised memory.
    allocates: bool
    seeded: bool
    has_work_space: bool
    is_foreach: bool

    @property
    def is_builtin(self) -> bool:
        return self.name.startswith("aten.")


@cache
def describe(function: Any) -> Operator | None:
    """None for what computes no tensor: profiler marks, size queries, and control flow such as `torch.cond`."""
    if not isinstance(function, torch._ops.OpOverload) or function.namespace in ("profiler", "prim"):
        return None
    if "_propagate_xla_data" in str(function):
        return None
    schema, tags, name = function._schema, function.tags, str(function)
    family, bare = family_of(name), bare_name(name)
    kind = kind_of(name, pointwise=torch.Tag.pointwise in tags or "._foreach_" in name)
    arguments = tuple(argument.name for argument in schema.arguments)
    tensors = [argument.name for argument in schema.arguments if "Tensor" in str(argument.type)]
    written = {argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write}
    keywords = frozenset(argument.name for argument in schema.arguments if argument.kwarg_only)
    unread = written & keywords
    if _BLIND_TO_FIRST.fullmatch(bare) or (written and _OVERWRITE_FIRST.fullmatch(bare)):
        unread.update(arguments[:1])
    if kind == "collective":
        # Their schemas do not say what they write.
        written = set(arguments)
        unread = {argument for argument in arguments if argument.startswith("out")}
    allocates = bool(_ALLOCATORS.fullmatch(bare))
    aliases = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    # `to` may return its input, and `lift_fresh` is all that is seen of `torch.tensor`.
    renames = (aliases and bare not in ("to", "lift_fresh")) or torch.Tag.inplace_view in tags or bare == "set"
    if bare == "lift_fresh":
        family, kind, unread = "tensor", "creation", set(arguments)
    return Operator(
        function,
        name,
        family,
        kind,
        arguments,
        keywords,
        read=tuple(name for name in tensors if name not in unread),
        written=tuple(name for name in tensors if name in written),
        overwrites=bool(written & unread),
        is_view=not allocates and (renames or (not written and bool(_VIEWS_IN_EFFECT.fullmatch(bare)))),
        allocates=allocates,
        seeded=torch.Tag.nondeterministic_seeded in tags,
        has_work_space=bool(_ONE_REAL_OUTPUT.fullmatch(family)),
        is_foreach="._foreach_" in name,
    )


class Call:
    """The arguments of one call, sorted into the tensors that it reads and writes. `finish` adds its outputs."""

    __slots__ = ("arguments", "inputs", "operator", "outputs", "result", "written")

    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self.arguments = dict(zip(operator.arguments, args, strict=False), **kwargs)
        read, written = operator.read, operator.written
        if operator.family.startswith("batch_norm") and self._is_training():
            if xla.is_xla(self.arguments.get("input")):
                # Its running variance lacks Bessel's correction, so it never agrees with another device's.
                read = tuple(name for name in read if name not in _RUNNING_STATISTICS)
            elif operator.family == "batch_norm":
                written = _RUNNING_STATISTICS  # The older schemas do not declare it.
        self.inputs = tensors_in(map(self.arguments.get, read))
        self.written = tensors_in(map(self.arguments.get, written)) if written else []
        self.outputs: list[Tensor] = []
        self.result: Any = None

    def _is_training(self) -> bool:
        return bool(self.arguments.get("training", self.arguments.get("train", "no_" not in self.operator.name)))

    def finish(self, result: Any) -> None:
        self.result = result
        self.outputs = self.outputs_of(result, self.written)
        if self.outputs and not self.outputs[0].is_cpu:
            self.outputs = list(map(xla.unwrapped, self.outputs))

    def outputs_of(self, result: Any, written: list[Tensor]) -> list[Tensor]:
        """What the call returned, then what it changed in place."""
        if type(result) is Tensor and (not written or (len(written) == 1 and written[0] is result)):
            return [result]
        wanted = self.arguments.get("output_mask") or self.arguments.get("grad_input_mask")
        # A gradient that was not asked for may be missing, computed or uninitialised.
        returned = tensors_in(compress(result, wanted) if wanted and isinstance(result, tuple) else [result])
        if self.operator.has_work_space:
            return returned[:1]
        if self.operator.family == "batch_norm":
            returned = returned[:1]  # Each back end saves other statistics for the backward pass.
        elif self.operator.kind == "recurrent":
            returned = [tensor for tensor in returned if tensor.dtype is not torch.uint8]
        if not written:
            return returned
        seen = set(map(id, returned))
        return returned + [tensor for tensor in written if id(tensor) not in seen]

    @property
    def work_space(self) -> list[Tensor]:
        """What it returned for its own backward pass, and `outputs` leaves out."""
        if not isinstance(self.result, tuple):
            return []
        outputs = set(map(id, self.outputs))
        return [tensor for tensor in tensors_in(self.result) if id(tensor) not in outputs]

    @property
    def is_random(self) -> bool:
        """Attention and recurrent layers count as seeded even with their dropout off."""
        if not self.operator.seeded or self.arguments.get("train") is False:
            return False
        for name in ("dropout_p", "dropout"):
            if name in self.operator.arguments:
                return bool(self.arguments.get(name))
        return True

    def scalars(self, part: int = 0) -> list[float]:
        """Its numeric arguments. A `_foreach` operator may have one for each part."""
        values: Iterable[Any] = self.arguments.values()
        if self.operator.is_foreach:
            values = (value[part % len(value)] if isinstance(value, list) and value else value for value in values)
        return [value for value in values if isinstance(value, (int, float)) and not isinstance(value, bool)]

    @property
    def device(self) -> str:
        """The accelerator, if any of the tensors is on one."""
        for tensor in (*self.outputs, *self.inputs):
            if not tensor.is_cpu:
                return str(tensor.device)
        return "cpu"
