"""Reads the InfiniBand and RoCE ports from sysfs."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pytest_accelsmoke.host import pci, system
from pytest_accelsmoke.host.variables import matches_list

_ADAPTERS = "/sys/class/infiniband"
_INTERFACE_UP = 0x1
# In the product data of the adapter of four functions through which an HGX B200 or B300 manages its NVSwitches.
_SWITCH_MANAGER = "SMDL=SW_MNG"
_MOST_ORDINARY_FUNCTIONS = 2


@dataclass(frozen=True)
class Port:
    adapter: str
    number: str
    # The adapter's PCI address, which unlike its name is the same after every boot.
    address: str | None
    # Ports are twins if their board and their link layer are the same.
    model: tuple[str, str]
    state: str
    physical_state: str
    gigabits: float
    # The folder of its Ethernet interface, if it has one.
    interface: str | None
    # It carries the node's default route, also under a bond, a VLAN or a bridge; or it manages the NVSwitches.
    is_management: bool

    @property
    def is_active(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def folder(self) -> str:
        return f"{_ADAPTERS}/{self.adapter}/ports/{self.number}"

    def metric(self, name: str) -> str:
        return f"ib_{self.address or self.adapter}_{self.number}_{name}"

    def has_been_up(self) -> bool:
        """Whether the port's own counters show a link since the boot. One that was switched off does not count."""
        flags = system.read_number(f"{self.interface}/flags") if self.interface else None
        if flags is not None and not flags & _INTERFACE_UP:
            return False
        carriers = self.interface and system.read_number(f"{self.interface}/carrier_up_count")
        return bool(carriers or system.read_number(f"{self.folder}/counters/link_downed"))

    def is_allowed(self, environ: Mapping[str, str]) -> bool:
        """Whether NCCL's variables let a job use it."""
        return environ.get("NCCL_IB_DISABLE") != "1" and matches_list(self.adapter, environ.get("NCCL_IB_HCA") or "^")

    def is_named(self, environ: Mapping[str, str]) -> bool:
        """Whether NCCL_IB_HCA names it in full: a prefix such as mlx5 takes in the unused ports too."""
        entries = re.split("[=,]", environ.get("NCCL_IB_HCA", ""))
        return self.is_allowed(environ) and (self.adapter in entries or f"{self.adapter}:{self.number}" in entries)

    def __str__(self) -> str:
        return f"{self.adapter} port {self.number}"


def read_ports() -> list[Port]:
    """Return the ports. Virtual functions come and go with their guests, so they count only where nothing else is."""
    adapters = system.entries(_ADAPTERS)
    adapters = [name for name in adapters if not system.exists(f"{_ADAPTERS}/{name}/device/physfn")] or adapters
    routed = _default_interface() if adapters else None
    ports = [_read(name, number, routed) for name in adapters for number in system.entries(f"{_ADAPTERS}/{name}/ports")]
    managers = _switch_managers(ports)
    return [replace(port, is_management=True) if port in managers else port for port in ports]


def carries_nccl(ports: list[Port], environ: Mapping[str, str]) -> bool:
    """Whether NCCL would use one of the ports. A container sees them all in sysfs, even if it was given none."""
    return system.exists("/dev/infiniband") and any(port.is_active and port.is_allowed(environ) for port in ports)


def _read(adapter: str, number: str, routed: str | None) -> Port:
    folder, device = f"{_ADAPTERS}/{adapter}/ports/{number}", f"{_ADAPTERS}/{adapter}/device"
    layer, state = system.read(f"{folder}/link_layer"), system.read(f"{folder}/state").rpartition(" ")[2]
    physical_state = system.read(f"{folder}/phys_state").rpartition(" ")[2]
    # An InfiniBand port's own IP interface is often left down, and says nothing of the port.
    name = None if layer == "InfiniBand" else _interface_name(device, number)
    interface = f"{device}/net/{name}" if name else None
    # AWS's EFA calls itself active whatever its link does.
    if system.link_target(f"{device}/driver").endswith("/efa") and system.read(f"{interface}/operstate") == "down":
        state, physical_state = "DOWN", "no carrier"
    return Port(
        adapter,
        number,
        pci.normal_address(system.link_target(device)),
        model=(system.read(f"{_ADAPTERS}/{adapter}/board_id"), layer),
        state=state or "unreadable",
        physical_state=physical_state or "no answer",
        gigabits=float(system.search(f"{folder}/rate", r"^(\d+(?:\.\d+)?) Gb") or 0),
        interface=interface,
        is_management=interface is not None and routed in _stacked_on(interface),
    )


def _stacked_on(interface: str) -> set[str]:
    """Return the names of the interface in this folder and of all above it, such as bond0 and bond0.100."""
    uppers = (f"{interface}/{entry}" for entry in system.entries(interface) if entry.startswith("upper_"))
    return {interface.rpartition("/")[2].removeprefix("upper_")}.union(*map(_stacked_on, uppers))


def _switch_managers(ports: list[Port]) -> list[Port]:
    """Product data is slow to read and needs root, so only an adapter with many InfiniBand functions is asked."""
    slots = {port: port.address[:-2] for port in ports if port.address and port.model[1] == "InfiniBand"}
    sizes = Counter(slots.values())
    marked = {
        slot
        for port, slot in slots.items()
        if sizes[slot] > _MOST_ORDINARY_FUNCTIONS
        and _SWITCH_MANAGER in system.read(f"{_ADAPTERS}/{port.adapter}/device/vpd")
    }
    return [port for port, slot in slots.items() if slot in marked]


def _interface_name(device: str, number: str) -> str | None:
    names = system.entries(f"{device}/net")
    own = (name for name in names if str((system.read_number(f"{device}/net/{name}/dev_port") or 0) + 1) == number)
    return next(own, None)


def _default_interface() -> str | None:
    """Some clouds give every rail a default route, so only the preferred one counts."""
    routes = re.findall(r"^(\S+)\s+0{8}(?:\s+\S+){4}\s+(\d+)\s+0{8}\s", system.read("/proc/net/route"), re.MULTILINE)
    return str(min(routes, key=lambda route: int(route[1]))[0]) if routes else None
