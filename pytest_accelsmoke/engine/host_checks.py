"""Runs the checks of the node itself, each in a worker without torch, since even a `stat` can hang."""

import os
import time
from pathlib import Path

from pytest_accelsmoke.checks.suite import Job, Result, check_named
from pytest_accelsmoke.engine import failures
from pytest_accelsmoke.engine.ledger import Ledger
from pytest_accelsmoke.engine.loader import Runtime
from pytest_accelsmoke.process.threads import in_parallel
from pytest_accelsmoke.process.worker import WorkerError, WorkerHung
from pytest_accelsmoke.results import Finding, Inspection
from pytest_accelsmoke.settings import Settings


def host_jobs(settings: Settings) -> list[Job]:
    return [
        *(Job(check_named(name)) for name in ("packages", "variables", "resources")),
        *(Job(check_named("path"), variant=str(path)) for path in settings.paths),
        *(Job(check_named("checkpoint"), variant=str(path)) for path in settings.checkpoints),
    ]


def run_host_jobs(runtime: Runtime, settings: Settings, kind: str, ledger: Ledger) -> None:
    def run_in_turn(jobs: list[Job]) -> None:
        worker = runtime.plain_worker()
        for job in jobs:
            worker = worker if worker.alive else runtime.plain_worker()
            began = time.monotonic()
            try:
                inspection = worker.call(job.function, *_arguments(job, kind), limit=settings.check_limit(False))
                result = ledger.absorb(inspection, time.monotonic() - began)
            except WorkerError as error:
                worker.kill()
                result = _failed(job, error, runtime.scratch, time.monotonic() - began)
            ledger.add(job, result)
        worker.kill()

    jobs = host_jobs(settings)
    # The user's paths get a worker each, so that several dead mounts cost one timeout.
    in_parallel(run_in_turn, [[job for job in jobs if not job.variant], *([job] for job in jobs if job.variant)])


def _arguments(job: Job, kind: str) -> tuple[object, ...]:
    if job.variant is not None:
        return (Path(job.variant),)
    return (kind, dict(os.environ)) if job.check.id == "variables" else (kind,)


def _failed(job: Job, error: WorkerError, scratch: Path, seconds: float) -> Result:
    if job.variant is None or not isinstance(error, WorkerHung):
        return failures.failed(job, error, scratch, seconds)
    message = f"{job.variant} does not answer: {error}, as with a hung mount"
    fix = "Check the file server and the network, then remount the file system."
    return Result.of(Inspection([Finding("hang", "fail", "system", message, fix, "inspect")]), seconds)
