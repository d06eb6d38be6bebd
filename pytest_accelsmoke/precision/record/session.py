"""All that is recorded and watched for one rank."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.precision.findings import OperationFinding, Place, Site, remark
from pytest_accelsmoke.precision.options import Options, chosen
from pytest_accelsmoke.precision.record import ranks, scaling
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.extremes import Holds
from pytest_accelsmoke.precision.record.overflow import OverflowWatch
from pytest_accelsmoke.precision.record.reference import ReferenceCheck
from pytest_accelsmoke.precision.record.scope import Scope
from pytest_accelsmoke.precision.record.sites import full_stack
from pytest_accelsmoke.precision.record.steps import StepCounter
from pytest_accelsmoke.precision.record.storages import Storages
from pytest_accelsmoke.precision.record.writer import DumpWriter
from pytest_accelsmoke.text import size_text


class Session:
    """`rank` is the best guess so far, or None for a process that may turn out to be only a launcher.

    `on_news` is called at the first operation, at each new step and whenever the findings change.
    """

    def __init__(
        self,
        options: Options,
        rank: int | None,
        *,
        rank_is_final: bool = False,
        on_news: Callable[["Session"], None] = lambda session: None,
    ) -> None:
        self.options = options
        self.rank = rank
        self.steps = StepCounter(options.step_by)
        self.storages = Storages()
        # Operations in scope, and those outside it.
        self.recorded = self.passed_over = 0
        # Why the dump could not be written.
        self.error: str | None = None
        self._rank_is_final = rank_is_final
        self._on_news = on_news
        self._scope = Scope(options) if options.narrowed else None
        self._scaling = scaling.LossScaling()
        self._numbers = itertools.count()
        self._step = 0
        self._last_news: object = None
        self._group: object = None
        self._writer: DumpWriter | None = None
        self.overflow = self.reference = None
        if options.overflow:
            self.overflow = OverflowWatch(options.overflow, self.storages, self._scaling, narrowed=options.narrowed)
        if options.reference:
            self.reference = ReferenceCheck(self._scaling)

    @property
    def findings(self) -> list[OperationFinding]:
        found = [finding for watch in (self.overflow, self.reference) if watch for finding in watch.findings]
        if self._writer and self._writer.capped:
            message = f"size cap reached: after {size_text(self.options.max_size)} of tensors, only summaries were kept"
            found.append(remark("size-cap", "warn", message, "Raise --max-size, or narrow the scope."))
        return sorted(found, key=lambda finding: finding.order)

    def run(self, call: RecordedCall, phase: str, site: Site, execute: Callable[[], Any]) -> Any:
        if not self._rank_is_final:
            self._follow_rank()
        if self._step != self.steps.number:
            self._begin_step()
        self._scaling.notice(call)
        self.storages.note_reads(call)
        if self._selects(call, phase, site):
            self._observe(call, phase, site, execute)
        else:
            call.finish(execute())
            self.storages.note_writes(call, None)
            self.passed_over += not call.operator.allocates
        if call.operator.family == scaling.UPDATE:
            self.steps.scaler_updated()
        self._tell_news()
        return call.result

    def pause(self) -> None:
        """Ends the dump properly. A further operation continues it."""
        self.storages.forget_all()
        self._group = None
        if self._writer and not self.error:
            self._writer.pause()

    def _selects(self, call: RecordedCall, phase: str, site: Site) -> bool:
        if call.operator.allocates or not chosen(self.rank or 0, self.options.ranks):
            return False
        return self._scope is None or self._scope.selects(call.operator, phase, site, self._step)

    def _observe(self, call: RecordedCall, phase: str, site: Site, execute: Callable[[], Any]) -> None:
        inputs = []
        if self.options.out:
            try:
                inputs = self._dump(self.options.out).read_inputs(call)
            except OSError as error:
                self._give_up(error)
        replay = self.reference.prepare(call) if self.reference else None
        overwritten = self.overflow.before(call) if self.overflow else Holds.NOTHING

        call.finish(execute())

        number = next(self._numbers)
        call.place = Place(call.operator.name, phase, site, self._step, self.rank or 0, number, call.device)
        self.recorded += 1
        self.storages.note_writes(call, number)
        if self._writer:
            try:
                self._writer.record(call, inputs)
            except OSError as error:
                self._give_up(error)
        if self.reference and replay:
            self.reference.judge(call, replay)
        if self.overflow:
            self.overflow.after(call, overwritten)

    def _dump(self, root: str) -> DumpWriter:
        if self._writer is None:
            self._writer = DumpWriter(Path(root), self._folder_name(), self.options, self.storages)
        return self._writer

    def _give_up(self, error: OSError) -> NoReturn:
        """A full disk is no failure of the script, and must not be reported as one."""
        self.error = f"cannot write the dump in {self.options.out}: {error.strerror}"
        self._on_news(self)
        raise InputError(self.error) from None

    def _tell_news(self) -> None:
        news = (
            self.recorded > 0,
            self._step,
            self._scaling.losses,
            self._writer and self._writer.capped,
            self.overflow and self.overflow.revision,
            self.reference and self.reference.revision,
        )
        if news == self._last_news:
            return
        self._last_news = news
        if self.options.stacks:
            for finding in self.findings:
                if finding.op and finding.stack is None:
                    finding.stack = full_stack()
        self._on_news(self)

    def _begin_step(self) -> None:
        self._step = self.steps.number
        self.storages.forget_summaries()
        if self.overflow:
            self.overflow.end_step()

    def _follow_rank(self) -> None:
        rank = ranks.group_rank()
        if rank is None:
            return
        self._rank_is_final = True
        # Were DDP the last to let go of a gloo group, it would join gloo's threads while holding the GIL, which one
        # of them may still need to release the backward pass's Python state. Python's own handle gives the GIL up.
        self._group = ranks.world_group()
        if rank == self.rank:
            return
        self.rank = rank
        if self._writer and chosen(rank, self.options.ranks):
            self._writer.rename(self._folder_name())
        elif self._writer:
            self._writer.discard()
            self._writer, self.recorded = None, 0

    def _folder_name(self) -> str:
        return f"process{ranks.process_number()}" if self.rank is None else f"rank{self.rank}"
