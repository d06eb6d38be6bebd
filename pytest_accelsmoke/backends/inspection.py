"""Looks at the host for any back end, without torch: its packages, its variables, and its devices at each layer."""

from collections.abc import Mapping

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.backends.registry import present_kind, vendors
from pytest_accelsmoke.host import pci
from pytest_accelsmoke.host.installed import package_folder, pip_command, torch_build
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.host.variables import acting, variable_finding
from pytest_accelsmoke.results import SEVERITY_ORDER, Finding, Inspection


def inspect_packages(backend: Backend | None) -> Inspection:
    """Check that torch, the vendor's packages and the driver are there and fit each other."""
    build = torch_build()
    if build is None and package_folder("torch"):
        return Inspection(not_checked=["package versions: torch has no readable version.py"])
    if build is None:
        message = "torch is not installed: this interpreter has no torch package"
        fix = backend.torch_install_command() if backend else pip_command("install", "torch")
        return Inspection([Finding("torch-missing", "fail", "environment", message, fix, "configure")])
    survey = Survey(stack={"torch": build.version}).include(
        backend.inspect_packages(build) if backend else Inspection()
    )
    kind = backend.kind if backend else "auto"
    for vendor in vendors():
        if kind not in vendor.KINDS and hasattr(vendor, "inspect_autoload"):
            survey.include(vendor.inspect_autoload(kind, build))
    return survey


def inspect_variables(backend: Backend, environ: Mapping[str, str]) -> Inspection:
    """Check the job's variables. Those of visibility are left to `inspect_layers`, which counts the devices."""
    switches = acting(backend.switches, environ)
    findings = [variable_finding(one.code, one.name, environ, one.effect, one.severity) for one in switches]
    return Survey().include(backend.inspect_variables(environ)).include(Inspection(findings))


def inspect_layers(backend: Backend, environ: Mapping[str, str], torch_count: int | None) -> Inspection:
    """Say where devices go missing. At most one finding fails: that of the lowest layer."""
    found = backend.inspect_layers(environ, torch_count)
    if found is None:
        message = f"no {backend.kind} device found: torch counts 0, expected at least 1"
        fix = "Run on a machine that has one, or use --accel=cpu."
        absent = Finding("no-accelerator", "fail", "environment", message, fix, "configure")
        return Inspection([absent] if torch_count == 0 else [])
    if not pci.is_readable():
        found.not_checked.append(f"devices on the PCI bus: {pci.DEVICES} is absent or empty")
    if torch_count is not None:
        found.metrics["torch_devices"] = torch_count
    failures = [finding for finding in found.findings if finding.severity == "fail"]
    if torch_count:
        # torch has devices, so whatever says that there are none has misread this machine.
        failures = [finding for finding in failures if finding.code == "device-lost"]
    others = [finding for finding in found.findings if finding.severity != "fail"]
    found.findings = failures[:1] + sorted(others, key=lambda finding: SEVERITY_ORDER[finding.severity])
    return found


def judge_bus(backend: Backend | None, expected: int, torch_count: int | None) -> Finding | None:
    """Blame the node if a readable PCI bus has fewer devices than expected. No back end: `auto` found none."""
    on_bus = backend.count_on_bus() if backend else 0
    if on_bus is None or on_bus >= expected or on_bus < (torch_count or 0) or not pci.is_readable():
        return None
    if on_bus == 0 and present_kind():
        return None  # The machine has another kind, so the options are wrong.
    message = f"{on_bus} of {expected} devices found: the PCI bus has no more, and --accel-expect is {expected}"
    fix = "Read the kernel log (dmesg) for a device that fell off the bus, then power-cycle the node."
    return reported("too-few-devices", "fail", "hardware", message, fix, "reboot")
