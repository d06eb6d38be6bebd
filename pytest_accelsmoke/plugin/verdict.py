"""What the readiness run and the user's own tests share: the last word of a session is the verdict."""

from collections.abc import Generator
from dataclasses import replace

import pytest

from pytest_accelsmoke.engine.publishing import publish
from pytest_accelsmoke.reports.terminal import summary_lines
from pytest_accelsmoke.results import Record
from pytest_accelsmoke.settings import Settings


class VerdictPlugin:
    # Whether the summary has the grid, and lists what was skipped.
    shows_checks = True

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self.config, self.settings = config, settings

    def conclude(self, session: pytest.Session) -> tuple[Record, int] | None:
        """The decided record and the exit code; None if there is nothing to give a verdict on."""
        raise NotImplementedError

    def lines_before_verdict(self) -> list[str]:
        return []

    @property
    def only_lists_tests(self) -> bool:
        listing = ("collectonly", "setupplan", "showfixtures", "show_fixtures_per_test")
        return any(self.config.getoption(name, False) for name in listing)

    # Outermost, so that the verdict follows pytest's own last line. `pytest_terminal_summary` is not always called.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        conclusion = self.conclude(session)
        if conclusion is None:
            return (yield)
        record, exit_code = conclusion
        if not publish(record, self.settings) and exit_code == 0:
            exit_code = pytest.ExitCode.USAGE_ERROR
        session.exitstatus = exit_code
        try:
            return (yield)
        finally:
            session.exitstatus = exit_code
            self._print_summary(record)

    def _print_summary(self, record: Record) -> None:
        if not self.config.pluginmanager.has_plugin("terminalreporter"):
            print(record.summary)
            return
        writer, verbosity = self.config.get_terminal_writer(), self.config.getoption("verbose")
        shown = record if self.shows_checks else replace(record, checks=[])
        *findings, verdict = summary_lines(shown, writer, with_grid=verbosity >= 0, everything=verbosity > 0)
        for line in [*findings, *self.lines_before_verdict(), verdict]:
            writer.line(line)
        writer.flush()
