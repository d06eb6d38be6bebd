"""Makes two runs draw the same numbers and take the same kernels.

torch is asked for deterministic kernels strictly: with `warn_only=True`, the backward pass of fused attention keeps its
atomics and cuDNN's attention stays in use. An operation that torch then refuses is run again with only a warning.
"""

import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from pytest_accelsmoke.precision.record.patching import replaced

_REFUSALS = ("does not have a deterministic implementation", "Deterministic behavior was enabled")
_RELAXING = threading.RLock()


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    # Read when cuBLAS starts, so it is not taken back.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    with ExitStack() as undo:
        undo.callback(torch.use_deterministic_algorithms, enabled, warn_only=warn_only)
        torch.use_deterministic_algorithms(True)
        undo.enter_context(replaced(torch.backends.cudnn, "benchmark", False))
        if settings := getattr(torch.utils, "deterministic", None):
            # It would fill each `empty` tensor with NaN.
            undo.enter_context(replaced(settings, "fill_uninitialized_memory", False))
        yield


def is_refusal(error: RuntimeError) -> bool:
    return any(words in str(error) for words in _REFUSALS)


def run_despite_refusal(execute: Callable[[], Any], on_refusal: Callable[[], None]) -> Any:
    """Run an operation, even one with no deterministic kernel. torch refuses before it writes anything."""
    try:
        return execute()
    except RuntimeError as error:
        if not is_refusal(error):
            raise
    on_refusal()
    with _RELAXING:
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            return execute()
        finally:
            torch.use_deterministic_algorithms(True)


def setting_taken_back() -> str | None:
    """Return the setting with which the script has undone `deterministic_kernels`, if any."""
    with _RELAXING:
        if not torch.are_deterministic_algorithms_enabled():
            return "torch.use_deterministic_algorithms(False)"
        if torch.is_deterministic_algorithms_warn_only_enabled():
            return "torch.use_deterministic_algorithms(True, warn_only=True)"
    return "torch.backends.cudnn.benchmark = True" if torch.backends.cudnn.benchmark else None
