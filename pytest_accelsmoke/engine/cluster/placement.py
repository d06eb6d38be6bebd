"""Which node this is, of how many, and where they meet: from the variables of torchrun or srun."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_accelsmoke import nodeset
from pytest_accelsmoke.errors import InputError

PORT_VARIABLE = "ACCELSMOKE_PORT"
# Below the ephemeral range, and below the 29400 and 29500 of torchrun and of most jobs.
_PORTS = range(20000, 29000)


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    count: int = 1
    address: tuple[str, int] | None = None
    # torchrun's agent already serves a store there, so no node opens a port.
    store_exists: bool = False
    # By node rank, where the launcher tells.
    hosts: tuple[str, ...] = ()

    def name(self, rank: int, host: str | None = None) -> str:
        host = host or (self.hosts[rank] if self.hosts else None)
        return f"{host} (node rank {rank})" if host else f"node rank {rank}"


def find_placement(environ: Mapping[str, str]) -> Placement | None:
    """None if no launcher started this process."""
    if "RANK" in environ and "MASTER_ADDR" in environ:
        if _number(environ, "LOCAL_WORLD_SIZE", 1) != 1:
            raise InputError("--accel-group is started once for each node: give torchrun --nproc-per-node=1")
        place = _number(environ, "RANK"), _number(environ, "WORLD_SIZE")
        if environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return Placement(*place, (environ["MASTER_ADDR"], _number(environ, "MASTER_PORT")), store_exists=True)
        return Placement(*place, (environ["MASTER_ADDR"], _own_port(environ)))
    # A batch script has SLURM_PROCID too, but no peers.
    if "SLURM_STEP_ID" in environ and "SLURM_STEP_NODELIST" in environ:
        hosts = _node_list(environ["SLURM_STEP_NODELIST"])
        if _number(environ, "SLURM_STEP_NUM_TASKS", _number(environ, "SLURM_NTASKS", len(hosts))) != len(hosts):
            raise InputError("--accel-group is started once for each node: give srun --ntasks-per-node=1")
        # The job's MASTER_ADDR may name the fast network, but its node is the one that must serve the store.
        master = environ.get("MASTER_ADDR", hosts[0])
        address = hosts[0] if master in hosts else master, _own_port(environ)
        return Placement(_number(environ, "SLURM_NODEID"), len(hosts), address, hosts=tuple(hosts))
    return None


def _node_list(text: str) -> list[str]:
    """Return the step's nodes in Slurm's order, which gives their ranks."""
    try:
        hosts = nodeset.expand(text)
    except InputError as error:
        raise InputError(f"SLURM_STEP_NODELIST: {error}") from None
    if not hosts:
        raise InputError(f"SLURM_STEP_NODELIST names no node: {text!r}")
    return hosts


def _own_port(environ: Mapping[str, str]) -> int:
    """The same on all nodes, and different for each job and step."""
    identity = "/".join(environ.get(name, "") for name in ("MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID"))
    port = _PORTS[zlib.crc32(identity.encode()) % len(_PORTS)]
    return _number(environ, PORT_VARIABLE, port + (str(port) == environ.get("MASTER_PORT")))


def _number(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    if name not in environ and default is not None:
        return default
    if not re.fullmatch(r"[0-9]{1,9}", environ.get(name, "")):
        raise InputError(f"--accel-group: {name} is {environ.get(name)!r}, expected a whole number")
    return int(environ[name])
