"""Follows each device through the runs, by its UUID or serial number, from one host to another."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from pytest_accelsmoke.fleet.history.runs import DeviceIdentity, Run


@dataclass(eq=False)
class Stay:
    """Consecutive runs of one host that list the same devices."""

    runs: list[Run]
    # By device id, with the host's own track under None.
    tracks: dict[str | None, "Track"] = field(default_factory=dict)

    @property
    def host(self) -> str:
        return self.runs[-1].host


@dataclass(eq=False)
class Track:
    """One device, or one host as a whole, and where it has been. `stays` is in order of time."""

    number: int
    stays: list[tuple[Stay, DeviceIdentity | None]] = field(default_factory=list)
    is_replaced: bool = False

    @property
    def host(self) -> str:
        """Where it was last seen."""
        return self.stays[-1][0].host

    @property
    def device(self) -> DeviceIdentity | None:
        return self.stays[-1][1]

    def sightings(self) -> Iterator[tuple[Run, str | None]]:
        """Yield each run that saw it, with the id that it had there."""
        return ((run, device and device.id) for stay, device in self.stays for run in stay.runs)


def follow(runs: list[Run]) -> tuple[list[Stay], list[Track]]:
    """Return the stays and the tracks of `runs`, which are in order of time."""
    by_host: defaultdict[str, list[Run]] = defaultdict(list)
    for run in runs:
        by_host[run.host.lower()].append(run)
    stays = [Stay(list(alike)) for own in by_host.values() for _, alike in groupby(own, key=lambda run: run.devices)]
    stays.sort(key=lambda stay: stay.runs[0].time)

    names = _Names(stays)
    tracks: dict[tuple[str, ...], Track] = {}
    for stay in stays:
        for device in (None, *stay.runs[0].devices):
            key = names.key(stay.host.lower(), device)
            track = tracks.get(key) or tracks.setdefault(key, Track(len(tracks)))
            track.stays.append((stay, device))
            stay.tracks[device and device.id] = track
    _mark_replaced(stays)
    return stays, list(tracks.values())


class _Names:
    """Decides which devices, in different records, are the same one."""

    def __init__(self, stays: list[Stay]) -> None:
        self._shared = _shared_names(stays)
        uuids: defaultdict[str, set[str]] = defaultdict(set)
        for device in (device for stay in stays for device in stay.runs[0].devices):
            if device.serial and device.uuid:
                uuids[device.serial].add(device.uuid)
        # So that a record with only the serial number joins those that have both.
        self._uuid_of = {serial: known.pop() for serial, known in uuids.items() if len(known) == 1}

    def key(self, host: str, device: DeviceIdentity | None) -> tuple[str, ...]:
        if device is None:
            return ("host", host)
        serial = None if device.serial in self._shared else device.serial
        uuid = device.uuid or self._uuid_of.get(serial or "")
        name = serial if uuid is None or uuid in self._shared else uuid
        return ("name", name.lower()) if name else ("slot", host, device.pci or device.id)


def _shared_names(stays: list[Stay]) -> set[str]:
    """Return the UUIDs and serial numbers that were in two places at once: placeholders, or a board of two chips."""
    periods: defaultdict[str, list[tuple[float, float, str]]] = defaultdict(list)
    shared = set()
    for stay in stays:
        names = Counter(name for device in stay.runs[0].devices for name in {device.uuid, device.serial} if name)
        shared |= {name for name, count in names.items() if count > 1}
        for name in names:
            periods[name].append((stay.runs[0].time, stay.runs[-1].time, stay.host.lower()))
    for name, seen in periods.items():
        if any(start <= end and here != there for (_, end, here), (start, _, there) in pairwise(seen)):
            shared.add(name)
    return shared


def _mark_replaced(stays: list[Stay]) -> None:
    """Mark each device whose slot a new one took after it was last seen. One that merely vanished is still there."""
    occupants: dict[tuple[str, str], Track] = {}
    residents: set[tuple[str, Track]] = set()
    for stay in stays:
        host = stay.host.lower()
        for device in stay.runs[0].devices:
            track, slot = stay.tracks[device.id], (host, device.pci or device.id)
            earlier = occupants.get(slot, track)
            # A device that leaves the bus passes its id on to a neighbour, and that is no new device.
            is_new = (host, track) not in residents and (device.uuid or device.serial)
            last_stay, last_device = earlier.stays[-1]
            was_named = last_device and (last_device.uuid or last_device.serial)
            if is_new and was_named and last_stay.runs[-1].time < stay.runs[0].time and earlier.host.lower() == host:
                earlier.is_replaced = True
            occupants[slot] = track
            residents.add((host, track))
