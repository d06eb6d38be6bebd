"""The dispatch mode that hands each operation to a session, with its phase and site."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import cuda
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from pytest_accelsmoke.operations.calls import Call, Operator
from pytest_accelsmoke.operations.dispatch import OperationMode, has_no_values
from pytest_accelsmoke.precision.findings import Site
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.determinism import is_refusal, run_despite_refusal
from pytest_accelsmoke.precision.record.scanning import are_known, scan
from pytest_accelsmoke.precision.record.session import Session
from pytest_accelsmoke.precision.record.shortcuts import LONG_WAY, Form, Shortcut, running_statistics, shortcut_for
from pytest_accelsmoke.precision.record.sites import Locator, ModulePaths
from pytest_accelsmoke.precision.record.summarising import run_and_summarise

# By the operator's id, since its own hash is slow. torch keeps each operator for good.
_SHORTCUTS: dict[int, Shortcut | None] = {}
_VIEW, _FRESH, _IN_PLACE = Form.VIEW, Form.FRESH, Form.IN_PLACE
_BATCH_NORM, _ALLOCATION = Form.BATCH_NORM, Form.ALLOCATION
_PLAIN = (torch.Tensor,)
_OPTIMIZERS = f"{Path(torch.optim.__file__).parent}/"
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
        session, kwargs = self.find_session(), kwargs or {}
        try:
            shortcut = _SHORTCUTS[id(func)]
        except KeyError:
            shortcut = _SHORTCUTS[id(func)] = shortcut_for(func)
        if cuda.is_initialized() and cuda.is_current_stream_capturing():
            return self._run_unwatched("CUDA graphs", func, types, args, kwargs)
        if shortcut is None:
            if isinstance(func, torch._ops.HigherOrderOperator):
                return self._run_unwatched(func.name(), func, types, args, kwargs)
        elif session is not None and session.fast_step == session.steps.number and (not types or types == _PLAIN):
            node, form = _current_node(), shortcut.form
            if form is _VIEW or form is _ALLOCATION:
                self._locator.keep_up(node)
                result = shortcut.kernel(*args, **kwargs)
                if form is _ALLOCATION and result.numel():
                    self._look_at(shortcut, args, kwargs, result)
                return result
            try:
                if session.overflow:
                    result = self._scan_only(session, shortcut, node, args, kwargs)
                else:
                    result = self._summarise_only(session, shortcut, node, args, kwargs)
                if result is not LONG_WAY:
                    return result
            except RuntimeError as error:
                # The long way meets the same refusal, and reports it.
                if not (self._seeded and is_refusal(error)):
                    raise
        return self.dispatch(func, types, args, kwargs)

    def _scan_only(self, session: Session, shortcut: Shortcut, node: Any, args: Any, kwargs: Any) -> Any:
        """Take the fast path, and leave it for the long way as soon as there is anything to look at."""
        self._locator.keep_up(node)
        form, ordinary, is_gradient = shortcut.form, session.storages.ordinary, node is not None
        if form is _FRESH:
            result = shortcut.kernel(*args, **kwargs)
            is_notable = shortcut.is_notable is not None and shortcut.is_notable(args)
            is_usual = not is_notable and scan(result if type(result) is tuple else (result,), ordinary, is_gradient)
        elif form is _IN_PLACE:
            if not are_known(written := args[:1], ordinary):
                return LONG_WAY
            result = shortcut.kernel(*args, **kwargs)
            # A gradient that shrinks may underflow.
            is_safe = not is_gradient and shortcut.only_shrinks is not None and shortcut.only_shrinks(args)
            is_usual = is_safe or scan(written, ordinary, is_gradient)
        elif form is _BATCH_NORM:
            if not are_known(written := running_statistics(args), ordinary):
                return LONG_WAY
            result = shortcut.kernel(*args, **kwargs)
            is_usual = scan((result[0], *written), ordinary, is_gradient)
        else:
            call = Call(shortcut.operator, args, kwargs)
            if not are_known(call.written, ordinary):
                return LONG_WAY
            call.finish(result := shortcut.kernel(*args, **kwargs))
            is_usual = scan(call.outputs, ordinary, is_gradient)
        if is_usual:
            session.coverage.recorded += 1
        else:
            self._look_at(shortcut, args, kwargs, result)
        return result

    def _summarise_only(self, session: Session, shortcut: Shortcut, node: Any, args: Any, kwargs: Any) -> Any:
        caller = sys._getframe(1).f_back  # None in a device's autograd thread.
        if session.updater is not None and session.updater[0] is caller:
            return run_and_summarise(session, shortcut, "optimizer", session.updater[1], args, kwargs)
        site = self._locator.locate(caller, node)
        phase = _phase(session, site, node)
        if phase == "optimizer" and caller is not None and caller.f_code.co_filename.startswith(_OPTIMIZERS):
            session.updater = caller, site
        return run_and_summarise(session, shortcut, phase, site, args, kwargs)

    def _look_at(self, shortcut: Shortcut, args: Any, kwargs: Any, result: Any) -> None:
        """Take the long way with a call that has run."""
        if not has_no_values():
            self.on_operation(shortcut.operator, args, kwargs, lambda: result)

    def _run_unwatched(self, what: str, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if session := self.find_session():
            session.note_unwatched(what)
        return self._run_unrecorded(lambda: self.dispatch(func, types, args, kwargs))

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
        call = RecordedCall(operator, args, kwargs, node._sequence_nr() if node else None)
        return session.run(call, _phase(session, site, node), site, execute)

    def _run_unrecorded(self, execute: Callable[[], Any]) -> Any:
        return run_despite_refusal(execute, lambda: None) if self._seeded else execute()


def _phase(session: Session, site: Site, node: Any) -> str:
    if node is not None:
        return "backward"
    # An optimizer's closure runs the model, with gradients on.
    is_update = session.steps.optimizer is not None and not site.module and not torch.is_grad_enabled()
    return "optimizer" if is_update else "forward"


def current_sessions() -> list[Session]:
    """Return the sessions that record this thread."""
    modes = (mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, RecordingMode))
    return [session for mode in modes if (session := mode.find_session())]
