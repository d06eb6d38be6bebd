"""Python imports this at the start of each process of a job under `accelsmoke run`.

It lets the wrapper ask a rank for its flight recorder and its stack, and adds nothing to a training step. The job's
Python may be another than the wrapper's, so this imports only the standard library. No failure here reaches the job.
`wrapper/ranks.py` is the other end, and describes the files.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import importlib.util
import os
import signal
import sys
import time
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

FOLDER_VARIABLE = "ACCELSMOKE_RUN_FOLDER"
STACK_SIGNAL = signal.SIGRTMIN + 7
# A failing rank waits this long for the wrapper to ask the others, since its launcher ends them once it has gone.
_LINGER_SECONDS = 5
_C10D = "torch.distributed.distributed_c10d"
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class _Process:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._rank: int | None = None
        self._stack = self._shared_stack = os.open(f"{folder}/stacks", _APPEND, 0o600)
        self._handles_termination = self._handles_crashes = False
        faulthandler.register(STACK_SIGNAL, self._stack)
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._forget_rank)

    def become_rank(self, rank: int, world_size: int) -> None:
        import threading

        if self._rank is not None:
            return
        self._rank = rank
        # Left by this rank's process before a launcher restarted it.
        for name in (f"rank_{rank}.error", f"trace_{rank}"):
            with contextlib.suppress(FileNotFoundError):
                os.remove(f"{self._folder}/{name}")  # noqa: PTH107
        self._stack = os.open(f"{self._folder}/rank_{rank}.stack", _APPEND | os.O_TRUNC, 0o600)
        faulthandler.register(STACK_SIGNAL, self._stack)
        # Only where the signal would end the process anyway.
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.register(signal.SIGTERM, self._stack, chain=True)
            self._handles_termination = True
        if not faulthandler.is_enabled():
            faulthandler.enable(self._stack)
            self._handles_crashes = True
        path = f"{self._folder}/{rank}-{world_size}-{os.getpid()}.requests"
        os.mkfifo(path, 0o600)
        threading.Thread(target=self._serve, args=(os.open(path, os.O_RDWR),), name="accelsmoke", daemon=True).start()

    def _forget_rank(self) -> None:
        if self._rank is None:
            return
        self._rank, self._stack = None, self._shared_stack
        with contextlib.suppress(Exception):
            faulthandler.register(STACK_SIGNAL, self._stack)
            if self._handles_termination and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                faulthandler.unregister(signal.SIGTERM)
            if self._handles_crashes:
                faulthandler.disable()

    def _serve(self, requests: int) -> None:
        # The job's signals must keep interrupting its own threads.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(OSError):
            while request := os.read(requests, 1):
                with contextlib.suppress(Exception):
                    if request == b"p":
                        self._write(f"rank_{self._rank}.progress", _recorder(with_entries=False))
                    else:
                        faulthandler.dump_traceback(self._stack)
                        self._write(f"trace_{self._rank}", _recorder(with_entries=True))

    def _write(self, name: str, data: bytes) -> None:
        from pathlib import Path

        part = Path(self._folder, f".{name}.{time.monotonic_ns()}")
        part.write_bytes(data)
        part.replace(Path(self._folder, name))

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None)
        with contextlib.suppress(Exception):
            if self._rank is not None:
                self._write(f"trace_{self._rank}", _recorder(with_entries=True))
        with contextlib.suppress(Exception):
            rank = os.environ.get("RANK") if self._rank is None else self._rank
            if isinstance(error, Exception) and rank is not None and not hasattr(sys, "ps1"):
                self._report(error, int(rank))

    def _report(self, error: Exception, rank: int) -> None:
        import traceback
        from datetime import datetime
        from pathlib import Path

        lines = traceback.format_exception(type(error), error, error.__traceback__)
        self._write(f"rank_{rank}.error", f"{datetime.now()} INFO exit\n{''.join(lines)}".encode(errors="replace"))
        if self._rank is None:
            return
        marker = Path(self._folder, f"{os.getpid()}.failing")
        marker.touch()
        os.write(os.open(f"{self._folder}/wake", os.O_WRONLY | os.O_NONBLOCK), b"!")
        deadline = time.monotonic() + _LINGER_SECONDS
        while marker.exists() and time.monotonic() < deadline:
            time.sleep(0.02)


def _recorder(with_entries: bool) -> bytes:
    """The flight recorder's dump, without stacks, which can take seconds. Empty if this torch has no recorder."""
    import pickle

    c10d = sys.modules["torch"]._C._distributed_c10d
    for name in ("_dump_nccl_trace", "_dump_fr_trace"):
        with contextlib.suppress(AttributeError, TypeError):
            dump = getattr(c10d, name)
            if pickle.loads(dump(False, False, False)).get("pg_status"):
                return bytes(dump(with_entries, False, False))
    return bytes(c10d._dump_fr_trace(with_entries, False, False)) if hasattr(c10d, "_dump_fr_trace") else b""


class _DistributedWatcher:
    """Waits for torch.distributed to be imported, to learn when this process becomes a rank."""

    def __init__(self, process: _Process) -> None:
        self._process = process

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _C10D:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        with contextlib.suppress(Exception):
            _name_variables_for_old_torch()
            self._watch(spec and spec.loader)
        return spec

    def _watch(self, loader: Any) -> None:
        run_module = loader.exec_module

        def run_and_patch(module: Any) -> None:
            run_module(module)
            if module.__name__ == _C10D and hasattr(module, "_update_default_pg"):
                module._update_default_pg = self._noting(module._update_default_pg)

        loader.exec_module = run_and_patch

    def _noting(self, set_default_group: Any) -> Any:
        def set_and_note(group: Any) -> None:
            set_default_group(group)
            with contextlib.suppress(Exception):
                self._process.become_rank(group.rank(), group.size())

        return set_and_note


def _name_variables_for_old_torch() -> None:
    """Before 2.8 the recorder's variables have other names, of which later versions warn."""
    major, minor = sys.modules["torch"].__version__.split(".")[:2]
    if (int(major), int(minor)) < (2, 8):
        os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", os.environ["TORCH_FR_BUFFER_SIZE"])
        os.environ.setdefault("TORCH_NCCL_DEBUG_INFO_TEMP_FILE", os.environ["TORCH_FR_DUMP_TEMP_FILE"])
        os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "1")


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != __file__.rpartition("/")[0]]
    with contextlib.suppress(Exception):
        sys.meta_path.insert(0, _DistributedWatcher(_Process(os.environ[FOLDER_VARIABLE])))
    # The site's own module of this name still runs.
    if (_own := PathFinder.find_spec(__name__)) and _own.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(_own)
        _own.loader.exec_module(sys.modules[__name__])
