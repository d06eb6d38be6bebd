"""Picks the subcommand. Each is imported only when called, so that none pays for another's imports."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from pytest_accelsmoke import __version__
from pytest_accelsmoke.errors import USAGE_EXIT, InputError
from pytest_accelsmoke.text import one_line, suggestion

INTERRUPTED_EXIT = 2
CLOSED_PIPE_EXIT = 141

# Each is a module of this package with `main(arguments: list[str]) -> int`.
SUBCOMMANDS = {
    "check": "tell whether this node can run a PyTorch job",
    "health": "look for faults without opening a device, safely beside a job",
    "selftest": "on a known-good node, tell whether this tool is right here",
    "run": "run a job, and if it fails say whether the node or the job is at fault",
    "explain": "name the cause, the rank and the fix for a failed job",
    "fleet": "run the check on many hosts over SSH",
    "report": "summarise result records and find outliers",
    "history": "follow each device over many runs, and rank the nodes to pull",
    "bundle": "collect the evidence of a fault for a vendor's ticket",
    "install": "write the hooks for Slurm, systemd or node-problem-detector",
    "checkpoint": "verify, diff, fit or merge a checkpoint, or find the latest whole one",
    "precision": "find the first operation that overflows or differs",
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except InputError as error:
        print(f"accelsmoke: error: {one_line(str(error))}", file=sys.stderr)
        return USAGE_EXIT
    except KeyboardInterrupt:
        print("accelsmoke: interrupted", file=sys.stderr)
        return INTERRUPTED_EXIT
    except BrokenPipeError:
        # Python flushes stdout once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED_PIPE_EXIT


def _dispatch(arguments: list[str]) -> int:
    choices = ", ".join(SUBCOMMANDS)
    if not arguments:
        raise InputError(f"name a command: {choices} (see `accelsmoke --help`)")
    command = arguments[0]
    if command in ("-h", "--help"):
        print(_help())
        return 0
    if command in ("-V", "--version"):
        print(f"accelsmoke {__version__}")
        return 0
    if command not in SUBCOMMANDS:
        raise InputError(f"unknown command {command!r}; choose from {choices}{suggestion(command, SUBCOMMANDS)}")
    status: int = importlib.import_module(f"{__package__}.{command}").main(arguments[1:])
    return status


def _help() -> str:
    commands = "\n".join(f"  {name:<12}{purpose}" for name, purpose in SUBCOMMANDS.items())
    return (
        "usage: accelsmoke [--version] COMMAND [options]\n\n"
        f"commands:\n{commands}\n\n"
        "`accelsmoke COMMAND --help` lists a command's options."
    )
