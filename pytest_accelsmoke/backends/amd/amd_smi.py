"""Asks amd-smi for what sysfs has only in a binary table: why the clocks were cut, and the width of the PCIe link."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any

from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.pci import normal_address
from pytest_accelsmoke.text import decode, one_line

# The power cap, `ppt`, is left out: a healthy GPU under load sits at it.
CAUSES = {
    "socket_thermal": "the chip is hot",
    "hbm_thermal": "its memory is hot",
    "vr_thermal": "its voltage regulator is hot",
    "prochot": "the board asks for it",
}
# Well under a check's limit, since a slow tool is no stuck device.
_SECONDS = 4


class AmdSmiError(Exception):
    pass


@dataclass(frozen=True)
class Metrics:
    # The firmware's ticks since boot, and in how many of them each cause cut the clocks. From the MI300 on.
    ticks: int | None
    throttled_ticks: dict[str, int]
    pcie_width: int | None


def read_metrics() -> dict[str, Metrics]:
    """Return the metrics of each GPU, by its PCI address."""
    addresses = {str(gpu.get("gpu")): normal_address(str(gpu.get("bdf"))) for gpu in _ask("list")}
    found: dict[str, Metrics] = {}
    for gpu in _ask("metric", "--throttle", "--pcie"):
        if address := addresses.get(str(gpu.get("gpu"))):
            ticks = {cause: _number(gpu, "throttle", f"{cause}_accumulated") for cause in CAUSES}
            throttled = {cause: count for cause, count in ticks.items() if count is not None}
            metrics = Metrics(
                _number(gpu, "throttle", "accumulation_counter"), throttled, _number(gpu, "pcie", "width")
            )
            found.setdefault(address, metrics)
    return found


def parse_gpus(output: bytes) -> list[dict[str, Any]]:
    """Return the entry of each GPU. Older releases print a bare list, and later ones put it under `gpu_data`."""
    try:
        data = json.loads(output)
    except (ValueError, RecursionError):
        raise AmdSmiError(f"amd-smi gave no JSON ({one_line(decode(output), 160) or 'no output'})") from None
    gpus = data.get("gpu_data", [data]) if isinstance(data, dict) else data
    return [gpu for gpu in gpus if isinstance(gpu, dict)] if isinstance(gpus, list) else []


def _ask(*arguments: str) -> list[dict[str, Any]]:
    folders = [os.environ.get("PATH", ""), str(system.locate("/opt/rocm/bin"))]
    program = shutil.which("amd-smi", path=os.pathsep.join(filter(None, folders)))
    if program is None:
        raise AmdSmiError("amd-smi is not installed")
    try:
        command = [program, *arguments, "--json"]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=False)
    except OSError as error:
        raise AmdSmiError(f"amd-smi does not start ({error.strerror})") from None
    except subprocess.TimeoutExpired:
        raise AmdSmiError(f"amd-smi gave no answer within {_SECONDS} s") from None
    return parse_gpus(result.stdout or result.stderr)


def _number(gpu: dict[str, Any], section: str, name: str) -> int | None:
    """Any section or value may be "N/A", and a value may come with its unit."""
    values = gpu.get(section)
    value = values.get(name) if isinstance(values, dict) else None
    value = value.get("value") if isinstance(value, dict) else value
    return value if isinstance(value, int) else None
