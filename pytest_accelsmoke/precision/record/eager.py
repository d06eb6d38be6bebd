"""Switches torch.compile off while recording, and notices when the script would have used it.

Compiled code hides its operations, and `fullgraph=True` refuses to run under a dispatch mode.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from pytest_accelsmoke.precision.record.patching import replaced


@contextmanager
def eager_execution(on_compiled_call: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Yield a function that switches the compiler off, as the first use of `torch.compile` also does.

    Importing the compiler takes seconds, which a process that only launches others need not spend.
    """
    undo = ExitStack()
    original: Callable[..., Any] = torch.compile
    has_stances = hasattr(torch.compiler, "set_stance")  # From torch 2.6.

    def choose_callback(callback: object) -> None:
        if callback:
            on_compiled_call()

    @functools.cache
    def switch_off() -> None:
        from torch._dynamo import config, eval_frame

        if has_stances:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(replaced(eval_frame, "_callback_from_stance", choose_callback))
        else:
            undo.enter_context(replaced(config, "disable", True))
            # In torch 2.1 it would take the hooks off the optimizers, and no step would end.
            undo.enter_context(replaced(eval_frame.TorchPatcher, "patch", lambda: None))

    @functools.wraps(original)
    def compile_nothing(*args: Any, **kwargs: Any) -> Any:
        switch_off()
        if not has_stances and not kwargs.get("disable"):
            on_compiled_call()
        return original(*args, **kwargs)

    with undo, replaced(torch, "compile", compile_nothing):
        yield switch_off
