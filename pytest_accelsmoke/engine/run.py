"""One readiness run, from discovery to the record. Its methods are for the main thread, and keep the deadline."""

import queue
import time
from collections.abc import Callable, Iterator, Sequence

from pytest_accelsmoke.checks.suite import Job, Result
from pytest_accelsmoke.engine import failures
from pytest_accelsmoke.engine.cluster.member import Member, join_cluster
from pytest_accelsmoke.engine.host_checks import host_jobs
from pytest_accelsmoke.engine.ledger import Ledger
from pytest_accelsmoke.engine.node import Node
from pytest_accelsmoke.engine.preparation import Preparation
from pytest_accelsmoke.engine.schedule import Schedule
from pytest_accelsmoke.engine.site import SiteChecks
from pytest_accelsmoke.engine.startup import Signals, Startup
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.process.threads import Task
from pytest_accelsmoke.record_file import read_record, timestamp_now
from pytest_accelsmoke.results import Action, Finding, Record
from pytest_accelsmoke.settings import Settings

_POLL_SECONDS = 0.02
# How long killed workers get to release their devices: at the end of a run, and when it must end at once.
_PATIENCE, _PATIENCE_PER_DEVICE, _PATIENCE_WHEN_STOPPED = 3.0, 1.0, 0.7


class ReadinessRun:
    def __init__(self, settings: Settings, startup: Startup, signals: Signals) -> None:
        self.settings = settings
        self.record = Record(settings.host, startup.kind, settings.level, timestamp_now(), drill=bool(settings.drills))
        self.cluster: Member | None = None
        self.plan: list[Job] = host_jobs(settings)
        self._startup, self._signals = startup, signals
        self._ledger = Ledger(self.record, settings.ignore)
        self._baseline = read_record(settings.baseline) if settings.baseline else None
        self._selected: list[Job] = []
        self._stopped_because: str | None = None
        self._preparation = Preparation(settings, startup, self._ledger, self._baseline)
        if startup.loader is not None:
            self.record.variables = startup.loader.variables
        if settings.group:
            self.cluster = join_cluster(settings, startup, self._ledger, self._baseline)

    @property
    def node(self) -> Node | None:
        return self._preparation.node

    @property
    def site(self) -> SiteChecks | None:
        return self._preparation.site

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._startup.began

    def discover(self) -> None:
        """Fill in `plan`."""
        for _ in self._while_running(Task(self._preparation.run)):
            time.sleep(_POLL_SECONDS / 4)
        if self._stopped_because is None:
            self.plan = self._preparation.plan(across_nodes=self.cluster is not None)

    def has_failed(self, job: Job) -> bool:
        return job in self._ledger.results and self._ledger.results[job].outcome == "failed"

    def results(self, selected: Sequence[Job], on_idle: Callable[[], None]) -> Iterator[tuple[Job, Result]]:
        """Run these jobs of the plan, and yield each one's result as it arrives."""
        chosen = set(selected)
        self._selected = [job for job in self.plan if job in chosen]
        if self._stopped_because is None:
            for _ in self._while_running(Task(self._check)):
                yield from self._arrivals(chosen, _POLL_SECONDS)
                on_idle()
        self._ledger.close()
        yield from self._arrivals(chosen, 0)
        yield from self._fill_in_the_rest()

    def stop(self, reason: str, finding: Finding | None = None) -> None:
        if self._stopped_because is None:
            self._stopped_because = reason
            self._ledger.add_findings([finding] if finding else [])
            self._ledger.close()

    def end_workers(self) -> None:
        self._ledger.close()
        devices = len(self.record.devices)
        patience = _PATIENCE_WHEN_STOPPED if self._stopped_because else _PATIENCE + _PATIENCE_PER_DEVICE * devices
        has_hung = any(finding.code == "hang" for finding in self._ledger.findings())
        if pids := self._startup.runtime.close(min(patience, _PATIENCE) if has_hung else patience):
            # Only a note: with no hang behind it, the driver is merely slow to let the devices go.
            message = f"a worker could not be killed: PID {', '.join(map(str, pids))} is still in a kernel call"
            fix = "If it stays, it holds its device or mount until the node is rebooted."
            action: Action = "reboot" if has_hung else "none"
            self._ledger.add_after_closing(Finding("worker-left", "note", "system", message, fix, action))

    def fill_record(self) -> Record:
        list(self._fill_in_the_rest())
        self._ledger.fill_record(self._selected)
        self.record.partial = len(self._selected) < len(self.plan)
        self.record.seconds = round(self.seconds, 2)
        return self.record

    def remarks(self) -> list[str]:
        """For the verdict line."""
        remarks = [f"partial {len(self._selected)}/{len(self.plan)}"] if self.record.partial else []
        if self.cluster is not None:
            remarks += self.cluster.remarks
        elif self.node is not None and self.node.loader.backend.kind == "tpu":
            remarks.append("this host alone, not its slice")
        return remarks

    def burn_progress(self) -> str:
        node = self.node
        burning = [d for d in node.devices if getattr(node.running.get(d.id), "id", "") == "burn"] if node else []
        if node is None or not burning:
            return ""
        latest = [samples[-1] for samples in self._preparation.health.samples.values()]
        hottest = max((sample.temperature_c or 0 for sample in latest), default=0)
        return f"burn: {node.step_of(burning[0])}" + (f", up to {hottest:.0f} C" if hottest else "")

    def _check(self) -> None:
        if self.node is not None:
            self._preparation.health.watch(self.node)
            Schedule(self.node, self._ledger, self._preparation.health, self._selected, self._baseline).run()
            if self.site is not None:
                self.site.run(self._selected)
            self._preparation.health.read_after(self.node.devices)
        self._preparation.host_checks.result()
        if self.cluster is not None:
            self.cluster.check_with_the_others(self.node, self._record_so_far())

    def _record_so_far(self) -> Record:
        self._ledger.fill_record(self._selected)
        return self.record

    def _while_running(self, task: Task[None]) -> Iterator[None]:
        while self._stopped_because is None:
            if self._signals.received:
                message = f"interrupted by {self._signals.received}: the checks had not finished"
                self.stop("interrupted", Finding("interrupted", "fail", "unknown", message, "Run it again.", "retry"))
            elif task.wait(0):
                break
            elif self.seconds > self._deadline():
                self.stop("out of time", self._out_of_time())
            else:
                yield
        try:
            if self._stopped_because is None:
                task.result()
        except InputError:
            raise
        except Exception as error:
            self.stop("accelsmoke itself failed", failures.internal_error(error))

    def _deadline(self) -> float:
        if self.node is not None:
            return self.settings.run_limit(self.node.compiles_first)
        return self.settings.run_limit(self._startup.loader is not None and self._startup.loader.backend.sole_owner)

    def _out_of_time(self) -> Finding:
        running = dict(self.node.running) if self.node else {}
        doing = ", ".join(f"{job.id} on {device}" for device, job in list(running.items())[:4])
        stage = doing or ("the checks" if self.node else "the imports or discovery")
        message = f"out of time: the deadline of {self._deadline():g} s passed during {stage}"
        return Finding("out-of-time", "fail", "unknown", message, "Run again with a longer --accel-deadline.", "retry")

    def _arrivals(self, wanted: set[Job], wait: float) -> Iterator[tuple[Job, Result]]:
        while True:
            try:
                job = self._ledger.arrivals.get(timeout=wait)
            except queue.Empty:
                return
            wait = 0
            if job in wanted:
                yield job, self._ledger.results[job]

    def _fill_in_the_rest(self) -> Iterator[tuple[Job, Result]]:
        missing = [job for job in self._selected if job not in self._ledger.results]
        if missing and not any(finding.severity == "fail" for finding in self._ledger.findings()):
            error = LookupError(f"no result came for {missing[0].id}")
            self._ledger.add_after_closing(failures.internal_error(error))
        for job in missing:
            self._ledger.results[job] = Result.not_run(self._stopped_because or "an earlier failure")
            yield job, self._ledger.results[job]
