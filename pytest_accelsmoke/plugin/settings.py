"""Reads a run's settings from pytest's command line and its ini or TOML file."""

from dataclasses import replace

import pytest

from pytest_accelsmoke.options import OPTIONS
from pytest_accelsmoke.settings import Given, Settings, parse_settings


def read_settings(config: pytest.Config) -> Settings:
    """A flag wins over a setting, and a setting's path is relative to its file."""
    given = {}
    here = config.invocation_params.dir
    beside_file = config.inipath.parent if config.inipath is not None and config.inipath.is_file() else here
    for option in OPTIONS:
        if (value := config.getoption(option.setting)) is not None:
            given[option.setting] = Given(value, option.flag, here)
        else:
            given[option.setting] = Given(_lines(config, option.setting), option.setting, beside_file)
    settings = parse_settings(given)
    # pytest-timeout's flag, in which 0 means no limit.
    plugin_timeout = config.getoption("timeout", None) or 0
    return replace(settings, timeout=plugin_timeout) if settings.timeout is None and plugin_timeout > 0 else settings


def _lines(config: pytest.Config, name: str) -> list[str]:
    # In pytest 9's native TOML, a number, a switch or a list is refused where a string was declared.
    declared = getattr(config, "_inicfg", {}).get(name)
    value = config.getini(name) if declared is None else getattr(declared, "value", declared)
    lines = [str(part) for part in value] if isinstance(value, list) else str(value).splitlines()
    return [line.strip() for line in lines if line.strip()]
