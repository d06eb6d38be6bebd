"""A port's error counters. They are totals since the boot, so only a rise is a fault."""

from collections.abc import Mapping

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.network.ports import Port
from pytest_accelsmoke.results import Finding

_HOUR = 3600
# Errors of the link itself, and how many a sound one may have in an hour.
_LINK_ERRORS = {
    "link_downed": 0,
    "local_link_integrity_errors": 0,
    "excessive_buffer_overrun_errors": 0,
    "link_error_recovery": 5,
    "symbol_error": 120,
    "port_rcv_errors": 120,
}
# RoCE has none of the above for a flap, so its Ethernet interface is asked.
_LOST_CARRIERS = "carrier_down_count"
# Congestion, or a peer, causes these too. The rates, for each second, are those at which NVSentinel warns.
_TRAFFIC_ERRORS = {"port_xmit_discards": 100, "local_ack_timeout_err": 1, "roce_slow_restart": 10}
_IN_HW_COUNTERS = ("local_ack_timeout_err", "roce_slow_restart")
# A link may go down once or twice as the node boots.
_NOTABLE_DOWNS, _NOTABLE_ERRORS = 3, 100


def read_counters(port: Port) -> dict[str, int]:
    """Raises OSError if firmware keeps the port's counters to itself. Each such read is logged, so we stop at one."""
    paths = {
        name: f"{port.folder}/{'hw_counters' if name in _IN_HW_COUNTERS else 'counters'}/{name}"
        for name in (*_LINK_ERRORS, *_TRAFFIC_ERRORS)
    }
    if port.interface:
        paths[_LOST_CARRIERS] = f"{port.interface}/{_LOST_CARRIERS}"
    texts = {name: system.locate(path).read_bytes().strip() for name, path in paths.items() if system.exists(path)}
    return {name: int(text) for name, text in texts.items() if text.isdigit()}


def judge_rises(port: Port, rises: Mapping[str, int], seconds: float, when: str) -> Finding | None:
    allowed = {name: count * seconds / _HOUR for name, count in _LINK_ERRORS.items()} | {_LOST_CARRIERS: 0}
    if of_link := _above(rises, allowed):
        message = f"an InfiniBand port has new errors: {port} counted {of_link} {when}"
        return reported("ib-port-errors", "warn", "hardware", message, _cable_fix(port), "inspect")
    if of_traffic := _above(rises, {name: rate * max(seconds, 60) for name, rate in _TRAFFIC_ERRORS.items()}):
        message = f"an InfiniBand port is losing packets: {port} counted {of_traffic} {when}"
        fix = "Look for congestion, or for a bad link further on: compare with the other nodes and the switches."
        return Finding("ib-port-errors", "warn", "unknown", message, fix, "inspect")
    return None


def judge_totals(port: Port, counters: Mapping[str, int]) -> Finding | None:
    notable = dict.fromkeys(_LINK_ERRORS, _NOTABLE_ERRORS) | dict.fromkeys(
        ("link_downed", _LOST_CARRIERS), _NOTABLE_DOWNS
    )
    seen = _above(counters, {name: count - 1 for name, count in notable.items()})
    if not seen:
        return None
    message = f"an InfiniBand port has had errors: {port} has counted {seen} in all"
    return reported("ib-port-errors", "note", "hardware", message, "Nothing, unless the counts keep rising.", "none")


def _above(counts: Mapping[str, int], limits: Mapping[str, float]) -> str:
    return ", ".join(f"{counts[name]} {name}" for name, limit in limits.items() if counts.get(name, 0) > limit)


def _cable_fix(port: Port) -> str:
    return f"Reseat or replace its cable, and check the switch port: ibstat {port.adapter}"
