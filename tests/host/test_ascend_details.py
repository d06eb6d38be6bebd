"""Fault codes, ECC, links, ports and slices of Ascend chips."""

import contextlib
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_accelsmoke.backends.ascend import details, tools
from pytest_accelsmoke.backends.ascend.backend import NpuBackend
from pytest_accelsmoke.backends.ascend.npu_smi import parse_chips
from pytest_accelsmoke.backends.inspection import judge_bus
from pytest_accelsmoke.checks.suite import Job, check_named
from pytest_accelsmoke.engine import health
from pytest_accelsmoke.metrics import metric_of
from pytest_accelsmoke.results import Device
from tests.host.findings import brief
from tests.host.looking import after_the_checks, inspect_layers, open_monitor
from tests.simulators import ascend_tools
from tests.simulators.ascend_tools import set_ecc, set_hccs, set_port
from tests.simulators.machine import npu_smi_table

FIRST = Device("npu:0", "Ascend910B3")


@pytest.fixture
def node(machine):
    return machine.add_npus(2)


def at_rest():
    return open_monitor("npu").health(FIRST)


def during_run(change):
    monitor = open_monitor("npu")
    monitor.health(FIRST)
    change()
    return after_the_checks(monitor, FIRST)


def test_a_healthy_chip(node):
    monitor = open_monitor("npu")
    first, second = monitor.devices()
    facts, found = monitor.facts(second), monitor.health(second)
    assert (first.name, first.memory_bytes) == ("Ascend910B3", 64 << 30)
    assert (facts.physical_index, facts.serial, facts.firmware) == (1, "10235A001", "7.1.0.7.220")
    assert (found.findings, found.not_checked, facts.is_slice) == ([], [], False)
    assert sum(metric_of(name).kind == "counter" for name in found.metrics) == 5
    queries = [call for call in ascend_tools.calls(node) if " -t " in call]
    assert len(queries) == len(set(queries))


@pytest.mark.parametrize(
    ("model", "word", "codes", "expected", "action"),
    [
        ("910B3", "Alarm", "A4025021", "note hardware", "none"),
        ("910B3", "Warning", "81A3880C", "warn hardware", "inspect"),
        ("910B3", "Alarm", "80C98008", "warn unknown", "retry"),
        ("910B3", "Warning", "A4025021 8F180220", "fail hardware", "inspect"),
        ("910B3", "Warning", "8c084e00", "fail hardware", "reset"),
        ("910B3", "Warning", "8C084E00 A2301001", "fail hardware", "inspect"),
        ("910B3", "Alarm", "A4025021 12345678", "fail hardware", "inspect"),
        ("910B3", "Alarm", "A4025021 0C1F", "fail hardware", "inspect"),
        ("910B3", "Warning", "12345678", "warn hardware", "inspect"),
        ("910B3", "Alarm", "80E3A203", "fail hardware", "reset"),
        ("310B4", "Alarm", "80E3A203", "warn unknown", "inspect"),
        ("310B4", "Alarm", "80E3A203 8C03A000", "fail hardware", "reset"),
        ("310B4", "Alarm", "80E3A203 12345678", "fail hardware", "inspect"),
    ],
)
def test_the_worst_code_gives_the_level(node, model, word, codes, expected, action):
    node.set_npu_smi(npu_smi_table([{"health": word}, {}], model))
    ascend_tools.set_codes(node, 0, codes)
    found = at_rest()
    assert (brief(found), found.findings[0].action) == ([f"npu-health {expected}"], action)


def test_a_worse_code_under_the_same_word_is_seen_after_the_run(node):
    node.set_npu_smi(npu_smi_table([{"health": "Alarm"}, {}]))
    ascend_tools.set_codes(node, 0, "A4025021")
    assert brief(during_run(lambda: ascend_tools.set_codes(node, 0, "8C03A000"))) == ["npu-health fail hardware"]


@pytest.mark.parametrize(
    ("plant", "before", "during"),
    [
        (lambda node: set_ecc(node, 0, double=1), "ecc-uncorrected warn", "ecc-uncorrected fail"),
        (lambda node: set_ecc(node, 0, single=9, lifetime=2), None, None),
        (lambda node: set_ecc(node, 0, isolated=2), "pages-retired note", "pages-retired note"),
        (lambda node: set_hccs(node, 0, "NOK", "0 0 0 0 0 0 0"), "hccs-down fail", "hccs-down fail"),
        (lambda node: set_hccs(node, 0, lanes="4 2 4 4 4 4 4"), "hccs-degraded warn", "hccs-degraded warn"),
        (lambda node: set_hccs(node, 0, lanes="4 4 4 0 0 0 0"), None, None),
        (lambda node: set_hccs(node, 0, errors=6), None, "hccs-errors warn"),
    ],
)
def test_ecc_and_links(node, plant, before, during):
    assert brief(during_run(lambda: plant(node))) == [f"{during} hardware"] * bool(during)
    assert brief(at_rest()) == [f"{before} hardware"] * bool(before)
    assert brief(during_run(lambda: None)) == []


def test_a_server_with_no_hccs_is_not_drained(node):
    for card in range(2):
        set_hccs(node, card, "NOK", "0 0 0")
    assert brief(at_rest()) == ["hccs-down warn unknown"]


def test_each_chip_of_a_card_has_its_own_counts():
    text = f"{ascend_tools.ecc_lines(0)}\n\n{ascend_tools.ecc_lines(1, double=3)}"
    assert [details.parse_ecc(text, chip).uncorrected for chip in (0, 1)] == [0, 3]
    with pytest.raises(tools.ToolError):
        details.parse_ecc(text, 2)


def test_a_query_that_is_refused_or_slow_is_not_checked(node, monkeypatch):
    ascend_tools.answer(node, "npu-smi info -t ecc -i 0", "This device does not support querying ecc.", 215)
    node.write("/usr/local/sbin/npu-smi.answers/info -t hccs -i 0 -c 0.sh", "exec /bin/sleep 60")
    monkeypatch.setattr("pytest_accelsmoke.backends.ascend.monitor._QUERY_SECONDS", 0.5)
    found = at_rest()
    assert (found.findings, [line.partition(":")[0] for line in found.not_checked]) == (
        [],
        ["ECC errors", "HCCS links"],
    )
    assert "ecc_uncorrected_errors" not in found.metrics


def passive_look():
    monitor = open_monitor("npu")
    devices = monitor.devices()
    for device in devices:
        monitor.facts(device)
    found = [monitor.health(device) for device in devices]
    return [one.include(monitor.health_under_load(device, [])) for one, device in zip(found, devices, strict=True)]


def test_a_passive_look_asks_each_question_once(machine):
    machine.add_npus(8)
    assert [one.not_checked for one in passive_look()] == [[]] * 8
    assert len(ascend_tools.calls(machine)) == len(set(ascend_tools.calls(machine))) == 1 + 3 * 8


def test_slow_answers_share_one_limit_and_fault_codes_come_first(machine, monkeypatch):
    machine.add_npus(8).set_npu_smi(npu_smi_table([{}] * 7 + [{"health": "Alarm"}]))
    for script in machine.path("/usr/local/sbin/npu-smi.answers").glob("info -t *.sh"):
        script.write_text("exec /bin/sleep 60")
    ascend_tools.set_codes(machine, 7, "A4025021")
    monkeypatch.setattr("pytest_accelsmoke.backends.ascend.monitor._QUERIES_AT_ONCE", 1)
    monkeypatch.setattr("pytest_accelsmoke.backends.ascend.monitor._QUERY_SECONDS", 0.5)
    began = time.monotonic()
    found = passive_look()
    # With a limit for each of them, the 24 queries would take 12 s.
    assert time.monotonic() - began < 6
    assert [brief(one) for one in found] == [[]] * 7 + [["npu-health note hardware"]]
    assert all("no answer" in one.not_checked[0] for one in found)


def test_the_ecc_counts_of_a_310b():
    text = ascend_tools.lines({"Single-bit Error Count": 3, "Double-bit Error Count": 1, "Chip ID": 0})
    assert details.parse_ecc(text, 0) == details.Ecc(3, 1, 0)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(0, 350), st.integers(0, 60), st.text(":[] \n09²Chip ID", max_size=12))
def test_a_damaged_answer_is_read_or_refused(start, length, noise):
    text = ascend_tools.ecc_lines()
    with contextlib.suppress(tools.ToolError):
        assert details.parse_ecc(text[:start] + noise + text[start + length :], 0).uncorrected >= 0


@pytest.mark.parametrize(
    ("own", "twin", "expected"),
    [
        ({"health": "Init"}, "DOWN", []),
        ({"link": "DOWN"}, "UP", ["npu-port-down fail hardware"]),
        ({"link": "DOWN", "times_up": 0}, "UP", ["npu-port-down warn unknown"]),
        ({"link": "DOWN"}, "DOWN", ["npu-port-down warn unknown"]),
        ({"health": "Unreachable"}, "UP", ["npu-port-unreachable warn unknown"]),
    ],
)
def test_ports_are_judged_only_across_nodes(node, monkeypatch, own, twin, expected):
    set_port(node, 0, **own)
    set_port(node, 1, twin)
    monkeypatch.setattr(health, "_monitor", open_monitor("npu"))
    monkeypatch.setattr(health.server, "step", lambda *arguments: None)
    job = Job(check_named("health"), FIRST.id)
    assert brief(health._check_health(job, FIRST, across_nodes=False)) == []
    assert not [call for call in ascend_tools.calls(node) if call.startswith("hccn_tool")]
    assert brief(health._check_health(job, FIRST, across_nodes=True)) == expected


def test_a_containers_port_is_that_of_its_device_node(machine):
    machine.add_npus(6).remove(*(f"/dev/davinci{index}" for index in range(5))).set_npu_smi(npu_smi_table([{}]))
    set_port(machine, 5, health="Socket failed")
    assert "-i 5 " in open_monitor("npu").network_health(FIRST).findings[0].fix


def test_the_column_of_driver_26():
    table = npu_smi_table([{"processes": [(4102, "python")]}])
    table = table.replace("memory(MB) |", "memory(MB) | Process id in container |").replace("686 |", "686 | NA |")
    assert [holder.pid for holder in parse_chips(table)[0].holders] == [4102]


def test_virtual_npus_are_slices(machine):
    machine.add_npus(1).set_npu_smi(npu_smi_table([{}], "310Pvir04"))
    assert open_monitor("npu").facts(FIRST).is_slice
    machine.make_container().remove("/dev/davinci0").write("/dev/davinci100").set_npu_smi("", status=1)
    assert open_monitor("npu").facts(FIRST).is_slice
    assert judge_bus(NpuBackend(), 2, 1) is None


def test_a_host_that_splits_its_chips_has_lost_none(node):
    node.add_pci("0000:c1:00.1", 0x19E5, 0xD802, 0x120000).link("/sys/bus/pci/devices/0000:c1:00.1/physfn", "..")
    assert brief(inspect_layers("npu", {}, 2)) == []
    node.write("/dev/vdavinci100")
    assert brief(inspect_layers("npu", {}, 1)) == ["torch-sees-fewer warn unknown"]


def test_a_container_cannot_count_the_chips_of_two_chip_cards(machine):
    machine.add_npus(2, model=0xD500).make_container()
    assert judge_bus(NpuBackend(), 4, 2) is None


def test_a_chip_on_an_unknown_socket_may_be_far(node):
    assert not open_monitor("npu").facts(FIRST).may_be_far
    node.write("/sys/devices/system/node/has_cpu", "0-7")
    assert open_monitor("npu").facts(FIRST).may_be_far
