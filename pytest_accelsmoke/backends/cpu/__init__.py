"""Logical devices on the host's processor, joined by gloo, so that every check really runs on a laptop."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_accelsmoke.analysis.trace import GROUPS, Kernels
from pytest_accelsmoke.backends.base import FORKED, SEPARATE, Backend, Inventory, Traits
from pytest_accelsmoke.backends.registry import Presence
from pytest_accelsmoke.host.variables import ARITHMETIC, Switch, inspect_interfaces
from pytest_accelsmoke.results import Device, Inspection

if TYPE_CHECKING:
    import torch

KINDS = ("cpu",)
_DEFAULT_DEVICES = (0, 1)


def backend_for(kind: str) -> Backend:
    return CpuBackend()


def presence() -> Presence:
    """The processor is no accelerator, so `auto` never picks it."""
    return Presence.ABSENT


def _is_reduced_mode(value: str) -> bool:
    return value.upper() in ("BF16", "F16", "TF32", "ANY")


class CpuBackend(Backend):
    kind = "cpu"
    device_type = "cpu"
    collective_library = "gloo"
    layout = FORKED if sys.platform == "linux" else SEPARATE
    switches = tuple(
        Switch(f"{library}_DEFAULT_FPMATH_MODE", ARITHMETIC, "lets oneDNN round fp32 inputs", acts=_is_reduced_mode)
        for library in ("ONEDNN", "DNNL")
    )

    def inspect_variables(self, environ: Mapping[str, str]) -> Inspection:
        return inspect_interfaces("GLOO_SOCKET_IFNAME", environ)

    def variables(self, scratch: Path, alone: bool) -> dict[str, str | None]:
        return loopback_for_gloo() if alone else {}

    def discover(self, wanted: tuple[int, ...] | None) -> Inventory:
        import torch

        has_fp16_products = torch.__version__ >= "2.2"
        dtypes = ("fp32", "bf16", "fp16", "fp64") if has_fp16_products else ("fp32", "bf16", "fp64")
        traits = Traits(dtypes, is_host=True, shares_host_memory=True, kernels=_kernels())
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        name = _processor_name()
        devices = [Device(f"cpu:{index}", name, memory_bytes=memory) for index in wanted or _DEFAULT_DEVICES]
        return Inventory(devices, {device.id: traits for device in devices})

    def synchronize(self, device: torch.device) -> None:
        """Operations on the host are done when they return."""

    def holds(self, tensor: torch.Tensor, device: torch.device) -> bool:
        return tensor.device.type == "cpu"

    def ddp_options(self, device: torch.device) -> dict[str, Any]:
        return {}


def loopback_for_gloo() -> dict[str, str | None]:
    """Left alone, gloo looks the host's name up in DNS and listens on that address."""
    return {} if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux" else {"GLOO_SOCKET_IFNAME": "lo"}


def _kernels() -> Kernels:
    import torch

    # A library blocks its products for the cache of the core on which it first runs.
    by_cache = {"products", "attention", "convolutions"} if _has_unlike_cores() else set()
    since = {"int8": "2.4", "fp8": "2.8", "grouped": "2.9"}
    products = tuple(name for name, version in since.items() if torch.__version__ >= version)
    return Kernels(GROUPS - by_cache, "float32", products)


def _has_unlike_cores() -> bool:
    if sys.platform != "linux" or Path("/sys/devices/cpu_atom").exists():
        return True
    try:
        cores = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index2/size")
        return len({size.read_bytes() for size in cores}) > 1
    except OSError:
        return True


def _processor_name() -> str:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    except (OSError, StopIteration):
        return f"{os.uname().machine} processor"
