import compileall

import pytest

from tests.running import PROJECT, environment


def pytest_sessionstart(session):
    """Compile as pip would. Under PYTHONDONTWRITEBYTECODE, each of the many runs would compile everything again."""
    if not hasattr(session.config, "workerinput"):
        for folder in ("pytest_accelsmoke", "tests/simulators"):
            compileall.compile_dir(PROJECT / folder, quiet=2)


@pytest.fixture
def with_plugin(monkeypatch):
    """pytester's runs load this checkout's plugin and its two companions, installed or not, and no other."""
    plugins = ["xdist.plugin", "pytest_timeout", "pytest_accelsmoke.plugin"]
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", ",".join(plugins))
