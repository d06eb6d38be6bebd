"""Finds the devices, or the layer at which they go missing."""

import os
from dataclasses import dataclass, field, replace

from pytest_accelsmoke.backends.base import Inventory
from pytest_accelsmoke.engine import failures
from pytest_accelsmoke.engine.loader import Loader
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
    # For a sole owner, the worker that now holds the devices.
    owner: Worker | None = None


def discover(loader: Loader, settings: Settings) -> Discovery:
    found = Discovery()
    try:
        probe = loader.worker()
    except WorkerError as error:
        found.report.findings.append(failures.import_failure(loader.backend, error, loader.runtime.scratch))
        found.traceback = error.traceback
        _add_layers(found, loader, settings, None)
        return found

    loader.preload_checks()
    # Where one process owns all devices, listing them also starts their runtime.
    limit = settings.check_limit(compiles_first=loader.backend.sole_owner)
    try:
        found.inventory = probe.call(calls.discover, loader.backend, settings.devices, limit=limit)
    except WorkerError as error:
        found.report.findings.append(failures.judge("discovery", error, loader.runtime.scratch))
        found.traceback = error.traceback
        probe.kill()
        _add_layers(found, loader, settings, 0 if isinstance(error, WorkerRaised) else None)
        return found
    if loader.backend.sole_owner:
        found.owner = probe
    else:
        # Or the driver would list it as a stranger on the device.
        probe.kill()
        probe.wait_until_gone(limit)

    visible = found.inventory.devices
    found.selected = [device for device in visible if settings.devices is None or device.index in settings.devices]
    found.report.findings += found.inventory.findings
    _add_layers(found, loader, settings, len(visible))
    found.report.findings += _shortfalls(found, settings)
    return found


def without_repeats(findings: list[Finding], from_packages: list[Finding]) -> list[Finding]:
    """Drop a vague failure that stands beside a precise one. Beside a busy device, all others only follow from it."""
    failing = [finding for finding in findings if finding.severity == "fail"]
    if any(finding.blame == "busy" for finding in failing):
        return [finding for finding in findings if finding.severity != "fail" or finding.blame == "busy"]
    if any(finding.code == "devices-hidden" for finding in failing):
        findings = [f for f in findings if f.code not in ("no-gpu-visible", "invalid-device-index", "no-device")]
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


def _add_layers(found: Discovery, loader: Loader, settings: Settings, torch_count: int | None) -> None:
    if loader.backend.kind == "cpu":
        return
    # A driver that has hung once will hang again, and the deadline must not pass before the first hang is told.
    has_hung = any(finding.code == "hang" for finding in found.report.findings)
    limit = _SECONDS_AFTER_A_HANG if has_hung else settings.check_limit(False)
    worker = loader.runtime.plain_worker()
    try:
        layers = worker.call(_inspect_layers, loader.backend.kind, torch_count, limit=limit)
    except WorkerError as error:
        layers = Inspection(not_checked=[f"the devices at each layer: {one_line(str(error), 200)}"])
        if isinstance(error, WorkerHung):
            layers.findings.append(failures.judge("asking the driver", error, loader.runtime.scratch))
    worker.kill()
    is_import_failure = torch_count is None and found.report.findings[0].code == "import-failed"
    # A missing device comes before the error that it causes; a missing package needs no device to be named.
    position = len(found.report.findings) if is_import_failure else 0
    found.report.findings[position:position] = layers.findings
    found.report = replace(layers, findings=found.report.findings)


def _inspect_layers(kind: str, torch_count: int | None) -> Inspection:
    from pytest_accelsmoke.backends.tpu import chips
    from pytest_accelsmoke.host.layers import inspect_layers

    layers = inspect_layers(kind, os.environ, torch_count)
    on_bus = {
        "cuda": len(chips.nvidia_gpus() or chips.amd_gpus()),
        "npu": len(chips.ascend_chips()),
        "tpu": sum(chip.devices_per_chip for chip in chips.tpu_chips()),
    }
    if on_bus.get(kind):
        layers.metrics["pci_devices"] = on_bus[kind]
    return layers


def _shortfalls(found: Discovery, settings: Settings) -> list[Finding]:
    count = len(found.inventory.devices)
    seen = f"torch sees {counted(count, 'device')}"
    shortfalls = []
    if absent := sorted(set(settings.devices or ()) - {device.index for device in found.selected}):
        message = f"device {', '.join(map(str, absent))} is absent: --accel-devices names it, and {seen}"
        fix = "Devices are numbered from 0 among those that are visible. Correct --accel-devices."
        shortfalls.append(Finding("device-missing", "fail", "environment", message, fix, "configure"))
    if settings.expect is not None and count < settings.expect:
        message = f"{count} of {settings.expect} devices found: {seen}, and --accel-expect is {settings.expect}"
        if _were_withheld(found):
            fix = "Give the job more devices, or correct --accel-expect."
            shortfalls.append(Finding("too-few-devices", "fail", "environment", message, fix, "configure"))
        else:
            fix = "Read the kernel log (dmesg) for a device that fell off the bus, then power-cycle the node."
            shortfalls.append(Finding("too-few-devices", "fail", "hardware", message, fix, "reboot"))
    if count == 0 and not any(finding.severity == "fail" for finding in found.report.findings):
        fix = "Run on a machine that has one, or use --accel=cpu."
        shortfalls.append(Finding("no-device", "fail", "environment", f"no device found: {seen}", fix, "configure"))
    return shortfalls


def _were_withheld(found: Discovery) -> bool:
    """Whether anything but a dead device can explain why there are few: only the bus can show that none is there."""
    on_bus = found.report.metrics.get("pci_devices")
    return on_bus is None or on_bus > len(found.inventory.devices)
