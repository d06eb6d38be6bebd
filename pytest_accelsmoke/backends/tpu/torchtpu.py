"""Google's TPUs through TorchTPU, the successor of torch_xla.

A process has one chip, chosen by a variable, and calls it `tpu:0`. Its runtime starts at the first use, either alone
or as a rank, and stays so. `torch.tpu` refuses calls to the functions that `torch.accelerator` also has.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Sequence
from datetime import timedelta
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_accelsmoke.backends.base import SEPARATE_WITH_NEW_RANKS, Inventory, Rendezvous, Traits, Unusable
from pytest_accelsmoke.backends.tpu.base import ALONE, LAZY_LACKS, TPU_KERNELS, TpuHostBackend
from pytest_accelsmoke.backends.tpu.variables import libtpu_variables, one_chip_variables, visibility_variables
from pytest_accelsmoke.host.variables import SLOW, WAITS, Switch
from pytest_accelsmoke.results import Device, Finding

if TYPE_CHECKING:
    import torch

_TRAITS = Traits(
    # The matrix units have no fp16, so its rounding is the compiler's choice.
    dtypes=("fp32", "bf16"),
    matmul_rounding="bf16",
    convolution_rounding="bf16",
    compiles_first=True,
    reaches_peers=False,
    compiler="tpu",
    is_lazy=True,
    kernels=TPU_KERNELS,
    lacks=LAZY_LACKS,
)
# The ranks of a group must agree on these.
_SLICE_LAYOUT = ("TORCH_TPU_SLICEBUILDER_ADDRESSES", "TORCH_TPU_TOPOLOGY")
# These describe the job's slice, and would make our ranks wait for its other hosts.
_OTHER_HOSTS = ("JOB_COMPLETION_INDEX", *_SLICE_LAYOUT)
_ALWAYS_REMOVED = (
    "TORCH_DEVICE_BACKEND_AUTOLOAD",
    # With it, ranks meet in a file that is named after their parent, and a second group reads the keys of the first.
    "TORCH_TPU_DEVICES_PER_HOST",
    "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT",
)
# The generations and numbers of devices for which `set_tpu_launch_env` raises, though libtpu takes them.
_WITHOUT_TOPOLOGY = {("v5e", 2), ("v6e", 2), ("7x", 1)}
# TorchTPU demands the variable even when it is handed a store.
_UNUSED_MASTER_PORT = 29500


class TorchTpuBackend(TpuHostBackend):
    kind = "tpu"
    device_type = "tpu"
    collective_library = "tpu_dist"
    install_command = "pip install torch-tpu"
    remark_when_alone = ALONE
    layout = SEPARATE_WITH_NEW_RANKS
    switches = (Switch("TORCH_TPU_LAUNCH_BLOCKING", SLOW, WAITS),)

    def variables(self, scratch: Path, alone: bool) -> dict[str, str | None]:
        removed = (*_ALWAYS_REMOVED, *(_OTHER_HOSTS if alone else ()))
        variables: dict[str, str | None] = {name: None for name in removed if name in os.environ}
        # Ranks would make the jobs' cache in /dev/shm, as root in a prolog, and leave it there.
        variables["TORCH_TPU_TIER2_COMPILATION_CACHE"] = "disabled"
        return variables | libtpu_variables(self._share, os.environ, scratch, alone)

    def worker_variables(self, index: int, count: int) -> dict[str, str]:
        """TorchTPU overwrites the bounds in a rank, and leaves them as they are in a process that starts alone."""
        chip = _chips_given(count)[index] if _visibility_list() else index
        return one_chip_variables(self._share) | visibility_variables(chip)

    def largest_group(self, devices: Sequence[Device], shared: Collection[str]) -> list[Device]:
        return [] if (self._share.generation, len(devices)) in _WITHOUT_TOPOLOGY else list(devices)

    def load(self) -> None:
        import torch  # noqa: F401
        import torch_tpu  # noqa: F401

    def discover(self, wanted: tuple[int, ...] | None) -> Inventory:
        """Starts no runtime: until then, the count is that of the chips with a device node."""
        import torch

        accelerator = torch.accelerator.current_accelerator()
        count = torch.accelerator.device_count() if accelerator and accelerator.type == "tpu" else 0
        chips = list(takewhile(lambda chip: chip < count, _chips_given(count)))
        if not chips:
            raise Unusable(_no_device(count))
        properties = _tpu().get_device_properties()
        devices = [
            Device(f"tpu:{index}", properties.name, memory_bytes=properties.total_memory, physical_index=chip)
            for index, chip in enumerate(chips)
        ]
        stack = {"torch_tpu": metadata.version("torch-tpu")}
        return Inventory(devices, {device.id: _TRAITS for device in devices}, stack)

    def device(self, index: int) -> torch.device:
        return super().device(0)

    def synchronize(self, device: torch.device) -> None:
        import torch

        torch.accelerator.synchronize(device)

    def dispatch(self, device: torch.device) -> None:
        """By default each operation starts at once. In this mode, one whose result is dropped would never run."""
        if os.environ.get("TORCH_TPU_DEFER_AND_FUSE", "0") != "0":
            self.synchronize(device)

    def free_memory(self, device: torch.device) -> int | None:
        import torch

        free, total = torch.accelerator.get_memory_info(device)
        return free if total else None

    def join_group(self, device: torch.device, rendezvous: Rendezvous) -> None:
        import torch
        import torch.distributed as dist

        ranks_here = rendezvous.world_size if rendezvous.address is None else torch.accelerator.device_count()
        node_rank, local_rank = divmod(rendezvous.rank, ranks_here)
        host, port = rendezvous.address or ("localhost", _UNUSED_MASTER_PORT)
        place = {"RANK": rendezvous.rank, "LOCAL_RANK": local_rank, "NODE_RANK": node_rank}
        group = {"WORLD_SIZE": rendezvous.world_size, "MASTER_ADDR": host, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in (place | group).items()})

        store = rendezvous.store()
        if rendezvous.rank == 0:
            _tpu().distributed.set_tpu_launch_env(nproc_per_node=ranks_here)
            store.set("tpu-slice", json.dumps({name: os.environ[name] for name in _SLICE_LAYOUT}))
        timeout = timedelta(seconds=rendezvous.timeout)
        store.wait(["tpu-slice"], timeout)
        os.environ.update(json.loads(store.get("tpu-slice")))
        dist.init_process_group(
            self.collective_library,
            store=store,
            rank=rendezvous.rank,
            world_size=rendezvous.world_size,
            timeout=timeout,
        )

    def ddp_options(self, device: torch.device) -> dict[str, Any]:
        return {}


def _tpu() -> Any:
    import torch

    return torch.get_device_module("tpu")


def _visibility_list() -> str:
    return os.environ.get("TPU_VISIBLE_DEVICES") or os.environ.get("TPU_VISIBLE_CHIPS", "")


def _chips_given(count: int) -> list[int]:
    if listed := _visibility_list():
        return [int(word) for word in listed.split(",") if word.strip().isdecimal()]
    return list(range(count))


def _no_device(count: int) -> Finding:
    if count:
        message = f"TorchTPU sees no device: the visible ones are {_visibility_list()!r}, and this host has {count}"
        fix = "unset TPU_VISIBLE_DEVICES TPU_VISIBLE_CHIPS"
    else:
        message = "TorchTPU sees no device: it needs a chip of v4 or later, with a node in /dev/vfio"
        fix = "Give the container the /dev/vfio devices (docker run --privileged). For older chips, use torch_xla."
    return Finding("no-device", "fail", "environment", message, fix, "configure")
