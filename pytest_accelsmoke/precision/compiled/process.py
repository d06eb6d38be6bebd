"""Runs the check of compiled code for a whole process of `accelsmoke precision run --compiled`."""

import os
from contextlib import ExitStack
from pathlib import Path

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.precision.compiled.check import CompiledCheck
from pytest_accelsmoke.precision.options import Options
from pytest_accelsmoke.precision.progress import Progress, request_stop, write_progress
from pytest_accelsmoke.precision.record.determinism import seed_generators
from pytest_accelsmoke.precision.record.process import call_at_exit

_UNTIL_EXIT = ExitStack()


def check_process(options: Options, mailbox: Path) -> None:
    token = os.urandom(8).hex()

    def report(check: CompiledCheck, error: str | None = None) -> str:
        name = f"{token}-{os.getpid()}"
        write_progress(mailbox, name, Progress(check.coverage, check.steps.number, check.findings, error))
        return name

    def report_and_stop(check: CompiledCheck) -> None:
        name = report(check)
        if check.failure and request_stop(mailbox, name):
            raise SystemExit(1)

    check = CompiledCheck(options, report_and_stop)
    try:
        _UNTIL_EXIT.enter_context(check.in_force())
    except InputError as error:
        request_stop(mailbox, report(check, str(error)))
        raise SystemExit(1) from None
    if options.seed is not None:
        seed_generators(options.seed)
    os.register_at_fork(after_in_child=lambda: setattr(check.coverage, "graphs", 0))
    call_at_exit(lambda: report(check))
