"""The second pytest, which runs a site's tests inside a worker and relays each result."""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import pytest

from pytest_accelsmoke import plugin
from pytest_accelsmoke.backends.base import Backend, Inventory
from pytest_accelsmoke.engine.site import SiteOutcome, SiteTest
from pytest_accelsmoke.plugin.hardware import HARDWARE, Hardware
from pytest_accelsmoke.process import server
from pytest_accelsmoke.process.channel import Partial
from pytest_accelsmoke.results import Device
from pytest_accelsmoke.settings import Settings

_OWN_MARKERS = ("parametrize", "skip", "skipif", "xfail", "usefixtures", "filterwarnings")


def run_site_session(
    folder: Path, working_folder: Path, found: tuple[Settings, Backend, Inventory, list[Device]], ids: list[str] | None
) -> list[SiteTest]:
    """Run the tests with these ids; with None, only list them."""
    server.step("import", "import")
    if not folder.exists():
        return []
    settings, backend, inventory, devices = found
    relay = _Relay(Hardware(settings, backend.kind, backend, inventory, devices), ids)
    # An ordinary process again, since the site's tests may start others and stop them.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.dont_write_bytecode = True
    os.chdir(working_folder)
    server.set_variables({"PYTEST_ADDOPTS": None})
    root = folder if folder.is_dir() else folder.parent
    isolation = ["-c", os.devnull, f"--rootdir={root}", f"--confcutdir={root}", "-p", "no:cacheprovider"]
    mode = ["--collect-only"] if ids is None else ["--continue-on-collection-errors", "--tb=short"]
    exit_code = pytest.main([*isolation, *mode, "-q", str(folder)], [relay])
    if exit_code in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
        raise ImportError(f"pytest could not start in {folder}")
    return relay.tests


class _Relay:
    def __init__(self, hardware: Hardware, ids: list[str] | None) -> None:
        self.tests: list[SiteTest] = []
        self._hardware, self._ids = hardware, ids
        self._reports: list[pytest.TestReport] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        # In a bare checkout there is no entry point to load it.
        if not early_config.pluginmanager.is_registered(plugin):
            early_config.pluginmanager.register(plugin, "accelsmoke")
        early_config.stash[HARDWARE] = self._hardware

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.tests.append(SiteTest(report.nodeid or "conftest.py", error=report.longreprtext))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        for item in items:
            parameters: dict[str, Any] = getattr(getattr(item, "callspec", None), "params", {})
            markers = tuple(marker.name for marker in item.iter_markers() if marker.name not in _OWN_MARKERS)
            self.tests.append(SiteTest(item.nodeid, parameters.get("_accel_device_id"), markers))
        if self._ids is not None:
            by_id = {item.nodeid: item for item in items}
            items[:] = [by_id[name] for name in self._ids if name in by_id]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._reports = []
        server.step(nodeid, restarts_clock=True)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        deciding = max(self._reports, key=lambda report: (report.failed, report.skipped))
        if isinstance(deciding.longrepr, tuple):
            message = deciding.longrepr[2].removeprefix("Skipped: ")
        else:
            message = getattr(getattr(deciding.longrepr, "reprcrash", None), "message", deciding.longreprtext)
        properties = {
            name: value for name, value in self._reports[-1].user_properties if isinstance(value, str | int | float)
        }
        seconds = sum(report.duration for report in self._reports)
        outcome = SiteOutcome(nodeid, deciding.outcome, seconds, message, deciding.longreprtext, properties)
        server.current_channel().send(Partial(outcome))
