"""The fast path of `--out`, for the usual operation: its tensors are plain, on the host, and only summarised.

It writes the very line that the session would, without the session's questions about scope, steps and watches.
"""

from collections.abc import Iterable
from itertools import compress
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from pytest_accelsmoke.operations.calls import Call
from pytest_accelsmoke.operations.dispatch import has_no_values
from pytest_accelsmoke.operations.rounding import product_rounding
from pytest_accelsmoke.precision.dump import encode_extras, encode_line, encode_names
from pytest_accelsmoke.precision.findings import Site
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.operands import describe_usual
from pytest_accelsmoke.precision.record.session import Session
from pytest_accelsmoke.precision.record.shortcuts import LONG_WAY, Arguments, Form, Shortcut, running_statistics
from pytest_accelsmoke.precision.record.storages import Storages
from pytest_accelsmoke.precision.record.writer import extras_of

_NUMBERS = {int, float}
# `isinstance` is slow for tensors, so it is left for the types that are in neither of these.
_TENSORS = {Tensor, Parameter}
_SETTINGS = {list, bool, type(None)}


def run_and_summarise(
    session: Session, shortcut: Shortcut, phase: str, site: Site, args: Arguments, kwargs: dict[str, Any]
) -> Any:
    """Return the call's result, or LONG_WAY if it was not run."""
    operator, storages = shortcut.operator, session.storages
    call, tensors, scalars = None, [], ""
    if shortcut.is_simple:
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind in _NUMBERS:
                scalars = f"{scalars}, {value!r}" if scalars else repr(value)
            elif kind in _TENSORS or (kind not in _SETTINGS and isinstance(value, Tensor)):
                tensors.append(value)
    elif operator.is_foreach:
        return LONG_WAY
    else:
        call = Call(operator, args, kwargs)
        tensors = call.inputs
    inputs = describe_usual(tensors, storages)
    if inputs is None:
        return LONG_WAY

    result = shortcut.kernel(*args, **kwargs)

    index = session.coverage.recorded
    session.coverage.recorded = index + 1
    if call is None:
        written = _several_outputs(shortcut, args, result, storages) if type(result) is tuple else (result,)
        rounding = product_rounding(operator, tensors, "cpu") if shortcut.is_product else None
        extras = encode_extras(scalars, False, rounding, None) if scalars or rounding else ""
    else:
        call.finish(result)
        storages.note_work_space(call)
        written, extras = call.outputs, extras_of(call, None)
    outputs = None if written is None else describe_usual(written, storages, index)
    if outputs is not None:
        names = encode_names(phase, operator.name, operator.kind, site, "cpu")
        session.write(encode_line(index, session.step, names, inputs, outputs, extras))
    elif has_no_values():
        session.coverage.recorded -= 1
    else:
        finished = RecordedCall(operator, args, kwargs, None)
        finished.finish(result)
        session.record(finished, index, phase, site, inputs)
    return result


def _several_outputs(shortcut: Shortcut, args: Arguments, result: Any, storages: Storages) -> Iterable[Tensor] | None:
    """Return the outputs of a simple call that gave a tuple. None if it gave a gradient that was not asked for."""
    if shortcut.form is Form.BATCH_NORM:
        for saved in result[1:]:
            storages.block(saved).work_space = True
        return (result[0], *running_statistics(args))
    return compress(result, args[-1]) if [part is not None for part in result] == args[-1] else None
