import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_accelsmoke.backends.ascend.npu_smi import parse_chips, read_chips
from pytest_accelsmoke.host.readings import Holder, Sample
from pytest_accelsmoke.results import Device
from tests.host.findings import brief, only
from tests.host.looking import after_the_checks, inspect_layers, open_monitor
from tests.shared_data import shared_data
from tests.simulators.machine import npu_smi_table

NODES = [f"/dev/davinci{index}" for index in range(4)]
TABLE_950 = """
| NPU ID | Name        | Health       | Power(W)    Temp(C)           Hugepages-Usage(page) |
|        |             | Bus-Id       | NPU Util(%) Memory-Usage(MB)  HBM-Usage(MB)         |
| 3      | Ascend950PR | Alarm        | 190.5       47                0     / 0             |
|        |             | NA           | 12          0    / 0          100200/ 131072        |
| NPU ID               | Process id   | Process name       | Process memory(MB) |
| 3                    | 815          | VLLM Worker        | 95000              |
"""


@pytest.fixture
def node(machine):
    return machine.add_npus(4)


def npu(index, **known):
    return Device(f"npu:{index}", "Ascend910B3", **known)


def look(torch_count, visible=None):
    return inspect_layers("npu", {} if visible is None else {"ASCEND_RT_VISIBLE_DEVICES": visible}, torch_count)


@pytest.mark.parametrize(
    ("name", "count", "last"),
    [
        ("310p3-25.5.1-container-slice", 1, (32768, 0, "OK", "0000:81:00.0", None, 38, (0, 8192))),
        ("310p3-25.5.1", 2, (5, 0, "OK", "0000:85:00.0", None, 40, (1849, 21525))),
        ("910a-22.0.3.1", 8, (7, 0, "OK", "0000:3d:00.0", 191.4, 40, (0, 32768))),
        ("910a-24.1.rc2-warning-busy", 8, (7, 0, "Warning", "0000:02:00.0", 203.2, 42, (0, 32768))),
        ("910b3-24.1.rc1", 8, (7, 0, "OK", "0000:42:00.0", 98.2, 44, (3315, 65536))),
        ("a3-two-chips-per-card", 4, (1, 1, "OK", "0000:9b:00.0", None, 53, (2895, 65536))),
    ],
)
def test_real_tables(name, count, last):
    chips = parse_chips(shared_data(f"npu-smi/{name}.txt").read_text())
    chip = chips[-1]
    assert len(chips) == count
    assert (chip.card, chip.number, chip.health, chip.pci, chip.power_w, chip.temperature_c, chip.memory_mib) == last
    assert [holder.pid for holder in chip.holders] == ([37671, 37647, 37655, 37663] if "busy" in name else [])


def test_table_of_a_950(machine):
    machine.set_npu_smi(TABLE_950)
    [chip] = read_chips()
    assert (chip.card, chip.pci, chip.memory_mib, chip.holders) == (
        3,
        None,
        (100200, 131072),
        [Holder(815, "VLLM Worker")],
    )
    assert only(open_monitor("npu").health(npu(0))).fix.endswith("npu-smi info -t health -i 3")


def test_colours_and_crlf_read_like_a_clean_table(node):
    clean = read_chips()
    node.set_npu_smi(npu_smi_table([{}] * 4).replace("OK", "\x1b[32mOK\x1b[0m").replace("\n", "\r\n\r\n"))
    assert read_chips() == clean


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(0, 900), st.integers(0, 60), st.text("| /\n09²-Health", max_size=12))
def test_damaged_table_never_raises_or_invents_chips(start, length, noise):
    table = npu_smi_table([{"processes": [(7, "python")]}, {}])
    assert len(parse_chips(table[:start] + noise + table[start + length :])) <= 2


@pytest.mark.parametrize(
    ("chip", "expected"),
    [
        ({}, []),
        ({"health": "Warning"}, ["npu-health warn hardware"]),
        ({"health": "Alarm"}, ["npu-health fail hardware"]),
        ({"health": "Critical"}, ["npu-health fail hardware"]),
        ({"health": "UNKNOWN"}, ["npu-health warn unknown"]),
        ({"used_mib": 60000}, ["npu-memory-taken note busy"]),
        ({"used_mib": 60000, "processes": [(7, "python")]}, []),
    ],
)
def test_health(node, chip, expected):
    node.set_npu_smi(npu_smi_table([{}, chip, {}, {}]))
    monitor = open_monitor("npu")
    inspection = monitor.health(npu(1))
    assert brief(inspection) == expected
    assert all(finding.device == "npu:1" for finding in inspection.findings)
    assert brief(monitor.health(npu(0))) == brief(monitor.health_under_load(npu(1), [])) == []


def test_chip_that_goes_bad_under_load(node):
    monitor = open_monitor("npu")
    monitor.health(npu(0))
    assert monitor.sample(npu(0)) == Sample(temperature_c=41, power_w=95.5)
    node.set_npu_smi(npu_smi_table([{"health": "Critical"}, {}, {}, {}]))
    inspection = after_the_checks(monitor, npu(0), [Sample(temperature_c=101, power_w=300)])
    assert brief(inspection) == ["npu-health fail hardware", "npu-hot warn hardware"]
    assert (inspection.metrics["temperature_c"], inspection.metrics["power_w"]) == (101, 300)


def test_device_is_found_as_the_runtime_finds_it(node, monkeypatch):
    node.set_npu_smi(npu_smi_table([{}, {}, {}, {"processes": [(7, "python")]}]))
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1,3")
    facts = open_monitor("npu").facts(npu(1))
    assert (facts.pci, facts.holders) == ("0000:c4:00.0", [Holder(7, "python")])


def test_device_is_not_guessed_when_npu_smi_lists_more_than_we_were_given(node):
    node.deny(*NODES[:2])
    monitor = open_monitor("npu")
    assert "certain" in monitor.health(npu(0)).not_checked[0]
    assert monitor.health(npu(0, pci="0000:C3:00.0")).not_checked == []


def test_npu_smi_that_is_absent_or_fails_is_not_checked(machine):
    assert open_monitor("npu").health(npu(0)).not_checked == ["NPU health: npu-smi is not installed"]
    machine.set_npu_smi("dcmi module initialize failed. ret is -8005", status=1)
    monitor = open_monitor("npu")
    assert "-8005" in monitor.health(npu(0)).not_checked[0]
    assert "-8005" in monitor.health_under_load(npu(0), []).not_checked[0]
    assert (monitor.sample(npu(0)), monitor.facts(npu(0)).pci) == (None, None)


def test_healthy_layers(node):
    assert brief(look(4)) == brief(look(None)) == []


def test_missing_node_is_a_lost_chip_on_a_host_and_a_withheld_one_in_a_container(node):
    node.remove(NODES[1])
    assert brief(look(3)) == ["device-lost fail hardware"]
    node.make_container()
    assert brief(look(3)) == ["devices-withheld note environment"]


def test_chip_that_has_a_node_and_is_not_counted(node):
    assert brief(look(3)) == ["device-lost fail hardware"]
    node.make_container()
    assert brief(look(3)) == ["torch-sees-fewer warn unknown"]


def test_no_node_is_the_drivers_fault_on_a_host_and_the_containers_in_one(node):
    node.remove(*NODES)
    assert brief(look(None)) == ["driver-not-loaded fail system"]
    node.make_container()
    assert brief(look(None)) == ["container-without-devices fail environment"]


def test_why_torch_sees_no_chip(node):
    assert brief(look(0)) == ["torch-sees-none fail unknown"]
    node.make_container().remove("/dev/davinci_manager")
    assert brief(look(0)) == ["driver-incomplete fail environment"]
    node.deny(*NODES)
    assert "HwHiAiUser" in only(look(0)).fix


@pytest.mark.parametrize(
    ("visible", "torch_count", "expected"),
    [
        ("0,2", 2, "devices-withheld note"),
        ("0, 1", 1, "variable-visibility warn"),
        ("0,9", 1, "variable-visibility warn"),
        ("1,0", 0, "devices-hidden fail"),
        ("0,0", 0, "devices-hidden fail"),
        ("", 0, "devices-hidden fail"),
    ],
)
def test_visibility_list(node, visible, torch_count, expected):
    assert brief(look(torch_count, visible)) == [f"{expected} environment"]
