"""A simulated CUDA. With this folder on PYTHONPATH, `import torch` puts it behind `torch.cuda`.

It reads the variables of core/simulated_device/__init__.py. As on a healthy GPU, convolutions use TF32, and so do
matmuls under TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 or NVIDIA_TF32_OVERRIDE=1. It honours CUDA_VISIBLE_DEVICES, and fails
as NCCL does when NCCL_SOCKET_IFNAME names no interface. SIMULATED_CHIP=GB10 makes it an integrated GPU.
"""

import os
import socket
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

sys.path.append(str(Path(__file__).parents[1] / "core"))

import simulated_device
from simulated_device import cuda_build
from simulated_device.collectives import Library
from simulated_device.module import common_functions, memory_functions
from simulated_device.runtime import Runtime


def gpu_uuid(physical_index):
    """As in machine.py and the fake NVML, but without the prefix, which torch leaves out."""
    return uuid.UUID(int=physical_index + 1)


class Cuda(Runtime):
    device_type = "cuda"
    dispatch_key = "CUDA"
    # From the documentation of torch.use_deterministic_algorithms, and torch's note on reproducibility.
    unordered = (
        *("convolution", "convolution_backward", "index_add", "scatter_add", "cumsum", "nll_loss_forward"),
        "_scaled_dot_product_efficient_attention_backward",
    )

    def find_visible(self):
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None:
            return super().find_visible()
        known = {name: index for index in range(self.physical_count) for name in (str(index), f"GPU-{gpu_uuid(index)}")}
        if listed.startswith("MIG-"):
            # A process gets one instance, which is taken to be of the first GPU.
            return [0]
        visible = []
        for word in listed.split(","):
            if word.strip() not in known:
                break
            visible.append(known[word.strip()])
        return visible if len(set(visible)) == len(visible) else []

    def no_device_error(self):
        words = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        if len(set(words)) < len(words):
            return RuntimeError("Unexpected error from cudaGetDeviceCount(). Error 101: invalid device ordinal")
        return RuntimeError("No CUDA GPUs are available")

    def bad_index_error(self, index):
        return RuntimeError("CUDA error: invalid device ordinal")

    def rounding(self, product):
        if override := {"0": "fp32", "1": "tf32"}.get(os.environ.get("NVIDIA_TF32_OVERRIDE")):
            return override
        if product == "convolution":
            return "tf32" if torch.backends.cudnn.conv.fp32_precision == "tf32" else "fp32"
        forced = os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1"
        return "tf32" if forced or torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"

    def properties(self, device=None):
        physical_index = self.visible[self.index(device)]
        return SimpleNamespace(
            name="NVIDIA H200",
            major=9,
            minor=0,
            multi_processor_count=114 if physical_index in self.other_model else 132,
            is_integrated=int(os.environ.get("SIMULATED_CHIP") == "GB10"),
            total_memory=self.capacity,
            uuid=gpu_uuid(physical_index),
            pci_domain_id=0,
            pci_bus_id=0x10 + physical_index,
            pci_device_id=0,
        )


class Nccl(Library):
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        wanted = os.environ.get("NCCL_SOCKET_IFNAME", "")
        prefixes = tuple(wanted.lstrip("=").split(","))
        if not wanted.startswith("^") and not any(name.startswith(prefixes) for _, name in socket.if_nameindex()):
            raise dist.DistBackendError(
                "NCCL error: ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\n"
                "Last error:\nBootstrap : no socket interface found"
            )
        super().__init__(store, rank, size, options._timeout)


def install():
    runtime = Cuda()

    def is_available():
        # Unless it may ask NVML, even this starts the driver, after which a fork is useless.
        if runtime.visible and not runtime.in_bad_fork and os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
            runtime.start()
        return bool(runtime.visible)

    vars(torch.cuda).update(
        common_functions(runtime) | memory_functions(runtime),
        init=runtime.start,
        is_available=is_available,
        get_device_properties=runtime.properties,
        get_arch_list=lambda: ["sm_80", "sm_90", "sm_100"],
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        can_device_access_peer=lambda device, peer: True,
    )
    torch.version.cuda = "13.0"
    torch.cuda.nccl.version = lambda: (2, 28, 9)
    dist.distributed_c10d._NCCL_AVAILABLE = True
    dist.distributed_c10d.default_pg_nccl_timeout = dist.default_pg_timeout
    dist.distributed_c10d.ProcessGroupNCCL = Nccl
    # DDP's statistics want a timer that only a CUDA build has.
    dist.Logger.set_runtime_stats_and_log = lambda logger: None
    cuda_build.pretend()
    simulated_device.install(runtime)
