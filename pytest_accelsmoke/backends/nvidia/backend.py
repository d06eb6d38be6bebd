"""NVIDIA GPUs, and AMD GPUs through torch's ROCm builds, which answer to the same names."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_accelsmoke.backends.base import Backend, Inventory, Traits
from pytest_accelsmoke.results import Device, Finding

if TYPE_CHECKING:
    import torch

_AMPERE = 8
_OLDEST_FOR_TRITON = 7


class CudaBackend(Backend):
    kind = "cuda"
    device_type = "cuda"
    collective_library = "nccl"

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
    )


def _matmul_allows_tf32() -> bool:
    import torch

    try:
        return bool(torch.backends.cuda.matmul.allow_tf32)
    except RuntimeError:  # From 2.9, raised once the newer `fp32_precision` setting has been used.
        return True


def _check_architecture(inventory: Inventory, device: Device, capability: tuple[int, int], cuda: str) -> None:
    import torch

    from pytest_accelsmoke.host.packages import inspect_architecture

    if finding := inspect_architecture(torch.cuda.get_arch_list(), capability, cuda):
        finding.device = device.id
        inventory.findings.append(finding)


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
        message = f"torch refuses the cuDNN that it found: {error}"
        inventory.findings.append(Finding("cudnn-mismatch", "warn", "environment", message, fix, "configure"))


def _uuid(properties: Any) -> str | None:
    uuid = str(getattr(properties, "uuid", ""))
    return None if not uuid else uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"


def _pci_address(properties: Any) -> str | None:
    if not hasattr(properties, "pci_bus_id"):
        return None
    return f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
