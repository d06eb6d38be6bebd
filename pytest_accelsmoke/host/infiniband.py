"""InfiniBand and RoCE ports, each judged against its twins, since nothing says what a node should have."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.variables import matches_list
from pytest_accelsmoke.results import Finding, Severity

_ADAPTERS = "/sys/class/infiniband"


@dataclass(frozen=True)
class Port:
    adapter: str
    number: str
    # Ports are twins if their board and their link layer are the same.
    model: tuple[str, str]
    state: str
    physical_state: str
    gigabits: float
    times_down: int

    @property
    def is_active(self) -> bool:
        return self.state == "ACTIVE"

    def __str__(self) -> str:
        return f"{self.adapter} port {self.number}"


def read_ports() -> list[Port]:
    adapters = system.entries(_ADAPTERS)
    return [_read_port(name, number) for name in adapters for number in system.entries(f"{_ADAPTERS}/{name}/ports")]


def carries_nccl(ports: list[Port], environ: Mapping[str, str]) -> bool:
    """Whether NCCL would use one of the ports. A container sees them all in sysfs, even if it was given none."""
    return system.exists("/dev/infiniband") and any(port.is_active and _is_allowed(port, environ) for port in ports)


def judge_ports(ports: list[Port], environ: Mapping[str, str], is_needed: bool) -> list[Finding]:
    findings = []
    for port in ports:
        twins = [other for other in ports if other is not port and other.model == port.model]
        is_allowed = _is_allowed(port, environ)
        is_named = is_allowed and _is_named(port, environ)
        finding = _judge_rate(port, twins, is_named) if port.is_active else _judge_down(port, twins, is_named)
        if finding:
            if not (is_needed and is_allowed):
                finding.severity = "note"
            findings.append(finding)
    return findings


def _read_port(adapter: str, number: str) -> Port:
    folder = f"{_ADAPTERS}/{adapter}/ports/{number}"
    return Port(
        adapter,
        number,
        model=(system.read(f"{_ADAPTERS}/{adapter}/board_id"), system.read(f"{folder}/link_layer")),
        state=system.read(f"{folder}/state").rpartition(" ")[2],
        physical_state=system.read(f"{folder}/phys_state").rpartition(" ")[2],
        gigabits=float(system.search(f"{folder}/rate", r"^(\d+(?:\.\d+)?) Gb") or 0),
        times_down=system.read_number(f"{folder}/counters/link_downed") or 0,
    )


def _is_allowed(port: Port, environ: Mapping[str, str]) -> bool:
    return environ.get("NCCL_IB_DISABLE") != "1" and matches_list(port.adapter, environ.get("NCCL_IB_HCA") or "^")


def _is_named(port: Port, environ: Mapping[str, str]) -> bool:
    """Named in full: a prefix such as mlx5 takes in the unused ports too."""
    entries = re.split("[=,]", environ.get("NCCL_IB_HCA", ""))
    return port.adapter in entries or f"{port.adapter}:{port.number}" in entries


def _judge_down(port: Port, twins: list[Port], is_named: bool) -> Finding | None:
    active = sum(twin.is_active for twin in twins)
    seen = f"{port} is {port.state} ({port.physical_state}), and {active} of its {len(twins)} twins are active"
    if port.physical_state == "LinkUp":
        message = f"an InfiniBand port has a link and is not active: {seen}"
        severity: Severity = "warn" if is_named or active else "note"
        return reported("ib-port-down", severity, "system", message, "Check the subnet manager: sminfo", "inspect")
    is_disabled = port.physical_state == "Disabled"
    was_in_use = is_named or (port.times_down > 0 and active > 0 and not is_disabled)
    # A port that was never up is most likely unused. It is mentioned only where most such ports are active.
    if not was_in_use and (is_disabled or active * 2 <= len(twins) + 1):
        return None
    message = f"an InfiniBand port is down: {seen}"
    fix = f"If it should be in use, check its cable and switch port: ibstat {port.adapter}"
    return reported("ib-port-down", "warn" if was_in_use else "note", "hardware", message, fix, "inspect")


def _judge_rate(port: Port, twins: list[Port], is_named: bool) -> Finding | None:
    rates = [twin.gigabits for twin in twins if twin.is_active]
    faster = [rate for rate in rates if rate > port.gigabits]
    if not port.gigabits or not faster:
        return None
    # Several slower ports are more likely a storage network than several bad cables.
    is_outlier = len(faster) == len(rates) >= 2
    message = f"an InfiniBand port is slow: {port} runs at {port.gigabits:g} Gb/s, and its twins at {max(faster):g}"
    fix = f"Reseat or replace its cable, and check the switch port: ibstat {port.adapter}"
    return reported("ib-port-slow", "warn" if is_outlier or is_named else "note", "hardware", message, fix, "inspect")
