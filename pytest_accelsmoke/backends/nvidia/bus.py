"""The NVIDIA GPUs of this machine, found without the driver."""

from pytest_accelsmoke.host import pci, system

_NVIDIA = 0x10DE


def nvidia_gpus() -> list[pci.Function]:
    """Without the virtual functions into which a host of virtual machines splits them."""
    displays = (function for function in pci.functions(_NVIDIA) if function.base_class == pci.DISPLAY_CLASS)
    return [function for function in displays if not system.exists(f"{function.folder}/physfn")]


def is_jetson() -> bool:
    return any(map(system.exists, ("/etc/nv_tegra_release", "/dev/nvhost-gpu", "/dev/nvgpu")))


def has_gpu_off_the_bus() -> bool:
    """WSL and Jetson reach an NVIDIA GPU without the usual PCI function and device nodes."""
    return is_jetson() or (system.exists("/dev/dxg") and system.exists("/usr/lib/wsl/lib/libcuda.so.1"))
