"""Options and wiring. Every pytest start imports this, so the rest is imported only by a run that asks for it."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_accelsmoke.options import COMMAND, OPTIONS

CHECKS_FOLDER = Path(__file__).parents[1] / "checks"


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    group = parser.getgroup("accelsmoke", "accelerator readiness (write --option=VALUE)")
    for option in OPTIONS:
        group.addoption(option.flag, **option.parser_arguments())
        parser.addini(option.setting, f"default for {option.flag}", default="")

    from pytest_accelsmoke.plugin import fixtures
    from pytest_accelsmoke.precision import fixture

    pluginmanager.register(fixtures, "accelsmoke-fixtures")
    pluginmanager.register(fixture, "accelsmoke-precision")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    if _is_readiness_run(early_config):
        # The folder's conftest files belong to another suite: they may import torch, or be broken.
        known = early_config.known_args_namespace
        known.noconftest, known.confcutdir, known.file_or_dir = True, str(CHECKS_FOLDER), [str(CHECKS_FOLDER)]
    yield
    # Only now have the conftest files added their own options.
    if any(str(word).startswith("--ac") for word in early_config.invocation_params.args):
        _refuse_mistyped_option(early_config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    if _typed_kind(config) is None:
        return (yield)
    from pytest_accelsmoke.streams import protect_streams

    if _is_readiness_run(config):
        # The run is already parallel, and under xdist our own loop would never be called.
        vars(config.option).update(numprocesses=0, dist="no", tx=[], distload=False)
    protect_streams()
    try:
        return (yield)
    finally:
        protect_streams()  # pytest's capturing has put the old ones back, and they are flushed at exit.


def pytest_configure(config: pytest.Config) -> None:
    if _typed_kind(config) is None or config.getoption("help") or config.getoption("markers"):
        return
    from pytest_accelsmoke.errors import InputError
    from pytest_accelsmoke.text import one_line

    try:
        (_start_readiness_run if _is_readiness_run(config) else _judge_user_tests)(config)
    except InputError as error:
        raise pytest.UsageError(one_line(str(error))) from None


def _start_readiness_run(config: pytest.Config) -> None:
    from pytest_accelsmoke.engine.startup import Startup
    from pytest_accelsmoke.plugin.settings import read_settings
    from pytest_accelsmoke.process.signals import Signals

    settings = read_settings(config)
    command: Any = config.pluginmanager.get_plugin(COMMAND)
    signals = command.signals if command else Signals()
    config.add_cleanup(signals.restore)
    startup: Any = command.startup if command else Startup(settings.kind)
    config.add_cleanup(startup.close)

    # Imported while torch is.
    from pytest_accelsmoke.engine.run import Run
    from pytest_accelsmoke.plugin.readiness import ReadinessPlugin

    run = Run(settings, startup, signals)
    config.add_cleanup(run.close)
    config.args = [str(CHECKS_FOLDER)]
    config.getini("python_files").append("test_*.py")
    config.getini("python_functions").append("test_")
    config.pluginmanager.register(ReadinessPlugin(config, run), "accelsmoke-readiness")


def _refuse_mistyped_option(config: pytest.Config) -> None:
    """pytest would refuse it too, but without naming the right one."""
    from pytest_accelsmoke.text import one_line, suggestion

    _, unknown = config._parser.parse_known_and_unknown_args([str(word) for word in config.invocation_params.args])
    is_command = config.pluginmanager.has_plugin(COMMAND)
    for name in (word.partition("=")[0] for word in unknown if word.startswith("-" if is_command else "--ac")):
        known = [flag for group in config._parser._groups for option in group.options for flag in option.names()]
        raise pytest.UsageError(
            one_line(f"unknown option {name}{suggestion(name, [*known, *['--json'] * is_command])}")
        )


def _judge_user_tests(config: pytest.Config) -> None:
    if config.pluginmanager.has_plugin(COMMAND):
        path = _typed(config).file_or_dir[0]
        raise pytest.UsageError(f"accelsmoke check takes no path ({path!r}); for tests of your own, use --accel-checks")

    from pytest_accelsmoke.plugin.settings import read_settings
    from pytest_accelsmoke.plugin.user_tests import UserTestsPlugin

    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(UserTestsPlugin(config, read_settings(config)), "accelsmoke-user-tests")


def _is_readiness_run(config: pytest.Config) -> bool:
    return _typed_kind(config) is not None and not _typed(config).file_or_dir


def _typed_kind(config: pytest.Config) -> str | None:
    """`--accel` from the command line itself. From `addopts` it must not replace the user's suite."""
    if not any(str(word).startswith("--accel") for word in config.invocation_params.args):
        return None
    kind: str | None = _typed(config).accel
    return kind


def _typed(config: pytest.Config) -> Any:
    return config._parser.parse_known_args([str(word) for word in config.invocation_params.args])
