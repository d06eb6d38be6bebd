"""Huawei's Ascend NPUs."""

import os
from typing import TYPE_CHECKING

from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.backends.registry import Presence
from pytest_accelsmoke.results import Inspection

if TYPE_CHECKING:
    from pytest_accelsmoke.host.installed import TorchBuild

KINDS = ("npu",)


def backend_for(kind: str) -> Backend:
    from pytest_accelsmoke.backends.ascend.backend import NpuBackend

    return NpuBackend()


def presence() -> Presence:
    from pytest_accelsmoke.backends.ascend.layers import ascend_chips
    from pytest_accelsmoke.host.system import device_nodes

    return Presence.REACHABLE if device_nodes("davinci") else Presence(bool(ascend_chips()))


def inspect_autoload(kind: str, torch: "TorchBuild") -> Inspection:
    """Check torch_npu in a run of another kind, since `import torch` loads it wherever it is installed."""
    from pytest_accelsmoke.backends.ascend.packages import inspect_stack

    return inspect_stack(kind, torch, os.environ)
