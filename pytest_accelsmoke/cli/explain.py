"""`accelsmoke explain`: the cause, the rank and the fix for a failed job."""

import sys
from pathlib import Path

from pytest_accelsmoke.cli.common import Parser, print_json
from pytest_accelsmoke.diagnosis.explanation import Explainer, Explanation
from pytest_accelsmoke.diagnosis.presentation import as_json, entry_lines
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.text import counted, one_line

STDIN = "-"
_MOST_WARNINGS = 10


def main(arguments: list[str]) -> int:
    parser = Parser(
        prog="accelsmoke explain",
        description="Name the cause, the rank and the fix for a failed job. Exits 0 if a cause is recognised, else 1.",
    )
    parser.add_argument(
        "paths",
        nargs="*",
        default=[STDIN],
        metavar="FILE_OR_FOLDER",
        help="a log, plain or compressed; a flight-recorder dump; or a folder of them (default: standard input)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object with a `findings` list")
    options = parser.parse_intermixed_args(arguments)

    explainer = Explainer()
    for path in dict.fromkeys(options.paths):
        if path == STDIN:
            _read_standard_input(explainer)
        else:
            explainer.add_path(Path(path))
    explanation = explainer.explain()
    if explanation.not_read and not explanation.entries:
        raise InputError(explanation.not_read[0])
    for reason in explanation.not_read[:_MOST_WARNINGS]:
        print(f"accelsmoke: warning: {one_line(reason)}", file=sys.stderr)

    recognised = any(entry.names_a_cause for entry in explanation.entries)
    if options.json:
        findings, survived = (
            [as_json(entry) for entry in part] for part in (explanation.entries, explanation.survived)
        )
        print_json(
            {"recognised": recognised, "findings": findings, "survived": survived, "not_read": explanation.not_read}
        )
    else:
        _print(explanation, recognised, explainer)
    return 0 if recognised else 1


def _read_standard_input(explainer: Explainer) -> None:
    if sys.stdin is None:
        raise InputError("name a log, or pipe one in")
    if sys.stdin.isatty():
        print("Paste the log, then press Ctrl-D.", file=sys.stderr)
    try:
        explainer.add_log(sys.stdin.buffer, "standard input")
    except OSError as error:
        raise InputError(f"cannot read standard input: {error.strerror}") from None


def _print(explanation: Explanation, recognised: bool, explainer: Explainer) -> None:
    entries, survived = explanation.entries, explanation.survived
    if not entries and explainer.dumps:
        print(f"No rank waits for another in {counted(len(explainer.dumps), 'dump')}.")
    elif not entries:
        print("No failure." if survived else "No known cause, and no error line.")
    elif not recognised and entries[0].frame is None:
        print("No known cause.")
    name_files = len(explainer.job.logs) > 1
    for index, entry in enumerate(entries):
        print("\n".join(([""] if index else []) + entry_lines(entry, name_files)))
    if survived:
        place = f"line {survived[0].line}" + (f" of {one_line(survived[0].file)}" if name_files else "")
        errors = counted(len(survived), "kind")
        print(("\n" if entries else "") + f"The job went on after {errors} of error, the first on {place}.")
