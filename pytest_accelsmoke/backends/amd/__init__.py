"""AMD GPUs, which torch's ROCm builds call `cuda`."""

from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.backends.registry import Presence

KINDS = ("cuda",)


def backend_for(kind: str) -> Backend | None:
    from pytest_accelsmoke.backends.amd.backend import RocmBackend
    from pytest_accelsmoke.backends.amd.bus import has_only_amd_gpus, is_rocm

    return RocmBackend() if is_rocm() or has_only_amd_gpus() else None


def presence() -> Presence:
    from pytest_accelsmoke.backends.amd.bus import amd_gpus

    return Presence(bool(amd_gpus()))
