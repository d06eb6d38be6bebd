"""The readiness run as a pytest plugin: pytest collects and reports, and workers do the running."""

import inspect
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.checks.spec import LEVELS
from pytest_accelsmoke.checks.suite import Job
from pytest_accelsmoke.engine.observation import own_trouble
from pytest_accelsmoke.engine.publishing import Conclusion
from pytest_accelsmoke.engine.run import Run
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.options import COMMAND
from pytest_accelsmoke.plugin.verdict import VerdictPlugin
from pytest_accelsmoke.reports.terminal import ProgressLine
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import one_line

_JOB = pytest.StashKey[Job]()
_MARKERS = {
    **{level: f"a check of the {level} level" for level in LEVELS},
    "group": "a check that needs a process group",
}


class ReadinessPlugin(VerdictPlugin):
    def __init__(self, config: pytest.Config, run: Run) -> None:
        super().__init__(config)
        self._run = run
        self._command: Any = config.pluginmanager.get_plugin(COMMAND)
        for name, meaning in _MARKERS.items():
            config.addinivalue_line("markers", f"{name}: {meaning}")
        run.announce(self.only_lists_tests)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        config = self.config
        if hasattr(config, "cache"):
            # pytest would leave .pytest_cache in the folder, or warn that it cannot.
            config.cache.set = lambda key, value: None  # type: ignore[method-assign]
        reporter: Any = config.pluginmanager.get_plugin("terminalreporter")
        if reporter is not None and self.verbosity <= 0:
            # Devices finish in any order, and the summary tells each failure once, as a sentence.
            reporter.showfspath = False
            if config.getoption("tbstyle") == "auto" and config.getoption("reportchars") == "fE":
                config.option.tbstyle, reporter.reportchars = "no", ""
        if self._command is not None and not self.only_lists_tests:
            config.option.verbose = -2  # The command prints no banner of pytest's, and no count.

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self) -> Generator[None, Any, Any]:
        category, letter, word = yield
        return category, "" if self._command else letter, word

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        try:
            self._run.prepare()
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
        failed = [item for item in items if self._run.result_of(item.stash[_JOB]).outcome == "failed"]
        items[:] = [item for item in items if item not in failed]
        yield
        order = {job: position for position, job in enumerate(self._run.plan)}
        items[:] = sorted([*items, *failed], key=lambda item: order[item.stash[_JOB]])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed:
            self._run.stop("accelsmoke itself failed", own_trouble(ImportError("pytest could not collect the checks")))
            return True
        if self.only_lists_tests:
            return True
        items = {item.stash[_JOB]: item for item in session.items}
        progress = ProgressLine()
        for job, result in self._run.results(list(items), lambda: progress.show(self._run.burn_progress())):
            progress.show("")
            self._report(items[job], result)
            if session.shouldfail or session.shouldstop:
                self._run.stop("stopped at a failure")
                break
        return True

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._run.stop("accelsmoke itself failed", own_trouble(excinfo.value))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        message = f"interrupted: {excinfo.value}"
        self._run.stop("interrupted", Finding("interrupted", "fail", "unknown", message, "Run it again.", "retry"))

    def conclude(self, session: pytest.Session) -> Conclusion:
        conclusion = self._run.finish()
        if self._command is not None:
            self._command.record = conclusion.record
        return conclusion

    def _jobs_of(self, function: object) -> list[Job]:
        check = getattr(function, "check", None) if inspect.isfunction(function) else None
        return [job for job in self._run.plan if job.check == check]

    def _report(self, item: pytest.Item, result: Result) -> None:
        longrepr: Any = None
        if result.outcome == "skipped":
            longrepr = (str(item.path), item.location[1] or 0, f"Skipped: {result.detail}")
        elif result.outcome == "failed":
            longrepr = _as_sentences(result, with_traceback=self.verbosity > 0)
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
