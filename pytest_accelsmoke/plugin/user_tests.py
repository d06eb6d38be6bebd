"""The verdict on a user's own tests, when --accel is typed together with a path."""

import pickle
import time
from typing import Any

import pytest

from pytest_accelsmoke.engine.publishing import Conclusion, concluded, publish, publish_start
from pytest_accelsmoke.plugin.hardware import WORKER_INPUT, hardware_of
from pytest_accelsmoke.plugin.verdict import VerdictPlugin
from pytest_accelsmoke.record_file import timestamp_now
from pytest_accelsmoke.results import CheckResult, Finding, Record
from pytest_accelsmoke.settings import Settings
from pytest_accelsmoke.text import one_line

_UNFINISHED = {pytest.ExitCode.INTERRUPTED: "interrupted", pytest.ExitCode.INTERNAL_ERROR: "internal-error"}


class UserTestsPlugin(VerdictPlugin):
    shows_checks = False

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        super().__init__(config)
        self.settings = settings
        self._began = time.monotonic()
        self._record = Record(settings.host, settings.kind, "user", timestamp_now())
        if not self.only_lists_tests:
            publish_start(self._record, settings)
        self._hardware = hardware_of(config)
        self._record.accel = self._hardware.kind
        self._record.stack = self._hardware.inventory.stack
        self._record.findings += self._hardware.failures
        self._refuse_to_split_a_tpu()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Every worker of xdist must collect the same tests, so all are given the same devices."""
        node.workerinput[WORKER_INPUT] = pickle.dumps(self._hardware)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        devices = getattr(report, "accel_devices", [])
        if report.when == "call" or report.failed:
            checks = (CheckResult(report.nodeid, device, report.outcome, report.duration) for device in devices)
            self._record.checks += checks
        if report.failed and not self._hardware.failures:
            crash = getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longreprtext)
            message = f"{report.nodeid.rpartition('::')[2].partition('[')[0]} failed: {one_line(crash, 200)}"
            device = devices[0] if len(devices) == 1 else None
            fix = f"See the test's traceback. To judge the node itself: accelsmoke check --accel={self._hardware.kind}"
            self._record.findings.append(Finding("test-failed", "fail", "unknown", message, fix, "inspect", device))

    def conclude(self, session: pytest.Session) -> Conclusion:
        record = self._record
        if code := _UNFINISHED.get(session.exitstatus):  # type: ignore[call-overload]
            message = "the tests did not finish: see pytest's report above"
            record.findings.append(Finding(code, "fail", "unknown", message, "Run them again.", "retry"))
        used = {check.device for check in record.checks if check.outcome != "skipped"}
        record.devices = [device for device in self._hardware.devices if device.id in used or not used]
        record.seconds = round(time.monotonic() - self._began, 2)
        record, exit_code = concluded(record, self.settings, ["user tests"], self._hardware.inventory.runtime)
        # Another plugin may have failed the run, as for too little coverage.
        return publish(record, exit_code or session.exitstatus, self.settings)

    def _refuse_to_split_a_tpu(self) -> None:
        backend, traits = self._hardware.backend, self._hardware.inventory.traits.values()
        has_one_owner = (
            backend is not None and backend.effective_layout.sole_owner and not all(one.is_host for one in traits)
        )
        if has_one_owner and len(self.config.getoption("tx", None) or ()) > 1:
            raise pytest.UsageError("a TPU admits one process at a time, so its tests cannot run under -n")
