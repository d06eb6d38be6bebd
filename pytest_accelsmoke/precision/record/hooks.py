"""torch's process-wide hooks, which tell the sessions of modules, steps and batches."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.nn.modules.module import (
    register_module_forward_hook,
    register_module_forward_pre_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from pytest_accelsmoke.precision.record.dispatch import current_sessions
from pytest_accelsmoke.precision.record.patching import replaced
from pytest_accelsmoke.precision.record.sites import ModulePaths


class Hooks:
    """In place while anything records."""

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
            register_module_parameter_registration_hook(_parameter_registered),
            register_optimizer_step_pre_hook(_optimizer_started),
            register_optimizer_step_post_hook(_optimizer_finished),
        ):
            self._undo.callback(handle.remove)
        self._undo.enter_context(replaced(_BaseDataLoaderIter, "__next__", _counted(_BaseDataLoaderIter.__next__)))


def _counted(fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(fetch)
    def fetch_and_count(iterator: Any) -> Any:
        try:
            batch = fetch(iterator)
        except StopIteration:
            for session in current_sessions():
                session.steps.loader_ended()
            raise
        for session in current_sessions():
            session.steps.batch_loaded(sys._getframe(1))
        return batch

    return fetch_and_count


def _parameter_registered(_module: Any, _name: str, _parameter: Any) -> None:
    for session in current_sessions():
        session.coverage.model_built = True


def _optimizer_started(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    for session in current_sessions():
        session.before_update(optimizer)


def _optimizer_finished(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    for session in current_sessions():
        session.after_update(optimizer)


def note_compiled_call() -> None:
    for session in current_sessions():
        session.note_compile_off()


HOOKS = Hooks()
