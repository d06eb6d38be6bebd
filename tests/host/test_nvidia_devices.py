import os

import pytest

from pytest_accelsmoke.analysis import rates
from pytest_accelsmoke.engine.occupancy import judge_holders
from pytest_accelsmoke.host.readings import DeviceFacts, Holder
from pytest_accelsmoke.results import Device
from tests.host.findings import brief
from tests.host.looking import open_monitor
from tests.simulators.machine import gpu_address, gpu_uuid

MIXED = [{"name": "NVIDIA T4"}, {}, {}]
SLICED = {"mig_mode": [1, 1], "processes": [7, 8], "slices": [{"uuid": "MIG-aa", "processes": [7]}, {"uuid": "MIG-bb"}]}


@pytest.fixture
def node(machine):
    return machine.add_gpus(3)


def facts(**known):
    return open_monitor("cuda").facts(Device("cuda:0", "NVIDIA H200", **known))


@pytest.mark.parametrize(
    "known", [{"uuid": gpu_uuid(2)}, {"uuid": gpu_uuid(2).removeprefix("GPU-")}, {"pci": "00000000:12:00.0"}]
)
def test_device_is_matched_by_identity_not_by_index(node, known):
    found = facts(**known)
    assert (found.physical_index, found.pci, found.uuid) == (2, gpu_address(2), gpu_uuid(2))


@pytest.mark.parametrize(
    ("gpus", "environ", "index"),
    [
        ([{}] * 3, {}, 0),
        ([{}] * 3, {"CUDA_VISIBLE_DEVICES": "2,0"}, 2),
        (MIXED, {"CUDA_VISIBLE_DEVICES": gpu_uuid(1)}, 1),
        (MIXED, {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, 1),
        (MIXED, {}, None),
        ([{"errors": {"*": "GPU_IS_LOST"}}, {}, {}], {}, None),
        ([{}, SLICED, {}], {}, None),
    ],
)
def test_old_torch_tells_no_identity(node, monkeypatch, gpus, environ, index):
    node.set_nvml(gpus=gpus)
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    assert facts().physical_index == index


def test_unknown_uuid_is_not_checked(node):
    device = Device("cuda:0", "NVIDIA H200", uuid="ffff")
    monitor = open_monitor("cuda")
    assert "certain" in monitor.health(device).not_checked[0]
    assert "certain" in monitor.health_under_load(device, []).not_checked[0]
    assert monitor.sample(device) is None


def test_physical_index_in_a_container_is_the_hosts(node):
    node.make_container().set_nvml(gpus=[{"uuid": gpu_uuid(2), "pci": gpu_address(2)}])
    assert facts().physical_index == 2


def test_peaks_are_those_of_the_datasheet(node):
    assert (facts().memory_peak_gbps, facts().link_peak_gbps) == pytest.approx((4800, 63), rel=0.01)


def test_virtual_gpu_is_not_held_to_the_peaks_of_its_card(node):
    node.set_nvml(gpus=[{"virtualization": 2}])
    assert (facts().memory_peak_gbps, facts().link_peak_gbps) == (None, None)


def test_holders_and_exclusive_mode(node):
    node.add_process(7, "train.py").set_nvml(gpus=[{"processes": [7, 8], "compute_mode": 3}])
    assert (facts().holders, facts().exclusive) == ([Holder(7, "train.py"), Holder(8)], True)
    node.add_process(7, "nvidia-cuda-mps")
    assert not facts().exclusive


def test_hosts_pid_is_not_named_after_a_process_of_the_container(node):
    node.make_container().add_process(7, "bash").add_process(8, "python", holds=["/dev/nvidia0"])
    node.set_nvml(gpus=[{"processes": [7, 8]}])
    assert facts().holders == [Holder(7), Holder(8, "python")]


def test_mig_instance_has_its_own_holders_and_no_peaks(node, monkeypatch):
    node.set_nvml(gpus=[{}, SLICED, {}])
    found = facts(uuid="aa")
    assert (found.physical_index, found.is_slice, found.holders, found.memory_peak_gbps) == (1, True, [Holder(7)], None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-bb")
    assert (facts().physical_index, facts().holders) == (1, [])


@pytest.mark.parametrize(("serial", "expected"), [("1650923000001", "1650923000001"), ("0" * 13, None), (None, None)])
def test_serial_and_firmware(node, serial, expected):
    node.set_nvml(gpus=[{"serial": serial}])
    assert (facts().serial, facts().firmware) == (expected, "96.00.A5.00.03")


@pytest.mark.parametrize(
    ("readings", "in_container", "is_shared"),
    [
        ({"used_mib": 32_000}, True, True),
        ({"used_mib": 1500, "utilization": 0}, False, True),
        ({"used_mib": 520, "utilization": 0}, True, True),
        ({"used_mib": 520, "utilization": 60}, False, True),
        # A desktop; then the scrubbing of memory as the driver starts; then what the driver keeps for itself.
        ({"used_mib": 520, "utilization": 2}, False, False),
        ({"used_mib": 4, "utilization": 100}, True, False),
        ({"reserved_mib": 1400}, True, False),
        ({"used_mib": 9000, "utilization": 0, "chip_to_chip": 1}, False, False),
        ({"used_mib": 9000, "utilization": 0, "chip_to_chip": 1}, True, True),
        ({"mig_mode": [1, 1], "used_mib": 9000, "slices": [{"uuid": "MIG-aa"}]}, True, False),
        ({"mig_mode": [1, 1], "slices": [{"uuid": "MIG-aa", "used_mib": 3000}]}, True, True),
    ],
)
def test_neighbour_that_the_driver_does_not_list(node, readings, in_container, is_shared):
    (node.make_container() if in_container else node).set_nvml(gpus=[readings])
    finding = judge_holders(Device("cuda:0", "NVIDIA H200"), facts())
    assert (finding and finding.code) == ("device-shared" if is_shared else None)


def test_old_bindings_do_not_take_reserved_memory_for_a_neighbour(node):
    node.make_container().set_nvml(gpus=[{"reserved_mib": 869}], absent=["nvmlMemory_v2"])
    assert facts().unlisted_use is None
    node.set_nvml(gpus=[{"used_mib": 3000}], absent=["nvmlMemory_v2"])
    assert "in use" in facts().unlisted_use


@pytest.mark.parametrize("error", ["GPU_IS_LOST", "UNKNOWN"])
def test_lost_gpu_is_listed_with_its_address_and_its_xid(node, error):
    node.log(f"NVRM: Xid (PCI:{gpu_address(1)[:-2]}): 79, GPU has fallen off the bus.")
    node.set_nvml(gpus=[{}, {"errors": {"*": error}}, {}])
    monitor = open_monitor("cuda")
    devices = monitor.devices()
    assert [monitor.facts(device).pci for device in devices] == list(map(gpu_address, range(3)))
    assert [brief(monitor.health(device)) for device in devices] == [
        [],
        ["device-lost fail hardware", "xid-79 fail hardware"],
        [],
    ]
    assert brief(monitor.health_under_load(devices[1], [])) == []


def test_gpu_of_another_job_is_not_listed(node):
    node.set_nvml(gpus=[{"errors": {"*": "NO_PERMISSION"}}, {}, {}])
    assert [device.uuid for device in open_monitor("cuda").devices()] == [gpu_uuid(1), gpu_uuid(2)]


@pytest.mark.parametrize(
    ("sockets", "numa_node", "cores", "virtualization", "expected"),
    [
        (2, 1, "4-5,12-13", 0, ((4, 5), False)),
        (2, 1, "8-15", 0, ((), True)),
        (2, -1, "0-15", 0, ((), True)),
        (1, -1, "0-15", 0, ((), False)),
        (1, -1, "0-15", 1, ((), True)),
    ],
)
def test_cores_of_the_gpus_own_socket(node, monkeypatch, sockets, numa_node, cores, virtualization, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)))
    node.write("/sys/devices/system/node/has_cpu", "0-1" if sockets == 2 else "0")
    folder = f"/sys/bus/pci/devices/{gpu_address(0)}"
    node.write(f"{folder}/numa_node", numa_node).write(f"{folder}/local_cpulist", cores)
    node.set_nvml(gpus=[{"virtualization": virtualization}])
    assert (facts().local_cores, facts().may_be_far) == expected


@pytest.mark.parametrize(("may_be_far", "expected"), [(False, ("warn", "hardware")), (True, ("note", "unknown"))])
def test_host_copy_that_may_have_crossed_sockets_is_only_a_note(may_be_far, expected):
    subjects = [
        rates.Subject(Device(f"cuda:{index}", "P100"), {"to_device_gbps": rate}, DeviceFacts(may_be_far=may_be_far))
        for index, rate in enumerate([12.2, 12.2, 3.8])
    ]
    [finding] = [one.finding("host-copy-rate") for one in rates.shortfalls("host-copy-rate", subjects, None)]
    assert (finding.severity, finding.blame) == expected
