"""`accelsmoke check`: the readiness run, deaf to the folder's pytest settings and to other plugins."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.options import COMMAND, OPTIONS
from pytest_accelsmoke.process.signals import Signals
from pytest_accelsmoke.streams import protect_streams
from pytest_accelsmoke.text import suggestion

if TYPE_CHECKING:
    from pytest_accelsmoke.results import Record
    from pytest_accelsmoke.settings import Settings

_QUIET = ("-q", "--quiet")
# Any other of our options without its `accel-` is a slip.
_PYTESTS_OWN = ("--timeout", "--ignore", "--strict")
_DEAFNESS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
# Their options are accepted. Loading them costs time, so it is done only for a user who gives one.
_COMPANIONS = {"xdist.plugin": ("-n", "--numprocesses", "--dist"), "pytest_timeout": ("--timeout",)}


def main(arguments: list[str]) -> int:
    protect_streams()
    if "-h" in arguments or "--help" in arguments:
        print(_help())
        return 0
    signals = Signals()
    try:
        settings, for_pytest = parse_options([word for word in arguments if word != "--json"], "accelsmoke check")
        return _Command(settings, signals).run(arguments, for_pytest)
    finally:
        signals.restore()


def parse_options(
    arguments: list[str], program: str, other_flags: Iterable[str] = ("--json",)
) -> tuple[Settings, list[str]]:
    """Return the settings that the options of the check give, and the words that are not among those options."""
    from pytest_accelsmoke.cli.common import Parser
    from pytest_accelsmoke.settings import settings_from_flags

    parser = Parser(prog=program, add_help=False, allow_abbrev=False)
    for option in OPTIONS:
        parser.add_argument(option.flag, **option.parser_arguments())
    flags, others = parser.parse_known_args(arguments)
    known = [*(option.flag for option in OPTIONS), *other_flags]
    for name in (word.partition("=")[0] for word in others):
        meant = name if name.startswith("--ac") else f"--accel-{name[2:]}"
        if name.startswith("--ac") or (meant in known and name not in (*_PYTESTS_OWN, *other_flags)):
            raise InputError(f"unknown option {name}{suggestion(meant, known)}")
    return settings_from_flags(vars(flags)), others


class _Command:
    """One run of the command. Where pytest is needed, this object is the plugin that hands the run over."""

    __name__ = COMMAND

    def __init__(self, settings: Settings, signals: Signals) -> None:
        from pytest_accelsmoke.engine.startup import Startup

        self.settings, self.signals = settings, signals
        # torch is imported from here on, while this process still imports the engine.
        self.startup = Startup(settings.kind)
        self.record: Record | None = None

    def run(self, arguments: list[str], for_pytest: list[str]) -> int:
        from pytest_accelsmoke.record_file import record_json

        try:
            with contextlib.redirect_stdout(sys.stderr if "--json" in arguments else sys.stdout):
                if set(for_pytest) <= set(_QUIET):
                    exit_code = self._run_directly(with_grid=not for_pytest, prints="--json" not in arguments)
                else:
                    exit_code = self._run_in_pytest([word for word in arguments if word != "--json"])
        except InputError:
            raise
        except Exception as error:
            exit_code = self._give_up(error)
        finally:
            self.startup.close()
        if "--json" in arguments and self.record is not None:
            print(record_json(self.record), end="")
        return exit_code

    def _run_directly(self, with_grid: bool, prints: bool) -> int:
        from pytest_accelsmoke.engine.run import Run
        from pytest_accelsmoke.reports.terminal import ProgressLine, TerminalPainter, summary_lines

        run, progress = Run(self.settings, self.startup, self.signals), ProgressLine()
        conclusion = run.complete(lambda: progress.show(run.burn_progress()))
        self.record = conclusion.record
        for error in conclusion.errors:
            print(f"accelsmoke: error: {error}", file=sys.stderr)
        if prints:
            print(*summary_lines(self.record, TerminalPainter(), with_grid, group_line=conclusion.group_line), sep="\n")
        return conclusion.exit_code

    def _run_in_pytest(self, arguments: list[str]) -> int:
        from pytest_accelsmoke.files import working_folder
        from pytest_accelsmoke.process.server import set_variables
        from pytest_accelsmoke.worker.bytecode import use_private_cache

        use_private_cache()
        import pytest

        if working_folder() is None:
            os.chdir("/")  # pytest needs one. Our own options have no relative path, or they would have been refused.
        checks = Path(__file__).parents[1] / "checks"
        own = ["-c", os.devnull, f"--rootdir={checks}", "--capture=no", "--assert=plain", "-p", "no:faulthandler"]
        for module, flags in _COMPANIONS.items():
            if any(word.startswith(flags) for word in arguments) and importlib.util.find_spec(module.partition(".")[0]):
                own += ["-p", module]
        own += ["--no-header", "-p", "pytest_accelsmoke.plugin", f"--accel={self.settings.kind}"]
        saved = {name: os.environ.get(name) for name in _DEAFNESS}
        os.environ.update(_DEAFNESS)
        try:
            return int(pytest.main([*own, *arguments], [self]))
        finally:
            set_variables(saved)

    def _give_up(self, error: Exception) -> int:
        """The last resort, for an exception outside the run: a traceback would exit 1, which means NOT READY."""
        from pytest_accelsmoke.engine.observation import own_trouble
        from pytest_accelsmoke.engine.publishing import concluded, publish
        from pytest_accelsmoke.record_file import timestamp_now
        from pytest_accelsmoke.results import Record

        settings = self.settings
        empty = Record(settings.host, self.startup.kind, settings.level, timestamp_now(), findings=[own_trouble(error)])
        conclusion = publish(*concluded(empty, settings, [], None), settings)
        self.record = conclusion.record
        print(self.record.summary, self.record.findings[0].message, sep="\n", file=sys.stderr)
        return conclusion.exit_code


def _help() -> str:
    flags = [f"{option.flag}={option.metavar}" if option.metavar else option.flag for option in OPTIONS]
    lines = [f"  {flag:<29}{option.help}" for flag, option in zip(flags, OPTIONS, strict=True)]
    return "\n".join(
        [
            "usage: accelsmoke check [--accel=KIND] [options]\n",
            "Tells whether this node can run a PyTorch job. The default kind is auto.",
            "Exit 0: READY or DEGRADED. 1: NOT READY. 2, 3, 5: INCONCLUSIVE. 4: a wrong option.\n",
            *lines,
            f"  {'--json':<29}print the record instead of the summary",
            "\npytest's own options work too: -k, -m, -x, -q, -v, --collect-only, --durations, --junitxml, --timeout.",
        ]
    )
