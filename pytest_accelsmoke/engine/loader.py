"""Hands out workers in which torch and the back end are loaded."""

import copy
import os
from collections.abc import Mapping, Sequence

from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.process.threads import Task
from pytest_accelsmoke.process.tree import ProcessTree
from pytest_accelsmoke.process.worker import Worker
from pytest_accelsmoke.worker import loading


class Loader:
    """Where the back end allows it, one process does the imports, and the workers are forked from it."""

    def __init__(self, tree: ProcessTree, backend: Backend, variables: Mapping[str, str | None]) -> None:
        self.tree = tree
        self.backend = backend
        self.variables = dict(variables)
        self._forks = backend.effective_layout.forks_after_load
        self._parent = Task(self._load_parent) if self._forks else None
        self._preloading: Task[None] | None = None
        self._changes: dict[str, str | None] = {}

    def with_variables(self, variables: Mapping[str, str | None]) -> "Loader":
        """For workers with other variables. A sole owner's library reads them on import, so it is imported anew."""
        if self.backend.effective_layout.sole_owner:
            return Loader(self.tree, self.backend, variables)
        other = copy.copy(self)
        other._changes = {**{name: os.environ.get(name) for name in self.variables}, **variables}
        return other

    def worker(self, variables: Mapping[str, str | None] | None = None, keep: Sequence[int] = ()) -> Worker:
        """A worker with the back end loaded. Imports have no limit but the run's deadline."""
        variables = {**self._changes, **(variables or {})}
        if self._parent is not None and self._forks:
            worker = self.tree.fork(self._parent.result(), variables, keep)
            if not worker.call(self.backend.inherited_device_state):
                return worker
            # Something in the user's environment started the vendor's runtime during the imports.
            worker.kill()
            self._forks = False
        return self._load(self.tree.plain_worker({**self.variables, **variables}, keep))

    def worker_for_checks(self, variables: Mapping[str, str | None] | None = None, keep: Sequence[int] = ()) -> Worker:
        if self._preloading is not None:
            self._preloading.result()
        worker = self.worker(variables, keep)
        worker.call(loading.load_checks)
        return worker

    def preload_checks(self) -> None:
        """Begin the imports that discovery does not need, so that they overlap with it."""
        if self._parent is not None and self._forks:
            self._preloading = Task(self._parent.result().call, loading.load_checks)

    def _load_parent(self) -> Worker:
        return self._load(self.tree.plain_worker(self.variables))

    def _load(self, worker: Worker) -> Worker:
        worker.call(loading.load_backend, self.backend, self.tree.scratch)
        return worker
