"""What the kernel log says of the adapters' cables and optical modules."""

import re

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.host.kernel_log import read_entries
from pytest_accelsmoke.host.network.ports import Port
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import one_line

_RECENT_SECONDS = 2 * 60 * 60
# mlx5 also logs "insufficient power on the PCIe slot", but does so for every adapter of some healthy nodes.
_MODULE_ERROR = re.compile(r"mlx5_core (\S+): .*Port module event.*Cable error, (.+)")


def recent_errors() -> dict[str, str]:
    """Return the last error of each adapter's module, by PCI address. Raises KernelLogError."""
    recent = (entry.text for entry in read_entries() if entry.age_seconds <= _RECENT_SECONDS)
    return {match[1]: match[2] for match in map(_MODULE_ERROR.match, recent) if match}


def judge_module(port: Port, error: str) -> Finding:
    message = f"a network cable's module reports a fault: the kernel logged {one_line(error, 80)} for {port}"
    fix = "Check the air flow over the adapter, then reseat or replace the cable."
    return reported("ib-port-errors", "warn", "hardware", message, fix, "inspect")
