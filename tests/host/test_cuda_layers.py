import shutil

import pytest

from pytest_accelsmoke.backends.inspection import judge_bus
from tests.host.findings import brief, only
from tests.host.looking import backend_for, inspect_layers
from tests.simulators.machine import gpu_address, gpu_uuid

NODES = [f"/dev/nvidia{index}" for index in range(4)]
NO_LIBRARY = {"*": "LIBRARY_NOT_FOUND"}


@pytest.fixture
def node(machine, site):
    site.add_torch(cuda="13.0")
    return machine.add_gpus(4)


def look(torch_count, visible=None):
    return inspect_layers("cuda", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}, torch_count)


@pytest.mark.parametrize("torch_count", [4, None])
def test_healthy_node(node, torch_count):
    inspection = look(torch_count)
    assert (inspection.findings, inspection.not_checked) == ([], [])
    assert {inspection.metrics[f"{layer}_devices"] for layer in ("bus", "node", "driver")} == {4}


@pytest.mark.parametrize("torch_count", [0, None])
def test_machine_without_a_gpu_is_not_to_be_drained(machine, torch_count):
    assert brief(look(torch_count)) == ["no-accelerator fail environment"]
    assert "--accel=cpu" in only(look(torch_count)).fix
    machine.add_tpus(1)
    assert "--accel=tpu" in only(look(torch_count)).fix


@pytest.mark.parametrize("in_container", [False, True])
def test_gpu_that_the_driver_could_not_start(node, in_container):
    node.set_nvml(gpus=[{}] * 3)
    if in_container:
        node.make_container()
    assert brief(look(3)) == ["device-lost fail hardware"]
    assert only(look(3)).message == f"4 GPUs on the bus, the driver sees 3: missing {gpu_address(3)}"


@pytest.mark.parametrize("error", ["GPU_IS_LOST", "UNKNOWN"])
def test_gpu_that_fell_off_the_bus(node, error):
    node.set_nvml(gpus=[{}, {"errors": {"*": error}}, {}, {}])
    assert brief(look(3)) == brief(look(0)) == ["device-lost fail hardware"]


def test_unbound_gpu_is_lost_but_an_old_display_card_is_not(node):
    node.add_pci("0000:02:00.0", 0x10DE, 0x128B, 0x030000)
    assert brief(look(4)) == []
    node.bind(gpu_address(3), None).set_nvml(gpus=[{}] * 3)
    assert brief(look(3)) == ["device-lost fail hardware"]


def test_gpus_withheld_by_a_container(node):
    node.make_container().remove(*NODES[1:]).set_nvml(gpus=[{}])
    assert brief(look(1)) == ["devices-withheld note environment"]


@pytest.mark.parametrize("others", [[], [{"errors": {"*": "NO_PERMISSION"}}] * 3])
def test_gpus_withheld_by_a_schedulers_cgroup(node, others):
    node.deny(*NODES[1:]).set_nvml(gpus=[{}, *others])
    assert brief(look(1, "0")) == ["devices-withheld note environment"]


def test_excluded_gpus_and_virtual_functions_are_not_lost(node):
    node.write(f"/proc/driver/nvidia/gpus/{gpu_address(3)}/information", "Model: H200\nGPU Excluded:\t Yes")
    node.link(f"/sys/bus/pci/devices/{gpu_address(2)}/physfn", "..").set_nvml(gpus=[{}] * 2)
    assert brief(look(2)) == []


def test_gpus_passed_to_virtual_machines(node):
    node.bind(gpu_address(3), "vfio-pci").remove(NODES[3]).set_nvml(gpus=[{}] * 3)
    assert brief(look(3)) == ["devices-passed-through note environment"]
    for index in range(3):
        node.bind(gpu_address(index), "vfio-pci").remove(NODES[index])
    node.set_nvml(errors={"*": "DRIVER_NOT_LOADED"})
    assert brief(look(0)) == ["devices-passed-through fail environment"]


@pytest.mark.parametrize("torch_count", [0, None])
@pytest.mark.parametrize("nvml", [{"errors": NO_LIBRARY}, {"gpus": []}])
def test_container_that_was_given_none(node, torch_count, nvml):
    node.make_container().remove(*NODES).set_nvml(**nvml)
    assert brief(look(torch_count)) == ["container-without-devices fail environment"]


def test_job_that_was_given_none(node):
    node.deny(*NODES).set_nvml(gpus=[])
    assert brief(look(0)) == ["devices-denied fail environment"]


@pytest.mark.parametrize(("driver", "advice"), [(None, "modprobe nvidia"), ("nouveau", "blacklist nouveau")])
def test_driver_not_loaded(node, driver, advice):
    for index in range(4):
        node.bind(gpu_address(index), driver)
    node.remove(*NODES).set_nvml(errors={"*": "DRIVER_NOT_LOADED"})
    assert brief(look(None)) == ["driver-not-loaded fail system"]
    assert advice in only(look(None)).fix


@pytest.mark.parametrize(
    ("nvml", "expected"),
    [
        ({"errors": {"*": "LIB_RM_VERSION_MISMATCH"}}, "driver-mismatch fail system"),
        ({"errors": {"*": "UNKNOWN"}}, "driver-silent fail system"),
        ({"gpus": []}, "device-lost fail hardware"),
        ({"gpus": [{"fabric": [2, 0]}] * 4}, "fabric-not-ready fail system"),
        ({"gpus": [{"mig_mode": [1, 1]}] * 4}, "mig-without-instance fail environment"),
        ({"gpus": [{}] * 4, "driver": "570.1"}, "driver-too-old fail environment"),
        ({"gpus": [{}] * 4}, "torch-sees-none fail unknown"),
        ({"errors": NO_LIBRARY}, "torch-sees-none fail unknown"),
    ],
)
def test_why_cuda_does_not_start(node, nvml, expected):
    node.remove("/proc/driver/nvidia/version").set_nvml(**nvml)
    assert brief(look(0)) == [expected]


def test_incomplete_driver_is_the_hosts_fault_or_the_containers(node):
    node.remove("/dev/nvidia-uvm")
    assert brief(look(0)) == ["driver-incomplete fail system"]
    node.make_container().remove("/usr/lib64/libcuda.so.1").set_nvml(errors=NO_LIBRARY)
    assert brief(look(0)) == ["driver-incomplete fail environment"]


def test_mismatched_nvml_warns_even_if_cuda_starts(node):
    node.set_nvml(errors={"*": "LIB_RM_VERSION_MISMATCH"})
    assert brief(look(4)) == ["driver-mismatch warn system"]
    node.make_container()
    assert brief(look(0)) == ["driver-mismatch fail environment"]


def test_cpu_build_is_named_as_the_layer(node, site):
    site.add_torch("2.13.0+cpu")
    assert brief(look(0)) == ["torch-cpu-build fail environment"]


def test_torch_sees_fewer_than_the_driver_unless_mig_is_on(node):
    assert brief(look(3)) == ["torch-sees-fewer warn unknown"]
    node.set_nvml(gpus=[{"mig_mode": [1, 1], "slices": [{"uuid": "MIG-a"}, {"uuid": "MIG-b"}]}, {}, {}, {}])
    assert brief(look(1)) == []
    assert brief(look(1, "MIG-a,MIG-b")) == ["devices-withheld note environment"]


@pytest.mark.parametrize(
    ("visible", "torch_count", "expected"),
    [
        ("3,2,1,0", 4, []),
        ("1, 2", 2, ["devices-withheld note environment"]),
        ("0,-1", 1, ["devices-withheld note environment"]),
        ("0,7", 1, ["variable-visibility warn environment"]),
        ("", 0, ["devices-hidden fail environment"]),
        ("-1", 0, ["devices-hidden fail environment"]),
        ("all", 0, ["devices-hidden fail environment"]),
        ("0,0", None, ["devices-hidden fail environment"]),
    ],
)
def test_visibility_list_with_and_without_nvml(node, visible, torch_count, expected):
    assert brief(look(torch_count, visible)) == expected
    node.set_nvml(errors=NO_LIBRARY)
    assert brief(look(torch_count, visible)) == expected


def test_visibility_list_of_uuids(node):
    assert brief(look(1, gpu_uuid(2))) == ["devices-withheld note environment"]
    assert brief(look(1, f"{gpu_uuid(2)},GPU-ffff")) == ["variable-visibility warn environment"]


@pytest.mark.parametrize("torch_count", [1, None])
@pytest.mark.parametrize("nvml", [{}, {"errors": NO_LIBRARY}, {"gpus": [{"errors": {"nvmlDeviceGetUUID": "UNKNOWN"}}]}])
@pytest.mark.parametrize(
    "files",
    [
        ["/dev/dxg", "/usr/lib/wsl/lib/libcuda.so.1"],
        ["/etc/nv_tegra_release"],
        ["/dev/nvidia5", "/usr/lib64/libcuda.so.1"],
    ],
    ids=["wsl", "jetson", "gvisor"],
)
def test_machines_without_a_pci_bus_are_not_condemned(machine, files, nvml, torch_count):
    shutil.rmtree(machine.path("/sys"))
    for name in files:
        machine.write(name)
    machine.make_container().set_nvml(**nvml)
    inspection = look(torch_count)
    assert inspection.findings == []
    assert "PCI bus" in inspection.not_checked[-1]


def test_amd_gpus_are_not_judged_by_nvidias_rules(machine, site):
    site.add_torch(hip="6.4")
    machine.add_amd_gpus(8)
    assert brief(look(8)) == brief(look(None)) == brief(look(64)) == []
    assert brief(look(0)) == ["torch-sees-none fail unknown"]
    assert brief(inspect_layers("cuda", {"HIP_VISIBLE_DEVICES": ""}, 0)) == ["devices-hidden fail environment"]
    machine.deny("/dev/kfd")
    assert brief(look(0)) == ["devices-denied fail environment"]
    machine.remove("/dev/kfd")
    assert brief(look(0)) == ["driver-not-loaded fail system"]
    machine.make_container()
    assert brief(look(0)) == ["container-without-devices fail environment"]


@pytest.mark.parametrize(
    ("visible", "torch_count", "unopened"),
    [("MIG-a,MIG-b", 1, 1), ("MIG-a,MIG-b", 2, None), ("MIG-a,MIG-gone", 1, None), ("0", 1, 1), (None, 1, 4)],
)
def test_mig_instances_that_one_process_cannot_open_are_counted_and_listed(node, visible, torch_count, unopened):
    node.set_nvml(gpus=[{"mig_mode": [1, 1], "slices": [{"uuid": "MIG-a"}, {"uuid": "MIG-b"}]}, {}, {}, {}])
    inspection = look(torch_count, visible)
    assert (inspection.metrics.get("unopened_devices"), len(inspection.not_checked)) == (unopened, bool(unopened))


def test_count_under_mig_never_blames_the_bus(node, monkeypatch):
    node.set_nvml(errors=NO_LIBRARY)
    assert judge_bus(backend_for("cuda"), 7, 1).blame == "hardware"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    assert judge_bus(backend_for("cuda"), 7, 1) is None


def test_every_gpu_gone_from_the_bus_is_the_hardware(machine):
    assert [judge_bus(backend, 8, 0).blame for backend in (backend_for("cuda"), None)] == ["hardware"] * 2
