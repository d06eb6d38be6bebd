"""NVIDIA GPUs, through NVML, sysfs and the kernel log."""
