"""What HCCL cannot do on some chips and servers. From `constraints.md` and the API's pages in hicann/hccl."""

import re
from collections.abc import Collection, Sequence

from pytest_accelsmoke.results import Device

# "Ascend910B" with no digit is a 910A; "Ascend910B3" is an A2.
_910A = re.compile(r"Ascend910(Pro|Premium)?[AB]")
_A2 = re.compile(r"Ascend910B[0-9].*")
_RING = 4
# A server with 16 A2s has two modules of this many.
_MODULE = 8


def is_first_generation(chip: str) -> bool:
    return chip.startswith("Ascend310") or bool(_910A.fullmatch(chip))


def lacking_collectives(chip: str, count: int) -> dict[str, str]:
    """Return what a server with `count` such chips cannot be asked for, each with the reason."""
    if _910A.fullmatch(chip):
        return {"all-to-all": "on a 910A it fails unless the network ports are up, even within one server"}
    if _A2.fullmatch(chip) and count > _MODULE:
        return {"send-recv": "between the halves of a server with 16 A2s, HCCL may need cabled network ports for it"}
    if not chip.startswith("Ascend310"):
        return {}
    # A call to one of these may leave garbage and raise nothing.
    lacks = {
        "broadcast": "HCCL has none for a 310P",
        "ddp": "it starts with a broadcast, which HCCL lacks for a 310P",
        "send-recv": "HCCL has none for a 310P",
    }
    return lacks | ({"all-to-all": "HCCL has it for at most four 310Ps"} if count > 4 else {})


def largest_group(devices: Sequence[Device], shared: Collection[str]) -> list[Device]:
    """Return the most devices that may form one group."""
    # These cannot run collectives beside another process.
    idle = [device for device in devices if device.id not in shared or not is_first_generation(device.name)]
    if any(_A2.fullmatch(device.name) for device in idle):
        return _alike_in_both_modules(idle)
    if not any(_910A.fullmatch(device.name) for device in idle) or len(idle) == 2 * _RING:
        return idle
    # Fewer than all eight must be 1, 2 or 4, and lie within chips 0 to 3 or 4 to 7.
    rings: dict[int, list[Device]] = {}
    for device in idle:
        rings.setdefault(_number(device) // _RING, []).append(device)
    return max((ring[:2] if len(ring) == 3 else ring for ring in rings.values()), key=len)


def _alike_in_both_modules(devices: list[Device]) -> list[Device]:
    """A group that spans both modules must have the same places in each: chip 0 with 8, chip 1 with 9, and so on."""
    numbers = set(map(_number, devices))
    left = [device for device in devices if _number(device) < _MODULE]
    right = [device for device in devices if _number(device) >= _MODULE]
    return max([device for device in devices if _number(device) ^ _MODULE in numbers], left, right, key=len)


def _number(device: Device) -> int:
    return device.index if device.physical_index is None else device.physical_index
