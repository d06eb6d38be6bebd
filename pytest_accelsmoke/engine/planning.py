"""Which checks a run has, on which devices."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from pytest_accelsmoke.checks.suite import Job, checks_up_to
from pytest_accelsmoke.engine.host_checks import host_jobs
from pytest_accelsmoke.host.readings import DeviceFacts
from pytest_accelsmoke.metrics import judged_rates
from pytest_accelsmoke.results import Device, Finding, Record
from pytest_accelsmoke.settings import Settings


def plan(settings: Settings, devices: Sequence[Device], begun: Collection[Job], across_nodes: bool) -> list[Job]:
    """Return the jobs in the order in which they are shown. `begun` has the health checks, and a failed discovery."""
    jobs = host_jobs(settings)
    for check in checks_up_to(settings.level):
        jobs += [job for job in begun if job.check == check and check.scope != "node"]
        if check.runs_users_code and settings.replay is None:
            continue
        if check.scope in ("device", "peers", "group"):
            dtypes = [dtype for dtype in check.dtypes if dtype in settings.dtypes] if check.dtypes else [None]
            jobs += [Job(check, device.id, dtype) for dtype in dtypes for device in devices]
        elif check.scope == "nodes" and across_nodes:
            jobs.append(Job(check))
    return jobs


def with_facts(device: Device, facts: DeviceFacts) -> Device:
    """Return the device under the driver's names for it, which are those that an operator's tools show."""
    names = ("pci", "uuid", "physical_index", "serial", "firmware")
    return replace(device, **{name: getattr(facts, name) for name in names if getattr(facts, name) is not None})


def unused_baseline(baseline: Record, devices: Sequence[Device]) -> list[Finding]:
    rated = {check.device for check in baseline.checks if judged_rates(check.metrics)}
    models = {device.name for device in baseline.devices if device.id in rated}
    fix = "Record one on a good node with the same devices, at the standard level."
    return [
        Finding(
            "baseline-unused",
            "note",
            "environment",
            f"the baseline was not used: it has no rates for {name}",
            fix,
            "configure",
        )
        for name in sorted({device.name for device in devices} - models)
    ]
