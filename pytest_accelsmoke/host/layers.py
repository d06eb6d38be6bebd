"""Counts the devices at each layer (bus, nodes, driver, variables, torch) and says where they go missing."""

from collections.abc import Mapping

from pytest_accelsmoke.backends.amd import layers as amd
from pytest_accelsmoke.backends.ascend import layers as ascend
from pytest_accelsmoke.backends.nvidia import layers as nvidia
from pytest_accelsmoke.backends.tpu import layers as tpu
from pytest_accelsmoke.backends.tpu.chips import has_only_amd_gpus
from pytest_accelsmoke.host import pci
from pytest_accelsmoke.host.installed import is_rocm
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import SEVERITY_ORDER, Finding


def inspect_layers(kind: str, environ: Mapping[str, str], torch_count: int | None) -> Survey:
    """`torch_count` is None if torch could not tell. At most one finding fails: that of the lowest layer."""
    if kind == "cuda":
        inspect = amd.inspect_layers if is_rocm() or has_only_amd_gpus() else nvidia.inspect_layers
        survey = inspect(environ, torch_count)
    elif kind == "npu":
        survey = ascend.inspect_layers(environ, torch_count)
    elif kind == "tpu" or (kind == "xla" and tpu.serves_xla(environ)):
        survey = tpu.inspect_layers(environ, torch_count)
    else:
        return Survey().report(_no_device(kind) if torch_count == 0 else None)

    if not pci.is_readable():
        survey.not_checked.append(f"devices on the PCI bus: {pci.DEVICES} is absent or empty")
    if torch_count is not None:
        survey.metrics["torch_devices"] = torch_count
    failures = [finding for finding in survey.findings if finding.severity == "fail"]
    if torch_count:
        # torch has devices, so whatever says that there are none has misread this machine.
        failures = [finding for finding in failures if finding.code == "device-lost"]
    others = [finding for finding in survey.findings if finding.severity != "fail"]
    survey.findings = failures[:1] + sorted(others, key=lambda finding: SEVERITY_ORDER[finding.severity])
    return survey


def _no_device(kind: str) -> Finding:
    message = f"no {kind} device found: torch counts 0, expected at least 1"
    fix = "Run on a machine that has one, or use --accel=cpu."
    return Finding("no-accelerator", "fail", "environment", message, fix, "configure")
