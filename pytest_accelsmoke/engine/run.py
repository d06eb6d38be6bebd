"""One readiness run, from its settings to its record. Its methods are for one thread, which keeps the deadline."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pytest_accelsmoke.analysis.blame import blame_node
from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.analysis.policy import with_policy
from pytest_accelsmoke.checks.suite import Job, check_named
from pytest_accelsmoke.engine import judging, network, occupancy, planning
from pytest_accelsmoke.engine.cluster.member import Member, join_cluster
from pytest_accelsmoke.engine.discovery import Discovery, discover, look_at_layers, without_repeats
from pytest_accelsmoke.engine.events import Inbox
from pytest_accelsmoke.engine.health import Health
from pytest_accelsmoke.engine.host_checks import host_jobs, run_host_jobs
from pytest_accelsmoke.engine.log import logging_to
from pytest_accelsmoke.engine.node import Node
from pytest_accelsmoke.engine.observation import own_trouble
from pytest_accelsmoke.engine.pool import WorkerPool
from pytest_accelsmoke.engine.publishing import Conclusion, concluded, publish, publish_start
from pytest_accelsmoke.engine.record import filled, missed_drills
from pytest_accelsmoke.engine.schedule import Schedule
from pytest_accelsmoke.engine.site import SiteChecks
from pytest_accelsmoke.engine.startup import Startup
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.host.network.inspection import EarlierLook
from pytest_accelsmoke.process.signals import Signals
from pytest_accelsmoke.process.threads import Task
from pytest_accelsmoke.process.tree import ProcessTree
from pytest_accelsmoke.record_file import read_record, timestamp_now
from pytest_accelsmoke.results import Device, Finding, Inspection, Record
from pytest_accelsmoke.settings import Settings
from pytest_accelsmoke.text import one_line
from pytest_accelsmoke.verdict import is_inconclusive

T = TypeVar("T")

_POLL_SECONDS = 0.005
# How long killed workers get to release their devices: at the end of a run, and when it must end at once.
_PATIENCE, _PATIENCE_PER_DEVICE, _PATIENCE_WHEN_STOPPED = 3.0, 1.0, 0.7
_log = logging.getLogger(__name__)


class _Stopped(Exception):
    """The run was interrupted, or its deadline has passed."""


class Run:
    """Call `complete`; or, to choose among the checks and see each result, `announce`, `prepare`,
    `results`, `finish` and `close`.
    """

    def __init__(
        self,
        settings: Settings,
        startup: Startup | None = None,
        signals: Signals | None = None,
        last_look: EarlierLook | None = None,
    ) -> None:
        """`last_look` is for a caller that replaces the node's last record by itself."""
        self.settings = settings
        self.plan: list[Job] = []
        self.site: SiteChecks | None = None
        self._startup, self._signals = startup or Startup(settings.kind), signals
        self._header = Record(
            settings.host, self._startup.kind, settings.level, timestamp_now(), drill=bool(settings.drills)
        )
        self._inbox = Inbox()
        self._selected: list[Job] = []
        self._stopped_because: str | None = None
        self._baseline: Record | None = None
        self._last_look = last_look or EarlierLook()
        self._host_checks: Task[None]
        self._health: Health | None = None
        self._pool: WorkerPool | None = None
        self._cluster: Member | None = None
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._startup.close)

    def complete(self, on_idle: Callable[[], None] = lambda: None, without: Collection[str] = ()) -> Conclusion:
        """Run all checks but those named, and write the files asked for. Raises InputError for a wrong option."""
        try:
            self.announce()
            self.prepare()
            for _ in self.results([job for job in self.plan if job.id not in without], on_idle):
                pass
            return self.finish()
        finally:
            self.close()

    def announce(self, only_lists: bool = False) -> None:
        """Replace the last run's record with one that says that this run has not finished."""
        settings = self.settings
        try:
            self._baseline = read_record(settings.baseline) if settings.baseline else None
            if not self._last_look.has_ports:
                self._last_look = network.last_look(settings, self._baseline)
        finally:
            # After the baseline, which may be the very file that this replaces.
            if not only_lists:
                publish_start(self._header, settings)
        if settings.log:
            self._cleanup.enter_context(logging_to(settings.log))
        _log.debug("%s", settings)

    def prepare(self) -> None:
        """Look at the host, find the devices, and fill in `plan`."""
        with self._stopping():
            self.plan = host_jobs(self.settings)
            self._prepare()
            self._inbox.receive(0)

    def results(self, selected: Sequence[Job], on_idle: Callable[[], None]) -> Iterator[tuple[Job, Result]]:
        """Run these jobs of the plan, and yield each one's first result as it arrives."""
        chosen, seen = set(selected), 0
        self._selected = [job for job in self.plan if job in chosen]
        with self._stopping():
            for _ in self._checking():
                arrived, seen = list(self._inbox.results)[seen:], len(self._inbox.results)
                for job in filter(chosen.__contains__, arrived):
                    chosen.remove(job)
                    yield job, self.result_of(job)
                on_idle()
        yield from ((job, self.result_of(job)) for job in self._selected if job in chosen)

    def result_of(self, job: Job) -> Result:
        result = self._inbox.results.get(job, Result.not_run(self._stopped_because or "an earlier failure"))
        return with_policy(result, self.settings.ignore, self.settings.escalate)

    def stop(self, reason: str, finding: Finding | None = None) -> None:
        """End the run early. What arrives after this comes from workers that we are killing, and is dropped."""
        if self._stopped_because is None:
            self._inbox.receive(0)
            self._stopped_because = reason
            self._inbox.others.append(Result.of(Inspection([finding] if finding else [])))

    def finish(self) -> Conclusion:
        """End the workers, decide the verdict, and write the files that were asked for."""
        missing = [job for job in self._selected if job not in self._inbox.results]
        if missing and not any(finding.severity == "fail" for finding in self._record().findings):
            self._inbox.others.append(
                Result.of(Inspection([own_trouble(LookupError(f"no result came for {missing[0].id}"))]))
            )
        ruling = self._cluster.ruling if self._cluster else None
        if self._cluster and ruling:
            if self.settings.json is not None and self.settings.json.is_file():
                publish(*self._concluded(), self.settings)
            self._cluster.part()
        self._end_workers()
        record, exit_code = self._concluded()
        _log.debug("%s", record.summary)
        conclusion = publish(record, (ruling["exit_code"] if ruling else 0) or exit_code, self.settings)
        if self._cluster and ruling and self._cluster.placement.rank == 0 and self._cluster.placement.address:
            return replace(
                conclusion, group_line="accelsmoke group: " + "  ".join(map(one_line, ruling["summary"].split("  ")))
            )
        return conclusion

    def close(self) -> None:
        self._cleanup.close()

    def burn_progress(self) -> str:
        pool, health = self._pool, self._health
        burning = [name for name, job in list(pool.running.items()) if job.check.is_sustained] if pool else []
        if pool is None or health is None or not burning:
            return ""
        hottest = max((samples[-1].temperature_c or 0 for samples in list(health.samples.values())), default=0)
        return f"burn: {pool.step_of(pool.node.device(burning[0]))}" + (f", up to {hottest:.0f} C" if hottest else "")

    def _prepare(self) -> None:
        settings, startup, report = self.settings, self._startup, self._inbox.report
        if startup.tree is None or (startup.refusal and is_inconclusive(startup.refusal)):
            self.stop("accelsmoke could not start", startup.refusal)
            return
        if settings.replay is not None:
            self._call(judging.expect_step, settings.replay)
        if startup.loader is not None:
            self._header.variables = startup.loader.variables
        self._cluster = join_cluster(settings, startup.loader, self._baseline, report) if settings.group else None
        self._host_checks = Task(
            run_host_jobs, startup.tree, settings, startup.backend, self._baseline, self._last_look, report
        )
        if startup.backend is not None and startup.refusal is None:
            self._health = Health(startup.tree, startup.backend, settings)
        found = self._call(self._discover, startup.tree)
        begun = self._take_discovery(found)
        known = [device.id for device in found.selected]
        if absent := [drill.device for drill in settings.drills if known and drill.device not in known]:
            raise InputError(f"--accel-inject: there is no {absent[0]}; choose from {', '.join(known)}")
        if self._health is not None and (found.selected or not startup.loads_torch):
            facts, health = self._call(self._health.read_before, found.selected)
            begun += health
            if not any(job.id == "health" for job in health):
                report(
                    None, Result("passed", not_checked=[f"device health: the {startup.kind} back end has no readings"])
                )
            self._header.devices = [
                planning.with_facts(one, facts[one.id]) if one.id in facts else one for one in found.selected
            ]
            # Counted at once: a run that is cut short must still report them, and a sick device joins no group.
            for job, result in health.items():
                report(job if result.failure else None, result)
            if startup.loader is not None:
                node = Node(settings, startup.loader.backend, found.inventory, self._header.devices, facts)
                self._pool = WorkerPool(node, startup.loader, found.owner)
            else:
                report(None, Result.of(Inspection(occupancy.in_use(facts))))
        if self._pool is not None and self._baseline is not None:
            report(None, Result.of(Inspection(planning.unused_baseline(self._baseline, found.selected))))
        if self._pool is not None and settings.checks is not None:
            self.site = self._call(SiteChecks, settings.checks, self._pool, report)
        devices = self._pool.node.devices if self._pool else []
        self.plan = planning.plan(settings, devices, begun, self._cluster is not None) + list(
            self.site.tests if self.site else ()
        )

    def _discover(self, tree: ProcessTree) -> Discovery:
        startup = self._startup
        if startup.loader is not None:
            return discover(startup.loader, self.settings)
        # A back end from outside that will not load says nothing about the bus.
        looks = startup.backend is not None or startup.kind == "auto"
        layers = look_at_layers(tree, startup.backend, self.settings, None) if looks else Inspection()
        # Without torch, a job that holds the devices is in nobody's way.
        layers.findings = [one for one in (*layers.findings, startup.refusal) if one and one.blame != "busy"]
        devices: list[Device] = self._health.list_devices() if self._health else []
        return Discovery(selected=devices, report=layers)

    def _take_discovery(self, found: Discovery) -> list[Job]:
        """Keep what discovery found, and return its job if it has failed."""
        # This one check of the host is waited for, and not the user's paths, which may hang.
        packages = Job(check_named("packages"))
        for _ in self._until(lambda: packages in self._inbox.results or self._host_checks.wait(0)):
            pass
        from_packages = self._inbox.results.get(packages, Result("skipped")).findings
        findings = without_repeats(found.report.findings, from_packages)
        failing = [finding for finding in findings if finding.severity == "fail"]
        self._header.stack = found.inventory.stack
        self._inbox.report(
            None, Result.of(replace(found.report, findings=[one for one in findings if one not in failing]))
        )
        if not failing and (found.selected or not self._startup.loads_torch):
            return []
        job = Job(check_named("discovery"))
        result = Result("failed", findings=failing or from_packages, traceback=found.traceback, is_binding=True)
        # Also as the run's own finding, which comes first: an absent device before the package that it would need.
        self._inbox.report(None, Result("failed", findings=failing, is_binding=True))
        self._inbox.report(job, result)
        return [job]

    def _checking(self) -> Iterator[None]:
        """Run the checks in other threads, and yield while waiting for them."""
        yield from self._until(lambda: True)
        sick = {one.device for one in self._record().findings if one.severity == "fail" and one.device}
        yield from self._waiting_for(Task(self._check_node, sick))
        if self._cluster is not None:
            yield from self._waiting_for(Task(self._cluster.check_with_the_others, self._pool, self._record()))
        if self._pool is not None and (first := self._inbox.results.get(Job(check_named(network.CHECK)))):
            yield from self._waiting_for(Task(self._look_at_ports_again, self._pool, first))

    def _look_at_ports_again(self, pool: WorkerPool, first: Result) -> None:
        seconds = time.monotonic() - self._startup.began
        result = network.look_again(pool.loader.tree, pool.node.backend, self.settings, first, seconds)
        self._inbox.report(Job(check_named(network.CHECK)), result)

    def _check_node(self, sick: set[str]) -> None:
        pool, health, report = self._pool, self._health, self._inbox.report
        if pool is not None and health is not None:
            health.watch(pool)
            Schedule(pool, self._selected, sick, self._baseline, health.count_holders, report).run()
            if self.site is not None:
                self.site.run(self._selected)
        for job, result in health.read_after(self._header.devices).items() if health else ():
            report(job, result)
        self._host_checks.result()

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        task = Task(function, *arguments)
        for _ in self._waiting_for(task):
            pass
        return task.result()

    def _waiting_for(self, task: Task[Any]) -> Iterator[None]:
        yield from self._until(lambda: task.wait(0))
        task.result()

    def _until(self, is_done: Callable[[], bool]) -> Iterator[None]:
        """Receive results and yield, until `is_done`. Raises _Stopped for a signal, or at the deadline."""
        while self._stopped_because is None:
            if self._signals is not None and self._signals.received:
                message = f"interrupted by {self._signals.received}: the checks had not finished"
                self.stop("interrupted", Finding("interrupted", "fail", "unknown", message, "Run it again.", "retry"))
            elif is_done():
                self._inbox.receive(0)
                return
            elif time.monotonic() - self._startup.began > self._deadline():
                self.stop("out of time", self._out_of_time())
            else:
                self._inbox.receive(_POLL_SECONDS)
                yield
        raise _Stopped

    @contextlib.contextmanager
    def _stopping(self) -> Iterator[None]:
        """Turn any exception but a wrong option into a finding: a traceback would exit 1, which means NOT READY."""
        try:
            yield
        except _Stopped:
            pass
        except InputError:
            raise
        except Exception as error:
            _log.debug("the engine failed", exc_info=True)
            self.stop("accelsmoke itself failed", own_trouble(error))

    def _deadline(self) -> float:
        backend = self._startup.backend
        starts_slowly = backend is not None and backend.effective_layout.sole_owner
        return self.settings.run_limit(self._pool.node.compiles_first if self._pool else starts_slowly)

    def _out_of_time(self) -> Finding:
        running = list(self._pool.running.items()) if self._pool else []
        doing = ", ".join(f"{job.id} on {device}" for device, job in running[:4])
        stage = doing or ("the checks" if self._pool else "the imports or discovery")
        message = f"out of time: the deadline of {self._deadline():g} s passed during {stage}"
        return Finding("out-of-time", "fail", "unknown", message, "Run again with a longer --accel-deadline.", "retry")

    def _end_workers(self) -> None:
        hangs = [finding for finding in self._record().findings if finding.code == "hang"]
        patience = _PATIENCE + (0 if hangs else _PATIENCE_PER_DEVICE * len(self._header.devices))
        if pids := self._startup.close(_PATIENCE_WHEN_STOPPED if self._stopped_because else patience):
            # Only a note: with no hang behind it, the driver is merely slow to let the devices go.
            message = f"a worker could not be killed: PID {', '.join(map(str, pids))} is still in a kernel call"
            fix = "If it stays, it holds its device or mount until the node is rebooted."
            left = Finding("worker-left", "note", "unknown", message, fix, "reboot" if hangs else "none")
            left = blame_node(left, "system", "stuck") if any(hang.evidence for hang in hangs) else left
            self._inbox.others.append(Result.of(Inspection([left])))

    def _record(self) -> Record:
        header = replace(
            self._header,
            partial=len(self._selected) < len(self.plan),
            seconds=round(time.monotonic() - self._startup.began, 2),
        )
        return filled(
            header,
            self.settings,
            self._selected,
            self._inbox.results,
            self._inbox.others,
            self._stopped_because or "an earlier failure",
        )

    def _concluded(self) -> tuple[Record, int]:
        record = self._record()
        record.findings += missed_drills(self.settings, record.findings)
        remarks = [f"partial {len(self._selected)}/{len(self.plan)}"] if record.partial else []
        if self._cluster is not None:
            remarks += self._cluster.remarks
        elif self._pool is not None and self._pool.node.backend.remark_when_alone:
            remarks.append(self._pool.node.backend.remark_when_alone)
        return concluded(record, self.settings, remarks, self._pool.node.inventory.runtime if self._pool else None)
