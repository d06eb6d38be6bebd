"""What happens before pytest can collect: the host is inspected, the devices are found, and the checks are planned."""

from dataclasses import replace

from pytest_accelsmoke.checks.suite import Job, Result, check_named, checks_up_to
from pytest_accelsmoke.engine.discovery import Discovery, discover, without_repeats
from pytest_accelsmoke.engine.health import Health
from pytest_accelsmoke.engine.host_checks import host_jobs, run_host_jobs
from pytest_accelsmoke.engine.ledger import Ledger
from pytest_accelsmoke.engine.node import Node
from pytest_accelsmoke.engine.site import SiteChecks
from pytest_accelsmoke.engine.startup import Startup
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.process.threads import Task
from pytest_accelsmoke.results import Device, Finding, Inspection, Record
from pytest_accelsmoke.settings import Settings


class Preparation:
    def __init__(self, settings: Settings, startup: Startup, ledger: Ledger, baseline: Record | None) -> None:
        self._settings, self._startup, self._ledger, self._baseline = settings, startup, ledger, baseline
        self.host_checks = Task(run_host_jobs, startup.runtime, settings, startup.kind, ledger)
        self.health = Health(startup.runtime, startup.kind, settings.check_limit(False), ledger)
        # None while no device has been found.
        self.node: Node | None = None
        self.site: SiteChecks | None = None

    def run(self) -> None:
        loader = self._startup.loader
        if loader is None:
            found = Discovery(report=Inspection(list(filter(None, [self._startup.refusal]))))
        else:
            self.health.open()
            found = discover(loader, self._settings)
        self._record_discovery(found)
        if loader is not None and found.selected:
            self._take_devices(Node(self._settings, loader, found.inventory, found.selected), found)

    def plan(self, across_nodes: bool) -> list[Job]:
        plan = host_jobs(self._settings)
        devices = self.node.devices if self.node else []
        for check in checks_up_to(self._settings.level):
            if check.id == "discovery" and Job(check) in self._ledger.results:
                plan.append(Job(check))
            if check.scope in ("device", "peers", "group"):
                chosen = [dtype for dtype in check.dtypes if dtype in self._settings.dtypes]
                plan += [
                    Job(check, device.id, dtype) for dtype in (chosen if check.dtypes else [None]) for device in devices
                ]
            elif check.scope == "health":
                plan += self.health.jobs()
            elif check.scope == "nodes" and across_nodes:
                plan.append(Job(check))
        return plan + (self.site.jobs if self.site else [])

    def _record_discovery(self, found: Discovery) -> None:
        ledger, from_packages = self._ledger, self._findings_about_packages()
        findings = without_repeats(found.report.findings, from_packages)
        failing = [finding for finding in findings if finding.severity == "fail"]
        others = [finding for finding in findings if finding.severity != "fail"]
        # An absent device cannot be ignored, so the failures bypass --accel-ignore.
        ledger.add_findings([*failing, *ledger.absorb(replace(found.report, findings=others)).findings])
        if failing or not found.selected:
            result = Result("failed", findings=failing or from_packages, traceback=found.traceback)
            ledger.add(Job(check_named("discovery")), result)

    def _findings_about_packages(self) -> list[Finding]:
        """Waits for this one check of the host, not for the user's paths, which may hang."""
        packages = Job(check_named("packages"))
        while packages not in self._ledger.results and not self.host_checks.wait(0.005):
            pass
        return self._ledger.results.get(packages, Result("skipped")).findings

    def _take_devices(self, node: Node, found: Discovery) -> None:
        known = [device.id for device in node.devices]
        for drill in self._settings.drills:
            if drill.device not in known:
                raise InputError(f"--accel-inject: there is no {drill.device}; choose from {', '.join(known)}")
        if found.owner is not None:
            node.adopt(found.owner)
        self._ledger.record.devices = node.devices
        self._ledger.record.stack |= found.inventory.stack
        node.facts = self.health.read_before(node.devices, {worker.pid for worker in node.loader.runtime.workers})
        for device in node.devices:
            _add_facts(device, node)
        self._note_models_without_baseline(node)
        if self._settings.checks is not None:
            self.site = SiteChecks(self._settings.checks, node, self._ledger)
        self.node = node

    def _note_models_without_baseline(self, node: Node) -> None:
        if self._baseline is None:
            return
        rated = {check.device for check in self._baseline.checks if "-rate" in check.id and check.metrics}
        models = {device.name for device in self._baseline.devices if device.id in rated}
        for name in sorted({device.name for device in node.devices} - models):
            message = f"the baseline was not used: it has no rates for {name}"
            fix = "Record one on a good node with the same devices, at the standard level."
            self._ledger.add_findings([Finding("baseline-unused", "note", "environment", message, fix, "configure")])


def _add_facts(device: Device, node: Node) -> None:
    """The driver's names for a device win, since they are those that an operator's tools show."""
    facts = node.facts_of(device)
    device.pci, device.uuid = facts.pci or device.pci, facts.uuid or device.uuid
    if facts.physical_index is not None:
        device.physical_index = facts.physical_index
