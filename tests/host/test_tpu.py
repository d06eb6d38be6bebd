import os
import sys
from types import SimpleNamespace

import pytest

from pytest_accelsmoke.backends.base import Unusable
from pytest_accelsmoke.diagnosis.matcher import diagnose
from pytest_accelsmoke.host.readings import Holder
from pytest_accelsmoke.results import Device
from tests.host.findings import brief, only
from tests.host.looking import backend_for, inspect_layers, inspect_variables, open_monitor

NODES = [f"/dev/vfio/{group}" for group in range(10, 14)]
LOCK = "/tmp/libtpu_lockfile"


@pytest.fixture
def node(machine, site):
    return machine.add_tpus(4)


def look(torch_count, **environ):
    return inspect_layers("tpu", environ, torch_count)


def test_healthy_node(node):
    node.write(LOCK).add_process(77, "vfio-user", holds=["/dev/vfio/vfio"])
    assert brief(look(4)) == brief(look(None)) == []
    assert look(4).stack == {"tpu": "v5e"}


@pytest.mark.parametrize("kind", ["tpu", "npu", "xla", "cpu", "other"])
def test_no_device_always_gives_one_failure(machine, kind):
    assert brief(inspect_layers(kind, {}, 0)) == ["no-accelerator fail environment"]
    assert brief(inspect_layers(kind, {}, 2)) == []


def test_container_with_some_chips_or_none(node):
    node.make_container().remove(*NODES[:2])
    assert brief(look(None, TPU_VISIBLE_CHIPS="2,3")) == ["devices-withheld note environment"]
    node.remove(*NODES[2:])
    assert brief(look(None)) == ["container-without-devices fail environment"]


def test_chips_without_a_driver(node):
    node.remove(NODES[0]).bind("0000:00:04.0", None)
    assert brief(look(3)) == ["device-lost fail hardware"]
    for chip in range(1, 4):
        node.remove(NODES[chip]).bind(f"0000:00:0{4 + chip}.0", None)
    assert brief(look(None)) == ["driver-not-loaded fail system"]
    assert "v2-alpha-tpuv5-lite" in only(look(None)).fix


def test_closed_nodes(node):
    node.deny(*NODES)
    assert brief(look(0)) == ["devices-denied fail environment"]


def test_variables_that_hide_chips(node):
    assert brief(look(1, TPU_VISIBLE_CHIPS="0,9")) == ["variable-visibility warn environment"]
    assert brief(look(0, PJRT_DEVICE="CPU")) == ["devices-hidden fail environment"]
    assert brief(look(0)) == ["torch-sees-none fail unknown"]


def test_holder_is_named(node):
    node.add_process(4242, "vllm", holds=NODES[3:])
    assert brief(look(None)) == brief(look(0)) == brief(inspect_layers("xla", {}, None)) == ["device-busy fail busy"]
    assert "vllm (PID 4242)" in only(look(None)).message
    facts = open_monitor("tpu").facts(Device("tpu:0", "TPU v5e"))
    assert (facts.holders, facts.exclusive) == ([Holder(4242, "vllm")], True)


def test_holder_of_a_chip_that_we_do_not_want_is_no_obstacle(node):
    node.add_process(4242, "vllm", holds=NODES[3:])
    assert brief(look(None, TPU_VISIBLE_CHIPS="0")) == ["devices-withheld note environment"]
    assert brief(inspect_layers("xla", {"PJRT_DEVICE": "CPU"}, None)) == []


def test_our_own_worker_is_no_holder(node):
    node.add_process(5_000_000, "runtime", parent=os.getppid())
    node.add_process(5_000_001, "worker", holds=NODES, parent=5_000_000)
    assert brief(look(None)) == []


def test_lock_file_blocks_only_a_stack_that_takes_the_lock(node, site):
    node.deny(LOCK)
    assert brief(look(None)) == ["tpu-lock-file fail busy"]
    node.add_process(9, "jax", holds=[LOCK])
    assert "jax (PID 9)" in only(look(None)).message
    site.add("torch_xla", "2.9.0")
    assert brief(look(None)) == []


@pytest.mark.parametrize(
    ("chips", "environ", "expected"),
    [
        (1, {"TPU_ACCELERATOR_TYPE": "v6e-4", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}, ["device-lost fail hardware"]),
        (4, {"TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1"}, ["device-lost fail hardware"]),
        (3, {}, ["device-lost fail hardware"]),
        (7, {}, ["device-lost fail hardware"]),
        # One of the two hosts of a slice, and a part of a host.
        (4, {"TPU_ACCELERATOR_TYPE": "v6e-8", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}, []),
        (4, {"TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1"}, []),
        # An image that was built for larger hosts, and the slice's shape in place of the host's.
        (
            1,
            {"TPU_ACCELERATOR_TYPE": "v6e-1", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"},
            ["variable-invalid warn environment"],
        ),
        (4, {"TPU_CHIPS_PER_HOST_BOUNDS": "4,4,1"}, ["variable-invalid warn environment"]),
    ],
)
def test_chips_that_have_left_the_bus(machine, site, chips, environ, expected):
    machine.add_tpus(chips, "v6e")
    assert brief(look(chips, **environ)) == expected


def test_a_7x_is_two_devices(machine, site):
    machine.add_tpus(4, "7x")
    assert brief(look(8, TPU_VISIBLE_CHIPS="0,1,2,3,4,5,6,7", TPU_CHIPS_PER_HOST_BOUNDS="2,2,1,2")) == []
    machine.remove("/sys/bus/pci/devices/0000:00:05.1")
    assert brief(look(7)) == ["device-lost fail hardware"]


def test_no_runtime_starts_on_a_number_of_chips_that_is_no_slice(node, monkeypatch):
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "0,1,2")
    with pytest.raises(Unusable, match="3 TPU devices cannot form a slice") as refusal:
        backend_for("tpu").preflight()
    assert refusal.value.finding.blame == "environment"


@pytest.mark.parametrize(
    ("generation", "given", "bounds", "expected"),
    [
        ("v5e", "2", "1,1,1", ("v5litepod-4", "1,1,1")),
        ("v5e", "0,1", "2,1,1", ("v5litepod-4", "2,1,1")),
        ("v5e", "0,1", "2,2,1", ("v5litepod-4", "1,2,1")),
        ("v3", "1", "", ("v3-8", "1,1,1")),
        ("7x", "", "2,2,1,2", ("tpu7x-8", "2,2,1")),
    ],
)
def test_bounds_are_those_of_the_chips_given(machine, site, monkeypatch, tmp_path, generation, given, bounds, expected):
    machine.add_tpus(4, generation)
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", given)
    monkeypatch.setenv("TPU_CHIPS_PER_HOST_BOUNDS", bounds)
    variables = backend_for("tpu").variables(tmp_path, alone=True)
    assert (variables["TPU_ACCELERATOR_TYPE"], variables["TPU_CHIPS_PER_HOST_BOUNDS"]) == expected


def test_a_host_of_a_twisted_torus_is_no_torus_by_itself(node, monkeypatch, tmp_path):
    of_gke = {"ALT": "true", "WRAP": "true,true,true", "HOST_BOUNDS": "2,2,8", "ENABLE_ICI_RESILIENCY": "true"}
    for name, value in (of_gke | {"TPU_TOPOLOGY_ALT": "true", "TPU_TOPOLOGY_WRAP": "true,true,true"}).items():
        monkeypatch.setenv(name, value)
    alone, together = (backend_for("tpu").variables(tmp_path, alone) for alone in (True, False))
    assert (alone["TPU_TOPOLOGY_ALT"], alone["TPU_TOPOLOGY_WRAP"]) == ("false", "false,false,false")
    assert [alone[name] for name in of_gke] == [None] * 4
    assert set(together) == {"TPU_LOG_DIR", "LIBTPU_INIT_ARGS"}


def test_another_of_googles_devices_is_no_fifth_chip(node):
    node.add_pci("0000:00:1f.0", 0x1AE0, 0x0099, 0xFF0000).bind("0000:00:1f.0", "vfio-pci")
    assert brief(look(4)) == []


@pytest.mark.parametrize(("generation", "shape"), [("v5p", "1,1,1"), ("7x", "1,1,1,1")])
def test_a_lone_worker_of_torch_tpu_does_not_ask_for_the_hosts_lock(machine, site, generation, shape):
    machine.add_tpus(4, generation)
    site.add("torch_tpu", "0.2.0")
    variables = backend_for("tpu").worker_variables(1, 4)
    assert [value for name, value in variables.items() if name.endswith("_BOUNDS")] == [shape] * 4
    assert variables["ALLOW_MULTIPLE_LIBTPU_LOAD"] == "1"


@pytest.mark.parametrize(
    "inherited", ["", "--xla_tpu_use_enhanced_launch_barrier", "-xla_tpu_use_enhanced_launch_barrier=true"]
)
def test_launch_barrier_is_turned_off_and_the_other_flags_stay(node, monkeypatch, tmp_path, inherited):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"{inherited} --other=1")
    flags = backend_for("tpu").variables(tmp_path, alone=False)["LIBTPU_INIT_ARGS"]
    assert flags == "--other=1 --xla_tpu_use_enhanced_launch_barrier=false"
    assert brief(inspect_variables("tpu", os.environ)) == ["tpu-launch-barrier note environment"] * bool(inherited)


@pytest.mark.parametrize(
    ("environ", "fix"),
    [
        ({"TPU_PROCESS_ADDRESSES": "local"}, "unset TPU_PROCESS_ADDRESSES"),
        ({"TPU_PROCESS_ADDRESSES": "local", "CLOUD_TPU_TASK_ID": "0"}, "unset TPU_PROCESS_ADDRESSES CLOUD_TPU_TASK_ID"),
        ({"TPU_SKIP_MDS_QUERY": "0"}, "unset TPU_SKIP_MDS_QUERY"),
        ({"TPU_LOAD_LIBRARY": "0"}, "unset TPU_LOAD_LIBRARY"),
        ({"TPU_HOST_BOUNDS": "2x2"}, "unset TPU_HOST_BOUNDS"),
    ],
)
def test_variable_that_will_kill_the_job(node, environ, fix):
    found = inspect_variables("tpu", environ)
    assert (brief(found), only(found).fix) == (["variable-invalid warn environment"], fix)


def test_addresses_that_fit_the_launch_or_that_the_runtime_replaces(node, site):
    assert brief(inspect_variables("tpu", {"TPU_PROCESS_ADDRESSES": "a:1,a:2,a:3,a:4"})) == []
    assert brief(inspect_variables("tpu", {"TPU_PROCESS_ADDRESSES": "local", "TPU_VISIBLE_CHIPS": "1"})) == []
    assert brief(inspect_variables("tpu", {"TPU_PROCESS_ADDRESSES": "local", "TPU_PROCESS_BOUNDS": "1,1,1"})) == []
    site.add("torch_tpu", "0.2.0")
    assert brief(inspect_variables("tpu", {"TPU_PROCESS_ADDRESSES": "local"})) == []


@pytest.mark.parametrize(
    ("generation", "setting", "is_noted"),
    [
        ("v5e", "always [madvise] never", True),
        ("v5e", "[always] madvise never", False),
        ("v4", "always [never]", False),
    ],
)
def test_transparent_hugepages(machine, site, generation, setting, is_noted):
    machine.add_tpus(4, generation).write("/sys/kernel/mm/transparent_hugepage/enabled", setting)
    assert brief(look(4)) == ["tpu-hugepages note environment"] * is_noted


@pytest.mark.parametrize(
    "error",
    [
        "Error allocating device buffer: Attempting to allocate 196.00M. That was not possible. There are 1.2M free.",
        "Error loading program: Attempting to reserve 12.3G at the bottom of memory. That was not possible.",
    ],
)
def test_full_memory_is_known_without_its_status(error):
    assert [finding.code for finding in diagnose(f"RuntimeError: {error}")] == ["device-out-of-memory"]


def test_passive_look_lists_the_chips_and_their_counters_without_libtpu(node, site):
    site.add("libtpu", "0.0.21")
    node.link("/sys/bus/pci/devices/0000:00:04.0/iommu_group", "../9").write("/dev/vfio/9")
    node.link("/sys/bus/pci/devices/0000:00:07.0/iommu_group", "../8").write("/dev/vfio/8")
    node.write("/sys/bus/pci/devices/0000:00:07.0/aer_dev_correctable", "RxErr 1\nBadTLP 2\nTOTAL_ERR_COR 3")
    monitor = open_monitor("tpu")
    devices = monitor.devices()
    assert [monitor.facts(device).pci[-4:] for device in devices] == ["07.0", "04.0", "05.0", "06.0"]
    assert [monitor.health(device).metrics for device in devices] == [{"pcie_correctable_errors": 3}, {}, {}, {}]
    assert "ICI" in monitor.health_under_load(devices[0], []).not_checked[0]
    assert "libtpu" not in sys.modules


@pytest.mark.parametrize(
    ("row", "given", "expected"),
    [
        ("tray1.chip3.ici0.int: 0", "", []),
        ("tray1.chip3.ici0.int: 5", "", ["ici-link-unsteady note unknown"]),
        ("tray1.chip3.ici0.int: 6", "", ["ici-link-degraded warn hardware"]),
        ("tray1.chip3.ici0.int: 10", "", ["ici-link-down fail hardware"]),
        ("tray1.chip3.ici0.ext: 10", "", ["ici-link-unsteady note unknown"]),
        ("tray1.chip3.ici0.int: 10", "0,1", ["ici-link-unsteady note unknown"]),
    ],
)
def test_link_counts_against_the_node_only_if_it_was_in_use(node, site, monkeypatch, row, given, expected):
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", given)
    # Older releases call the module `monitoring`.
    metric = SimpleNamespace(data=lambda: ["tray1.chip0.ici1.int: 0", row])
    sdk = SimpleNamespace(monitoring=SimpleNamespace(get_metric={"ici_link_health": metric}.get))
    monkeypatch.setitem(sys.modules, "libtpu.sdk", sdk)
    assert brief(backend_for("tpu").health_in_rank()) == expected


@pytest.mark.parametrize("rows", [None, [], ["n/a"], ["tray1.chip3.ici0.int: 100"]])
def test_links_that_cannot_be_read_are_not_checked(node, monkeypatch, rows):
    monitoring = SimpleNamespace(get_metric=lambda name: SimpleNamespace(data=lambda: rows))
    monkeypatch.setitem(sys.modules, "libtpu.sdk", SimpleNamespace(tpumonitoring=monitoring))
    found = backend_for("tpu").health_in_rank()
    assert (found.findings, found.metrics, len(found.not_checked)) == ([], {}, 1)
