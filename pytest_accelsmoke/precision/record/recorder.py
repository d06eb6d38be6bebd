"""The recorder as a context manager."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.precision.compiled.check import ACTIVE, CompiledCheck
from pytest_accelsmoke.precision.coverage import gaps, require_evidence
from pytest_accelsmoke.precision.findings import OperationFinding
from pytest_accelsmoke.precision.folders import prepare_dump_folder
from pytest_accelsmoke.precision.options import DEFAULT_MAX_SIZE, Numbers, Options, Words, chosen, size, spans, words
from pytest_accelsmoke.precision.record import ranks
from pytest_accelsmoke.precision.record.determinism import deterministic_kernels, seed_generators
from pytest_accelsmoke.precision.record.dispatch import RecordingMode, current_sessions
from pytest_accelsmoke.precision.record.eager import eager_execution
from pytest_accelsmoke.precision.record.hooks import HOOKS, note_compiled_call
from pytest_accelsmoke.precision.record.session import Session

# A forked child, such as a worker of the data loader, inherits the dispatch mode, and must record nothing.
_RECORDING: set[Session] = set()
os.register_at_fork(after_in_child=_RECORDING.clear)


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
        compiled: bool = False,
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
            compiled=compiled,
        )
        self._session: Session | CompiledCheck | None = None
        self._running: ExitStack | None = None

    @property
    def findings(self) -> list[OperationFinding]:
        """The most important first."""
        if self._session is None:
            return []
        found = [*self._session.findings, *gaps([self._session.coverage], self._options)]
        return sorted(found, key=lambda finding: finding.order)

    @property
    def failures(self) -> list[OperationFinding]:
        return [finding for finding in self.findings if finding.severity == "fail"]

    @property
    def operations(self) -> int:
        """How many have been recorded."""
        return self._session.coverage.recorded if self._session else 0

    def start(self) -> "Recorder":
        """After a `stop`, it goes on with the same dump and step."""
        if self._running is not None:
            return self
        session = self._session = self._session or self._new_session()
        with ExitStack() as running:
            running.enter_context(
                session.in_force() if isinstance(session, CompiledCheck) else self._recording(session)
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
        """Raise InputError if this rank and a step so far were chosen, and yet too little was looked at to pass."""
        session, options = self._session, self._options
        if session is None:
            raise InputError("no operation was recorded: the recorder was never started")
        if not chosen(session.coverage.rank, options.ranks):
            return
        is_early = options.steps and session.steps.number <= min(low for low, _ in options.steps)
        if not is_early:
            require_evidence([session.coverage], options, session.findings)

    def __enter__(self) -> "Recorder":
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, _error: object, _traceback: TracebackType | None) -> None:
        self.stop()
        if kind is None:
            self.require_operations()

    @contextmanager
    def _recording(self, session: Session) -> Iterator[None]:
        _RECORDING.add(session)
        seeded = self._options.seed is not None
        with ExitStack() as running:
            if seeded:
                running.enter_context(deterministic_kernels())
            running.callback(session.pause)
            running.callback(_RECORDING.discard, session)
            switch_compiler_off = running.enter_context(eager_execution(note_compiled_call))
            switch_compiler_off()
            HOOKS.acquire()
            running.callback(HOOKS.release)
            with RecordingMode(HOOKS.modules, lambda: session if session in _RECORDING else None, seeded=seeded):
                yield

    def _new_session(self) -> Session | CompiledCheck:
        answers = (find() for find in (ranks.xla_thread_rank, ranks.group_rank, ranks.launcher_rank))
        rank = next((answer for answer in answers if answer is not None), None)
        if self.out is not None:
            prepare_dump_folder(self.out, rank)
        if self._options.seed is not None:
            seed_generators(self._options.seed)
        if self._options.compiled:
            return CompiledCheck(self._options)
        return Session(self._options, rank or 0, rank_is_final=ranks.xla_thread_rank() is not None)


def step() -> None:
    """Ends a step by hand in whatever records this thread. Without a recorder it does nothing."""
    for steps in [session.steps for session in current_sessions()] + [check.steps for check in ACTIVE]:
        steps.by_hand()
