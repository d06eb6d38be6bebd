"""What is known of this node's devices once they have been found."""

from dataclasses import dataclass, field

from pytest_accelsmoke.backends.base import Backend, Inventory
from pytest_accelsmoke.host.readings import DeviceFacts
from pytest_accelsmoke.results import Device
from pytest_accelsmoke.settings import Settings


@dataclass(frozen=True)
class Node:
    settings: Settings
    backend: Backend
    inventory: Inventory
    # Those that were selected.
    devices: list[Device]
    facts: dict[str, DeviceFacts] = field(default_factory=dict)

    @property
    def compiles_first(self) -> bool:
        return any(traits.compiles_first for traits in self.inventory.traits.values())

    @property
    def limit(self) -> float:
        return self.settings.check_limit(self.compiles_first)

    def device(self, name: str | None) -> Device:
        return next(device for device in self.devices if device.id == name)

    def facts_of(self, device: Device) -> DeviceFacts:
        return self.facts.get(device.id, DeviceFacts())

    def siblings(self, device: Device) -> list[Device]:
        """The selected devices that owe the same bits as this one, itself among them."""

        def model(one: Device) -> tuple[str, int | None]:
            return one.name, self.inventory.traits[one.id].multiprocessors

        return [other for other in self.devices if model(other) == model(device)]

    def judges_speed(self, device: Device) -> bool:
        """The host's cores and a slice of a GPU are shared with others, so only a baseline says what to expect."""
        is_its_own = not (self.inventory.traits[device.id].is_host or self.facts_of(device).is_slice)
        return is_its_own or self.settings.baseline is not None
