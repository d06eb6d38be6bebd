"""A site's own tests (--accel-checks), run by a second pytest inside a worker."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from pytest_accelsmoke.analysis.blame import blame_node
from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.checks.suite import Job, check_named
from pytest_accelsmoke.engine import observation
from pytest_accelsmoke.engine.events import Report
from pytest_accelsmoke.engine.pool import WorkerPool
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import working_folder
from pytest_accelsmoke.process.worker import WorkerError
from pytest_accelsmoke.results import DRAIN_BLAMES, Blame, Finding, Outcome
from pytest_accelsmoke.text import one_line, suggestion

# What a test may say of its own failure, with `record_property`. The first is the default.
_CHOICES = {"blame": ("unknown", *get_args(Blame)[:-1]), "severity": ("fail", "warn")}


@dataclass(frozen=True)
class SiteTest:
    id: str
    device: str | None = None
    markers: tuple[str, ...] = ()
    # Why its file could not be collected.
    error: str | None = None


@dataclass(frozen=True)
class SiteOutcome:
    id: str
    outcome: Outcome
    seconds: float
    message: str
    traceback: str
    # What the test gave to `record_property`.
    properties: dict[str, Any]


class SiteChecks:
    def __init__(self, folder: Path, pool: WorkerPool, report: Report) -> None:
        """Collects the folder's tests."""
        self._folder, self._pool, self._report = folder, pool, report
        self._waiting: dict[str, Job] = {}
        try:
            tests: list[SiteTest] = self._call(None)
        except WorkerError as error:
            tests = [SiteTest(folder.name, error=f"{error}\n{error.output}")]
        if not tests:
            raise InputError(f"--accel-checks: {folder} does not exist or holds no test; pytest looks for test_*.py")
        self.tests = {Job(check_named("site"), test.device, test.id): test for test in tests}
        for job, test in self.tests.items():
            if test.error is not None:
                lines = (line.removeprefix("E ") for line in reversed(test.error.splitlines()) if line.startswith("E "))
                seen = f"{test.id}: {one_line(next(lines, test.error), 300)}"
                report(job, _broken(f"the site's checks could not be collected: {seen}", test.error))

    def run(self, selected: list[Job]) -> None:
        # The tests open the devices for themselves.
        self._pool.release(self._pool.node.devices)
        self._waiting = {test.id: job for job, test in self.tests.items() if job in selected and test.error is None}
        while self._waiting:
            try:
                self._call(list(self._waiting))
                return
            except WorkerError as error:
                # Tests run in order, so the first without a result is the one that hung or crashed.
                for name in list(self._waiting)[:1]:
                    job = self._waiting.pop(name)
                    failure = observation.observe("site", error, self._pool.loader.tree.scratch)
                    self._report(job, observation.failed(failure, error, job.device))

    def _call(self, ids: list[str] | None) -> Any:
        """With None, only collect."""
        node, worker = self._pool.node, self._pool.loader.worker_for_checks()
        worker.on_partial = self._take
        hardware = (node.settings, node.backend, node.inventory, node.devices)
        try:
            return worker.call(_session, self._folder, working_folder() or Path("/"), hardware, ids, limit=node.limit)
        finally:
            worker.kill()

    def _take(self, seen: SiteOutcome) -> None:
        job = self._waiting.pop(seen.id)
        self._report(job, _result(job, seen))


def _session(*arguments: Any) -> list[SiteTest]:
    from pytest_accelsmoke.plugin.site_session import run_site_session

    return run_site_session(*arguments)


def _result(job: Job, seen: SiteOutcome) -> Result:
    metrics = {name: float(value) for name, value in seen.properties.items() if isinstance(value, int | float)}
    said = {name: str(seen.properties.get(name, choices[0])).strip().lower() for name, choices in _CHOICES.items()}
    for name, choices in _CHOICES.items():
        if said[name] not in choices:
            advice = f"choose from {', '.join(choices)}{suggestion(said[name], choices)}"
            return _broken(
                f"a site's check has an unknown {name}: {seen.id} says {one_line(said[name], 40)!r}; {advice}",
                seen.traceback,
            )
    if seen.outcome != "failed":
        return Result(seen.outcome, seen.seconds, metrics, seen.message or None)
    # Only the test knows whose fault its failure is, and how grave.
    blame: Any = said["blame"]
    message = f"{seen.id.rpartition('::')[2]} failed: {one_line(seen.message, 400)} ({seen.id})"
    fix = str(seen.properties.get("fix", "See the site's test; -v shows its traceback."))
    finding = Finding("site-check", "fail", blame, message, fix, "inspect", job.device)
    finding = blame_node(finding, blame, "site") if blame in DRAIN_BLAMES else finding
    if said["severity"] == "warn":
        return Result(
            "passed", seen.seconds, metrics, findings=[replace(finding, code="site-warning", severity="warn")]
        )
    return Result("failed", seen.seconds, metrics, findings=[finding], traceback=seen.traceback)


def _broken(message: str, traceback: str) -> Result:
    finding = Finding("internal-error", "fail", "environment", message, "Repair that file; -v shows more.", "configure")
    return Result("failed", findings=[finding], traceback=traceback)
