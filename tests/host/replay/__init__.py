"""Replays what a real node printed through the product's own readers and rules.

It takes `nvidia-smi -q` as text or XML, `nvidia-smi nvlink -s`, `ibstat`, `ibstatus`, the files of
/sys/class/infiniband as "path: value" lines, and a kernel log in any of dmesg's forms. One file may hold several.
amd.py and ascend.py say what they take from those vendors.
To make a test of a bug report, put it in reports/ under a name that starts with the right verdict, such as
`not_ready-power-brake.txt`. To see what is found in a file:

    python -m tests.host.replay FILE...
"""

import importlib.util
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from pytest_accelsmoke.backends.inspection import inspect_layers
from pytest_accelsmoke.backends.nvidia.backend import CudaBackend
from pytest_accelsmoke.engine.occupancy import judge_holders
from pytest_accelsmoke.host.network.inspection import EarlierLook, inspect_ports
from pytest_accelsmoke.host.network.ports import read_ports
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.text import decode
from tests.host.replay import amd, ascend, kernel_log, nvidia_smi, ports
from tests.simulators.machine import NVML_FOLDER, Machine

_SAMPLES = 3
_LOG_AGE_SECONDS = 60


@dataclass
class Replay:
    findings: list
    not_checked: list

    @property
    def verdict(self):
        """That of a node on which all else is well."""
        severities = {finding.severity for finding in self.findings}
        return "not_ready" if "fail" in severities else "degraded" if "warn" in severities else "ready"

    def codes(self, *severities):
        """By default, of the findings that decide the verdict."""
        return {finding.code for finding in self.findings if finding.severity in (severities or ("fail", "warn"))}


def build(machine, text):
    """Make `machine` the node that printed `text`. Returns NVML's state at rest, and then under load."""
    reports = nvidia_smi.parse(text)
    log, files = kernel_log.parse(text), ports.parse(text)
    if not (reports or log or files):
        raise ValueError("this is neither the output of a vendor's tool, nor a list of ports, nor a kernel log")
    reports = reports or [{"gpus": [{"pci": address} for address in kernel_log.gpu_addresses(log)] or [{}]}]
    nvidia_smi.install(machine, reports[0])
    for line in log:
        machine.log(line, age=_LOG_AGE_SECONDS)
    for number, address in enumerate(() if files else kernel_log.adapter_addresses(log)):
        machine.add_infiniband(f"mlx5_{number}").link(f"/sys/class/infiniband/mlx5_{number}/device", address)
    for path, value in files.items():
        machine.write(path, value)
    return reports[0], reports[-1]


def replay(path):
    """The first report of nvidia-smi is the state at rest, and the last gives the samples under load."""
    spec = importlib.util.spec_from_file_location("pynvml", NVML_FOLDER / "pynvml.py")
    fake_nvml = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(fake_nvml)
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(folder)
        text = decode(Path(path).read_bytes())
        with (
            mock.patch.dict(os.environ, machine.variables(), clear=True),
            mock.patch.dict(sys.modules, pynvml=fake_nvml),
        ):
            if amd.recognises(text):
                found, _ = amd.replay(machine, text)
            elif ascend.recognises(text) and not nvidia_smi.parse(text):
                found, _ = ascend.replay(machine, text, Path(path).name)
            else:
                found = _look(machine, build(machine, text)[1])
    return Replay(found.findings, found.not_checked)


def _look(machine, loaded):
    backend = CudaBackend()
    found = Survey().include(inspect_layers(backend, {}, None))
    found.include(inspect_ports(read_ports(), backend.needs(), {}, EarlierLook()))
    monitor = backend.open_monitor()
    devices = monitor.devices()
    for device in devices:
        found.include(monitor.health(device))
    machine.set_nvml(**loaded)
    samples = {device.id: list(filter(None, [monitor.sample(device)] * _SAMPLES)) for device in devices}
    for device in devices:
        found.report(judge_holders(device, monitor.facts(device)))
        found.include(monitor.health_under_load(device, samples[device.id]))
    return found
