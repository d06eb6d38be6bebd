"""The AMD GPUs of this machine, found without the driver."""

from pytest_accelsmoke.backends.nvidia.bus import has_gpu_off_the_bus, nvidia_gpus
from pytest_accelsmoke.host import pci, system
from pytest_accelsmoke.host.installed import torch_build

DRIVER = "amdgpu"
_AMD = 0x1002
# MI50 to MI250, which call themselves display controllers. Later ones have the accelerator class.
_OLDER_INSTINCTS = {0x66A1, 0x738C, 0x738E, 0x7408, 0x740C, 0x740F, 0x7410}
# The MI250X and MI250.
_OLDER_MODULES = {0x7408, 0x740C}
# The host's driver for GPUs that are split among virtual machines.
_VIRTUALISATION_DRIVER = "gim"


def is_rocm() -> bool:
    build = torch_build()
    return build is not None and build.hip is not None


def is_instinct(function: pci.Function) -> bool:
    is_older = function.base_class == pci.DISPLAY_CLASS and function.model in _OLDER_INSTINCTS
    return is_older or function.base_class == pci.ACCELERATOR_CLASS


def is_module(gpu: pci.Function) -> bool:
    """Whether it sits on a board that wires all its GPUs alike, and not in a slot."""
    return gpu.base_class == pci.ACCELERATOR_CLASS or gpu.model in _OLDER_MODULES


def amd_gpus() -> list[pci.Function]:
    """Instinct cards; and Radeons if torch is a ROCm build, since most of those only drive a screen."""
    whole = [function for function in pci.functions(_AMD) if not system.exists(f"{function.folder}/physfn")]
    # The driver `radeon` is for chips from before ROCm, such as a server's console.
    radeons = [one for one in whole if one.base_class == pci.DISPLAY_CLASS and one.driver != "radeon"]
    radeons = radeons if radeons and is_rocm() else []
    return [function for function in whole if is_instinct(function) or function in radeons]


def has_only_amd_gpus() -> bool:
    return bool(amd_gpus()) and not (nvidia_gpus() or system.device_nodes("nvidia") or has_gpu_off_the_bus())


def is_set_aside(gpu: pci.Function) -> bool:
    return gpu.passed_through or gpu.driver == _VIRTUALISATION_DRIVER


def is_partitioned(gpu: pci.Function) -> bool:
    """Whether torch sees several devices for it."""
    return system.read(f"{gpu.folder}/current_compute_partition") not in ("", "SPX")


def is_silent(gpu: pci.Function) -> bool:
    """Whether it no longer answers on the bus, where every read then gives ones.

    The ids alone would not tell: those of a healthy virtual function are all ones too.
    """
    try:
        with system.locate(f"{gpu.folder}/config").open("rb", buffering=0) as config:
            return config.read(16) == b"\xff" * 16
    except OSError:
        return False
