"""torch_xla 2.4 to 2.9: `xla` takes whichever PJRT runtime is there, and `tpu` demands real chips."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_accelsmoke.analysis.trace import Kernels
from pytest_accelsmoke.backends.base import RANKS_FIRST, Inventory, Rendezvous, Traits, Unusable
from pytest_accelsmoke.backends.cpu import loopback_for_gloo
from pytest_accelsmoke.backends.tpu.base import ALONE, LAZY_LACKS, TPU_KERNELS, TpuHostBackend
from pytest_accelsmoke.backends.tpu.chips import tpu_chips
from pytest_accelsmoke.backends.tpu.job_variables import judge_for_torch_xla
from pytest_accelsmoke.backends.tpu.share import Slot, job_share
from pytest_accelsmoke.backends.tpu.variables import libtpu_variables, one_chip_variables, visibility_variables
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.host.variables import ARITHMETIC, INVALID, SLOW, Switch, variable_finding
from pytest_accelsmoke.results import Device, Finding, Inspection

if TYPE_CHECKING:
    import torch

_TRAITS = Traits(
    ("fp32", "bf16"), compiles_first=True, compiler="openxla", is_lazy=True, lacks=LAZY_LACKS, copies_via_host=True
)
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
_SECONDS_BETWEEN_LOOKS = 0.7
_joining = threading.Lock()
_ranks_are_threads = threading.Event()


class XlaBackend(TpuHostBackend):
    kind = "xla"
    device_type = "xla"
    collective_library = "xla"
    install_command = "pip install 'torch==2.9.*' 'torch_xla==2.9.*'"
    layout = RANKS_FIRST
    switches = (
        Switch("XLA_USE_BF16", ARITHMETIC, "stores fp32 tensors as bf16"),
        Switch("XLA_DOWNCAST_BF16", ARITHMETIC, "stores fp32 tensors as bf16"),
        Switch("XLA_USE_FP16", ARITHMETIC, "stores fp32 tensors as fp16 in older releases", "note"),
        Switch("XLA_DOWNCAST_FP16", ARITHMETIC, "stores fp32 tensors as fp16 in older releases", "note"),
        Switch("XLA_SYNC_WAIT", SLOW, "makes the host wait for every graph", "note"),
    )

    def __init__(self) -> None:
        super().__init__()
        # Read now: importing torch_xla sets the variable when it falls back.
        self._cpu_was_asked_for = _chosen_runtime() == "CPU"
        # Each takes a process of its own. Any other runtime has all of its devices in one.
        self._slots: list[Slot] = self._share.slots if _chosen_runtime() in ("", "TPU") else []

    def inspect_variables(self, environ: Mapping[str, str]) -> Inspection:
        survey = Survey().report(_judge_pjrt_device(self.kind, environ))
        if (share := job_share(environ)).on_bus and environ.get("PJRT_DEVICE", "TPU") == "TPU":
            survey.findings += judge_for_torch_xla(share, environ)
        return survey.include(super().inspect_variables(environ))

    def variables(self, scratch: Path, alone: bool) -> dict[str, str | None]:
        # Under SPMD all devices hide behind `xla:0`, and none could be checked by itself.
        variables: dict[str, str | None] = {"XLA_USE_SPMD": None} if "XLA_USE_SPMD" in os.environ else {}
        if self._share.on_bus:
            variables |= libtpu_variables(self._share, os.environ, scratch, alone)
        if _chosen_runtime() == "CPU":
            # A collective takes a thread for each rank, and waits for ever if the pool has fewer.
            devices = os.environ.get("CPU_NUM_DEVICES", "")
            variables["XLA_THREAD_POOL_SIZE"] = str(max(8, 2 * int(devices) if devices.isdecimal() else 0))
            # The asynchronous client deadlocks on a collective of more than a few hundred elements.
            variables["PJRT_CPU_ASYNC_CLIENT"] = "0"
            variables |= loopback_for_gloo()
        return variables

    def process_count(self) -> int:
        return len(self._slots) or 1

    def rank_variables(self) -> list[dict[str, str]]:
        """torch_xla would number the chips from 0, and let an inherited list of them win in every rank."""
        variables = [visibility_variables(slot.number) for slot in self._slots]
        if not self._share.is_whole_host:
            # A job on the other chips listens on the usual ports.
            ports = _free_ports(len(variables))
            addresses = ",".join(f"localhost:{port}" for port in ports)
            for own, port in zip(variables, ports, strict=True):
                own |= {"TPU_PROCESS_ADDRESSES": addresses, "TPU_PROCESS_PORT": str(port)}
        return variables or [{}]

    def worker_variables(self, index: int, count: int) -> dict[str, str]:
        return one_chip_variables(self._share) | visibility_variables(self._slots[index].number) if self._slots else {}

    def load(self) -> None:
        import torch_xla._internal.pjrt
        import torch_xla.debug.metrics
        import torch_xla.distributed.xla_backend  # noqa: F401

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

    def device(self, index: int) -> torch.device:
        import torch_xla

        # A process numbers its own devices from 0, and all processes have equally many.
        own: list[torch.device] = torch_xla.devices()
        return own[index % len(own)]

    def activate(self, index: int) -> torch.device:
        import torch_xla

        device: torch.device = torch_xla.device(self.device(index).index)
        return device

    def dispatch(self, device: torch.device) -> None:
        import torch_xla

        if _ranks_are_threads.is_set():
            # A sync waits for the device's last graph, which may need a peer to get the lock first.
            _wait_for(device)
        with _turn_to_cut():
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

    def health_in_rank(self) -> Inspection | None:
        return super().health_in_rank() if self._slots else None

    def start_as_rank(self, process: int, count: int) -> list[int]:
        """Do what `torch_xla.launch` and torchrun's ranks do. The launcher itself would lose all errors but one."""
        import torch_xla
        import torch_xla.runtime as xr
        from torch_xla._internal import pjrt

        if self._slots and _is_alone() and not self._share.is_whole_host:
            # torch_xla takes a v2's or v3's host to have four chips, and a 7x's rank to have a twin.
            halves = f",{count // self._share.chip_count}" if self._share.generation == "7x" else ""
            os.environ["TPU_PROCESS_BOUNDS"] = os.environ["TPU_CHIPS_PER_HOST_BOUNDS"] + halves
        pjrt.initialize_multiprocess(process, count)
        ranks = []
        for index in range(len(torch_xla.devices())):
            self.activate(index)
            ranks.append(xr.global_ordinal())
        return ranks

    def join_group(self, device: torch.device, rendezvous: Rendezvous) -> None:
        import torch.distributed as dist
        import torch_xla
        import torch_xla.runtime as xr

        if len(torch_xla.devices()) > 1:
            _give_each_thread_a_group()
        if self._slots and not _is_alone():
            dist.init_process_group("xla", init_method="xla://")
        else:
            # As `xla://` does, but for its store's fixed port, which a job on the other chips may have.
            place = {"rank": xr.global_ordinal(), "world_size": xr.world_size()}
            timeout = timedelta(seconds=rendezvous.timeout)
            dist.init_process_group("xla", store=rendezvous.store(), timeout=timeout, **place)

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


@contextlib.contextmanager
def _turn_to_cut() -> Iterator[None]:
    """Wait for the rank that is cutting its graph, but only until that graph has been compiled.

    On a busy host its sync may not return before its collective does, and that needs the other ranks.
    """
    from torch_xla.debug import metrics

    idle_looks = 0
    while not (is_ours := _cutting_a_graph.acquire(timeout=_SECONDS_BETWEEN_LOOKS)) and idle_looks < 2:
        compiled = (metrics.metric_data("CompileTime") or [0])[0]
        idle_looks = 0 if (metrics.counter_value("UncachedCompile") or 0) > compiled else idle_looks + 1
    try:
        yield
    finally:
        if is_ours:
            _cutting_a_graph.release()


def _is_alone() -> bool:
    return os.environ.get("TPU_WORKER_HOSTNAMES") == "localhost"


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _give_each_thread_a_group() -> None:
    import torch
    from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg

    with _joining:
        if not _ranks_are_threads.is_set():
            _install_threaded_pg()
            torch._C._distributed_c10d._set_thread_isolation_mode(True)  # type: ignore[attr-defined]
            _ranks_are_threads.set()
