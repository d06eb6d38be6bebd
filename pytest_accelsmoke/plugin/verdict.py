"""What the readiness run and the user's own tests share: the last word of a session is the verdict."""

import sys
from collections.abc import Generator
from dataclasses import replace

import pytest

from pytest_accelsmoke.engine.publishing import Conclusion
from pytest_accelsmoke.reports.terminal import summary_lines


class VerdictPlugin:
    # Whether the summary has the grid, and lists what was skipped.
    shows_checks = True

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.verbosity: int = config.getoption("verbose", 0)

    def conclude(self, session: pytest.Session) -> Conclusion:
        """Decide the verdict, and write the files that were asked for."""
        raise NotImplementedError

    @property
    def only_lists_tests(self) -> bool:
        listing = ("collectonly", "setupplan", "showfixtures", "show_fixtures_per_test")
        return any(self.config.getoption(name, False) for name in listing)

    # Outermost, so that the verdict follows pytest's own last line. `pytest_terminal_summary` is not always called.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        if self.only_lists_tests or session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            return (yield)
        conclusion = self.conclude(session)
        session.exitstatus = conclusion.exit_code
        try:
            return (yield)
        finally:
            session.exitstatus = conclusion.exit_code
            self._print_summary(conclusion)

    def _print_summary(self, conclusion: Conclusion) -> None:
        record = conclusion.record if self.shows_checks else replace(conclusion.record, checks=[])
        for error in conclusion.errors:
            print(f"ERROR: {error}", file=sys.stderr)
        if not self.config.pluginmanager.has_plugin("terminalreporter"):
            print(record.summary)
            return
        writer = self.config.get_terminal_writer()
        for line in summary_lines(record, writer, self.verbosity >= 0, self.verbosity > 0, conclusion.group_line):
            writer.line(line)
        writer.flush()
