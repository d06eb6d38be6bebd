"""`accelsmoke run`: checks the node, runs a job, and if it fails says whether the node or the job is at fault."""

import contextlib
import os
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

from pytest_accelsmoke.cli.check import parse_options
from pytest_accelsmoke.cli.common import Parser, duration, print_json
from pytest_accelsmoke.diagnosis.presentation import as_json, entry_lines
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.fleet.drain import drain_causes
from pytest_accelsmoke.results import VERDICT_WORDS, Record
from pytest_accelsmoke.settings import Settings
from pytest_accelsmoke.streams import protect_streams
from pytest_accelsmoke.text import one_line
from pytest_accelsmoke.wrapper import verdict
from pytest_accelsmoke.wrapper.analysis import explain_failure
from pytest_accelsmoke.wrapper.evidence import Evidence
from pytest_accelsmoke.wrapper.job import Ending, never_fatal, run_job, warn
from pytest_accelsmoke.wrapper.verdict import Verdict

_OWN_FLAGS = ("--stall", "--evidence", "--json")
_SHORTEST_STALL = 1


def main(arguments: list[str]) -> int:
    protect_streams()
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, check_options = _parser().parse_known_args(arguments[:split])
    command = arguments[split + 1 :]
    if not command:
        raise InputError("name the job after `--`, as in `accelsmoke run -- torchrun train.py`")
    settings, others = parse_options(check_options, "accelsmoke run", _OWN_FLAGS)
    if others:
        raise InputError(f"unknown option {others[0]} (see `accelsmoke run --help`)")
    if options.stall is not None and options.stall < _SHORTEST_STALL:
        raise InputError(f"--stall must be at least {_SHORTEST_STALL} s")
    if shutil.which(command[0]) is None:
        raise InputError(f"cannot run {command[0]}: no such program, or it is not executable")

    variables = dict(os.environ)
    evidence = Evidence(options.evidence, settings.host, variables)
    first = _check(settings)
    if first and (faults := drain_causes(first)):
        return _report(verdict.refused(first.host, faults), None, None, options.json)
    if first and first.verdict != "ready":
        warn(f"the job starts, though the node is {VERDICT_WORDS[first.verdict]}: {first.summary}")

    ending = run_job(command, variables, 2 if options.json else 1, options.stall, evidence)
    result = Verdict(verdict.own_status(ending))
    if ending.failed:
        with never_fatal("explain the failure"):
            result = _judge(ending, evidence, settings)
    status = _report(result, ending, evidence.folder if evidence.own.exists() and ending.failed else None, options.json)
    if ending.was_cancelled and ending.status == -signal.SIGINT:
        # A shell stops its script only if its child died of the signal.
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
    return status


def _parser() -> Parser:
    parser = Parser(
        prog="accelsmoke run",
        usage="accelsmoke run [options] [check options] -- COMMAND...",
        description="Check the node and run a job. If the job fails, say whether the node or the job is at fault.",
        epilog="`accelsmoke check --help` lists the check's options. Exit 75: the node's fault. Else the job's status.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--stall", type=duration, metavar="S", help="end and explain a job that makes no progress for S"
    )
    parser.add_argument(
        "--evidence", type=Path, metavar="DIR", help="where a failure's files go (default: a new accelsmoke-* folder)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object; the job's output goes to stderr")
    return parser


def _check(settings: Settings) -> Record | None:
    from pytest_accelsmoke.engine.run import Run

    try:
        conclusion = Run(settings).complete()
    except InputError:
        raise
    except Exception as error:
        warn(f"could not check the node: {error}")
        return None
    for unwritten in conclusion.errors:
        warn(unwritten)
    return conclusion.record


def _judge(ending: Ending, evidence: Evidence, settings: Settings) -> Verdict:
    nodes, entries = [], []
    with never_fatal("read the job's evidence"):
        nodes = evidence.gather()
        entries = explain_failure(nodes, ending)
    second = None
    with never_fatal("check the node again"):
        # Alone, since the job may still run on the other nodes.
        second = _check(replace(settings, group=False))
    faults = {evidence.host: drain_causes(second) if second else []}
    if evidence.is_shared:
        with never_fatal("read the other nodes' checks"):
            faults = evidence.exchange_faults(faults[evidence.host], nodes)
    return verdict.judged(ending, entries, faults, second)


def _report(result: Verdict, ending: Ending | None, folder: Path | None, is_json: bool) -> int:
    """Print the result. The status stands even where nothing can be printed."""
    with contextlib.suppress(OSError):
        if is_json:
            print_json(
                {
                    "fault": result.fault,
                    "summary": result.line,
                    "exit": result.status,
                    "job_exit": ending and verdict.own_status(ending),
                    "evidence": folder and str(folder),
                    "findings": [as_json(entry) for entry in result.entries],
                }
            )
        if result.line:
            lines = [] if is_json else [line for entry in result.entries for line in ["", *entry_lines(entry, True)]]
            lines += ["", f"accelsmoke: the dumps, stacks and output are in {one_line(str(folder))}"] if folder else []
            # In one piece, so that srun does not mix the nodes' lines.
            sys.stdout.flush()
            sys.stderr.write("\n".join([*lines, f"accelsmoke: {one_line(result.line)}", ""]))
    return result.status
