"""The dispatch mode that sees each operation, and the hooks that tell it of modules and steps."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.data.dataloader import _BaseDataLoaderIter

from pytest_accelsmoke.operations.calls import Operator
from pytest_accelsmoke.operations.dispatch import OperationMode
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.session import Session
from pytest_accelsmoke.precision.record.sites import Locator, ModulePaths


class RecordingMode(OperationMode):
    """Serves the thread that enters it. `find_session` gives None where nothing is to be recorded."""

    def __init__(self, modules: ModulePaths, find_session: Callable[[], Session | None]) -> None:
        super().__init__()
        self.find_session = find_session
        self._locator = Locator(modules)

    def on_operation(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], execute: Callable[[], Any]
    ) -> Any:
        session = self.find_session()
        if session is None:
            return execute()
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


def eager_execution() -> AbstractContextManager[Any]:
    """Compiled code hides its operations, and `fullgraph=True` refuses to run under a dispatch mode."""
    set_stance = getattr(torch.compiler, "set_stance", None)  # From torch 2.6.
    return set_stance("force_eager") if set_stance else nullcontext()


def current_sessions() -> list[Session]:
    """Those that record this thread."""
    modes = (mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, RecordingMode))
    return [session for mode in modes if (session := mode.find_session())]


class Hooks:
    """torch's process-wide hooks, in place while anything records."""

    def __init__(self) -> None:
        self.modules = ModulePaths()
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._install()

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()

    def _install(self) -> None:
        self.modules = ModulePaths()
        for handle in (
            register_module_forward_pre_hook(self.modules.enter),
            register_module_forward_hook(self.modules.leave, always_call=True),
            register_optimizer_step_pre_hook(_optimizer_started),
            register_optimizer_step_post_hook(_optimizer_finished),
        ):
            self._undo.callback(handle.remove)
        # The data loader has no hook.
        fetch = _BaseDataLoaderIter.__next__

        @functools.wraps(fetch)
        def fetch_and_count(iterator: _BaseDataLoaderIter) -> Any:
            batch = fetch(iterator)
            for session in current_sessions():
                session.steps.batch_loaded()
            return batch

        _BaseDataLoaderIter.__next__ = fetch_and_count  # type: ignore[method-assign,assignment]
        self._undo.callback(setattr, _BaseDataLoaderIter, "__next__", fetch)


def _optimizer_started(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    for session in current_sessions():
        session.steps.optimizer_started(optimizer)


def _optimizer_finished(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    for session in current_sessions():
        session.steps.optimizer_finished(optimizer)


HOOKS = Hooks()
