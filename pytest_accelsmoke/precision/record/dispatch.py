"""The dispatch mode that hands each operation to a session, with its phase and site."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from pytest_accelsmoke.operations.calls import Operator
from pytest_accelsmoke.operations.dispatch import OperationMode
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.determinism import run_despite_refusal
from pytest_accelsmoke.precision.record.session import Session
from pytest_accelsmoke.precision.record.sites import Locator, ModulePaths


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
        if not isinstance(func, torch._ops.OpOverload) and (session := self.find_session()):
            session.note_unwatched(getattr(func, "__name__", str(func)))
        elif torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            if session := self.find_session():
                session.note_unwatched("CUDA graphs")
        else:
            return self.dispatch(func, types, args, kwargs)
        return self._run_unrecorded(lambda: self.dispatch(func, types, args, kwargs))

    def on_operation(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], execute: Callable[[], Any]
    ) -> Any:
        session = self.find_session()
        if session is None:
            return self._run_unrecorded(execute)
        node = torch._C._current_autograd_node()
        if operator.is_view:
            if self._locator.made_node():
                self._locator.locate(sys._getframe(), node)
            result = execute()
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
