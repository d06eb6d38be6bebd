"""NVLinks, their error counters, and the NVSwitch fabric."""

import pytest

from tests.host.findings import brief
from tests.host.looking import open_monitor

ALL_LINKS = {"nvlinks": [1] * 18}
NO_LINKS = {"nvlinks": [0] * 18}
ONE_DOWN = {"nvlinks": [1] * 17 + [0]}
JOINED = {"fabric": [3, 0]}
FAILS, WARNS, NOTED = (f"nvlink-down {severity} hardware" for severity in ("fail", "warn", "note"))
SOUND_MASK = 0x1AA


def first_gpu(machine, gpus, later=None):
    """Its findings at rest, or those after a run in which its readings changed to `later`."""
    machine.set_nvml(gpus=gpus)
    monitor = open_monitor("cuda")
    device = monitor.devices()[0]
    at_rest = monitor.health(device)
    if later is None:
        return brief(at_rest)
    machine.set_nvml(gpus=[gpus[0] | later, *gpus[1:]])
    return brief(monitor.health_under_load(device, []))


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ([ALL_LINKS] * 4, []),
        ([NO_LINKS] * 4, []),
        ([ONE_DOWN, *[ALL_LINKS] * 3], [WARNS]),
        ([NO_LINKS, *[ALL_LINKS] * 3], [WARNS]),
        ([{}, *[ALL_LINKS] * 3], [WARNS]),
        ([NO_LINKS, ALL_LINKS, ALL_LINKS], [NOTED]),
        ([NO_LINKS, NO_LINKS, ALL_LINKS, ALL_LINKS], [NOTED]),
        ([NO_LINKS | {"name": "NVIDIA L4"}, ALL_LINKS], []),
        ([NO_LINKS | {"mig_mode": [1, 1]}, ALL_LINKS], ["mig-instance note environment"]),
        # A bridged pair uses 12 of its 18 links.
        ([{"name": "NVIDIA H100 NVL", "nvlinks": [1, 1, 1, 1, 0, 0] * 3, **JOINED}] * 2, []),
    ],
)
def test_without_a_switch_links_are_compared_with_twins(machine, gpus, expected):
    assert first_gpu(machine.add_gpus(1), gpus) == expected


@pytest.mark.parametrize(("virtualization", "expected"), [(0, [WARNS]), (1, [])])
def test_board_of_four_uses_every_link_unless_a_guest_has_only_a_part_of_it(machine, virtualization, expected):
    gpu = {"name": "NVIDIA A100-SXM4-80GB", "nvlinks": [1] * 8 + [0] * 4, "virtualization": virtualization}
    assert first_gpu(machine.add_gpus(4), [gpu] * 4) == expected


@pytest.mark.parametrize("on_the_bus", [True, False])
@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ([ALL_LINKS] * 8, []),
        ([{"nvlinks": [2] * 18}] * 8, []),
        ([{"name": "NVIDIA H800", "nvlinks": [1] * 8 + [0] * 10}] * 8, []),
        ([{}] * 8, []),
        ([ONE_DOWN, *[ALL_LINKS] * 7], [FAILS]),
        ([NO_LINKS, NO_LINKS, *[ALL_LINKS] * 6], [FAILS]),
        ([{}, *[ALL_LINKS] * 7], [FAILS]),
        ([NO_LINKS] * 8, [FAILS]),
        ([{"nvlinks": [1] * 14 + [0] * 4}] * 8, [FAILS]),
        ([{"nvlinks": [1] * 14}] * 8, [FAILS]),
        ([{"name": "NVIDIA X900", **ONE_DOWN}] * 8, [FAILS]),
        ([NO_LINKS], [NOTED]),
        ([NO_LINKS, {"mig_mode": [1, 1]}], [NOTED]),
        ([{"errors": {"nvmlDeviceGetNvLinkState": "NO_PERMISSION"}}, ALL_LINKS], []),
    ],
)
def test_behind_a_switch_every_link_must_be_up(machine, on_the_bus, gpus, expected):
    machine.add_gpus(len(gpus))
    if on_the_bus:
        machine.add_nvswitches()
    assert first_gpu(machine, [gpu if on_the_bus else gpu | JOINED for gpu in gpus]) == expected


@pytest.mark.parametrize(
    ("count", "virtualization", "links", "expected"),
    [(4, 1, 6, []), (4, 1, 5, [WARNS]), (4, 0, 6, [FAILS]), (8, 1, 6, [FAILS])],
)
def test_guest_with_a_part_of_the_switches_has_a_part_of_the_links(machine, count, virtualization, links, expected):
    gpus = [
        {"name": "NVIDIA A100-SXM4-80GB", "nvlinks": [1] * up + [0] * (12 - up), "virtualization": virtualization}
        for up in (links, *[6] * (count - 1))
    ]
    assert first_gpu(machine.add_gpus(count).add_nvswitches(), gpus) == expected


def test_link_that_goes_down_in_the_run(machine):
    assert first_gpu(machine.add_gpus(2), [ALL_LINKS] * 2, later=ONE_DOWN) == [FAILS]


HOPPER, BLACKWELL, AMPERE = (161, 162, 163), (215, 221), (38, 45, 52, 59)


@pytest.mark.parametrize(
    ("supported", "field", "rise", "severity"),
    [
        (HOPPER, 162, 0, None),
        (HOPPER, 161, 1, "warn"),
        (HOPPER, 162, 1, "fail"),
        (HOPPER, 163, 20, "warn"),
        (HOPPER, 163, 10**6, "fail"),
        (HOPPER, 163, -900, None),
        (BLACKWELL, 215, 1, "fail"),
        (BLACKWELL, 221, 1, "warn"),
        (AMPERE, 59, 1, "fail"),
        (AMPERE, 45, 3, "warn"),
    ],
)
def test_only_a_rise_of_errors_counts(machine, supported, field, rise, severity):
    before = {number: 900 if supported is AMPERE else [900] * 18 for number in supported}
    after = before | {field: 900 + rise if supported is AMPERE else [900] * 17 + [900 + rise]}
    gpus = [ALL_LINKS | {"fields": before}] * 2
    assert first_gpu(machine.add_gpus(2), gpus) == []
    assert first_gpu(machine, gpus, later={"fields": after}) == [f"nvlink-errors {severity} hardware"] * bool(severity)


@pytest.mark.parametrize(
    ("fabric", "expected"),
    [
        ([3, 0, 0], []),
        ([3, 0, SOUND_MASK], []),
        ([3, 0, SOUND_MASK | 0x1000], []),
        ([3, 0, 0x1A9], ["fabric-unhealthy warn system"]),
        ([3, 0, 0x1A6], ["fabric-unhealthy warn system"]),
        ([3, 0, 0x16A], ["fabric-unhealthy warn system"]),
        ([3, 0, 0x19A], ["fabric-unhealthy fail system"]),
        ([3, 0, 0x4AA], ["fabric-unhealthy fail system"]),
        ([3, 0, 0xFAA], ["fabric-unhealthy fail system"]),
        ([3, 0, 0, 1], []),
        ([3, 0, 0, 2], ["fabric-unhealthy warn system"]),
        ([3, 0, 0, 3], ["fabric-unhealthy warn system"]),
        ([3, 0, 0x19A, 2], ["fabric-unhealthy fail system"]),
        ([3, 23, 0], ["fabric-not-ready fail system"]),
        ([2, 0, 0], ["fabric-not-ready warn system"]),
    ],
)
def test_fabric(machine, fabric, expected):
    assert first_gpu(machine.add_gpus(2), [ALL_LINKS | {"fabric": fabric}] * 2) == expected
