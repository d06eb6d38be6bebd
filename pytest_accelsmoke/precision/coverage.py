"""What a run looked at, and whether that is enough for it to pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.precision.findings import OperationFinding, remark
from pytest_accelsmoke.precision.options import Options, chosen


@dataclass(slots=True)
class Coverage:
    """What one process looked at. The model's work is what runs in a module, a product, or a later phase."""

    rank: int = 0
    # Operations in scope, outside it, and repeated on the host.
    recorded: int = 0
    passed_over: int = 0
    repeated: int = 0
    # Calls of compiled graphs that were compared with eager execution.
    graphs: int = 0
    last_step: int = 0
    # An operation in scope gave floating-point values.
    saw_floats: bool = False
    # An operation in scope did more than make or initialise a tensor.
    computed: bool = False
    model_built: bool = False
    model_ran: bool = False
    model_ran_in_chosen_steps: bool = False
    # The names in the scope options that some operation had.
    matched: list[str] = field(default_factory=list)


def require_evidence(processes: Sequence[Coverage], options: Options, findings: Sequence[OperationFinding]) -> None:
    """Raise InputError if the run would pass, and on no evidence."""
    if any(finding.severity == "fail" for finding in findings):
        return
    recorded = sum(process.recorded for process in processes)
    passed_over = sum(process.passed_over for process in processes)
    model_ran = any(process.model_ran for process in processes)
    if options.compiled:
        reasons = (finding.message.partition(": ")[2] for finding in findings if finding.code == "not-compared")
        why = next(
            (f"it left out {reason}" for reason in reasons), "no compiled code ran in the chosen steps and ranks"
        )
        if not any(process.graphs for process in processes):
            raise InputError(f"nothing was compared: {why}")
    elif not recorded and passed_over:
        raise InputError(f"no operation was recorded: the scope matches none of the {passed_over} that ran")
    elif not recorded:
        raise InputError("no operation was seen: no torch operation ran, or Python ran with -I, -E or -S")
    elif model_ran and not any(process.model_ran_in_chosen_steps for process in processes):
        raise InputError("the model was not recorded: it ran only outside the chosen steps; see --steps and --step-by")
    elif options.reference and not any(process.repeated for process in processes):
        raise InputError(f"no operation could be repeated on the host, of the {recorded} that were seen")
    elif options.overflow and not options.out and not any(process.saw_floats for process in processes):
        raise InputError(f"nothing was watched: none of the {recorded} operations gave floating-point values")
    elif not options.out and _model_never_ran(processes, options) and not any(one.computed for one in processes):
        raise InputError("nothing was watched: a model was built, but it never ran")


def gaps(processes: Sequence[Coverage], options: Options) -> Iterator[OperationFinding]:
    """Warn of what the options asked for and the run never reached."""
    if not any(process.recorded or process.graphs for process in processes):
        return
    matched = {name for process in processes for name in process.matched}
    if names := [name for name in options.names if name not in matched]:
        yield _gap(f"no operation or module is called {', '.join(names)}", "Check the spelling.")
    last_step = max(process.last_step for process in processes)
    if late := [low for low, _ in options.steps if low > last_step]:
        yield _gap(f"the run ended before step {min(late)}", "Run more steps, or see --step-by.")
    if _model_never_ran(processes, options):
        yield _gap("a model was built, but it never ran", "Check that the loop has data.")


def missing_ranks(processes: Sequence[Coverage], options: Options) -> Iterator[OperationFinding]:
    """Warn of chosen ranks that no process had."""
    absent = [span for span in options.ranks if not any(chosen(process.rank, [span]) for process in processes)]
    if absent:
        yield _gap(f"no process had rank {absent[0][0]}", "Check --ranks against the launcher's options.")


def _model_never_ran(processes: Sequence[Coverage], options: Options) -> bool:
    built = any(process.model_built for process in processes)
    return built and not options.narrowed and not options.compiled and not any(one.model_ran for one in processes)


def _gap(what: str, fix: str) -> OperationFinding:
    return remark("not-watched", "warn", f"not watched: {what}", fix)
