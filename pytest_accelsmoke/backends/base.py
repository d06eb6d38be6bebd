"""The contract of a back end. Its module is imported in the calling process, so it imports torch only in methods."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_accelsmoke.analysis.trace import Kernels
from pytest_accelsmoke.dtypes import SHORT_NAMES
from pytest_accelsmoke.host.readings import Monitor, Needs
from pytest_accelsmoke.host.variables import Switch
from pytest_accelsmoke.results import Device, Finding, Inspection

if TYPE_CHECKING:
    import torch

    from pytest_accelsmoke.host.installed import TorchBuild

DTYPES = SHORT_NAMES


@dataclass(frozen=True)
class Traits:
    """What a device can do and how it rounds. Checks ask this, never the vendor's name."""

    dtypes: tuple[str, ...]
    # The format that fp32 inputs are rounded to: "fp32", "tf32", "fp16" or "bf16".
    matmul_rounding: str = "fp32"
    convolution_rounding: str = "fp32"
    # fp16 overflows to 65504, not to infinity.
    saturates: bool = False
    # Each new operation or graph is compiled first, so limits are longer.
    compiles_first: bool = False
    # It computes on the host's cores: small sizes, and no judgement of speed without a baseline.
    is_host: bool = False
    shares_host_memory: bool = False
    pins_memory: bool = False
    # One process can hold this device and another.
    reaches_peers: bool = True
    # The torch.compile back end that jobs use here; None where there is none.
    compiler: str | None = "inductor"
    # Operations are gathered into graphs, each of which is compiled, so a check must keep to few graphs.
    is_lazy: bool = False
    # Devices of one name owe the same bits only if they have as many. None where the device does not tell.
    multiprocessors: int | None = None
    kernels: Kernels = field(default_factory=Kernels)
    # What its library cannot run, each with the reason: "broadcast", "ddp", or the id of a check in `test_sharding.py`.
    lacks: Mapping[str, str] = field(default_factory=dict, hash=False)
    # A copy to another device passes through the host, so its rate says nothing about the link between them.
    copies_via_host: bool = False


@dataclass
class Inventory:
    """The devices that torch sees, and the software that it sees them through."""

    devices: list[Device]
    # By device id.
    traits: dict[str, Traits]
    stack: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    # Named in the verdict line, where one kind has several runtimes.
    runtime: str | None = None


@dataclass(frozen=True)
class Rendezvous:
    """How one rank finds the others: through a file on one node, or through a store's address across nodes."""

    rank: int
    world_size: int
    timeout: float
    file: str | None = None
    address: tuple[str, int] | None = None
    prefix: str = ""

    def store(self) -> Any:
        import torch.distributed as dist

        if self.address is None:
            return dist.FileStore(str(self.file), self.world_size)
        client = dist.TCPStore(*self.address, is_master=False, timeout=timedelta(seconds=self.timeout))
        return dist.PrefixStore(self.prefix, client)


@dataclass(frozen=True)
class Layout:
    """How a back end's processes are arranged. Use one of the five below."""

    # Workers are forked from one process that has called `load`. If False, each calls `load` by itself.
    forks_after_load: bool = True
    # One process takes every device, and `launch_ranks` starts the ranks once it has gone.
    sole_owner: bool = False
    # A process group cannot be formed from some of the devices.
    groups_need_all_devices: bool = False
    # A worker that has used its device alone cannot join a group, so new workers become the ranks.
    ranks_need_new_workers: bool = False
    # For a sole owner whose runtime starts slowly. It is started once, by `start_as_rank` in `process_count`
    # processes together, and every check runs in those. `launch_ranks` is not used.
    starts_as_ranks: bool = False


FORKED = Layout()
SEPARATE = Layout(forks_after_load=False)
SEPARATE_WITH_NEW_RANKS = Layout(forks_after_load=False, groups_need_all_devices=True, ranks_need_new_workers=True)
SOLE_OWNER = Layout(sole_owner=True, groups_need_all_devices=True)
RANKS_FIRST = Layout(sole_owner=True, groups_need_all_devices=True, starts_as_ranks=True)


class Unusable(Exception):
    """The back end knows why it cannot be used."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return self.finding.message


class Backend(ABC):
    kind: str
    # The type of its `torch.device`.
    device_type: str
    # The back end's name for `init_process_group`.
    collective_library: str
    install_command: str = "pip install torch"
    layout: Layout = FORKED
    # A device can be joined to only so many others, over all processes; and the words of the error past that.
    peer_limit: tuple[int, str] | None = None
    # What one of its devices is called, if `inspect_layers` looks for them on the host.
    noun: str | None = None
    # For the verdict line of a run without --accel-group.
    remark_when_alone: str | None = None
    # The variables that change what its jobs do.
    switches: tuple[Switch, ...] = ()
    # The codes of its own findings, for a back end from outside whose codes the project's table lacks.
    finding_codes: tuple[str, ...] | None = None
    # Read-only commands whose output a vendor's support asks for.
    support_commands: tuple[tuple[str, ...], ...] = ()

    # Back ends written for release 0.1.0 set or read the fields of `Layout` as attributes of their own.

    @property
    def effective_layout(self) -> Layout:
        return Layout(*(getattr(self, flag.name) for flag in fields(Layout)))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            return getattr(self.layout, name) if name in vars(FORKED) else object.__getattribute__(self, name)

    # In the calling process: no torch, no vendor library.

    def preflight(self) -> None:  # noqa: B027
        """Raise `Unusable` if the vendor's library must not even be imported on this machine."""

    def variables(self, scratch: Path, alone: bool) -> dict[str, str | None]:
        """Variables to set (None: remove) for the workers. `alone` is False if other nodes take part."""
        return {}

    def worker_variables(self, index: int, count: int) -> dict[str, str]:
        """Variables to set, before `load`, for the worker of one of `count` devices. Not for a layout that forks.

        With `starts_as_ranks`, they are set after `load`, for one of `count` processes that starts without the others.
        """
        return {}

    def largest_group(self, devices: Sequence[Device], shared: Collection[str]) -> list[Device]:
        """The most of these that its library lets form a group. Other processes use those whose ids are `shared`."""
        return list(devices)

    def locks_jobs_out(self) -> bool:
        """Whether a device has one owner at a time, so that a job which starts during a run would die."""
        return False

    def process_count(self) -> int:
        """With `starts_as_ranks`: how many processes the devices are divided among, equally and in order."""
        return 1

    def rank_variables(self) -> list[dict[str, str]]:
        """With `starts_as_ranks`: variables to set, after `load`, for each of the processes that start together."""
        return [{}] * self.process_count()

    # In a worker without torch. These only read the host.

    def count_on_bus(self) -> int | None:
        """How many of torch's devices the PCI bus accounts for. None where the two cannot be compared."""
        return None

    def inspect_layers(self, environ: Mapping[str, str], torch_count: int | None) -> Inspection | None:
        """Say where devices go missing between the bus and torch. `torch_count` is None if torch could not tell."""
        return None

    def inspect_packages(self, torch: TorchBuild) -> Inspection:
        """Check that the vendor's packages and driver fit this torch."""
        return Inspection()

    def torch_install_command(self) -> str:
        from pytest_accelsmoke.host.installed import pip_command

        return pip_command("install", "torch")

    def inspect_variables(self, environ: Mapping[str, str]) -> Inspection:
        """Check the variables that need more than an entry in `switches`."""
        return Inspection()

    def needs(self) -> Needs:
        return Needs()

    def open_monitor(self) -> Monitor:
        """Open the vendor's management interface. Without one, the record says that health was not read."""
        return Monitor()

    # In any process. It must touch no device.

    def load(self) -> None:
        import torch  # noqa: F401

    # In a worker.

    def inherited_device_state(self) -> bool:
        """Whether the fork that made this process came after the vendor's runtime had started."""
        return False

    @abstractmethod
    def discover(self, wanted: tuple[int, ...] | None) -> Inventory:
        """All visible devices. With none, raise the runtime's own error or `Unusable`, so that the reason is kept.

        The caller picks `wanted` from the result; it is given for back ends whose devices are only logical.
        """

    def device(self, index: int) -> torch.device:
        import torch

        return torch.device(self.device_type, index)

    def activate(self, index: int) -> torch.device:
        """Make the device the current one."""
        return self.device(index)

    @abstractmethod
    def synchronize(self, device: torch.device) -> None:
        """Run everything that is queued for the device, and wait for it."""

    def dispatch(self, device: torch.device) -> None:  # noqa: B027
        """Start what a lazy back end has only noted down, without waiting. It would drop a result that nobody reads."""

    def holds(self, tensor: torch.Tensor, device: torch.device) -> bool:
        return tensor.device == device

    def free_memory(self, device: torch.device) -> int | None:
        """Bytes that can still be allocated, if the device tells."""
        return None

    def release_memory(self) -> None:  # noqa: B027
        """Hand cached blocks back to the driver."""

    @contextlib.contextmanager
    def host_fallbacks(self) -> Iterator[list[str]]:
        """Yields a list that, after the block, names the operations in it that ran on the host."""
        yield []

    # In a rank of a process group.

    def launch_ranks(self, run_rank: Callable[[int], None]) -> None:
        """For a sole owner: call the picklable `run_rank(index)` once per device, in forked processes or threads."""
        raise NotImplementedError

    def start_as_rank(self, process: int, count: int) -> list[int]:
        """With `starts_as_ranks`: start the runtime, and return the rank of each device of this process.

        `discover` then lists only those devices.
        """
        raise NotImplementedError

    def health_in_rank(self) -> Inspection | None:
        """Return the readings that the runtime gives only to a rank. They join those of the device's `health` check."""
        return None

    def rank_device(self, index: int) -> torch.device:
        """The device of the rank that stands for device `index`. A launched rank may know it by another number."""
        return self.activate(index)

    def join_group(self, device: torch.device, rendezvous: Rendezvous) -> None:
        import torch.distributed as dist

        dist.init_process_group(
            self.collective_library,
            store=rendezvous.store(),
            rank=rendezvous.rank,
            world_size=rendezvous.world_size,
            timeout=timedelta(seconds=rendezvous.timeout),
        )

    def leave_group(self) -> None:
        import torch.distributed as dist

        dist.destroy_process_group()

    def ddp_options(self, device: torch.device) -> dict[str, Any]:
        return {"device_ids": [device.index]}

    def ddp_takes_one_step(self) -> bool:
        """Whether DDP here can take only one step, from weights that are already equal."""
        return False
