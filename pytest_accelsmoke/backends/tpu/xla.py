"""torch_xla 2.4 to 2.9: `xla` takes whichever PJRT runtime is there, and `tpu` demands real chips."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_accelsmoke.analysis.trace import Kernels
from pytest_accelsmoke.backends.base import SOLE_OWNER, Inventory, Rendezvous, Traits, Unusable
from pytest_accelsmoke.backends.cpu import loopback_for_gloo
from pytest_accelsmoke.backends.tpu.base import ALONE, LAZY_LACKS, TPU_KERNELS, TpuHostBackend
from pytest_accelsmoke.backends.tpu.chips import tpu_chips
from pytest_accelsmoke.backends.tpu.variables import one_host_variables
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.host.variables import ARITHMETIC, INVALID, SLOW, Switch, variable_finding
from pytest_accelsmoke.results import Device, Finding, Inspection

if TYPE_CHECKING:
    import torch

_TRAITS = Traits(("fp32", "bf16"), compiles_first=True, compiler="openxla", is_lazy=True, lacks=LAZY_LACKS)
# Another runtime, such as a GPU's, may use atomics.
_OTHER_TRAITS = replace(
    _TRAITS, matmul_rounding="bf16", convolution_rounding="bf16", kernels=Kernels(accuracy="bfloat16")
)
_RUNTIME_TRAITS = {
    "CPU": replace(_TRAITS, is_host=True, shares_host_memory=True, kernels=replace(TPU_KERNELS, accuracy="float32")),
    "TPU": replace(_OTHER_TRAITS, kernels=TPU_KERNELS),
}
_PJRT_RUNTIMES = ("CPU", "TPU", "CUDA", "NEURON", "XPU")
# This is `.item()`, which by its nature ends on the host.
_READING_A_SCALAR = "aten::_local_scalar_dense"

# Ranks that are threads of one process must cut their graphs one at a time, or their collectives do not match up.
_cutting_a_graph = threading.Lock()
_joining = threading.Lock()
_ranks_are_threads = threading.Event()


class XlaBackend(TpuHostBackend):
    kind = "xla"
    device_type = "xla"
    collective_library = "xla"
    install_command = "pip install 'torch==2.9.*' 'torch_xla==2.9.*'"
    layout = SOLE_OWNER
    switches = (
        Switch("XLA_USE_BF16", ARITHMETIC, "stores fp32 tensors as bf16"),
        Switch("XLA_DOWNCAST_BF16", ARITHMETIC, "stores fp32 tensors as bf16"),
        Switch("XLA_USE_FP16", ARITHMETIC, "stores fp32 tensors as fp16 in older releases", "note"),
        Switch("XLA_DOWNCAST_FP16", ARITHMETIC, "stores fp32 tensors as fp16 in older releases", "note"),
        Switch("XLA_SYNC_WAIT", SLOW, "makes the host wait for every graph", "note"),
    )

    def __init__(self) -> None:
        # Read now: importing torch_xla sets the variable when it falls back.
        self._cpu_was_asked_for = _chosen_runtime() == "CPU"

    def inspect_variables(self, environ: Mapping[str, str]) -> Inspection:
        return Survey().report(_judge_pjrt_device(self.kind, environ)).include(super().inspect_variables(environ))

    def variables(self, scratch: Path, alone: bool) -> dict[str, str | None]:
        # Under SPMD all devices hide behind `xla:0`, and none could be checked by itself.
        variables: dict[str, str | None] = {"XLA_USE_SPMD": None} if "XLA_USE_SPMD" in os.environ else {}
        if chips := tpu_chips():
            variables["TPU_LOG_DIR"] = str(scratch / "tpu_logs")
            if alone:
                variables |= one_host_variables(chips)
        if _chosen_runtime() == "CPU":
            # A collective takes a thread for each rank, and waits for ever if the pool has fewer.
            devices = os.environ.get("CPU_NUM_DEVICES", "")
            variables["XLA_THREAD_POOL_SIZE"] = str(max(8, 2 * int(devices) if devices.isdecimal() else 0))
            # The asynchronous client deadlocks on a collective of more than a few hundred elements.
            variables["PJRT_CPU_ASYNC_CLIENT"] = "0"
            variables |= loopback_for_gloo()
        return variables

    def load(self) -> None:
        import torch_xla.debug.metrics
        import torch_xla.distributed.xla_backend
        import torch_xla.distributed.xla_multiprocessing  # noqa: F401

    def inherited_device_state(self) -> bool:
        import torch_xla

        return bool(torch_xla._XLAC._xla_runtime_is_initialized())

    def discover(self, wanted: tuple[int, ...] | None) -> Inventory:
        import torch_xla

        # `xr.device_type()` would only echo a variable. This starts the runtime and asks it.
        real_devices = torch_xla.real_devices()
        runtime = real_devices[0].partition(":")[0] if real_devices else "none"
        self._refuse_fallback(runtime)
        chips = tpu_chips() if runtime == "TPU" else []
        name = f"TPU {chips[0].generation}" if chips else f"XLA {runtime} device"
        devices = [Device(f"{self.kind}:{index}", name) for index in range(len(real_devices))]
        for device in devices:
            device.memory_bytes = _memory_info(self.device(device.index)).get("bytes_limit")
        traits = _RUNTIME_TRAITS.get(runtime, _OTHER_TRAITS)
        stack = {"torch_xla": str(torch_xla.__version__), "pjrt_runtime": runtime}
        shown = runtime if self.kind == "xla" else None
        return Inventory(devices, {device.id: traits for device in devices}, stack, runtime=shown)

    def _refuse_fallback(self, runtime: str) -> None:
        if runtime == "CPU" and not self._cpu_was_asked_for:
            message = "torch_xla fell back to the CPU: it found no accelerator runtime, and PJRT_DEVICE is not CPU"
            fix = "On a TPU VM, pip install 'torch_xla[tpu]'. To check the CPU runtime itself, set PJRT_DEVICE=CPU."
            raise Unusable(Finding("cpu-fallback", "fail", "environment", message, fix, "configure"))

    def activate(self, index: int) -> torch.device:
        import torch_xla

        device: torch.device = torch_xla.device(index)
        return device

    def rank_device(self, index: int) -> torch.device:
        import torch_xla

        device: torch.device = torch_xla.device()
        return device

    def dispatch(self, device: torch.device) -> None:
        import torch_xla

        if _ranks_are_threads.is_set():
            # A sync waits for the device's last graph, which may need a peer to get the lock first.
            _wait_for(device)
        with _cutting_a_graph:
            # A sync flushes only the current device.
            current = torch_xla.device()
            torch_xla.device(device.index)
            torch_xla.sync()
            torch_xla.device(current.index)

    def synchronize(self, device: torch.device) -> None:
        self.dispatch(device)
        _wait_for(device)

    def free_memory(self, device: torch.device) -> int | None:
        memory = _memory_info(device)
        return memory["bytes_limit"] - memory["bytes_used"] if memory else None

    @contextlib.contextmanager
    def host_fallbacks(self) -> Iterator[list[str]]:
        from torch_xla.debug import metrics

        def counts() -> dict[str, int]:
            names = (name for name in metrics.counter_names() if name.startswith("aten::"))
            return {name: metrics.counter_value(name) for name in names if name != _READING_A_SCALAR}

        operations: list[str] = []
        before = counts()
        yield operations
        operations += [name for name, count in counts().items() if count != before.get(name)]

    def launch_ranks(self, run_rank: Callable[[int], None]) -> None:
        import torch_xla.distributed.xla_multiprocessing as xmp

        if os.environ.get("TPU_WORKER_HOSTNAMES") == "localhost" or not tpu_chips():
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
        # `torch_xla.launch` calls this, but exists only from 2.5. Forking saves each rank the imports.
        xmp.spawn(functools.partial(_run_local_rank, run_rank), start_method="fork")

    def join_group(self, device: torch.device, rendezvous: Rendezvous) -> None:
        import torch.distributed as dist
        import torch_xla

        if len(torch_xla.devices()) > 1:
            _give_each_thread_a_group()
        dist.init_process_group("xla", init_method="xla://")

    def ddp_options(self, device: torch.device) -> dict[str, Any]:
        import inspect

        from torch.nn.parallel import DistributedDataParallel

        can_skip_sync = "init_sync" in inspect.signature(DistributedDataParallel.__init__).parameters
        return {"init_sync": False} if self.ddp_takes_one_step() and can_skip_sync else {}

    def ddp_takes_one_step(self) -> bool:
        """On the CPU runtime, the collectives that DDP runs by itself would be cut outside our lock, and hang."""
        import torch_xla

        devices = torch_xla.real_devices()
        return len(devices) > 1 and devices[0].startswith("CPU")


class TpuBackend(XlaBackend):
    kind = "tpu"
    remark_when_alone = ALONE
    install_command = "pip install 'torch==2.9.*' 'torch_xla[tpu]==2.9.*'"

    def _refuse_fallback(self, runtime: str) -> None:
        if runtime != "TPU":
            message = f"torch_xla runs on the {runtime}, not the TPU: the job would do the same, without an error"
            fix = "Unset PJRT_DEVICE or set it to TPU, and install libtpu: pip install 'torch_xla[tpu]'"
            raise Unusable(Finding("cpu-fallback", "fail", "environment", message, fix, "configure"))


def _judge_pjrt_device(kind: str, environ: Mapping[str, str]) -> Finding | None:
    runtime = environ.get("PJRT_DEVICE")
    if runtime is None:
        return None
    # With --accel=xla any plugin's name may be right, but not a known one in the wrong case.
    wanted = "TPU" if kind == "tpu" else runtime.strip().upper()
    if runtime == wanted or wanted not in _PJRT_RUNTIMES:
        return None
    finding = variable_finding(INVALID, "PJRT_DEVICE", environ, f"does not select the {wanted} runtime")
    finding.fix = f"export PJRT_DEVICE={wanted}"
    return finding


def _chosen_runtime() -> str:
    return os.environ.get("PJRT_DEVICE", "").upper()


def _memory_info(device: torch.device) -> dict[str, int]:
    import torch_xla.core.xla_model as xm

    try:
        return dict(xm.get_memory_info(device))
    except RuntimeError as error:
        if "UNIMPLEMENTED" in str(error).upper():  # The CPU runtime.
            return {}
        raise


def _wait_for(device: torch.device) -> None:
    import torch_xla.core.xla_model as xm

    xm.wait_device_ops(xm.xla_real_devices([str(device)]))


def _run_local_rank(run_rank: Callable[[int], None], global_ordinal: int) -> None:
    import torch_xla.runtime as xr

    run_rank(xr.local_ordinal())


def _give_each_thread_a_group() -> None:
    import torch
    from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg

    with _joining:
        if not _ranks_are_threads.is_set():
            _install_threaded_pg()
            torch._C._distributed_c10d._set_thread_isolation_mode(True)  # type: ignore[attr-defined]
            _ranks_are_threads.set()
