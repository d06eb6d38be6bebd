"""Other processes on a device: one that keeps us out makes it busy, and one that lets us in makes it shared."""

from pytest_accelsmoke.checks.suite import Result
from pytest_accelsmoke.engine import failures
from pytest_accelsmoke.engine.health import Health
from pytest_accelsmoke.engine.ledger import Ledger
from pytest_accelsmoke.engine.node import Node
from pytest_accelsmoke.results import Device, Finding
from pytest_accelsmoke.text import size_text

# More in use than this, before we have allocated anything, belongs to a process that the driver did not list.
_IDLE_MEMORY_BYTES, _IDLE_MEMORY_SHARE = 2 << 30, 0.25
_MOST_NAMES = 4


class Occupancy:
    def __init__(self, node: Node, ledger: Ledger, health: Health) -> None:
        self._node, self._ledger, self._health = node, ledger, health

    def admits_us(self, device: Device) -> bool:
        facts = self._node.facts_of(device)
        names = ", ".join(f"{one.name or 'a process'} (PID {one.pid})" for one in facts.holders[:_MOST_NAMES])
        if facts.holders and facts.exclusive:
            message = f"the device is busy: it takes one process at a time, and {names} holds it"
            self._ledger.add_findings([failures.busy(message, device.id)])
            return False
        if facts.holders:
            self._mark_shared(device, f"{names} is using it")
        return True

    def heed_memory_in_use(self, device: Device, result: Result) -> None:
        if "free_memory_bytes" in result.metrics and device.memory_bytes:
            used = device.memory_bytes - result.metrics["free_memory_bytes"]
            if used > max(_IDLE_MEMORY_BYTES, _IDLE_MEMORY_SHARE * device.memory_bytes):
                self._mark_shared(device, f"{size_text(used)} of its memory was already in use")

    def is_shared_by_now(self, device: Device) -> bool:
        """Holders are counted, not matched with our worker: in a container, the driver shows the host's PIDs."""
        if self._health.count_holders(device) > 1:
            self._mark_shared(device, "another process started on it during the run")
        return device.id in self._node.shared

    def _mark_shared(self, device: Device, evidence: str) -> None:
        if device.id not in self._node.shared:
            self._node.shared.add(device.id)
            message = f"the device is shared, and was checked lightly: {evidence}"
            fix = "For the memory sweep and the rates, run again while it is idle."
            self._ledger.add_findings([Finding("device-shared", "note", "busy", message, fix, "none", device.id)])
