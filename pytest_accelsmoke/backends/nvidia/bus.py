"""The NVIDIA GPUs of this machine, found without the driver."""

from pytest_accelsmoke.host import pci, system

_NVIDIA = 0x10DE
_OTHER_BRIDGE_CLASS = 0x068000


def nvidia_gpus() -> list[pci.Function]:
    """Without the virtual functions into which a host of virtual machines splits them."""
    displays = (function for function in pci.functions(_NVIDIA) if function.base_class == pci.DISPLAY_CLASS)
    return [function for function in displays if not system.exists(f"{function.folder}/physfn")]


def bound_addresses() -> list[str]:
    """Return the addresses of the GPUs that NVIDIA's driver has, in the order of nvidia-smi on the host."""
    return [function.address for function in nvidia_gpus() if function.driver == "nvidia"]


def has_nvswitch() -> bool:
    """Blackwell's switches, and those that a guest shares with others, are not on the bus."""
    classes = (system.read_number(f"{function.folder}/class") for function in pci.functions(_NVIDIA))
    return _OTHER_BRIDGE_CLASS in classes


def is_jetson() -> bool:
    return any(map(system.exists, ("/etc/nv_tegra_release", "/dev/nvhost-gpu", "/dev/nvgpu")))


def has_gpu_off_the_bus() -> bool:
    """WSL and Jetson reach an NVIDIA GPU without the usual PCI function and device nodes."""
    return is_jetson() or (system.exists("/dev/dxg") and system.exists("/usr/lib/wsl/lib/libcuda.so.1"))
