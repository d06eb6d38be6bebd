"""What sysfs and /proc say of each chip. It loads no libtpu and opens no chip, so it is safe beside a job."""

import os

from pytest_accelsmoke.backends.tpu.share import Slot, job_share
from pytest_accelsmoke.host import pci, system
from pytest_accelsmoke.host.readings import DeviceFacts, Monitor, Sample
from pytest_accelsmoke.results import Device, Inspection

# The kernel's counts of PCIe errors since boot. Most virtual machines are not shown them.
_PCIE_COUNTERS = {
    "pcie_correctable_errors": "aer_dev_correctable",
    "pcie_nonfatal_errors": "aer_dev_nonfatal",
    "pcie_fatal_errors": "aer_dev_fatal",
}


class TpuMonitor(Monitor):
    def __init__(self, kind: str) -> None:
        self._kind, self._share = kind, job_share(os.environ)
        # By device. The two cores of a v2 or v3 chip are two devices behind one node.
        self._slots = [
            slot for slot in self._share.slots for _ in range(slot.chip.devices_per_chip // slot.chip.functions or 1)
        ]

    def devices(self) -> list[Device]:
        return [
            Device(f"{self._kind}:{index}", f"TPU {slot.chip.generation}", memory_bytes=slot.chip.memory_bytes)
            for index, slot in enumerate(self._slots)
        ]

    def facts(self, device: Device) -> DeviceFacts:
        """The chips start together, so whoever holds any of them keeps us from every device."""
        slot, holders = self._slot(device), system.holders_of([slot.node for slot in self._share.slots])
        if slot is None:
            return DeviceFacts(holders=holders, exclusive=True)
        return DeviceFacts(physical_index=slot.number, pci=slot.chip.pci, holders=holders, exclusive=True)

    def health(self, device: Device) -> Inspection:
        return Inspection(metrics=self._counters(device))

    def health_under_load(self, device: Device, samples: list[Sample]) -> Inspection:
        """The links count as not checked, unless a rank has read them."""
        unread = "ICI link health: libtpu tells it only to the ranks of a group"
        return Inspection(metrics=self._counters(device), not_checked=[unread])

    def _slot(self, device: Device) -> Slot | None:
        return self._slots[device.index] if device.index < len(self._slots) else None

    def _counters(self, device: Device) -> dict[str, float]:
        slot = self._slot(device)
        files = {name: f"{pci.DEVICES}/{slot.chip.pci}/{file}" for name, file in _PCIE_COUNTERS.items()} if slot else {}
        totals = {name: system.search(path, r"^TOTAL_ERR_\w+ ([0-9]+)") for name, path in files.items()}
        return {name: float(total) for name, total in totals.items() if total}
