"""Judges each port beside its twins, since nothing says what a node should have."""

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.host.network.ports import Port
from pytest_accelsmoke.results import Finding, Severity


def judge_port(port: Port, ports: list[Port], is_named: bool, was_active: bool) -> Finding | None:
    """`is_named`: the job asks for this very port. `was_active`: an earlier look found it active."""
    twins = [other for other in ports if other is not port and other.model == port.model and not other.is_management]
    if port.is_management and not is_named:
        return None
    if port.is_active:
        return _judge_rate(port, twins, is_named)
    active = sum(twin.is_active for twin in twins)
    seen = f"{port} is {port.state} ({port.physical_state}), and {active} of its {len(twins)} twins are active"
    if port.physical_state == "LinkUp":
        message = f"an InfiniBand port has a link and is not active: {seen}"
        severity: Severity = "warn" if is_named or active or was_active else "note"
        return reported("ib-port-down", severity, "system", message, "Check the subnet manager: sminfo", "inspect")

    # Disabled does not mean unused: a RoCE port without a carrier reads so.
    was_up, are_most_active = was_active or port.has_been_up(), active * 2 > len(twins) + 1
    is_rail = is_named or not _is_side_network(port, ports)
    fix = f"Check its cable and switch port: ibstat {port.adapter}. If it is unused, leave it out of NCCL_IB_HCA."
    if was_up and active and is_rail:
        return reported("ib-port-down", "fail", "hardware", f"a network rail has died: {seen}", fix, "inspect")
    if not (was_up or is_named or are_most_active):
        return None
    # With every twin down as well, the cause may be a switch that many nodes share.
    severity = "warn" if is_rail or are_most_active or was_active else "note"
    return reported("ib-port-down", severity, "hardware", f"an InfiniBand port is down: {seen}", fix, "inspect")


def _is_side_network(port: Port, ports: list[Port]) -> bool:
    """Whether more and faster ports of another kind are active, as the rails are beside a storage network."""
    own = [other.gigabits for other in ports if other.model == port.model and other.is_active]
    others = [other for other in ports if other.model != port.model and other.is_active and not other.is_management]
    return sum(other.gigabits > max(own, default=0) for other in others) > sum(one.model == port.model for one in ports)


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
