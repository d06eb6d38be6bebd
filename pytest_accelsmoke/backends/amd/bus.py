"""The AMD GPUs of this machine, found without the driver."""

from pytest_accelsmoke.backends.nvidia.bus import has_gpu_off_the_bus, nvidia_gpus
from pytest_accelsmoke.host import pci, system
from pytest_accelsmoke.host.installed import torch_build

_AMD = 0x1002
# MI50 to MI250, which call themselves display controllers. Later ones have the accelerator class.
_OLDER_INSTINCTS = {0x66A1, 0x738C, 0x738E, 0x7408, 0x740C, 0x740F, 0x7410}


def is_rocm() -> bool:
    build = torch_build()
    return build is not None and build.hip is not None


def amd_gpus() -> list[pci.Function]:
    """Instinct cards; and Radeons if torch is a ROCm build, since most of those only drive a screen."""
    return [
        function
        for function in pci.functions(_AMD)
        if function.base_class == pci.ACCELERATOR_CLASS
        or (function.base_class == pci.DISPLAY_CLASS and (function.model in _OLDER_INSTINCTS or is_rocm()))
    ]


def has_only_amd_gpus() -> bool:
    return bool(amd_gpus()) and not (nvidia_gpus() or system.device_nodes("nvidia") or has_gpu_off_the_bus())
