"""Records a whole process for `accelsmoke precision run`: all its threads, and the children that it forks."""

import atexit
import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from pytest_accelsmoke.precision.options import Options
from pytest_accelsmoke.precision.progress import Progress, request_stop, write_progress
from pytest_accelsmoke.precision.record import ranks
from pytest_accelsmoke.precision.record.determinism import deterministic_kernels, seed_generators
from pytest_accelsmoke.precision.record.dispatch import RecordingMode
from pytest_accelsmoke.precision.record.eager import eager_execution
from pytest_accelsmoke.precision.record.hooks import HOOKS, note_compiled_call
from pytest_accelsmoke.precision.record.session import Session
from pytest_accelsmoke.precision.record.sites import frames

# Threads and processes that only carry data. They run at their own pace, so no two dumps would agree on them.
_CARRIERS = (
    "torch.utils.data._utils.worker",
    "torch.utils.data._utils.pin_memory",
    "torch_xla.distributed.parallel_loader",
)


class ProcessRecorder:
    def __init__(self, options: Options, mailbox: Path) -> None:
        self._options = options
        self._mailbox = mailbox
        self._lasting = ExitStack()
        self._reset()

    def start(self) -> None:
        if self._options.seed is not None:
            self._lasting.enter_context(deterministic_kernels())
            seed_generators(self._options.seed)
        self._switch_compiler_off = self._lasting.enter_context(eager_execution(note_compiled_call))
        HOOKS.acquire()
        self._new_mode().__enter__()
        self._follow_threads()
        os.register_at_fork(after_in_child=self._reset)
        call_at_exit(self._finish)

    def _reset(self) -> None:
        # By XLA ordinal for a thread that is a rank; under None for the rest of the process.
        self._sessions: dict[int | None, Session] = {}
        self._by_thread: dict[object, Session | None] = {}
        self._lock = threading.RLock()
        self._name = os.urandom(8).hex()

    def _new_mode(self, key: object = None) -> RecordingMode:
        def find_session() -> Session | None:
            if key not in self._by_thread:
                if _is_importing_main():
                    return None
                self._by_thread[key] = self._session_for_thread()
            return self._by_thread[key]

        return RecordingMode(HOOKS.modules, find_session, seeded=self._options.seed is not None)

    def _session_for_thread(self) -> Session | None:
        modules = {frame.f_globals.get("__name__") for frame in frames(sys._getframe())}
        if modules.intersection(_CARRIERS):
            return None
        ordinal = ranks.xla_thread_rank()
        with self._lock:
            self._switch_compiler_off()
            if ordinal not in self._sessions:
                rank = ranks.launcher_rank() if ordinal is None else ordinal
                session = Session(self._options, rank, rank_is_final=ordinal is not None, on_news=self._report)
                self._sessions[ordinal] = session
            return self._sessions[ordinal]

    def _follow_threads(self) -> None:
        """A dispatch mode holds only in the thread that entered it."""
        thread_type: Any = threading.Thread
        bootstrap = thread_type._bootstrap_inner

        @functools.wraps(bootstrap)
        def bootstrap_recorded(thread: threading.Thread) -> None:
            try:
                with self._new_mode(thread):
                    bootstrap(thread)
            finally:
                self._by_thread.pop(thread, None)

        thread_type._bootstrap_inner = bootstrap_recorded

    def _report(self, session: Session) -> None:
        self._write_progress(session)
        is_over = session.error or (session.overflow and session.overflow.is_done)
        if is_over and request_stop(self._mailbox, self._name_of(session)):
            raise SystemExit(1)

    def _finish(self) -> None:
        for session in self._sessions.values():
            session.pause(failed=hasattr(sys, "last_value"))  # Python sets it for an exception that nothing caught.
            self._write_progress(session)

    def _write_progress(self, session: Session) -> None:
        progress = Progress(session.coverage, session.steps.number, session.findings, session.error)
        write_progress(self._mailbox, self._name_of(session), progress)

    def _name_of(self, session: Session) -> str:
        return f"{self._name}-{id(session)}"


def call_at_exit(finish: Callable[[], object]) -> None:
    """Also in a child of multiprocessing, which leaves by `os._exit` and so runs no exit handler."""
    atexit.register(finish)
    process_type: Any = BaseProcess
    bootstrap = process_type._bootstrap

    @functools.wraps(bootstrap)
    def bootstrap_and_finish(*args: Any, **kwargs: Any) -> Any:
        try:
            return bootstrap(*args, **kwargs)
        finally:
            finish()

    process_type._bootstrap = bootstrap_and_finish


def _is_importing_main() -> bool:
    """A spawned child first runs the script's top level again, before it learns its rank."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)
