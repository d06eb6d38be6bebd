import pytest

from pytest_accelsmoke.backends.registry import present_kind
from pytest_accelsmoke.backends.tpu.chips import tpu_chips
from tests.simulators.machine import Machine


@pytest.mark.parametrize(
    ("add", "kind"),
    [(Machine.add_gpus, "cuda"), (Machine.add_amd_gpus, "cuda"), (Machine.add_tpus, "tpu"), (Machine.add_npus, "npu")],
)
def test_each_vendor_is_found(machine, add, kind):
    add(machine, 2)
    assert present_kind() == kind


def test_network_cards_bridges_and_display_chips_are_no_accelerators(machine, site):
    machine.add_pci("0000:00:01.0", 0x1AE0, 0x0042, 0x020000, "vfio-pci")
    machine.add_pci("0000:00:02.0", 0x19E5, 0xA222, 0x020000, "hns3")
    machine.add_pci("0000:00:03.0", 0x19E5, 0x1711, 0x030000, "hibmc-drm")
    machine.add_pci("0000:00:04.0", 0x10DE, 0x22A3, 0x068000, "nvidia-nvswitch")
    machine.add_pci("0000:00:05.0", 0x1002, 0x150E, 0x038000, "amdgpu").write("/dev/kfd").write("/dev/dxg")
    assert present_kind() is None
    assert tpu_chips() == []


def test_radeon_counts_beside_a_rocm_torch(machine, site):
    machine.add_pci("0000:03:00.0", 0x1002, 0x744C, 0x030000, "amdgpu")
    site.add_torch("2.9.0+rocm6.4", hip="6.4")
    assert present_kind() == "cuda"


@pytest.mark.parametrize(
    "files", [["/dev/dxg", "/usr/lib/wsl/lib/libcuda.so.1"], ["/etc/nv_tegra_release"], ["/dev/nvidia3"]]
)
def test_gpu_is_found_without_a_pci_function(machine, files):
    for name in files:
        machine.write(name)
    assert present_kind() == "cuda"


def test_the_kind_that_was_given_wins(machine):
    machine.add_npus(1).remove("/dev/davinci0").add_gpus(1)
    assert present_kind() == "cuda"


@pytest.mark.parametrize(
    ("generation", "nodes", "gibibytes", "devices"),
    [
        ("v2", ("/dev/accel1",), 8, 2),
        ("v3", ("/dev/accel1",), 16, 2),
        ("v4", ("/dev/accel1",), 32, 1),
        ("v5p", ("/dev/vfio/11",), 95, 1),
        ("v5e", ("/dev/vfio/11",), 16, 1),
        ("v6e", ("/dev/vfio/11",), 32, 1),
        ("7x", ("/dev/vfio/12", "/dev/vfio/13"), 96, 2),
    ],
)
def test_tpu_generations(machine, generation, nodes, gibibytes, devices):
    machine.add_tpus(2, generation)
    _, chip = tpu_chips()
    assert (chip.generation, chip.pci, chip.nodes, chip.node) == (generation, "0000:00:05.0", nodes, nodes[0])
    assert (chip.memory_bytes, chip.devices_per_chip) == (gibibytes * 2**30, devices)


def test_tpu_newer_than_the_table_is_still_a_chip(machine):
    machine.add_pci("0000:00:04.0", 0x1AE0, 0x0099, 0xFF0000, "vfio-pci")
    [chip] = tpu_chips()
    assert (chip.generation, chip.node, chip.memory_bytes) == ("unknown", None, None)
