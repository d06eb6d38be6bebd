"""Huawei's Ascend NPUs, through torch_npu."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_accelsmoke.backends.ascend import hccl, layers, packages
from pytest_accelsmoke.backends.base import SEPARATE, Backend, Inventory, Layout, Traits, Unusable
from pytest_accelsmoke.host.installed import TorchBuild
from pytest_accelsmoke.host.readings import Monitor, Needs
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.host.variables import (
    ARITHMETIC,
    INVALID,
    SLOW,
    WAITS,
    Switch,
    inspect_interfaces,
    variable_finding,
)
from pytest_accelsmoke.results import Device, Finding, Inspection

if TYPE_CHECKING:
    import torch

_FALLBACK_WARNING = re.compile(r"operator '?(\w+::[\w.]*\w).*fall ?back to (?:run on the )?CPU")
# Each keeps that warning from being written.
_HIDES_FALLBACKS = (
    "TORCH_NPU_FALLBACK_CPU_DISABLE",
    "TORCH_NPU_WARNING_DISABLE",
    "TORCH_NPU_DISABLED_WARNING",
    "TORCH_CPP_LOG_LEVEL",
)
_PORT_RANGES = ("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE")
_HCCL_CONNECT_SECONDS = range(120, 7201)
_STANDARD_ERROR = Path("/proc/self/fd/2")


class NpuBackend(Backend):
    kind = "npu"
    device_type = "npu"
    collective_library = "hccl"
    # A fork after `import torch_npu` is unproven on real chips, and torch_npu would not notice one that went wrong.
    layout = SEPARATE
    install_command = "pip install torch==2.9.0 torch_npu==2.9.0"
    noun = "NPU"
    switches = (
        Switch("ASCEND_LAUNCH_BLOCKING", SLOW, WAITS),
        Switch("INF_NAN_MODE_FORCE_DISABLE", ARITHMETIC, "makes overflows saturate, so no inf or NaN shows"),
    )
    support_commands = (("npu-smi", "info"),)

    def __init__(self) -> None:
        if layers.has_310p():
            # Its group must be formed before the process has taken much of the chip's memory.
            self.layout = Layout(forks_after_load=False, ranks_need_new_workers=True)

    def largest_group(self, devices: Sequence[Device], shared: Collection[str]) -> list[Device]:
        return hccl.largest_group(devices, shared)

    def count_on_bus(self) -> int | None:
        return layers.count_on_bus()

    def inspect_layers(self, environ: Mapping[str, str], torch_count: int | None) -> Inspection:
        return layers.inspect_layers(environ, torch_count)

    def inspect_packages(self, torch: TorchBuild) -> Inspection:
        return packages.inspect_stack("npu", torch, os.environ)

    def torch_install_command(self) -> str:
        return packages.install_command()

    def inspect_variables(self, environ: Mapping[str, str]) -> Inspection:
        survey = Survey().report(_judge_hccl_timeout(environ)).report(_judge_task_queue(environ))
        return survey.include(inspect_interfaces("HCCL_SOCKET_IFNAME", environ))

    def needs(self) -> Needs:
        return Needs(basics=True)

    def open_monitor(self) -> Monitor:
        from pytest_accelsmoke.backends.ascend.monitor import AscendMonitor

        return AscendMonitor()

    def variables(self, scratch: Path, alone: bool) -> dict[str, str | None]:
        variables: dict[str, str | None] = {
            "ASCEND_WORK_PATH": str(scratch),
            "ASCEND_CACHE_PATH": str(scratch),
            "ASCEND_PROCESS_LOG_PATH": str(scratch / "log"),
            # After one error, as for an operator that the chip lacks, the queue silently drops every later operation.
            # Their uninitialised results would look like a faulty chip's.
            "TASK_QUEUE_ENABLE": "0",
        }
        variables.update((name, None) for name in _HIDES_FALLBACKS if name in os.environ)
        if alone:
            # HCCL's fixed ports may belong to a job, or to another run. Only later chips can take others.
            if not layers.has_first_generation():
                variables.update((name, "auto") for name in _PORT_RANGES if name not in os.environ)
            if "RANK_TABLE_FILE" in os.environ:
                variables["RANK_TABLE_FILE"] = None
        return variables

    def load(self) -> None:
        # torch_npu first: if torch loads it instead, the reason for a failure is wrapped in another error.
        import torch_npu  # noqa: F401

    def discover(self, wanted: tuple[int, ...] | None) -> Inventory:
        import torch_npu

        npu = _npu()
        indexes = range(npu.device_count())
        if not indexes:
            npu.init()  # Raises with CANN's reason, where it has one.
            raise Unusable(_no_device())
        _open_one([index for index in wanted or () if index in indexes] or indexes)
        devices = [_describe(index) for index in indexes]
        traits = {device.id: _traits(device.name) for device in devices}
        return Inventory(devices, traits, {"torch_npu": torch_npu.__version__})

    def activate(self, index: int) -> torch.device:
        _npu().set_device(index)
        return self.device(index)

    def synchronize(self, device: torch.device) -> None:
        _npu().synchronize(device)

    def free_memory(self, device: torch.device) -> int | None:
        return int(_npu().mem_get_info(device)[0])

    def release_memory(self) -> None:
        _npu().empty_cache()

    @contextlib.contextmanager
    def host_fallbacks(self) -> Iterator[list[str]]:
        """torch_npu warns from C++, once for each operator, straight to the file that is a worker's stderr."""
        operators: list[str] = []
        with _STANDARD_ERROR.open(errors="replace") if _STANDARD_ERROR.is_file() else contextlib.nullcontext() as log:
            if log:
                log.seek(0, os.SEEK_END)
            yield operators
            if log:
                operators += dict.fromkeys(_FALLBACK_WARNING.findall(log.read()))


def _judge_hccl_timeout(environ: Mapping[str, str]) -> Finding | None:
    seconds = environ.get("HCCL_CONNECT_TIMEOUT")
    if not seconds or (re.fullmatch("[0-9]{1,9}", seconds) and int(seconds) in _HCCL_CONNECT_SECONDS):
        return None
    return variable_finding(INVALID, "HCCL_CONNECT_TIMEOUT", environ, "is outside HCCL's range of 120 to 7200 seconds")


def _judge_task_queue(environ: Mapping[str, str]) -> Finding | None:
    """The run replaces this variable. torch_npu reads a value that is no number as 0."""
    if not re.match(r"\s*(-0*[1-9]|0*([3-9]|[1-9][0-9]))", environ.get("TASK_QUEUE_ENABLE", "")):
        return None
    return variable_finding(INVALID, "TASK_QUEUE_ENABLE", environ, "is refused by torch_npu, which takes 0, 1 or 2")


def _npu() -> Any:
    import torch_npu

    return torch_npu.npu


def _open_one(indexes: Sequence[int]) -> None:
    """The queries need an open device, and would take the first. One that will not open is left to its own worker."""
    for index in indexes[:-1]:
        with contextlib.suppress(RuntimeError):
            _npu().set_device(index)
            return
    _npu().set_device(indexes[-1])


def _describe(index: int) -> Device:
    properties = _npu().get_device_properties(index)
    # Older releases of torch_npu have no UUID, and older ones of CANN leave it zero.
    uuid = str(getattr(properties, "uuid", ""))
    return Device(
        f"npu:{index}", properties.name, memory_bytes=properties.total_memory, uuid=uuid if uuid.strip("0-") else None
    )


def _traits(chip: str) -> Traits:
    import torch
    import torch_npu

    npu = _npu()
    through_fp16 = hccl.is_first_generation(chip)
    lacks = hccl.lacking_collectives(chip, npu.device_count())
    if through_fp16 or torch.__version__ < "2.7":
        lacks["fsdp"] = "FSDP2 needs torch_npu 2.7 and a chip from the A2 on"

    def rounding(settings: Any) -> str:
        # HF32 keeps at least the bits that TF32 does.
        return "fp16" if through_fp16 else "tf32" if settings.allow_hf32 else "fp32"

    return Traits(
        dtypes=("fp32", "bf16", "fp16") if npu.is_bf16_supported() else ("fp32", "fp16"),
        matmul_rounding=rounding(npu.matmul),
        convolution_rounding=rounding(npu.conv),
        saturates=not npu.utils.is_support_inf_nan(),
        compiles_first=through_fp16 or packages.compiles_convolutions(torch_npu.__version__),
        # Before that, a data loader pins for CUDA unless it is told the device.
        pins_memory=torch.__version__ >= "2.7",
        compiler=None,
        # `kernels` keeps its defaults: by CANN's own list, even products and sums repeat only in deterministic mode.
        lacks=lacks,
    )


def _no_device() -> Finding:
    listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if listed is None:
        message = "torch_npu sees no device: it counted 0"
        fix = "Run `npu-smi info`. In a container, pass in /dev/davinci* and mount the driver."
    else:
        message = f"torch_npu sees no device: ASCEND_RT_VISIBLE_DEVICES is {listed!r}"
        fix = "List the devices from 0, ascending and without spaces, or run: unset ASCEND_RT_VISIBLE_DEVICES"
    return Finding("no-device", "fail", "environment", message, fix, "configure")
