"""The readiness run as a pytest plugin: pytest collects and reports, and workers do the running."""

import inspect
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_accelsmoke.checks.spec import LEVELS
from pytest_accelsmoke.checks.suite import Job, Result
from pytest_accelsmoke.engine import failures
from pytest_accelsmoke.engine.publishing import concluded, publish, publish_start
from pytest_accelsmoke.engine.run import ReadinessRun
from pytest_accelsmoke.engine.startup import Signals, Startup
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.plugin.verdict import VerdictPlugin
from pytest_accelsmoke.results import Finding, Record
from pytest_accelsmoke.settings import Settings
from pytest_accelsmoke.text import one_line

_JOB = pytest.StashKey[Job]()
_MARKERS = {
    **{level: f"a check of the {level} level" for level in LEVELS},
    "group": "a check that needs a process group",
}


class ReadinessPlugin(VerdictPlugin):
    def __init__(self, config: pytest.Config, settings: Settings, startup: Startup, signals: Signals) -> None:
        super().__init__(config, settings)
        self._run = ReadinessRun(settings, startup, signals)
        self._progress = ""
        for name, meaning in _MARKERS.items():
            config.addinivalue_line("markers", f"{name}: {meaning}")
        if not self.only_lists_tests:
            publish_start(self._run.record, settings)

    def pytest_sessionstart(self) -> None:
        config = self.config
        if hasattr(config, "cache"):
            # pytest would leave .pytest_cache in the folder, or warn that it cannot.
            config.cache.set = lambda key, value: None  # type: ignore[method-assign]
        reporter: Any = config.pluginmanager.get_plugin("terminalreporter")
        if reporter is not None and config.getoption("verbose") <= 0:
            # Devices finish in any order, and the summary tells each failure once, as a sentence.
            reporter.showfspath = False
            if config.getoption("tbstyle") == "auto" and config.getoption("reportchars") == "fE":
                config.option.tbstyle, reporter.reportchars = "no", ""

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        try:
            self._run.discover()
        except InputError as error:
            raise pytest.UsageError(one_line(str(error))) from None
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool:
        """Overrules the folder's own patterns, and keeps plugins such as doctest away from the helper modules."""
        return collection_path.is_file() and not collection_path.name.startswith("test_")

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, obj: object) -> list[pytest.Item] | None:
        return None if self._jobs_of(obj) else []

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Every argument is given the job. The real arguments exist only in the worker."""
        names = list(inspect.signature(metafunc.function).parameters)
        jobs = self._jobs_of(metafunc.function)
        labels = ["-".join(filter(None, (job.device, job.variant))) or "node" for job in jobs]
        metafunc.parametrize(names, [[job] * len(names) for job in jobs], ids=labels)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        job: Job = next(iter(item.callspec.params.values()))  # type: ignore[attr-defined]
        item.stash[_JOB] = job
        item.extra_keyword_matches.add(job.id)
        item.add_marker(job.check.level)
        if job.check.scope in ("group", "nodes"):
            item.add_marker("group")
        if self._run.site is not None and job in self._run.site.tests:
            for name in self._run.site.tests[job].markers:
                self.config.addinivalue_line("markers", f"{name}: a marker of the site's checks")
                item.add_marker(name)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        # What has already failed cannot be deselected: the verdict counts it, so the reports must show it.
        failed = [item for item in items if self._run.has_failed(item.stash[_JOB])]
        items[:] = [item for item in items if item not in failed]
        yield
        order = {job: position for position, job in enumerate(self._run.plan)}
        items[:] = sorted([*items, *failed], key=lambda item: order[item.stash[_JOB]])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed:
            raise session.Interrupted("the bundled checks could not be collected")
        if self.only_lists_tests:
            return True
        items = {item.stash[_JOB]: item for item in session.items}
        for job, result in self._run.results(list(items), self._show_progress):
            self._write_progress("")
            self._report(items[job], result)
            if session.shouldfail or session.shouldstop:
                self._run.stop("stopped at a failure")
                break
        return True

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._run.stop("accelsmoke itself failed", failures.internal_error(excinfo.value))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        message = f"interrupted: {excinfo.value}"
        self._run.stop("interrupted", Finding("interrupted", "fail", "unknown", message, "Run it again.", "retry"))

    def conclude(self, session: pytest.Session) -> tuple[Record, int] | None:
        if self.only_lists_tests or session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            return None
        cluster = self._run.cluster
        if cluster is not None and cluster.ruling is not None:
            if self.settings.json is not None and self.settings.json.is_file():
                publish(self._concluded()[0], self.settings)
            cluster.part()
        self._run.end_workers()
        record, exit_code = self._concluded()
        return record, (cluster.ruling["exit_code"] if cluster and cluster.ruling else 0) or exit_code

    def lines_before_verdict(self) -> list[str]:
        cluster = self._run.cluster
        if cluster is None or cluster.ruling is None or cluster.placement.rank != 0 or not cluster.placement.address:
            return []
        return ["accelsmoke group: " + "  ".join(map(one_line, cluster.ruling["summary"].split("  ")))]

    def _concluded(self) -> tuple[Record, int]:
        run = self._run
        return concluded(
            run.fill_record(), self.settings, run.remarks(), run.node.inventory.runtime if run.node else None
        )

    def _jobs_of(self, function: object) -> list[Job]:
        check = getattr(function, "check", None) if inspect.isfunction(function) else None
        return [job for job in self._run.plan if job.check == check]

    def _report(self, item: pytest.Item, result: Result) -> None:
        longrepr: Any = None
        if result.outcome == "skipped":
            longrepr = (str(item.path), item.location[1] or 0, f"Skipped: {result.detail}")
        elif result.outcome == "failed":
            longrepr = _as_sentences(result, with_traceback=self.config.getoption("verbose") > 0)
        common: dict[str, Any] = {
            "nodeid": item.nodeid,
            "location": item.location,
            "keywords": dict.fromkeys(item.keywords, 1),
            "user_properties": list(result.metrics.items()),
        }
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in (
            pytest.TestReport(when="setup", outcome="passed", longrepr=None, **common),
            pytest.TestReport(
                when="call", outcome=result.outcome, longrepr=longrepr, duration=result.seconds, **common
            ),
            pytest.TestReport(when="teardown", outcome="passed", longrepr=None, **common),
        ):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def _show_progress(self) -> None:
        """After the dots of a terminal. The cursor goes back, so that pytest writes on as if it were not there."""
        reporter: Any = self.config.pluginmanager.get_plugin("terminalreporter")
        text = self._run.burn_progress() if reporter and reporter.isatty else ""
        if text != self._progress:
            self._write_progress(text)

    def _write_progress(self, text: str) -> None:
        if text or self._progress:
            self._progress = text
            # Save the cursor, erase, write with wrapping off, and restore.
            sys.stdout.write(f"\x1b7\x1b[K\x1b[?7l {text}\x1b[?7h\x1b8")
            sys.stdout.flush()


def _as_sentences(result: Result, with_traceback: bool) -> str:
    lines = []
    for finding in result.findings:
        if finding.severity == "fail":
            lines += [one_line(f"{finding.device or ''} {finding.message}"), f"fix: {one_line(finding.fix)}"]
    if with_traceback:
        lines += [
            "",
            *(" " * (len(line) - len(line.lstrip())) + one_line(line) for line in result.traceback.splitlines()),
        ]
    return "\n".join(lines) or "failed"
