"""Brings the traces of siblings together before the judges, and takes a second look at anything suspicious."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from pytest_accelsmoke.analysis import votes
from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.analysis.rulings import ruled
from pytest_accelsmoke.analysis.trace import Scrutiny
from pytest_accelsmoke.checks.spec import UsersStep
from pytest_accelsmoke.errors import InputError

# Runs the check again on some devices, and returns their results.
Rerun = Callable[[Sequence[str], Scrutiny], dict[str, Result]]


def judge_siblings(
    check: str, results: Mapping[str, Result], rerun: Rerun, suspects: Collection[str] = ()
) -> dict[str, Result]:
    """Return the final results of those devices that sent a trace.

    `results` are those of all devices of one model, and `suspects` have given wrong values in another check.
    """
    traced = {device: result for device, result in results.items() if result.trace is not None}
    if not traced:
        return {}
    looks, broken = [_look(traced)], {}
    # A sibling that sent nothing has left the others without its vote and its share of the reference.
    if votes.is_suspicious(looks[0]) or len(traced) < len(results):
        again = rerun(list(traced), Scrutiny(is_second_look=True))
        broken = {device: result for device, result in again.items() if result.outcome == "failed"}
        looks.append(_look(again))
    judged = ruled(check, traced, looks, suspects)
    sound = [device for device, result in judged.items() if result.outcome == "passed"]
    unexplained = set(sound) - set(suspects)
    errors = {
        name: trace.error for look in looks for name, trace in look.items() if trace.error and name in unexplained
    }
    # No wrong value explains these exceptions, so they are raised this time, to be observed like any check's.
    for device, result in (rerun(list(errors), Scrutiny(is_second_look=True, raises=True)) if errors else {}).items():
        if result.outcome == "failed":
            broken[device] = result
        else:
            line = f"{check}: why an error came on {device} and did not come again ({errors[device]})"
            judged[device] = replace(judged[device], not_checked=[*judged[device].not_checked, line])
    return judged | {device: replace(result, trace=None) for device, result in broken.items() if device in sound}


def expect_step(step: UsersStep) -> None:
    """Raise InputError if the file of --accel-replay cannot be read, or does not so much as mention the function."""
    try:
        if not step.path.is_file():
            raise InputError(f"--accel-replay: there is no file {step.path}")
        source = step.path.read_bytes()
    except OSError as error:
        raise InputError(f"--accel-replay: cannot read {step.path}: {error.strerror}") from None
    if not re.search(rb"import \*|(?<!\w)" + step.function.encode() + rb"(?!\w)", source):
        raise InputError(f"--accel-replay: {step.path} has no function {step.function}")


def _look(results: Mapping[str, Result]) -> votes.Look:
    return {device: result.trace for device, result in results.items() if result.trace is not None}
