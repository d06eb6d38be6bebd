"""The first thing a run does: have torch imported, while everything else is still starting."""

import time

from pytest_accelsmoke.backends.base import Backend, Unusable
from pytest_accelsmoke.backends.registry import backend_for
from pytest_accelsmoke.engine.loader import Loader
from pytest_accelsmoke.engine.variables import worker_variables
from pytest_accelsmoke.process.tree import ProcessTree
from pytest_accelsmoke.results import Finding


class Startup:
    """Never raises: whatever goes wrong here must still end in a verdict."""

    def __init__(self, kind: str, loads_torch: bool = True) -> None:
        self.began = time.monotonic()
        self.kind, self.loads_torch = kind, loads_torch
        self.tree: ProcessTree | None = None
        self.backend: Backend | None = None
        self.loader: Loader | None = None
        # Why there is no loader: the back end cannot be used here, or we could not start.
        self.refusal: Finding | None = None
        try:
            self.tree = ProcessTree()
            self.backend = backend_for(kind)
            self.kind = self.backend.kind
            self.backend.preflight()
            if loads_torch:
                self.loader = Loader(self.tree, self.backend, worker_variables(self.backend, self.tree.scratch))
        except Exception as error:
            from pytest_accelsmoke.engine.observation import from_backend, own_trouble

            self.refusal = from_backend(error.finding) if isinstance(error, Unusable) else own_trouble(error)

    def close(self, patience: float = 5.0) -> list[int]:
        """End every process. Returns the PIDs that could not be killed."""
        return self.tree.close(patience) if self.tree else []
