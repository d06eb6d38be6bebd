"""A site's own tests (--accel-checks), run by a second pytest inside a worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pytest_accelsmoke.checks.suite import Job, Result, check_named
from pytest_accelsmoke.engine import failures
from pytest_accelsmoke.engine.ledger import Ledger
from pytest_accelsmoke.engine.node import Node
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.process.worker import WorkerError
from pytest_accelsmoke.results import Blame, Finding, Outcome
from pytest_accelsmoke.text import one_line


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
    def __init__(self, folder: Path, node: Node, ledger: Ledger) -> None:
        self._folder, self._node, self._ledger = folder, node, ledger
        self._working_folder = Path.cwd()
        try:
            tests: list[SiteTest] = self._call(None)
        except WorkerError as error:
            tests = [SiteTest(folder.name, error=f"{error}\n{error.output}")]
        if not tests:
            raise InputError(f"--accel-checks: {folder} does not exist or holds no test; pytest looks for test_*.py")
        self.tests = {Job(check_named("site"), test.device, test.id): test for test in tests}
        self.jobs = list(self.tests)
        for job, test in self.tests.items():
            if test.error is not None:
                ledger.add(job, _uncollected(test.id, test.error))

    def run(self, selected: list[Job]) -> None:
        # The tests open the devices for themselves.
        self._node.release(self._node.devices)
        waiting = [job for job in selected if job in self.tests]
        while waiting := self._unfinished(waiting):
            try:
                self._call({str(job.variant): job for job in waiting})
                return
            except WorkerError as error:
                # Tests run in order, so the first without a result is the one that hung or crashed.
                for job in self._unfinished(waiting)[:1]:
                    self._ledger.add(job, failures.failed(job, error, self._node.loader.runtime.scratch))
                    waiting.remove(job)

    def _unfinished(self, jobs: list[Job]) -> list[Job]:
        return [job for job in jobs if job not in self._ledger.results]

    def _call(self, jobs: dict[str, Job] | None) -> Any:
        """With None, only collect."""
        node = self._node
        worker = node.loader.worker_for_checks()
        if jobs is not None:
            worker.on_partial = lambda outcome: self._ledger.add(jobs[outcome.id], _result(jobs[outcome.id], outcome))
        hardware = (node.settings, node.loader.backend, node.inventory, node.devices)
        ids = None if jobs is None else list(jobs)
        try:
            return worker.call(_session, self._folder, self._working_folder, hardware, ids, limit=node.limit)
        finally:
            worker.kill()


def _session(*arguments: Any) -> list[SiteTest]:
    from pytest_accelsmoke.plugin.site_session import run_site_session

    return run_site_session(*arguments)


def _result(job: Job, seen: SiteOutcome) -> Result:
    metrics = {name: float(value) for name, value in seen.properties.items() if isinstance(value, int | float)}
    if seen.outcome != "failed":
        return Result(seen.outcome, seen.seconds, metrics, seen.message or None)
    # Only the test knows whose fault its failure is.
    blame = seen.properties.get("blame")
    finding = Finding(
        "site-check",
        "fail",
        blame if blame in get_args(Blame) else "unknown",  # type: ignore[arg-type]
        f"{seen.id.rpartition('::')[2]} failed: {one_line(seen.message, 400)} ({seen.id})",
        str(seen.properties.get("fix", "See the site's test; -v shows its traceback.")),
        "inspect",
        job.device,
    )
    return Result("failed", seen.seconds, metrics, findings=[finding], traceback=seen.traceback)


def _uncollected(name: str, error: str) -> Result:
    last_line = next((line for line in reversed(error.splitlines()) if line.startswith("E ")), error)
    message = f"the site's checks could not be collected: {name}: {one_line(last_line.removeprefix('E '), 300)}"
    finding = Finding("internal-error", "fail", "environment", message, "Repair that file; -v shows more.", "configure")
    return Result("failed", findings=[finding], traceback=error)
