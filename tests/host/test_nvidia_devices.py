import pytest

from pytest_accelsmoke.host.readings import Holder
from pytest_accelsmoke.results import Device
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
