"""NVIDIA GPUs."""

from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.backends.registry import Presence

KINDS = ("cuda",)


def backend_for(kind: str) -> Backend:
    from pytest_accelsmoke.backends.nvidia.backend import CudaBackend

    return CudaBackend()


def presence() -> Presence:
    from pytest_accelsmoke.backends.nvidia.bus import has_gpu_off_the_bus, nvidia_gpus
    from pytest_accelsmoke.host.system import device_nodes

    return Presence.REACHABLE if device_nodes("nvidia") or has_gpu_off_the_bus() else Presence(bool(nvidia_gpus()))
