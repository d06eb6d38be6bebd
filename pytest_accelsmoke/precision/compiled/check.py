"""Runs each graph that torch.compile compiled a second time, eagerly, and compares the results and the gradients.

The check sits between the tracer and the back end. A graph has no side effects but on its inputs, so the script's own
code runs once, with the compiled results.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils import _pytree as pytree

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.operations.names import kind_of
from pytest_accelsmoke.precision.compiled.graphs import CapturedGraph, name_of, site_of
from pytest_accelsmoke.precision.compiled.locate import Location, locate_backward, locate_forward
from pytest_accelsmoke.precision.compiled.parting import Parting, all_finite, first_parting, has_nan
from pytest_accelsmoke.precision.compiled.snapshot import Graph, Snapshot
from pytest_accelsmoke.precision.coverage import Coverage
from pytest_accelsmoke.precision.findings import OperationFinding, Place, finding_at, remark
from pytest_accelsmoke.precision.options import Options, chosen
from pytest_accelsmoke.precision.record import ranks
from pytest_accelsmoke.precision.record.patching import replaced
from pytest_accelsmoke.precision.record.sites import ModulePaths
from pytest_accelsmoke.precision.record.steps import StepCounter

_FIX = (
    "Keep this module out of the compiled code with torch.compiler.disable, or try backend='aot_eager', "
    "and report it to whoever supplies the back end."
)
# The checks that are in force, innermost last.
ACTIVE: list["CompiledCheck"] = []


class CompiledCheck:
    """Compares until the first failure. `on_news` is called after each comparison."""

    def __init__(self, options: Options, on_news: Callable[["CompiledCheck"], None] = lambda check: None) -> None:
        self.steps = StepCounter(options.step_by)
        self.coverage = Coverage(ranks.environment_rank() or 0)
        self.failure: OperationFinding | None = None
        self._options = options
        self._on_news = on_news
        self._warnings: dict[str, OperationFinding] = {}
        self._modules = ModulePaths()

    @property
    def findings(self) -> list[OperationFinding]:
        return [*filter(None, [self.failure]), *self._warnings.values()]

    @contextmanager
    def in_force(self) -> Iterator[None]:
        if torch.__version__ < "2.6":
            raise InputError(f"--compiled needs torch 2.6 or later, and this is {torch.__version__}")
        from torch._dynamo.output_graph import OutputGraph
        from torch._inductor import config

        with ExitStack() as undo:
            torch.compiler.reset()  # What is compiled already has no check around it.
            undo.enter_context(replaced(OutputGraph, "call_user_compiler", _checked(OutputGraph.call_user_compiler)))
            # Inductor then draws the random numbers that eager code draws.
            undo.enter_context(replaced(config, "fallback_random", True))
            undo.callback(register_optimizer_step_pre_hook(_outside_graphs(self.steps.optimizer_started)).remove)
            undo.callback(register_optimizer_step_post_hook(_outside_graphs(self.steps.optimizer_finished)).remove)
            ACTIVE.append(self)
            undo.callback(ACTIVE.remove, self)
            yield

    def run(self, graph: CapturedGraph, compiled: Graph, inputs: tuple[Any, ...]) -> Any:
        """Call the compiled graph for the script, and compare it on the side."""
        self.coverage.rank = ranks.group_rank() or ranks.launcher_rank() or 0
        self.coverage.last_step = self.steps.number
        is_chosen = chosen(self.coverage.rank, self._options.ranks) and chosen(self.steps.number, self._options.steps)
        if self.failure or not is_chosen:
            return compiled(*inputs)
        snapshot = None
        running = self._modules.of_caller()
        if graph.communicates or any(type(value).__module__.startswith("torch.distributed.") for value in inputs):
            self._leave_out("graphs that communicate, which one rank cannot repeat alone")
        else:
            with self._reporting():
                snapshot = Snapshot(inputs)
        outputs = compiled(*inputs)
        if snapshot is not None:
            with self._reporting():
                self._compare_results(graph, snapshot, pytree.tree_leaves([outputs, inputs]), running)
            _on_gradients(outputs, functools.partial(self._compare_gradients, graph, compiled, snapshot, running))
        return outputs

    def _compare_results(self, graph: CapturedGraph, snapshot: Snapshot, results: list[Any], running: str) -> None:
        repeat = functools.partial(snapshot.results, graph.eager)
        eager = repeat()
        parting = first_parting(results, eager, repeat, graph.allowances["forward"])
        self.coverage.graphs += 1
        if parting:
            self._blame(graph, "forward", parting, lambda: locate_forward(graph, snapshot), running, snapshot.device)
        elif has_nan(eager[: len(eager) - len(graph.inputs)]):
            self._leave_out("results that are NaN without the compiler too", "Run the script with --overflow.")

    def _compare_gradients(
        self, graph: CapturedGraph, compiled: Graph, snapshot: Snapshot, running: str, upstream: dict[int, Tensor]
    ) -> None:
        if self.failure:
            return
        with self._reporting():
            repeat = functools.partial(snapshot.gradients, graph.eager, upstream)
            eager = repeat()
            if not all_finite(eager):
                what = (
                    "gradients that are not finite without the compiler either, as in a step that a loss scaler skips"
                )
                self._leave_out(what, "Run the script with --overflow.")
            elif parting := first_parting(
                snapshot.gradients(compiled, upstream), eager, repeat, graph.allowances["backward"]
            ):
                locate = functools.partial(locate_backward, graph, snapshot, upstream)
                self._blame(graph, "backward", parting, locate, running, snapshot.device)

    def _blame(
        self,
        graph: CapturedGraph,
        phase: str,
        parting: Parting,
        locate: Callable[[], Location | None],
        running: str,
        device: str,
    ) -> None:
        try:
            location, why_not = locate(), "the difference goes when its inner values are made outputs"
        except Exception as error:  # A back end may raise anything at a graph that it has not been given by the tracer.
            location, why_not = None, f"the back end refused it with further outputs ({type(error).__name__})"
        may_be_random = location is None or kind_of(name_of(location.node), pointwise=False) in ("random", "attention")
        if parting.draws_numbers and may_be_random and not parting.is_extreme:
            self._leave_out("graphs that draw other random numbers when compiled", "Turn dropout off for this run.")
            return
        if location is None:
            op, site = "the compiled graph", site_of(graph.calls[0], running)._replace(module=running)
            seen = f"{parting.seen}; no place inside the graph can be named, since {why_not}"
        else:
            op = name_of(location.node) if location.is_exact else "the module's result"
            site, seen = site_of(location.node, running), location.parting.seen
            if parting.is_extreme and not location.parting.is_extreme:
                seen += f"; in the graph's result, {parting.seen}"
        place = Place(op, phase, site, self.coverage.last_step, self.coverage.rank, self.coverage.graphs - 1, device)
        self.failure = finding_at(place, "compiled-differs", "compiled code differs", seen, _FIX, blame="environment")

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The script's own call went well, so this must not end it.
            self._leave_out(f"a graph that could not be repeated ({type(error).__name__}: {str(error)[:200]})")
        self._on_news(self)

    def _leave_out(self, what: str, fix: str = "") -> None:
        self._warnings.setdefault(what.partition(" (")[0], remark("not-compared", "warn", f"not compared: {what}", fix))


def _checked(call_backend: Callable[..., Graph]) -> Callable[..., Graph]:
    @functools.wraps(call_backend)
    def call_backend_and_check(tracer: Any, module: torch.fx.GraphModule, *rest: Any) -> Graph:
        if tracer.export:
            return call_backend(tracer, module, *rest)
        graph = CapturedGraph(module, tracer.compiler_fn)
        compiled = call_backend(tracer, module, *rest)
        return lambda *inputs: ACTIVE[-1].run(graph, compiled, inputs) if ACTIVE else compiled(*inputs)

    return call_backend_and_check


def _outside_graphs(note: Callable[[Any], None]) -> Callable[[Any, Any, Any], None]:
    """Return an optimizer's hook that leaves a traced graph as it would be without it."""

    def hook(optimizer: Any, _args: Any, _kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            note(optimizer)

    return hook


def _on_gradients(outputs: Any, take: Callable[[dict[int, Tensor]], None]) -> None:
    """Call `take` after each backward pass, with the gradients that reached these outputs."""
    upstream: dict[int, Tensor] = {}

    def finish() -> None:
        gradients = dict(upstream)
        upstream.clear()
        take(gradients)

    def keep(at: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            if not upstream:
                torch.autograd.Variable._execution_engine.queue_callback(torch.compiler.disable(finish))
            upstream[at] = gradient.detach().clone()

    for at, output in enumerate(pytree.tree_leaves(outputs)):
        if isinstance(output, Tensor) and output.grad_fn is not None:
            output.register_hook(torch.compiler.disable(functools.partial(keep, at)))
