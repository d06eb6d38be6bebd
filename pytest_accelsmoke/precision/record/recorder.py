"""The recorder as a context manager."""

import os
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.precision.findings import OperationFinding
from pytest_accelsmoke.precision.folders import prepare_dump_folder
from pytest_accelsmoke.precision.options import DEFAULT_MAX_SIZE, Numbers, Options, Words, chosen, size, spans, words
from pytest_accelsmoke.precision.record import ranks
from pytest_accelsmoke.precision.record.dispatch import HOOKS, RecordingMode, current_sessions, eager_execution
from pytest_accelsmoke.precision.record.seeding import deterministic_kernels, seed_generators
from pytest_accelsmoke.precision.record.session import Session


class Recorder:
    """Records the operations of the thread that starts it, and their backward pass.

        with Recorder("dump", overflow=True) as recorder:
            train()
        assert not recorder.failures

    The arguments are the options of `accelsmoke precision run`. `first` and `last` are its `--from` and `--to`, and
    `overflow` may be the number of overflows to name. Unlike the command, it lets the code run on after an overflow.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        tensors: bool = False,
        max_size: int | str = DEFAULT_MAX_SIZE,
        stacks: bool = False,
        overflow: bool | int = False,
        reference: str | None = None,
        ops: Words = (),
        modules: Words = (),
        kinds: Words = (),
        phases: Words = (),
        skip: Words = (),
        first: str | None = None,
        last: str | None = None,
        ranks: Numbers = (),
        steps: Numbers = (),
        step_by: str = "auto",
        seed: int | None = None,
    ) -> None:
        self.out = None if out is None else Path(out).absolute()
        self._options = Options(
            out=None if self.out is None else str(self.out),
            tensors=tensors,
            max_size=size(max_size),
            stacks=stacks,
            overflow=int(overflow),
            reference=reference,
            ops=words(ops),
            modules=words(modules),
            kinds=words(kinds),
            phases=words(phases),
            skip=words(skip),
            first=first,
            last=last,
            ranks=spans(ranks),
            steps=spans(steps),
            step_by=step_by,
            seed=seed,
        )
        self._session: Session | None = None
        self._running: ExitStack | None = None
        # A forked child, such as a worker of the data loader, inherits the dispatch mode.
        self._process = os.getpid()

    @property
    def findings(self) -> list[OperationFinding]:
        """The most important first."""
        return self._session.findings if self._session else []

    @property
    def failures(self) -> list[OperationFinding]:
        return [finding for finding in self.findings if finding.severity == "fail"]

    @property
    def operations(self) -> int:
        """How many have been recorded."""
        return self._session.recorded if self._session else 0

    def start(self) -> "Recorder":
        """After a `stop`, it goes on with the same dump and step."""
        if self._running is not None:
            return self
        session = self._session = self._session or self._new_session()
        self._process = os.getpid()
        with ExitStack() as running:
            running.callback(session.pause)
            if self._options.seed is not None:
                running.enter_context(deterministic_kernels())
            running.enter_context(eager_execution())
            HOOKS.acquire()
            running.callback(HOOKS.release)
            running.enter_context(
                RecordingMode(HOOKS.modules, lambda: session if os.getpid() == self._process else None)
            )
            self._running = running.pop_all()
        return self

    def stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.close()

    def step(self) -> None:
        """Ends a step by hand."""
        self._session = self._session or self._new_session()
        self._session.steps.by_hand()

    def require_operations(self) -> None:
        """Raises InputError if this rank and a step so far were chosen, and yet nothing was recorded."""
        session, options = self._session, self._options
        if self.operations or (session and not chosen(session.rank or 0, options.ranks)):
            return
        if session and options.steps and session.steps.number <= min(low for low, _ in options.steps):
            return
        raise InputError("no operation was recorded: none ran, or the scope matches none")

    def __enter__(self) -> "Recorder":
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, _error: object, _traceback: TracebackType | None) -> None:
        self.stop()
        if kind is None:
            self.require_operations()

    def _new_session(self) -> Session:
        answers = (find() for find in (ranks.xla_thread_rank, ranks.group_rank, ranks.launcher_rank))
        rank = next((answer for answer in answers if answer is not None), None)
        if self.out is not None:
            prepare_dump_folder(self.out, rank)
        if self._options.seed is not None:
            seed_generators(self._options.seed)
        return Session(self._options, rank or 0, rank_is_final=ranks.xla_thread_rank() is not None)


def step() -> None:
    """Ends a step by hand in whatever records this thread. Without a recorder it does nothing."""
    for session in current_sessions():
        session.steps.by_hand()
