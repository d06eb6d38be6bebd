"""What a vendor's management interface says about a device, in terms that are the same for all vendors."""

from dataclasses import dataclass, field

from pytest_accelsmoke.results import Device, Inspection

CHECK_COOLING = "Check the node's fans, air flow and heat sinks."


@dataclass(frozen=True)
class Holder:
    """Another process on a device. Those of other users and containers may have no name."""

    pid: int
    name: str | None = None


@dataclass
class DeviceFacts:
    physical_index: int | None = None
    pci: str | None = None
    uuid: str | None = None
    serial: str | None = None
    firmware: str | None = None
    holders: list[Holder] = field(default_factory=list)
    # The sign of a process that the driver does not list, as in another container: "2 GiB of its memory is in use".
    unlisted_use: str | None = None
    # Only one process at a time can use it.
    exclusive: bool = False
    # A part of a device, such as a MIG instance: no collectives and no whole-device speeds.
    is_slice: bool = False
    # What the device says that it can do: bus width times clock, and one direction of its link to the host.
    memory_peak_gbps: float | None = None
    link_peak_gbps: float | None = None
    # On a host with several sockets, those cores of the device's own that this job may use.
    local_cores: tuple[int, ...] = ()
    # Its copies to and from the host may have to cross sockets, which is slow on healthy hardware.
    may_be_far: bool = False


@dataclass(frozen=True)
class Sample:
    """One reading of a device that is under load."""

    temperature_c: float | None = None
    clock_mhz: float | None = None
    power_w: float | None = None
    # Only the reasons that are faults. Idling and the power cap are not.
    slowdowns: tuple[str, ...] = ()
    # It is neither idle nor held back by its power cap or a slowdown.
    runs_freely: bool = False
    # The hardware itself is cutting the clock, not the driver.
    is_braked: bool = False
    link_generation: int | None = None
    link_width: int | None = None


@dataclass(frozen=True)
class Needs:
    """What a back end cannot do without. Any other shortage is only a note."""

    # Free memory, open files and a temporary folder, as every vendor's runtime does.
    basics: bool = False
    # Its devices pass data to each other through /dev/shm.
    shared_memory: bool = False
    # Its driver pins the memory that it uses.
    locked_memory: bool = False
    infiniband: bool = False


class Monitor:
    """One vendor's health readings. Any call may hang, so it lives in a worker of its own, without torch.

    This base class serves the back ends that have no management interface.
    """

    def devices(self) -> list[Device]:
        """The devices that the driver lists, for a look that must not load torch."""
        return []

    def facts(self, device: Device) -> DeviceFacts:
        """Read before our workers open the device, so that every holder is a stranger."""
        return DeviceFacts(is_slice="MIG" in device.name)

    def health(self, device: Device) -> Inspection | None:
        """The device's state before the checks. With None, the record says that there are no readings."""
        return None

    def network_health(self, device: Device) -> Inspection | None:
        """The state of the device's own network port, if it has one. Asked only in a run across nodes."""
        return None

    def sample(self, device: Device) -> Sample | None:
        return None

    def health_under_load(self, device: Device, samples: list[Sample]) -> Inspection | None:
        """After the checks: the counters that rose since `health`, and what the samples (maybe none) show."""
        return None


class UnavailableMonitor(Monitor):
    """Stands for a management interface that could not be opened."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def health(self, device: Device) -> Inspection:
        return Inspection(not_checked=[f"GPU health: {self._reason}"])


def load_metrics(samples: list[Sample]) -> dict[str, float]:
    """The highest temperature and power, and the median clock."""
    temperatures = [sample.temperature_c for sample in samples if sample.temperature_c is not None]
    powers = [sample.power_w for sample in samples if sample.power_w is not None]
    clocks = sorted(sample.clock_mhz for sample in samples if sample.clock_mhz is not None)
    metrics = {
        "temperature_c": max(temperatures, default=None),
        "power_w": max(powers, default=None),
        "clock_mhz": clocks[len(clocks) // 2] if clocks else None,
    }
    return {name: float(value) for name, value in metrics.items() if value is not None}
