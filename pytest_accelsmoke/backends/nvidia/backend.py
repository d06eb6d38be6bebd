"""NVIDIA GPUs, through torch.cuda."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_accelsmoke.analysis.trace import Kernels
from pytest_accelsmoke.backends.base import Backend, Inventory, Traits
from pytest_accelsmoke.backends.nvidia import builds, bus, layers
from pytest_accelsmoke.backends.nvidia.nvml import NvmlError
from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.installed import TorchBuild
from pytest_accelsmoke.host.readings import Monitor, Needs, UnavailableMonitor
from pytest_accelsmoke.host.variables import ARITHMETIC, INVALID, SLOW, WAITS, Switch, inspect_interfaces, is_on
from pytest_accelsmoke.results import Device, Finding, Inspection

if TYPE_CHECKING:
    import torch

_AMPERE = 8
_OLDEST_FOR_TRITON = 7
_TF32 = "rounds the inputs of fp32 products to tf32"
# Those that torch and NCCL read, and so ROCm's builds too.
TORCH_SWITCHES = (
    # Only a note, since NVIDIA's own images set it.
    Switch("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", ARITHMETIC, _TF32, "note"),
    Switch("PYTORCH_NO_CUDA_MEMORY_CACHING", SLOW, "asks the driver for every allocation"),
    Switch("NCCL_P2P_DISABLE", SLOW, "sends traffic between GPUs through the host", "note"),
    Switch("NCCL_IB_DISABLE", SLOW, "sends traffic between nodes over TCP", "note"),
)


class CudaBackend(Backend):
    kind = "cuda"
    device_type = "cuda"
    collective_library = "nccl"
    noun = "GPU"
    peer_limit = (8, "peer mapping resources exhausted")
    switches: tuple[Switch, ...] = (
        *TORCH_SWITCHES,
        Switch("NVIDIA_TF32_OVERRIDE", ARITHMETIC, _TF32),
        Switch("NVIDIA_TF32_OVERRIDE", ARITHMETIC, "turns tf32 off, whatever the job asks", "note", "0".__eq__),
        Switch("CUDA_LAUNCH_BLOCKING", SLOW, WAITS),
        Switch("CUDA_FORCE_PTX_JIT", SLOW, "compiles every kernel anew, and fails on those without PTX"),
    )
    support_commands: tuple[tuple[str, ...], ...] = (("nvidia-smi", "-q"),)

    def count_on_bus(self) -> int | None:
        return None if bus.has_gpu_off_the_bus() or layers.has_mig(os.environ) else len(bus.nvidia_gpus())

    def inspect_layers(self, environ: Mapping[str, str], torch_count: int | None) -> Inspection:
        return layers.inspect_layers(environ, torch_count)

    def inspect_packages(self, torch: TorchBuild) -> Inspection:
        return builds.inspect_build(torch, os.environ)

    def torch_install_command(self) -> str:
        return builds.install_command()

    def inspect_variables(self, environ: Mapping[str, str]) -> Inspection:
        found = inspect_interfaces("NCCL_SOCKET_IFNAME", environ)
        if all(is_on(environ.get(f"CUDA_{verb}_PTX_JIT", "")) for verb in ("FORCE", "DISABLE")):
            message = "CUDA_FORCE_PTX_JIT breaks the job: it forbids built kernels, and CUDA_DISABLE_PTX_JIT all others"
            fix = "unset CUDA_FORCE_PTX_JIT CUDA_DISABLE_PTX_JIT"
            found.findings.append(Finding(INVALID, "fail", "environment", message, fix, "configure"))
        return found

    def needs(self) -> Needs:
        return Needs(basics=True, shared_memory=len(system.device_nodes("nvidia")) > 1, infiniband=True)

    def open_monitor(self) -> Monitor:
        from pytest_accelsmoke.backends.nvidia.monitor import NvidiaMonitor

        try:
            return NvidiaMonitor()
        except NvmlError as error:
            return UnavailableMonitor(str(error))

    def variables(self, scratch: Path, alone: bool) -> dict[str, str | None]:
        # An import that asks `torch.cuda.is_available()` would otherwise start CUDA, and spoil every fork.
        variables: dict[str, str | None] = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        if "NCCL_DEBUG" not in os.environ:
            variables["NCCL_DEBUG"] = "WARN"  # NCCL's exceptions alone seldom name the cause.
        # Otherwise these overwrite the job's own logs and dumps.
        variables["NCCL_DEBUG_FILE"] = str(scratch / "nccl-%p.log")
        for name in ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"):
            variables[name] = str(scratch / "nccl-dump-")
        return variables

    def inherited_device_state(self) -> bool:
        import torch

        return bool(torch.cuda._is_in_bad_fork())

    def discover(self, wanted: tuple[int, ...] | None) -> Inventory:
        import torch

        # Unlike `is_available`, this raises with the reason.
        torch.cuda.init()
        inventory = Inventory([], {})
        _note_libraries(inventory)
        # In older torch, `device_count` keeps NVML's answer, which still counts a GPU that CUDA cannot open.
        count = min(torch.cuda.device_count(), getattr(torch._C, "_cuda_getDeviceCount", torch.cuda.device_count)())
        for index in range(count):
            properties = torch.cuda.get_device_properties(index)
            device = Device(f"cuda:{index}", properties.name, memory_bytes=properties.total_memory)
            # ROCm's UUID is not the one that AMD's tools show.
            device.uuid, device.pci = None if torch.version.hip else _uuid(properties), _pci_address(properties)
            inventory.devices.append(device)
            inventory.traits[device.id] = _traits(properties)
            if torch.version.cuda and (wanted is None or index in wanted):
                _check_architecture(inventory, device, (properties.major, properties.minor), torch.version.cuda)
        return inventory

    def activate(self, index: int) -> torch.device:
        import torch

        torch.cuda.set_device(index)
        return self.device(index)

    def synchronize(self, device: torch.device) -> None:
        import torch

        torch.cuda.synchronize(device)

    def free_memory(self, device: torch.device) -> int | None:
        import torch

        return int(torch.cuda.mem_get_info(device)[0])

    def release_memory(self) -> None:
        import torch

        torch.cuda.empty_cache()


def _traits(properties: Any) -> Traits:
    import torch

    has_tf32_and_bf16 = properties.major >= _AMPERE
    reduced = "tf32" if has_tf32_and_bf16 else "fp32"
    return Traits(
        dtypes=("fp32", "bf16", "fp16", "fp64") if has_tf32_and_bf16 else ("fp32", "fp16", "fp64"),
        # Off in every release of torch, but some vendors' images switch it on.
        matmul_rounding=reduced if _matmul_allows_tf32() else "fp32",
        convolution_rounding=reduced,
        # MIOpen builds its kernels at first use.
        compiles_first=bool(torch.version.hip),
        shares_host_memory=bool(getattr(properties, "is_integrated", False)),
        pins_memory=True,
        compiler="inductor" if properties.major >= _OLDEST_FOR_TRITON else None,
        multiprocessors=getattr(properties, "multi_processor_count", None),
        kernels=_kernels((properties.major, properties.minor)),
    )


def _kernels(capability: tuple[int, int]) -> Kernels:
    import torch

    # torch's own kernels, bar those that its documentation lists for `use_deterministic_algorithms`.
    deterministic = frozenset({"elementwise", "reductions", "random"})
    if torch.version.hip:
        # rocBLAS may use atomics unless torch is in deterministic mode, and hipBLASLt promises nothing.
        return Kernels(deterministic, "float32", digests_on_device=True)
    has = {
        "tf32": capability >= (_AMPERE, 0),
        "int8": capability >= (_AMPERE, 0),
        "fp8": capability >= (8, 9) and torch.__version__ >= "2.5",
        "grouped": capability == (9, 0) and torch.__version__ >= "2.8",
    }
    # cuBLAS promises the same bits on GPUs of one architecture and size. TunableOp picks a kernel by timing instead.
    libraries = {"attention"} if os.environ.get("PYTORCH_TUNABLEOP_ENABLED") == "1" else {"products", "attention"}
    return Kernels(
        deterministic | libraries, "float32", tuple(name for name in has if has[name]), digests_on_device=True
    )


def _matmul_allows_tf32() -> bool:
    import torch

    try:
        return bool(torch.backends.cuda.matmul.allow_tf32)
    except RuntimeError:  # From 2.9, raised once the newer `fp32_precision` setting has been used.
        return True


def _check_architecture(inventory: Inventory, device: Device, capability: tuple[int, int], cuda: str) -> None:
    import torch

    finding = builds.inspect_architecture(torch.cuda.get_arch_list(), capability, cuda)
    if finding:
        inventory.findings.append(replace(finding, device=device.id))
    if finding or is_on(os.environ.get("CUDA_FORCE_PTX_JIT", "")):
        # The driver compiles each kernel at its first use, which must not be taken for a hang.
        inventory.traits[device.id] = replace(inventory.traits[device.id], compiles_first=True)


def _note_libraries(inventory: Inventory) -> None:
    import torch

    stack = inventory.stack
    stack |= {"rocm": str(torch.version.hip)} if torch.version.hip else {"cuda": str(torch.version.cuda)}
    with contextlib.suppress(AttributeError, RuntimeError):  # A build without NCCL fails the collectives.
        stack["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    try:
        if version := torch.backends.cudnn.version():
            stack["cudnn"] = str(version)
    except RuntimeError as error:
        # Convolutions skip this test of torch's, so no check would notice; recurrent layers do not.
        fix = "Take the other cuDNN off LD_LIBRARY_PATH, or install the one that torch pins."
        if "devices with SM <" in str(error):
            fix = "This cuDNN has dropped the GPU. Install an older torch, or a build of it for CUDA 12.6."
        message = f"torch refuses the cuDNN that it found: {error}"
        inventory.findings.append(Finding("cudnn-mismatch", "warn", "environment", message, fix, "configure"))


def _uuid(properties: Any) -> str | None:
    uuid = str(getattr(properties, "uuid", ""))
    return None if not uuid else uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"


def _pci_address(properties: Any) -> str | None:
    if not hasattr(properties, "pci_bus_id"):
        return None
    return f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
