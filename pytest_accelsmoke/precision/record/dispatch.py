"""The dispatch mode that hands each operation to a session, with its phase and site."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from pytest_accelsmoke.operations.calls import Call, Operator
from pytest_accelsmoke.operations.dispatch import OperationMode, has_no_values
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.determinism import run_despite_refusal
from pytest_accelsmoke.precision.record.fast_path import Form, Shortcut, is_known, scan, scan_call, shortcut_for
from pytest_accelsmoke.precision.record.session import Session
from pytest_accelsmoke.precision.record.sites import Locator, ModulePaths

# By the operator's id, since its own hash is slow. torch keeps each operator for good.
_SHORTCUTS: dict[int, Shortcut | None] = {}
_VIEW, _FRESH, _IN_PLACE = Form.VIEW, Form.FRESH, Form.IN_PLACE
_PLAIN = (torch.Tensor,)
_current_node = torch._C._current_autograd_node


class RecordingMode(OperationMode):
    """Serves the thread that enters it. `find_session` gives None where nothing is to be recorded."""

    def __init__(self, modules: ModulePaths, find_session: Callable[[], Session | None], *, seeded: bool) -> None:
        super().__init__()
        self.find_session = find_session
        self._locator = Locator(modules)
        self._seeded = seeded

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch.compile is off, so torch's wrapper would only cost time.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        session = self.find_session()
        if type(func) is not torch._ops.OpOverload and isinstance(func, torch._ops.HigherOrderOperator):
            unwatched = func.name()
        elif torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            unwatched = "CUDA graphs"
        elif session is None or session.fast_step != session.steps.number or (types and types != _PLAIN):
            return self.dispatch(func, types, args, kwargs)
        else:
            return self._scan_only(session, func, args, kwargs or {})
        if session is not None:
            session.note_unwatched(unwatched)
        return self._run_unrecorded(lambda: self.dispatch(func, types, args, kwargs))

    def _scan_only(self, session: Session, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Take the fast path, and leave it for the long way as soon as there is anything to look at."""
        try:
            shortcut = _SHORTCUTS[id(func)]
        except KeyError:
            shortcut = _SHORTCUTS[id(func)] = shortcut_for(func)
        if shortcut is None:
            return self.dispatch(func, (), args, kwargs)
        operator, kernel, form, is_notable = shortcut
        node = _current_node()
        self._locator.keep_up(node)
        if form is _VIEW:
            return kernel(*args, **kwargs)
        ordinary = session.storages.ordinary
        if form is _FRESH or (form is _IN_PLACE and is_known(args[0], ordinary)):
            result = kernel(*args, **kwargs)
            is_usual = not (is_notable and is_notable(args, result))
            is_usual = is_usual and scan(result if form is _FRESH else args[0], ordinary, node is not None)
        else:
            call = Call(operator, args, kwargs)
            if not all(is_known(tensor, ordinary) for tensor in call.written):
                return self.dispatch(func, (), args, kwargs)
            call.finish(result := kernel(*args, **kwargs))
            is_usual = scan_call(call, ordinary, node is not None)
        if is_usual:
            session.coverage.recorded += not operator.allocates
        elif not has_no_values():
            self.on_operation(operator, args, kwargs, lambda: result)
        return result

    def on_operation(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], execute: Callable[[], Any]
    ) -> Any:
        session = self.find_session()
        if session is None:
            return self._run_unrecorded(execute)
        node = _current_node()
        if operator.is_view:
            self._locator.keep_up(node)
            result = execute()
            if operator.family == "set":
                session.storages.mark_unknown(result)
            session.storages.note_view(args[0], result)
            return result
        site = self._locator.locate(sys._getframe(), node)
        # An optimizer's closure runs the model, with gradients on.
        updating = session.steps.optimizer is not None and not torch.is_grad_enabled() and not site.module
        phase = "backward" if node else "optimizer" if updating else "forward"
        call = RecordedCall(operator, args, kwargs, node._sequence_nr() if node else None)
        return session.run(call, phase, site, execute)

    def _run_unrecorded(self, execute: Callable[[], Any]) -> Any:
        return run_despite_refusal(execute, lambda: None) if self._seeded else execute()


def current_sessions() -> list[Session]:
    """Return the sessions that record this thread."""
    modes = (mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, RecordingMode))
    return [session for mode in modes if (session := mode.find_session())]
