"""`accelsmoke selftest`: on a known-good node, is this tool right here?"""

import json
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pytest_accelsmoke import __version__
from pytest_accelsmoke.cli.check import parse_options
from pytest_accelsmoke.cli.common import Parser, print_findings, print_json
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import write_atomically
from pytest_accelsmoke.record_file import record_json
from pytest_accelsmoke.selftest.judgement import Margin, judge_margins, judge_trial, margins
from pytest_accelsmoke.selftest.trials import Trial, run_trials
from pytest_accelsmoke.streams import protect_streams
from pytest_accelsmoke.text import one_line

_BURN_SECONDS = 2
# The selftest sets these itself, or writes no such file.
_REFUSED = ("level", "inject", "json", "prometheus", "log", "group")


def main(arguments: list[str]) -> int:
    protect_streams()
    began = time.monotonic()
    if refused := [word for word in arguments if word.partition("=")[0].removeprefix("--accel-") in _REFUSED]:
        raise InputError(f"leave out {refused[0]}: the selftest picks its own levels, drills and files")
    settings, others = parse_options([f"--accel-duration={_BURN_SECONDS}", *arguments], "accelsmoke selftest")
    options = _parser().parse_args(others)
    if options.runs < 1:
        raise InputError("--runs must be at least 1")
    # At once, so that a file which cannot be written costs no minutes, and no earlier pass is left standing.
    write_atomically(options.out, json.dumps({"ok": False, "findings": [], "unfinished": True}) + "\n")

    trials, runs, findings = [], [], []
    for trial in run_trials(replace(settings, strict=False), options.runs):
        outcome, finding = judge_trial(trial)
        name = f"{trial.drill.fault}@{trial.drill.device}" if trial.drill else trial.record.level
        print(
            f"{name:<22}{trial.record.seconds:6.1f} s  {one_line(outcome, 200)}",
            file=sys.stderr if options.json else sys.stdout,
        )
        trials.append(trial)
        runs.append({"name": name, "ok": finding is None, "outcome": outcome, "seconds": trial.record.seconds})
        findings += [finding] if finding else []
    is_right, found = not findings, margins(trials)
    findings += judge_margins(found)
    result = {
        "ok": is_right,
        "findings": list(map(asdict, findings)),
        "version": __version__,
        "seconds": round(time.monotonic() - began, 1),
        "runs": runs,
        "margins": list(map(asdict, found)),
    }
    write_atomically(options.out, json.dumps({**result, "records": list(map(_evidence, trials))}, indent=1) + "\n")
    if options.json:
        print_json({**result, "file": str(options.out)})
    else:
        print(
            *[
                "",
                f"{'check':<24}{'seconds':>8}{'limit':>7}{'used':>6}{'error':>10}{'tolerance':>11}{'used':>6}",
                *map(_row, found),
                "",
            ]
            if found
            else [],
            sep="\n",
        )
        print_findings(findings)
        record, passed = trials[0].record, sum(run["ok"] is True for run in runs)
        parts = [
            "PASSED" if is_right else "FAILED",
            f"{passed}/{len(runs)} runs right",
            record.host,
            record.accel,
            f"{result['seconds']} s",
            str(options.out),
        ]
        print("accelsmoke selftest: " + "  ".join(map(one_line, parts)))
    return 0 if is_right else 1


def _evidence(trial: Trial) -> dict[str, Any]:
    tracebacks = {f"{job.id} on {job.device}": one.traceback for job, one in trial.results.items() if one.traceback}
    return {**json.loads(record_json(trial.record)), "tracebacks": tracebacks}


def _row(margin: Margin) -> str:
    cells = [
        (margin.seconds, ".3f", 8),
        (margin.limit, "g", 7),
        (margin.time_used, ".0%", 6),
        (margin.relative_error, ".1e", 10),
        (margin.tolerance, ".1e", 11),
        (margin.tolerance_used, ".0%", 6),
    ]
    return f"{one_line(margin.check, 23):<24}" + "".join(
        ("-" if value is None else format(value, form)).rjust(width) for value, form, width in cells
    )


def _parser() -> Parser:
    parser = Parser(
        prog="accelsmoke selftest",
        allow_abbrev=False,
        description="On a known-good, idle node: healthy runs must be READY, and every drill must be caught.",
        epilog="It takes --accel=KIND and other options of the check too. Exit 0 if the tool is right here, else 1.",
    )
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="healthy runs at each level (default: 3)")
    parser.add_argument(
        "--out",
        type=Path,
        default="accelsmoke-selftest.json",
        metavar="FILE",
        help="the file for a bug report (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one object instead of the table")
    return parser
