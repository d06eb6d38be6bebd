"""`accelsmoke precision run` and `accelsmoke precision compare`."""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

from pytest_accelsmoke.cli.common import Parser, print_findings, print_json
from pytest_accelsmoke.cli.main import INTERRUPTED_EXIT
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import write_atomically
from pytest_accelsmoke.operations.names import KINDS
from pytest_accelsmoke.precision import launch
from pytest_accelsmoke.precision.findings import OperationFinding
from pytest_accelsmoke.precision.options import DEFAULT_MAX_SIZE, PHASES, STEP_SOURCES, Options, size, spans, words
from pytest_accelsmoke.text import counted, one_line, size_text

FOUND_EXIT = 1
SCRIPT_FAILED_EXIT = 3


def main(arguments: list[str]) -> int:
    parser = Parser(prog="accelsmoke precision", description="Find the first operation that overflows or differs.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    _add_run_options(commands.add_parser("run", help="record or watch a training script", allow_abbrev=False))
    _add_compare_options(commands.add_parser("compare", help="name the first operation in which two dumps differ"))
    given = parser.parse_args(arguments)
    return _run(given) if given.command == "run" else _compare(given)


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] {SCRIPT | -m MODULE | torchrun ...} [arguments]"
    parser.epilog = "Exit status: 0 nothing found; 1 found; 2 interrupted; 3 the script failed; 4 unusable input."
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its own arguments")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for `python -m`")
    parser.add_argument("--json", action="store_true", help="print one JSON object; the script's output goes to stderr")
    parser.add_argument("--seed", type=int, metavar="N", help="fix the generators and ask for deterministic kernels")

    add = parser.add_argument_group("what to do (any of --out, --overflow and --reference, or --compiled)").add_argument
    add("--out", type=Path, metavar="DIR", help="write a summary of each operation to this folder")
    add("--tensors", action="store_true", help="store the values too, as safetensors")
    cap = f"cap on the stored values of each rank, such as 500M (default: {size_text(DEFAULT_MAX_SIZE)})"
    add("--max-size", type=size, default=DEFAULT_MAX_SIZE, metavar="SIZE", help=cap)
    add("--stacks", action="store_true", help="keep the full Python stack of each operation and finding")
    add("--overflow", action="store_true", help="stop at the first operation that overflows or gives NaN")
    add("--max-overflows", type=int, metavar="N", help="as --overflow, but go on to the first N")
    add("--reference", metavar="cpu", help="check each operation against the host, in float64")
    add("--compiled", action="store_true", help="stop at the first module whose compiled and eager results part")

    add = parser.add_argument_group("scope (default: everything; lists take commas, and names take *)").add_argument
    add("--ops", action="append", default=[], metavar="NAMES", help="operations, such as conv2d,addmm")
    add("--modules", action="append", default=[], metavar="NAMES", help="modules, such as layer2,fc")
    add("--from", dest="first", metavar="NAME", help="the module or operation at which a range starts")
    add("--to", dest="last", metavar="NAME", help="the module or operation with which it ends")
    add("--kinds", action="append", default=[], help=", ".join(KINDS))
    add("--phases", action="append", default=[], help=", ".join(PHASES))
    add("--skip", action="append", default=[], metavar="NAMES", help="leave out these modules, operations or FILE:LINE")
    add("--ranks", action="append", default=[], metavar="0,2-3", help="ranks")
    add("--steps", action="append", default=[], metavar="0,5-9", help="steps, counted from 0")
    add("--step-by", default="auto", metavar="SOURCE", help=f"what ends a step: {', '.join(STEP_SOURCES)}")


def _add_compare_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 they agree; 1 they differ; 4 unusable dumps, or nothing in common."
    parser.add_argument("first", type=Path, metavar="A", help="a dump, or one rank's folder: the trusted one")
    parser.add_argument("second", type=Path, metavar="B", help="the dump to check")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with a row for each operation")
    parser.add_argument("--csv", type=Path, metavar="PATH", help="write a row for each operation")
    parser.add_argument("--html", type=Path, metavar="PATH", help="write a page that plots the error along the model")


def _options(given: argparse.Namespace) -> Options:
    if given.max_overflows is not None and given.max_overflows < 1:
        raise InputError(f"--max-overflows must be at least 1, not {given.max_overflows}")
    return Options(
        out=given.out and str(given.out.absolute()),
        overflow=given.max_overflows or int(given.overflow),
        tensors=given.tensors,
        max_size=given.max_size,
        stacks=given.stacks,
        reference=given.reference,
        ops=words(given.ops),
        modules=words(given.modules),
        kinds=words(given.kinds),
        phases=words(given.phases),
        skip=words(given.skip),
        first=given.first,
        last=given.last,
        ranks=spans(given.ranks),
        steps=spans(given.steps),
        step_by=given.step_by,
        seed=given.seed,
        compiled=given.compiled,
    )


def _run(given: argparse.Namespace) -> int:
    script = given.script[1:] if given.script[:1] == ["--"] else given.script
    if not script:
        raise InputError("name the script to run (see `accelsmoke precision run --help`)")
    options = _options(given)
    command = [sys.executable, "-m", *script] if given.is_module else launch.command_for(script[0], script[1:])
    outcome = launch.run(command, options, stdout_to_stderr=given.json)
    found = any(finding.severity == "fail" and finding.op for finding in outcome.findings)
    if given.json:
        print_json({**asdict(outcome), "out": options.out})
    else:
        print(f"accelsmoke precision: {_run_summary(outcome, options, found=found)}")
        _print_findings(outcome.findings)
    if found:
        return FOUND_EXIT
    return INTERRUPTED_EXIT if outcome.interrupted else SCRIPT_FAILED_EXIT if outcome.status else 0


def _run_summary(outcome: launch.Outcome, options: Options, *, found: bool) -> str:
    if found or outcome.status:
        verdicts = [outcome.findings[0].headline]
    elif outcome.interrupted:
        verdicts = ["interrupted"]
    else:
        asked = {
            "no overflow": options.overflow,
            "within tolerance": options.reference,
            "recorded": options.out,
            "compiled matches eager": options.compiled,
        }
        verdicts = [verdict for verdict, wanted in asked.items() if wanted] if outcome.ranks else ["rank not chosen"]
    counts = (
        counted(outcome.graphs, "graph call") if options.compiled else counted(outcome.operations, "operation"),
        counted(outcome.steps, "step"),
        counted(len(outcome.ranks), "rank"),
    )
    dump = f"  dump in {one_line(options.out)}" if options.out else ""
    # A process that was killed had no chance to send its last counts.
    at_least = "at least " if (outcome.status or 0) < 0 else ""
    return f"{', '.join(verdicts).upper()}  {at_least}{', '.join(counts)}{dump}"


def _compare(given: argparse.Namespace) -> int:
    # numpy loads with these, which `run` and `--help` can do without.
    from pytest_accelsmoke.precision.compare import comparison, page, table

    result = comparison.compare(given.first, given.second)
    if given.csv:
        write_atomically(given.csv, table.as_csv(result))
    if given.html:
        write_atomically(given.html, page.as_html(result))
    if given.json:
        print_json(table.as_json(result))
    else:
        print(f"accelsmoke precision: {result.summary}")
        _print_findings(result.findings)
    return FOUND_EXIT if result.differs else 0


def _print_findings(findings: list[OperationFinding]) -> None:
    for finding in findings:
        print_findings([finding])
        for frame in finding.stack or ():
            print(f"     {one_line(frame)}")
