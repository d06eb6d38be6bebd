"""Finds the devices, or the layer at which they go missing."""

import contextlib
import os
from dataclasses import dataclass, field, replace

from pytest_accelsmoke.analysis.failures import describe
from pytest_accelsmoke.backends.base import Backend, Inventory
from pytest_accelsmoke.engine import observation, ranks
from pytest_accelsmoke.engine.loader import Loader
from pytest_accelsmoke.process import server
from pytest_accelsmoke.process.tree import ProcessTree
from pytest_accelsmoke.process.worker import Worker, WorkerError, WorkerHung, WorkerRaised
from pytest_accelsmoke.results import Device, Finding, Inspection
from pytest_accelsmoke.settings import Settings
from pytest_accelsmoke.text import counted, one_line
from pytest_accelsmoke.worker import calls

# The host's packages name these causes themselves, with the command for this very interpreter.
_SAYS_NO_MORE_THAN_THE_HOST = ("import-failed", "device-error", "torch-sees-none")
_SECONDS_AFTER_A_HANG = 2.0


@dataclass
class Discovery:
    inventory: Inventory = field(default_factory=lambda: Inventory([], {}))
    selected: list[Device] = field(default_factory=list)
    report: Inspection = field(default_factory=Inspection)
    traceback: str = ""
    # For a sole owner, the worker or the ranks that now hold the devices.
    owner: Worker | ranks.RankProcesses | None = None


def discover(loader: Loader, settings: Settings) -> Discovery:
    backend, tree = loader.backend, loader.tree
    try:
        probe = loader.worker()
    except WorkerError as error:
        # A missing package needs no device to be named, so it comes first.
        layers = look_at_layers(tree, backend, settings, None)
        layers.findings.insert(0, observation.import_failure(backend, error, tree.scratch))
        return Discovery(report=layers, traceback=error.traceback)

    loader.preload_checks()
    # Where one process owns all devices, listing them also starts their runtime.
    sole_owner = backend.effective_layout.sole_owner
    limit = settings.check_limit(compiles_first=sole_owner)
    owner: Worker | ranks.RankProcesses | None = probe if sole_owner else None
    try:
        if backend.effective_layout.starts_as_ranks:
            probe.kill()
            # A job that is still starting holds only some of its devices, and would die if we took the others.
            layers = look_at_layers(tree, backend, settings, None)
            if any(finding.blame == "busy" and finding.severity == "fail" for finding in layers.findings):
                return Discovery(report=layers)
            inventory, owner = _list_in_ranks(loader, settings)
        else:
            inventory = probe.call(calls.discover, backend, settings.devices, limit=limit)
    except WorkerError as error:
        probe.kill()
        failure = observation.observe(
            "discovery", error, tree.scratch, settings.cuts_limit_short(sole_owner), sole_owner
        )
        failure = replace(failure, may_be_compiling=False)
        torch_count = 0 if isinstance(error, WorkerRaised) and not failure.limit_hit else None
        layers = look_at_layers(tree, backend, settings, torch_count, has_hung=failure.kind == "hang")
        # A missing device comes before the error that it causes.
        layers.findings.append(observation.judged(failure))
        return Discovery(report=layers, traceback=observation.failed(failure, error).traceback)
    if not sole_owner:
        # Or the driver would list it as a stranger on the device.
        probe.kill()
        probe.wait_until_gone(limit)

    selected = [device for device in inventory.devices if settings.devices is None or device.index in settings.devices]
    found = Discovery(
        inventory,
        selected,
        look_at_layers(tree, backend, settings, len(inventory.devices)),
        owner=owner,
    )
    found.report.findings += map(observation.from_backend, inventory.findings)
    found.report.findings += _shortfalls(found, settings)
    return found


def _list_in_ranks(loader: Loader, settings: Settings) -> tuple[Inventory, ranks.RankProcesses | None]:
    """Start the ranks and list their devices. If they do not start, the run goes on in workers that start alone."""
    backend, limit, count = loader.backend, settings.check_limit(True), loader.backend.process_count()
    started = None
    try:
        started = ranks.start_together(loader, limit)
        return _of_all(started.workers[0].call(calls.discover, backend, None, limit=limit), count), started
    except WorkerError as error:
        ranks.end(started.workers if started else [])
        failure = observation.observe("the start", error, loader.tree.scratch, settings.cuts_limit_short(True), True)
        first = describe(failure)
        if first.blame != "unknown" or failure.needs_more_time or (count == 1 and failure.kind == "hang"):
            raise
    inventory = _of_all(_list_alone(loader, count, limit), count)
    message = f"the devices did not start together: {first.message}"
    inventory.findings.append(replace(first, code="ranks-did-not-start", severity="warn", message=message))
    return inventory, None


def _list_alone(loader: Loader, count: int, limit: float) -> Inventory:
    """List the devices of the first process, or of the last: one bad device must not stand for all."""

    def ask(process: int) -> Inventory:
        worker = loader.worker(loader.backend.worker_variables(process, count))
        try:
            return worker.call(calls.discover, loader.backend, None, limit=limit)
        finally:
            ranks.end([worker])

    with contextlib.suppress(*([WorkerError] if count > 1 else [])):
        return ask(0)
    return ask(count - 1)


def _of_all(own: Inventory, processes: int) -> Inventory:
    """Return the devices of so many processes, from those of one."""
    models = own.devices * processes
    devices = [replace(one, id=f"{one.id.rpartition(':')[0]}:{index}") for index, one in enumerate(models)]
    traits = {device.id: own.traits[model.id] for device, model in zip(devices, models, strict=True)}
    return replace(own, devices=devices, traits=traits)


def look_at_layers(
    tree: ProcessTree, backend: Backend | None, settings: Settings, torch_count: int | None, has_hung: bool = False
) -> Inspection:
    """Count the devices on the bus and in the driver, in a worker, since the driver may hang."""
    if backend is not None and backend.noun is None:
        return Inspection()
    # A driver that has hung once will hang again, and the deadline must not pass before the first hang is told.
    limit = _SECONDS_AFTER_A_HANG if has_hung else settings.check_limit(False)
    worker = tree.plain_worker()
    try:
        return worker.call(_inspect_layers, backend, torch_count, settings.expect, limit=limit)
    except WorkerError as error:
        layers = Inspection(not_checked=[f"the devices at each layer: {one_line(str(error), 200)}"])
        if isinstance(error, WorkerHung) and not has_hung:
            failure = observation.observe("asking the driver", error, tree.scratch, settings.cuts_limit_short(False))
            layers.findings.append(observation.judged(failure))
        return layers
    finally:
        worker.kill()


def without_repeats(findings: list[Finding], from_packages: list[Finding]) -> list[Finding]:
    """Drop a vague failure that stands beside a precise one. Beside a busy device, all others only follow from it."""
    failing = [finding for finding in findings if finding.severity == "fail"]
    if any(finding.blame == "busy" for finding in failing):
        return [
            finding for finding in findings if finding.severity != "fail" or finding.blame == "busy" or finding.evidence
        ]
    if any(finding.code == "devices-hidden" for finding in failing):
        findings = [f for f in findings if f.code not in ("no-gpu-visible", "invalid-device-index", "no-device")]
    if any(finding.code == "too-few-devices" and finding.evidence for finding in failing):
        findings = [finding for finding in findings if finding.code not in ("no-accelerator", "no-device")]
    precise = [
        finding
        for finding in [*failing, *from_packages]
        if finding.severity == "fail" and finding.code not in _SAYS_NO_MORE_THAN_THE_HOST
    ]
    known = {finding.code for finding in from_packages if finding.severity == "fail"}
    kept: dict[tuple[str, str | None], Finding] = {}
    for finding in findings:
        if finding.code not in known and not (precise and finding.code in _SAYS_NO_MORE_THAN_THE_HOST):
            kept.setdefault((finding.code, finding.device), finding)
    return list(kept.values())


def _inspect_layers(backend: Backend | None, torch_count: int | None, expected: int | None) -> Inspection:
    from pytest_accelsmoke.backends.inspection import inspect_layers, judge_bus

    server.step("reading the bus and the driver", "start")
    layers = inspect_layers(backend, os.environ, torch_count) if backend else Inspection()
    if expected and (torch_count or 0) < expected and (short := judge_bus(backend, expected, torch_count)):
        layers.findings.insert(0, short)
    return layers


def _shortfalls(found: Discovery, settings: Settings) -> list[Finding]:
    count = len(found.inventory.devices)
    seen = f"torch sees {counted(count, 'device')}"
    shortfalls = []
    if absent := sorted(set(settings.devices or ()) - {device.index for device in found.selected}):
        message = f"device {', '.join(map(str, absent))} is absent: --accel-devices names it, and {seen}"
        fix = "Devices are numbered from 0 among those that are visible. Correct --accel-devices."
        shortfalls.append(Finding("device-missing", "fail", "environment", message, fix, "configure"))
    # If the bus has no more either, the layers have already said so.
    # MIG instances that one process cannot open are there all the same.
    given = count + found.report.metrics.get("unopened_devices", 0)
    if given < (settings.expect or 0) and all(one.code != "too-few-devices" for one in found.report.findings):
        message = f"{count} of {settings.expect} devices found: {seen}, and --accel-expect is {settings.expect}"
        fix = "Give the job more devices, or correct --accel-expect."
        shortfalls.append(Finding("too-few-devices", "fail", "environment", message, fix, "configure"))
    if count == 0 and not any(finding.severity == "fail" for finding in found.report.findings):
        fix = "Run on a machine that has one, or use --accel=cpu."
        shortfalls.append(Finding("no-device", "fail", "environment", f"no device found: {seen}", fix, "configure"))
    return shortfalls
