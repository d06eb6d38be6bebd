"""AMD GPUs, which torch's ROCm builds call `cuda`. The kind `rocm` insists on them."""

from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.backends.registry import Presence

KINDS = ("cuda", "rocm")


def backend_for(kind: str) -> Backend | None:
    from pytest_accelsmoke.backends.amd.backend import RocmBackend

    return RocmBackend() if synonyms(kind) else None


def synonyms(kind: str) -> tuple[str, ...]:
    """Return the kinds that mean the same as this one on this machine."""
    from pytest_accelsmoke.backends.amd.bus import has_only_amd_gpus, is_rocm

    return KINDS if kind == "rocm" or (kind == "cuda" and (is_rocm() or has_only_amd_gpus())) else ()


def presence() -> Presence:
    from pytest_accelsmoke.backends.amd.bus import amd_gpus

    return Presence(bool(amd_gpus()))
