"""Python imports this at the start of each process under `accelsmoke precision run`, which puts it on PYTHONPATH.

It waits for the script's own `import torch`, so variables that the script sets before that still count.
"""

import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_HERE = Path(__file__).parent


class _TorchFinder:
    def __init__(self, settings: str) -> None:
        self._settings = settings

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_record(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._record()

            loader.exec_module = execute_and_record
        return spec

    def _record(self) -> None:
        if importlib.util.find_spec("pytest_accelsmoke") is None:
            sys.path.append(str(_HERE.parents[2]))
        from pytest_accelsmoke.precision.options import Options

        settings = json.loads(self._settings)
        options, mailbox = Options(**settings["options"]), Path(settings["mailbox"])
        if options.compiled:
            from pytest_accelsmoke.precision.compiled.process import check_process

            check_process(options, mailbox)
        else:
            from pytest_accelsmoke.precision.record.process import ProcessRecorder

            ProcessRecorder(options, mailbox).start()


def _run_the_shadowed_module() -> None:
    spec = PathFinder.find_spec("sitecustomize", sys.path)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
    if "ACCELSMOKE_PRECISION" in os.environ:
        sys.meta_path.insert(0, _TorchFinder(os.environ["ACCELSMOKE_PRECISION"]))
    _run_the_shadowed_module()
