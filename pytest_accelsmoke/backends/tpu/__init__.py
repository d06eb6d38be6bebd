"""Google's TPUs, through torch_xla or TorchTPU."""

from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.backends.registry import Presence

KINDS = ("tpu", "xla")


def backend_for(kind: str) -> Backend:
    from pytest_accelsmoke.backends.tpu import packages, torchtpu, xla

    if kind == "xla":
        return xla.XlaBackend()
    return torchtpu.TorchTpuBackend() if packages.uses_torch_tpu() else xla.TpuBackend()


def presence() -> Presence:
    from pytest_accelsmoke.backends.tpu.chips import tpu_chips

    chips = tpu_chips()
    return Presence.REACHABLE if any(chip.nodes for chip in chips) else Presence(bool(chips))
