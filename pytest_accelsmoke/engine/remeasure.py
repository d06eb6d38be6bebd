"""Judges the rates of one check, and measures a doubtful one again before it counts."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from pytest_accelsmoke.analysis import rates
from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.checks.suite import Job
from pytest_accelsmoke.engine.node import Node
from pytest_accelsmoke.host.readings import DeviceFacts
from pytest_accelsmoke.metrics import judged_rates
from pytest_accelsmoke.results import Record

# Pauses before each new reading, so that a passing disturbance can pass.
_PAUSES = (0.0, 0.2, 0.5)


def judge_rates(
    results: Mapping[Job, Result],
    node: Node | None,
    baseline: Record | None,
    measure: Callable[[Job], Result],
    is_shared: Callable[[Job], bool] = lambda job: False,
) -> dict[Job, Result]:
    """Return those of one check's results that have rates, with the best readings and a finding where they are slow."""
    best = {
        job: result for job, result in results.items() if result.outcome == "passed" and judged_rates(result.metrics)
    }
    if not best:
        return {}
    first, jobs = next(iter(best)), {job.device: job for job in best}

    def subjects() -> dict[Job, rates.Subject]:
        return {job: _subject(job, result, node) for job, result in best.items() if result.outcome == "passed"}

    def shortfalls() -> list[rates.Shortfall]:
        return rates.shortfalls(first.id, list(subjects().values()), baseline)

    for pause in () if first.check.is_sustained else _PAUSES:
        doubtful = [jobs[shortfall.device] for shortfall in shortfalls() if shortfall.is_certain]
        time.sleep(pause if doubtful else 0)
        for job in doubtful:
            again, metrics = measure(job), best[job].metrics
            metrics = metrics | {name: max(value, metrics.get(name, value)) for name, value in again.metrics.items()}
            # A wrong value counts at once, in a second reading too.
            best[job] = replace(again if again.outcome == "failed" else best[job], metrics=metrics)
    slow = {jobs[one.device]: [one.finding(first.id)] for one in shortfalls() if not is_shared(jobs[one.device])}
    everyone = subjects()
    for job, subject in everyone.items():
        is_rated = rates.can_be_judged(first.id, subject, list(everyone.values()), baseline)
        best[job] = replace(
            best[job],
            findings=best[job].findings + slow.get(job, []),
            is_rated=is_rated,
            not_checked=best[job].not_checked + rates.without_floors(subject),
        )
    return best


def _subject(job: Job, result: Result, node: Node | None) -> rates.Subject:
    if node is None:
        return rates.Subject(None, result.metrics, DeviceFacts(), is_host=True)
    device = node.device(job.device)
    traits = node.inventory.traits[device.id]
    return rates.Subject(device, result.metrics, node.facts_of(device), traits.is_host, traits.multiprocessors)
