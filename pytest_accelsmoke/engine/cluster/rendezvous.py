"""Where the nodes meet: torch's own TCPStore, held by a worker. Messages are JSON, never pickles."""

import itertools
import json
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from pytest_accelsmoke.engine.cluster.placement import Placement
from pytest_accelsmoke.engine.loader import Loader
from pytest_accelsmoke.process.threads import Task
from pytest_accelsmoke.process.worker import Worker

_POLL_SECONDS, _BEAT_SECONDS = 0.02, 0.5

# In the worker. A node with no launcher has only itself to talk to, and a store in memory.
_store: Any = None


class Store:
    def __init__(self, loader: Loader, placement: Placement, limit: float) -> None:
        self._placement, self._limit = placement, limit
        self.prefix = ""
        self._last_beats: dict[int, tuple[Any, float]] = {}
        self._connecting = Task(self._connect, loader)

    def post(self, key: str, message: Any) -> None:
        self._connecting.result().call(_post, key, json.dumps(message), limit=self._limit)

    def collect(self, topic: str, ranks: Iterable[int], patience: float | None = None) -> dict[int, Any]:
        """Each node's message on a topic. A node that has shown no sign of life for a whole limit is left out."""
        waiting = set(ranks)
        messages: dict[int, Any] = {}
        began = next_roll_call = time.monotonic()
        while waiting and (patience is None or time.monotonic() < began + patience):
            messages |= self._read(topic, waiting)
            waiting -= messages.keys()
            if waiting and time.monotonic() >= next_roll_call:
                waiting -= self._silent(waiting)
                next_roll_call = time.monotonic() + _BEAT_SECONDS
            time.sleep(_POLL_SECONDS if waiting else 0)
        return messages

    def _read(self, topic: str, ranks: set[int]) -> dict[int, Any]:
        texts = self._connecting.result().call(_read, topic, ranks, limit=self._limit)
        return {rank: json.loads(text) for rank, text in texts.items()}

    def _silent(self, ranks: set[int]) -> set[int]:
        beats, now = self._read("beat", ranks), time.monotonic()
        for rank in ranks:
            if self._last_beats.setdefault(rank, (None, self._connected_at))[0] != beats.get(rank):
                self._last_beats[rank] = beats.get(rank), now
        return {rank for rank in ranks if now - self._last_beats[rank][1] > self._limit}

    def _connect(self, loader: Loader) -> Worker:
        worker = loader.worker()
        self.prefix = worker.call(_open, self._placement, self._limit, limit=self._limit + 1)
        self._connected_at = time.monotonic()
        Task(self._beat, worker)
        return worker

    def _beat(self, worker: Worker) -> None:
        """Ends with the worker."""
        for count in itertools.count():
            worker.call(_post, f"beat/{self._placement.rank}", str(count), limit=self._limit)
            time.sleep(_BEAT_SECONDS)


def _open(placement: Placement, limit: float) -> str:
    global _store
    import torch.distributed as dist

    shared: Any
    if placement.address is None:
        shared = dist.HashStore()
    else:
        serves = placement.rank == 0 and not placement.store_exists
        timeout = timedelta(seconds=limit)
        shared = dist.TCPStore(*placement.address, is_master=serves, timeout=timeout, wait_for_workers=False)
    # torchrun's store outlives a run, so a second run under the same launcher takes new keys.
    prefix = f"accelsmoke/{shared.add(f'accelsmoke/visits/{placement.rank}', 1)}"
    _store = dist.PrefixStore(prefix, shared)
    return prefix


def _post(key: str, text: str) -> None:
    _store.set(key, text)
    # A counter, since before torch 2.2 nothing else tells whether a key exists without waiting for it.
    _store.add(f"{key}/posted", 1)


def _read(topic: str, ranks: set[int]) -> dict[int, bytes]:
    return {rank: _store.get(f"{topic}/{rank}") for rank in ranks if _store.add(f"{topic}/{rank}/posted", 0)}
