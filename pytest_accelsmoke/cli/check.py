"""`accelsmoke check`: the readiness run, deaf to the folder's pytest settings and to other plugins."""

import importlib.util
import os
from pathlib import Path

from pytest_accelsmoke.backends.registry import parse_kind
from pytest_accelsmoke.engine.startup import Signals, Startup
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.options import HEAD_START, OPTIONS
from pytest_accelsmoke.process.server import set_variables
from pytest_accelsmoke.worker.bytecode import use_private_cache

_DEAFNESS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
# Their options are accepted. Loading them costs time, so it is done only for a user who gives one.
_COMPANIONS = {"xdist.plugin": ("-n", "--numprocesses", "--dist"), "pytest_timeout": ("--timeout",)}


class _HeadStart:
    """Starts importing torch before pytest is even imported."""

    __name__ = HEAD_START

    def __init__(self, kind: str) -> None:
        self.signals = Signals()
        self.startup = Startup(kind)


def main(arguments: list[str]) -> int:
    if "-h" in arguments or "--help" in arguments:
        print(_help())
        return 0
    kind = _kind(arguments)
    head_start = _HeadStart(kind)
    saved = {name: os.environ.get(name) for name in _DEAFNESS}
    try:
        use_private_cache()
        import pytest

        os.environ.update(_DEAFNESS)
        return int(pytest.main([*_own_arguments(arguments), f"--accel={kind}", *arguments], [head_start]))
    finally:
        head_start.startup.close()
        head_start.signals.restore()
        set_variables(saved)


def _kind(arguments: list[str]) -> str:
    kind = "auto"
    for position, word in enumerate(arguments):
        if word.startswith("--accel="):
            kind = word.partition("=")[2]
        elif word == "--accel":
            kind = "".join(arguments[position + 1 : position + 2])
    try:
        return parse_kind(kind)
    except InputError as error:
        raise InputError(f"--accel: {error}") from None


def _own_arguments(arguments: list[str]) -> list[str]:
    checks = Path(__file__).parents[1] / "checks"
    own = ["-c", os.devnull, f"--rootdir={checks}", "--capture=no", "--assert=plain", "--no-header"]
    for module, flags in _COMPANIONS.items():
        if any(word.startswith(flags) for word in arguments) and importlib.util.find_spec(module.partition(".")[0]):
            own += ["-p", module]
    return [*own, "-p", "pytest_accelsmoke.plugin"]


def _help() -> str:
    flags = [f"{option.flag}={option.metavar}" if option.metavar else option.flag for option in OPTIONS]
    lines = [f"  {flag:<29}{option.help}" for flag, option in zip(flags, OPTIONS, strict=True)]
    return "\n".join(
        [
            "usage: accelsmoke check [--accel=KIND] [options]\n",
            "Tells whether this node can run a PyTorch job. The default kind is auto.",
            "Exit 0: READY or DEGRADED. 1: NOT READY. 2, 3, 5: INCONCLUSIVE. 4: a wrong option.\n",
            *lines,
            "\npytest's own options work too: -k, -m, -x, -q, -v, --collect-only, --durations, --junitxml, --timeout.",
        ]
    )
