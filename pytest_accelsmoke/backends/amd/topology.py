"""The devices that ROCm's kernel driver (KFD) offers, which of them a job sees, and who is using them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.readings import Holder
from pytest_accelsmoke.host.visibility import Selection, select

COMPUTE_NODE = "/dev/kfd"
_NODES = "/sys/class/kfd/kfd/topology/nodes"
_PROCESSES = "/sys/class/kfd/kfd/proc"
# The runtime keeps a little memory on every GPU that it can see, used or not.
_IDLE_BYTES = 64 << 20


@dataclass(frozen=True)
class Agent:
    """A GPU, or one partition of it."""

    gpu_id: int
    pci: str
    render_node: str
    # As rocminfo shows it and ROCR_VISIBLE_DEVICES takes it. Most Radeons have none.
    uuid: str | None


@dataclass(frozen=True)
class Topology:
    # In the runtime's order.
    agents: list[Agent]
    # How many more there are, whose descriptions a device cgroup has closed to us.
    withheld: int

    @property
    def usable(self) -> list[Agent]:
        return [agent for agent in self.agents if system.can_open(agent.render_node)]


def read_topology() -> Topology:
    numbers = sorted(filter(str.isdecimal, system.entries(_NODES)), key=int)
    texts = {number: system.read(f"{_NODES}/{number}/properties") for number in numbers}
    agents = (_agent(number, text) for number, text in texts.items())
    return Topology(list(filter(None, agents)), withheld=list(texts.values()).count(""))


def _agent(number: str, text: str) -> Agent | None:
    values = {name: int(value) for name, value in re.findall(r"^(\w+) ([0-9]{1,20})$", text, re.MULTILINE)}
    if not values.get("simd_count") or "location_id" not in values:
        return None  # A processor.
    # The low three bits, a PCI address's function, number the partitions.
    bus, slot = divmod((values["location_id"] & 0xFFFF) >> 3, 32)
    return Agent(
        gpu_id=system.read_number(f"{_NODES}/{number}/gpu_id") or 0,
        pci=f"{values.get('domain', 0):04x}:{bus:02x}:{slot:02x}.0",
        render_node=f"/dev/dri/renderD{values.get('drm_render_minor')}",
        uuid=f"GPU-{values['unique_id']:016x}" if values.get("unique_id") else None,
    )


def apply_masks(agents: list[Agent], environ: Mapping[str, str]) -> tuple[list[Agent], list[Selection]]:
    """Return torch's devices in order, and what each mask did. HIP's mask counts within what ROCr's leaves."""
    selections = []
    of_hip = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in environ else "CUDA_VISIBLE_DEVICES"
    for variable in ("ROCR_VISIBLE_DEVICES", of_hip):
        if agents:
            selections.append(select(variable, environ, [[agent.uuid] if agent.uuid else [] for agent in agents]))
            agents = [agents[position] for position in selections[-1].chosen]
    return agents, selections


def holders_of(agents: list[Agent]) -> list[Holder]:
    """Return the processes that have a queue or memory on one of these."""
    gpu_ids = {agent.gpu_id for agent in agents}
    pids = sorted(int(name) for name in system.entries(_PROCESSES) if name.isdecimal())
    return [Holder(pid, _name(pid)) for pid in pids if _uses(f"{_PROCESSES}/{pid}", gpu_ids)]


def _uses(folder: str, gpu_ids: set[int]) -> bool:
    queues = (system.read_number(f"{folder}/queues/{queue}/gpuid") for queue in system.entries(f"{folder}/queues"))
    memory = (system.read_number(f"{folder}/vram_{gpu_id}") or 0 for gpu_id in gpu_ids)
    return any(size > _IDLE_BYTES for size in memory) or not gpu_ids.isdisjoint(queues)


def _name(pid: int) -> str | None:
    """The driver gives the host's PIDs, which inside a container are those of other processes."""
    is_another = system.in_container() and COMPUTE_NODE not in system.open_files(pid)
    return None if is_another else system.process_name(pid)
