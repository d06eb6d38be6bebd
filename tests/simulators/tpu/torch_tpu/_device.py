"""`torch.tpu`."""

import os
import sys
from types import SimpleNamespace

import libtpu
import simulated_device
import torch
import torch.distributed as dist
from simulated_device.collectives import Library
from simulated_device.module import common_functions, name_private_device
from simulated_device.runtime import Runtime

_RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCH_TPU_SLICEBUILDER_ADDRESSES", "TORCH_TPU_TOPOLOGY"),
)
_TOPOLOGIES = {
    "v5p": {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,2,2"},
    "v6e": {1: "1,1,1", 4: "2,2,1", 8: "2,4,1"},
}[os.environ.get("SIMULATED_CHIP", "v5p")]


class _Tpu(Runtime):
    device_type = "tpu"
    world_size = 1
    addresses = ""

    def find_visible(self):
        chosen = os.environ.get("TPU_VISIBLE_DEVICES", "")
        if not chosen.isdigit():
            chosen = os.environ.get("LOCAL_RANK", "0") if "WORLD_SIZE" in os.environ else "0"
        return [int(chosen)] if int(chosen) < self.physical_count else []

    def start(self):
        if self.started_in is None:
            if "WORLD_SIZE" in os.environ:
                if missing := ", ".join(name for name in _RANK_VARIABLES if name not in os.environ):
                    raise RuntimeError(f"missing required environment variables for distributed training: {missing}")
                self.world_size = int(os.environ["WORLD_SIZE"])
                self.addresses = os.environ["TORCH_TPU_SLICEBUILDER_ADDRESSES"]
                self._describe_slice()
            libtpu.start(self.visible)
        super().start()

    def _describe_slice(self):
        """Only for a rank. A process that starts alone keeps the bounds that it was given."""
        topology = os.environ["TORCH_TPU_TOPOLOGY"]
        own = ",".join("1" for _ in topology.split(","))
        os.environ.update(TPU_HOST_BOUNDS=topology, TPU_PROCESS_BOUNDS=topology, TPU_PROCESS_ADDRESSES=self.addresses)
        os.environ.update(TPU_CHIPS_PER_HOST_BOUNDS=own, TPU_CHIPS_PER_PROCESS_BOUNDS=own)
        os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"

    def bad_index_error(self, index):
        return RuntimeError(f"device index {index} is out of bounds of the number of addressable devices 1")

    def rounding(self, product):
        return "bf16"


def _only_for_torch(name, function):
    def call(*args):
        if not sys._getframe(1).f_globals["__name__"].startswith(("torch.", "simulated_device.")):
            raise RuntimeError(f"torch.tpu.{name} is internal; use torch.accelerator")
        return function(*args)

    return call


def _set_tpu_launch_env(*, nnodes=None, nproc_per_node=None):
    count = nproc_per_node or _runtime.physical_count
    if count not in _TOPOLOGIES:
        raise RuntimeError(f"No TPU topology found for count: {count}")
    # The real one picks free ports, so two calls never agree.
    addresses = ",".join(f"localhost:{os.getpid() + rank}" for rank in range(count))
    os.environ.setdefault("TORCH_TPU_SLICEBUILDER_ADDRESSES", addresses)
    os.environ.setdefault("TORCH_TPU_TOPOLOGY", _TOPOLOGIES[count])


def _create_group(store, rank, size, timeout):
    _runtime.start()
    if size != _runtime.world_size:
        raise RuntimeError(
            "the first initialized ProcessGroupTpu must be of size WORLD_SIZE "
            f"(expected size {_runtime.world_size}, got {size})"
        )
    if size > 1 and store.compare_set("addresses", "", _runtime.addresses).decode() != _runtime.addresses:
        raise RuntimeError("Failed to establish SliceBuilder grpc channel")
    return Library(store, rank, size, timeout)


_runtime = _Tpu()
_functions = common_functions(_runtime)
_functions["device_count"] = lambda: _runtime.physical_count if _runtime.started_in is None else 1
del _functions["empty_cache"]
for _name in ("current_device", "set_device", "synchronize", "device_count", "is_available"):
    _functions[_name] = _only_for_torch(_name, _functions[_name])
globals().update(_functions)

distributed = SimpleNamespace(set_tpu_launch_env=_set_tpu_launch_env)


def get_device_name(device=None):
    return "TPU v5p"


def get_device_properties(device=None):
    return SimpleNamespace(name=get_device_name(), total_memory=_runtime.capacity)


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16, torch.float32]


name_private_device("tpu", sys.modules[__name__])
simulated_device.install(_runtime)
dist.Backend.register_backend("tpu_dist", _create_group, devices=["tpu"])
