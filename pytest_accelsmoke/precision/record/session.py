"""All that is recorded and watched for one rank."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.operations.names import PRODUCT_KINDS
from pytest_accelsmoke.operations.tensors import is_inexact
from pytest_accelsmoke.precision.coverage import Coverage
from pytest_accelsmoke.precision.findings import OperationFinding, Place, Site, compile_off, finding_at, remark
from pytest_accelsmoke.precision.options import Options, chosen
from pytest_accelsmoke.precision.record import ranks, scaling
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.determinism import run_despite_refusal, setting_taken_back
from pytest_accelsmoke.precision.record.extremes import Holds
from pytest_accelsmoke.precision.record.overflow import OverflowWatch
from pytest_accelsmoke.precision.record.reference import ReferenceCheck
from pytest_accelsmoke.precision.record.scope import Scope
from pytest_accelsmoke.precision.record.sites import full_stack
from pytest_accelsmoke.precision.record.steps import StepCounter
from pytest_accelsmoke.precision.record.storages import KNOWS_SHARING, Storages
from pytest_accelsmoke.precision.record.writer import DumpWriter
from pytest_accelsmoke.text import size_text

# These make or move values and compute none, unless they cast.
_SET_UP_KINDS = ("creation", "random", "copy", "collective")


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
        self.coverage = Coverage(rank or 0)
        # Why the dump could not be written.
        self.error: str | None = None
        # The step of the latest operation.
        self.step = 0
        # The step in which operations may take the fast path, if any.
        self.fast_step: int | None = None
        # The call in which torch loops over the parameters to update them, and the site of all its operations.
        self.updater: tuple[FrameType, Site] | None = None
        self._may_go_fast = _has_fast_path(options)
        self._rank_is_final = rank_is_final
        self._on_news = on_news
        self._scope = Scope(options, self.coverage.matched) if options.narrowed else None
        self._scaling = scaling.LossScaling()
        # What the run could not do as asked, by a key that keeps each from being said twice.
        self._warnings: dict[object, OperationFinding] = {}
        # The operations of this step's update, if it is certain that they made all its writes.
        self._update = range(0)
        self._last_news: object = None
        self._group: object = None
        self._writer: DumpWriter | None = None
        self.overflow = self.reference = None
        if options.overflow:
            self.overflow = OverflowWatch(options.overflow, self.storages, self._scaling, narrowed=options.narrowed)
        if options.reference:
            self.reference = ReferenceCheck(self._scaling, self.coverage)

    @property
    def findings(self) -> list[OperationFinding]:
        found = [finding for watch in (self.overflow, self.reference) if watch for finding in watch.findings]
        found += self._warnings.values()
        if self._writer and self._writer.capped:
            message = f"size cap reached: after {size_text(self.options.max_size)} of tensors, only summaries were kept"
            found.append(remark("size-cap", "warn", message, "Raise --max-size, or narrow the scope."))
        return sorted(found, key=lambda finding: finding.order)

    def run(self, call: RecordedCall, phase: str, site: Site, execute: Callable[[], Any]) -> Any:
        if not self._rank_is_final:
            self._follow_rank()
        if self.step != self.steps.number:
            self._begin_step()
        if call.operator.family in scaling.WATCHED:
            self._scaling.notice(call)
        self.storages.note_reads(call)
        if self.steps.awaits_work or not self.coverage.model_ran_in_chosen_steps:
            self._note_work(call, phase, site)
        if self.options.seed is not None:
            # Also outside the scope, since what follows depends on it.
            on_refusal = functools.partial(self._note_refusal, call, phase, site)
            execute = functools.partial(run_despite_refusal, execute, on_refusal)
        if self._selects(call, phase, site):
            self._observe(call, phase, site, execute)
        else:
            call.finish(execute())
            self.storages.note_writes(call, None)
            self.coverage.passed_over += not call.operator.allocates
        if call.operator.family == scaling.UPDATE:
            self.steps.scaler_updated()
        if self._may_go_fast:
            self.fast_step = self.step if self._is_routine() else None
        self._tell_news()
        return call.result

    def record(self, call: RecordedCall, number: int, phase: str, site: Site, inputs: list[str]) -> None:
        """Give a finished call its place and write its line. `inputs` are as they were described before it ran."""
        call.place = Place(call.operator.name, phase, site, self.step, self.rank or 0, number, call.device)
        if not self.coverage.computed:
            self._note_values(call)
        blocks = self.storages.note_writes(call, number)
        if self._writer:
            try:
                self._writer.record(call, inputs, blocks)
            except OSError as error:
                self._give_up(error)

    def write(self, line: str) -> None:
        assert self._writer is not None
        try:
            self._writer.write(line)
        except OSError as error:
            self._give_up(error)

    def pause(self, *, failed: bool = False) -> None:
        """End the dump, saying whether an exception ended the script. A further operation continues it."""
        if self.fast_step is not None and not self._rank_is_final:
            self._follow_rank()  # The fast paths do not.
        self.storages.forget_all()
        self.fast_step = self.updater = None
        ranks.settle_group(self._group)
        self._group = None
        self._check_determinism()
        if self._writer and not self.error:
            self._writer.pause(failed=failed)

    def before_update(self, optimizer: Any) -> None:
        if self.steps.optimizer is None:
            self._update = range(self.coverage.recorded, self.coverage.recorded)
            if self.overflow:
                self.overflow.underflow.before_update(optimizer)
        self.steps.optimizer_started(optimizer)

    def after_update(self, optimizer: Any) -> None:
        # Other optimizers may go on with kernels of their own, which are not seen.
        if optimizer is self.steps.optimizer and type(optimizer).__module__.startswith("torch.optim."):
            self._update = range(self._update.start, self.coverage.recorded)
        self.updater = None
        self.steps.optimizer_finished(optimizer)

    def note_compile_off(self) -> None:
        if "compile" not in self._warnings and chosen(self.rank or 0, self.options.ranks):
            self._warnings["compile"] = compile_off()
            if self.options.out:
                try:
                    self._dump(self.options.out).note_compile_off()
                except OSError as error:
                    self._give_up(error)
            self._tell_news()

    def note_unwatched(self, what: str) -> None:
        if what not in self._warnings:
            self._warnings[what] = remark("not-watched", "warn", f"not watched: the operations inside {what}")
            self._tell_news()

    def _is_routine(self) -> bool:
        """Whether an operation with finite results would change nothing but the count."""
        return (
            self.coverage.computed
            and self.coverage.model_ran_in_chosen_steps
            and not self.steps.awaits_work
            and not (self.overflow and self.overflow.is_undecided)
            and chosen(self.step, self.options.steps)
            and "torch_xla" not in sys.modules
        )

    def _note_work(self, call: RecordedCall, phase: str, site: Site) -> None:
        kind = call.operator.kind
        in_model = bool(site.module) or phase != "forward" or kind in PRODUCT_KINDS
        if self.steps.awaits_work and kind not in _SET_UP_KINDS and not call.operator.allocates:
            self.steps.note_work(in_model=bool(site.module) or phase != "forward")
        if in_model:
            self.coverage.model_ran = True
            self.coverage.model_ran_in_chosen_steps |= chosen(self.step, self.options.steps)

    def _note_values(self, call: RecordedCall) -> None:
        if any(is_inexact(tensor) and tensor.numel() and not tensor.is_meta for tensor in call.outputs):
            operator = call.operator
            initialises = call.written and not torch.is_grad_enabled()
            self.coverage.saw_floats = True
            self.coverage.computed = not initialises and (operator.kind not in _SET_UP_KINDS or operator.family == "to")

    def _note_refusal(self, call: RecordedCall, phase: str, site: Site) -> None:
        place = Place(call.operator.name, phase, site, self.step, self.rank or 0, self.coverage.recorded, call.device)
        seen = "torch has no deterministic kernel for it on this device, so two runs may differ from here on"
        fix = "Run this operation on the host or replace it, if the runs must agree bit for bit."
        finding = finding_at(place, "not-deterministic", "not deterministic", seen, fix, severity="warn")
        self._warnings.setdefault((place.op, site.source, site.within), finding)

    def _check_determinism(self) -> None:
        if self.options.seed is not None and (setting := setting_taken_back()):
            message = f"not deterministic: the script undid --seed's request for deterministic kernels with {setting}"
            fix = "Leave that setting out of the runs that are to be compared."
            self._warnings.setdefault(setting, remark("not-deterministic", "warn", message, fix))

    def _selects(self, call: RecordedCall, phase: str, site: Site) -> bool:
        if call.operator.allocates or (self.options.ranks and not chosen(self.rank or 0, self.options.ranks)):
            return False
        return self._scope is None or self._scope.selects(call.operator, phase, site, self.step)

    def _observe(self, call: RecordedCall, phase: str, site: Site, execute: Callable[[], Any]) -> None:
        inputs = []
        if self.options.out:
            try:
                inputs = (self._writer or self._dump(self.options.out)).read_inputs(call)
            except OSError as error:
                self._give_up(error)
        replay = self.reference.prepare(call) if self.reference else None
        overwritten = self.overflow.before(call) if self.overflow else Holds.NOTHING

        call.finish(execute())

        self.coverage.recorded += 1
        self.record(call, self.coverage.recorded - 1, phase, site, inputs)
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
            self.coverage.recorded > 0,
            self.coverage.saw_floats,
            self.coverage.model_ran_in_chosen_steps,
            len(self._warnings),
            self.step,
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
        self.step = self.coverage.last_step = self.steps.number
        self._check_determinism()
        self.storages.begin_step(self._update)
        self._update = range(0)
        if self.overflow:
            self.overflow.end_step()

    def _follow_rank(self) -> None:
        rank = ranks.group_rank()
        if rank is None:
            return
        self._rank_is_final = True
        # Were DDP the last to let go of a gloo group, it would join gloo's threads while holding the GIL, which one
        # of them may still need to release the backward pass's Python state.
        self._group = ranks.world_group()
        if rank == self.rank:
            return
        self.rank = self.coverage.rank = rank
        if self._writer and chosen(rank, self.options.ranks):
            self._writer.rename(self._folder_name())
        elif self._writer:
            self._writer.discard()
            self._writer, self.coverage.recorded = None, 0

    def _folder_name(self) -> str:
        return f"process{ranks.process_number()}" if self.rank is None else f"rank{self.rank}"


def _has_fast_path(options: Options) -> bool:
    """Whether one fast path can do all that is asked. Older torch cannot tell which memory numpy may change."""
    if bool(options.out) == bool(options.overflow) or options.tensors or (options.out and options.stacks):
        return False
    return not (options.reference or options.ranks or replace(options, steps=()).narrowed) and KNOWS_SHARING
