"""The runs of a selftest: healthy ones at each level, then one for each drill."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.checks.spec import LEVELS
from pytest_accelsmoke.checks.suite import Job
from pytest_accelsmoke.engine.run import Run
from pytest_accelsmoke.record_file import record_json
from pytest_accelsmoke.results import Record
from pytest_accelsmoke.settings import FAULTS, Drill, Settings

# The hang is waited for this long, or for this many times the slowest healthy check.
_LEAST_SECONDS_OF_HANG, _HANG_OVER_SLOWEST = 5.0, 5
# Every back end's workload runs this operation.
_OPERATION_DRILL = "op:silu"


@dataclass(frozen=True)
class Trial:
    record: Record
    results: dict[Job, Result]
    drill: Drill | None = None


def run_trials(settings: Settings, runs: int) -> Iterator[Trial]:
    """Yield each run as it ends. A node on which no device can be checked gets one run only."""
    healthy: dict[str, list[Trial]] = {}
    for level in LEVELS:
        for number in range(runs):
            # It starts cold each time, and would take longer than all the rest.
            trial = _trial(replace(settings, level=level), without=("compile",) if number else ())
            healthy.setdefault(level, []).append(trial)
            yield trial
            if not any(device.verdict in ("ready", "degraded") for device in trial.record.devices):
                return
    quick = healthy["quick"]
    device = quick[0].record.devices[-1].id
    slowest = max(
        result.seconds for trial in quick for job, result in trial.results.items() if job.check.scope == "device"
    )
    with tempfile.TemporaryDirectory(prefix="accelsmoke-") as folder:
        baseline = Path(folder, "baseline.json")
        baseline.write_text(record_json(_fastest([trial.record for trial in healthy["standard"]])))
        for fault in (*FAULTS, _OPERATION_DRILL):
            drill = replace(settings, level="quick", drills=(Drill(fault, device),))
            if fault == "hang":
                drill = replace(drill, timeout=round(max(_LEAST_SECONDS_OF_HANG, _HANG_OVER_SLOWEST * slowest)))
            elif fault == "slow":
                drill = replace(drill, level="standard", baseline=baseline, ignore=settings.ignore - {"slow"})
            yield _trial(drill)


def _trial(settings: Settings, without: tuple[str, ...] = ()) -> Trial:
    run = Run(settings)
    record = run.complete(without=without).record
    return Trial(record, {job: run.result_of(job) for job in run.plan}, next(iter(settings.drills), None))


def _fastest(records: list[Record]) -> Record:
    """Return the first record with the best readings of all, so that a disturbed run cannot hide the slow drill."""
    readings = [check for record in records for check in record.checks]

    def best(check_id: str, metric: str) -> float:
        return max(check.metrics.get(metric, 0.0) for check in readings if check.id == check_id)

    checks = [replace(one, metrics={name: best(one.id, name) for name in one.metrics}) for one in records[0].checks]
    return replace(records[0], checks=checks)
