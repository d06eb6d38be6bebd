"""Calls the user's own training step before the judges, for --accel-replay."""

import contextlib
import importlib.util
import os
import random
import sys
import time
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path

import torch

from pytest_accelsmoke.checks.spec import UsersStep
from pytest_accelsmoke.checks.target import Target
from pytest_accelsmoke.checks.workload.passes import THOROUGH
from pytest_accelsmoke.operations.judge import Judge
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import one_line

# After this time the step runs on without the judges, so that they never make it look hung.
JUDGING_SECONDS = 120.0
# Not `__main__`, so that a script's own entry point stays idle.
_MODULE_NAME = "accelsmoke_replayed"


def replay(device: Target, step: UsersStep) -> None:
    """Leave the step's trace in `device.seen`. Whatever the step raises is the user's, and becomes a finding."""
    began: float | None = None

    def before_each() -> bool:
        nonlocal began
        began = began or time.monotonic()
        if time.monotonic() - began > JUDGING_SECONDS:
            judge.lacking["the rest of the step"] = f"judging it took over {JUDGING_SECONDS:g} s"
            return False
        device.backend.dispatch(device.torch)
        return True

    judge = Judge(device.torch, device.traits.kernels, device.scrutiny, THOROUGH.repeats, before_each, stands_in=False)
    judge.part = step.function
    try:
        device.step(f"importing {step.path.name}")
        _seed()
        function = _load(step)
        device.step(step.function)
        _seed()
        with judge:
            function(device.torch)
        device.synchronize()
        trace = judge.trace()
    except (Exception, SystemExit) as error:
        _fail(device, step, _described(error, step.path))
        device.seen.traceback = traceback.format_exc()
        return
    if trace.entries:
        device.seen.trace = trace
    else:
        _fail(device, step, f"it ran no operation on {device.id}, expected it to use the device that it is given")


def _seed() -> None:
    random.seed(0)
    with contextlib.suppress(ImportError):  # torch runs without it.
        importlib.import_module("numpy.random").seed(0)
    torch.manual_seed(0)


def _load(step: UsersStep) -> Callable[[torch.device], object]:
    """Import the file as `python FILE` would run it from the user's folder, though under another name."""
    if step.folder is not None:
        os.chdir(step.folder)
    sys.argv = [str(step.path)]
    sys.path.insert(0, str(step.path.parent))
    sys.dont_write_bytecode = True
    loader = SourceFileLoader(_MODULE_NAME, str(step.path))
    spec = importlib.machinery.ModuleSpec(_MODULE_NAME, loader, origin=str(step.path))
    spec.has_location = True
    module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    function: Callable[[torch.device], object] | None = getattr(module, step.function, None)
    if not callable(function):
        raise AttributeError(f"{step.path.name} has no function {step.function}")
    return function


def _described(error: BaseException, path: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{type(error).__name__}: {one_line(str(error), 300)}" + (f" (line {lines[-1]})" if lines else "")


def _fail(device: Target, step: UsersStep, seen: str) -> None:
    message = f"the replayed step failed: {step.path.name}:{step.function}, {seen}"
    fix = "Mend the step, or what it needs, and run again. -v shows the traceback."
    device.seen.outcome, device.seen.is_binding = "failed", True
    device.seen.findings.append(Finding("replay-failed", "fail", "environment", message, fix, "configure", device.id))
