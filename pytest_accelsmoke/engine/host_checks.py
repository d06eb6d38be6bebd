"""Runs the checks of the node itself, each in a worker without torch, since even a `stat` can hang."""

import inspect
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.checks.suite import Job, checks_up_to
from pytest_accelsmoke.engine import observation
from pytest_accelsmoke.engine.events import Report
from pytest_accelsmoke.engine.remeasure import judge_rates
from pytest_accelsmoke.host.network.inspection import EarlierLook
from pytest_accelsmoke.process.threads import in_parallel
from pytest_accelsmoke.process.tree import ProcessTree
from pytest_accelsmoke.process.worker import Worker, WorkerError, WorkerHung
from pytest_accelsmoke.results import Finding, Inspection, Record
from pytest_accelsmoke.settings import Settings


def host_jobs(settings: Settings) -> list[Job]:
    return [
        Job(check, variant=str(path) if check.each else None)
        for check in checks_up_to(settings.level)
        if check.scope == "node"
        for path in (getattr(settings, check.each) if check.each else [None])
    ]


def run_host_jobs(
    tree: ProcessTree,
    settings: Settings,
    backend: Backend | None,
    baseline: Record | None,
    last_look: EarlierLook,
    report: Report,
) -> None:
    offered = {"backend": backend, "kind": backend.kind if backend else settings.kind, "environment": dict(os.environ)}

    def run(job: Job, worker: Worker) -> Result:
        given = {**offered, "path": Path(job.variant or ""), "last_look": last_look}
        arguments = [given[name] for name in inspect.signature(job.function).parameters]
        began, limit = time.monotonic(), settings.check_limit(False) * job.check.patience
        try:
            result = Result.of(worker.call(job.function, *arguments, limit=limit) or Inspection())
        except WorkerError as error:
            worker.kill()
            result = _failed(job, error, tree.scratch)
        return replace(result, seconds=time.monotonic() - began, limit=limit)

    def run_in_turn(jobs: list[Job]) -> None:
        worker = tree.plain_worker()
        for job in jobs:
            worker = worker if worker.alive else tree.plain_worker()
            result = run(job, worker)
            report(job, judge_rates({job: result}, None, baseline, partial(run, worker=worker)).get(job, result))
        worker.kill()

    jobs = host_jobs(settings)
    # The user's paths get a worker each, so that several dead mounts cost one timeout.
    in_parallel(run_in_turn, [[job for job in jobs if not job.variant], *([job] for job in jobs if job.variant)])


def _failed(job: Job, error: WorkerError, scratch: Path) -> Result:
    if job.variant is None or not isinstance(error, WorkerHung):
        return observation.failed(observation.observe(job.check.id, error, scratch), error)
    # All nodes may share the folder, so this drains none.
    message = f"{job.variant} does not answer: {error}, as with a hung mount"
    fix = "Check the file server and the network, then remount the file system."
    return Result.of(Inspection([Finding("hang", "fail", "unknown", message, fix, "inspect")]))
