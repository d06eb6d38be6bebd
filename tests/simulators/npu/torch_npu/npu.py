"""`torch.npu`."""

import os
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import simulated_device
import torch
import torch.distributed as dist
from simulated_device.collectives import Library
from simulated_device.faults import Fault
from simulated_device.module import common_functions, memory_functions, name_private_device
from simulated_device.runtime import Runtime

_NAME = {"A2": "Ascend910B3", "910A": "Ascend910B", "310P": "Ascend310P3"}[os.environ.get("SIMULATED_CHIP", "A2")]
_FIRST_GENERATION = _NAME != "Ascend910B3"

matmul = SimpleNamespace(allow_hf32=False)
conv = SimpleNamespace(allow_hf32=True)


class _Ascend(Runtime):
    device_type = "npu"
    # From the list of operators that repeat only in deterministic mode, in CANN's operator specifications.
    unordered = (
        *("mm", "bmm", "addmm", "sum", "mean", "convolution_backward", "native_batch_norm", "nll_loss_forward"),
        *("native_layer_norm_backward", "embedding_dense_backward", "index_add", "linalg_vector_norm"),
    )
    saturates = _FIRST_GENERATION or os.environ.get("INF_NAN_MODE_FORCE_DISABLE") == "1"

    def __init__(self):
        super().__init__()
        self._warned = set()

    def find_visible(self):
        listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        if listed is None:
            return super().find_visible()
        visible = []
        for word in listed.split(","):
            if not word.isdigit() or int(word) >= self.physical_count:
                break
            visible.append(int(word))
        return visible if visible == sorted(set(visible)) else []

    def start(self):
        if self.started_in is None and (line := os.environ.get("SIMULATED_PLOG")):
            folder = Path(os.environ.get("ASCEND_PROCESS_LOG_PATH", Path.home() / "ascend" / "log"), "debug", "plog")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"plog-{os.getpid()}.log").write_text(line + "\n")
        super().start()

    def fault(self, operator, index):
        if operator == "broadcast" and _NAME == "Ascend310P3":
            return Fault("skip", (operator,), index)
        if operator.startswith("alltoall") and _NAME == "Ascend910B":
            # As on a server whose network ports have no cables.
            return Fault("error", (operator,), index)
        return super().fault(operator, index)

    def no_device_error(self):
        return RuntimeError("Initialize: NPU function error: aclInit, error code is 507008")

    def bad_index_error(self, index):
        return RuntimeError("NPU function error: c10_npu::SetDevice(device), error code is 107001")

    def rounding(self, product):
        if _FIRST_GENERATION:
            return "fp16"
        return "tf32" if (matmul if product == "matmul" else conv).allow_hf32 else "fp32"

    def stored_dtype(self, dtype):
        if dtype == torch.bfloat16 and _FIRST_GENERATION:
            raise RuntimeError("EZ1001: Tensor self not implemented for DT_BFLOAT16")
        if dtype == torch.float64:
            self._warn_once("Device do not support double dtype now, dtype cast replace with float.")
            return torch.float32
        return dtype

    def before_operator(self, name):
        if name != os.environ.get("SIMULATED_FALLBACK"):
            return
        if os.environ.get("TORCH_NPU_FALLBACK_CPU_DISABLE") == "1":
            raise RuntimeError(
                f"The operator 'aten::{name}' is not supported on the NPU backend, "
                "but CPU fallback is disabled by TORCH_NPU_FALLBACK_CPU_DISABLE=1."
            )
        self._warn_once(
            f"CAUTION: The operator 'aten::{name}' is not currently supported on the NPU backend "
            "and will fall back to run on the CPU. This may have performance implications."
        )

    def _warn_once(self, message):
        if message not in self._warned:
            self._warned.add(message)
            # The real one writes from C++, past Python's warnings.
            os.write(2, f"[W VariableFallbackKernel.cpp:250] Warning: {message}\n".encode())


class _Hccl(Library):
    """With the limits of `constraints.md` in hicann/hccl."""

    def __init__(self, store, rank, size, timeout):
        if _NAME == "Ascend910B" and size not in (1, 2, 4) and size % 8:
            raise RuntimeError(f"HCCL function error: HcclCommInitRootInfo, error code is 1: {size} devices")
        if _NAME == "Ascend310P3" and _runtime.used:
            raise RuntimeError("HCCL function error: HcclCommInitRootInfo, error code is 2: no P2P memory")
        super().__init__(store, rank, size, timeout)


_runtime = _Ascend()
globals().update(common_functions(_runtime), **memory_functions(_runtime), init=_runtime.start)


def get_device_properties(device=None):
    physical_index = _runtime.visible[_runtime.index(device)]
    return SimpleNamespace(name=_NAME, total_memory=_runtime.capacity, uuid=uuid.UUID(int=physical_index + 1))


def get_device_name(device=None):
    return get_device_properties(device).name


def is_bf16_supported():
    _runtime.start()
    return not _FIRST_GENERATION


def get_amp_supported_dtype():
    return [torch.float16, torch.float32] if _FIRST_GENERATION else [torch.float16, torch.bfloat16, torch.float32]


def _is_support_inf_nan():
    _runtime.start()
    return not _runtime.saturates


utils = SimpleNamespace(is_support_inf_nan=_is_support_inf_nan)

name_private_device("npu", sys.modules[__name__])
simulated_device.install(_runtime)
dist.Backend.register_backend("hccl", _Hccl, devices=["npu"])
