"""InfiniBand and RoCE ports: beside their twins, and beside an earlier look."""

import os
import shutil

import pytest

from pytest_accelsmoke.engine import network
from pytest_accelsmoke.host.network.inspection import EarlierLook, inspect_ports
from pytest_accelsmoke.host.network.ports import read_ports
from pytest_accelsmoke.record_file import record_json, timestamp_now
from pytest_accelsmoke.results import CheckResult, Record
from pytest_accelsmoke.settings import Settings
from tests.host.findings import brief, only
from tests.host.looking import backend_for
from tests.simulators.machine import UPTIME

DOWN = {"state": "1: DOWN", "physical": "2: Polling"}
NO_CARRIER = {"state": "1: DOWN", "physical": "3: Disabled", "layer": "Ethernet"}
FAILS, WARNS, NOTED = (f"ib-port-down {severity} hardware" for severity in ("fail", "warn", "note"))
ADAPTERS = "/sys/class/infiniband"


def look(kind="cuda", after=None, seconds=60, in_run=False):
    earlier = EarlierLook(after.metrics, seconds, in_run) if after else EarlierLook()
    return inspect_ports(read_ports(), backend_for(kind).needs(), os.environ, earlier)


def add(machine, ports):
    for number, port in enumerate(ports):
        machine.add_infiniband(f"mlx5_{number}", **port)
    return machine


@pytest.mark.parametrize(
    ("odd_ports", "expected"),
    [
        ([{}], []),
        ([DOWN] * 4, []),
        ([DOWN], [WARNS]),
        ([{"state": "", "physical": ""}], [WARNS]),
        ([DOWN | {"physical": "3: Disabled"}] * 2, [WARNS] * 2),
        ([DOWN | {"times_down": 1}], [FAILS]),
        ([DOWN | {"times_down": 1}] * 5, [FAILS] * 5),
        ([{"state": "2: INIT"}], ["ib-port-down warn system"]),
        ([{"rate": 100}], ["ib-port-slow warn hardware"]),
        ([{"rate": 100, "board": "MT_2"}], []),
        ([{"rate": 200}] * 2, ["ib-port-slow note hardware"] * 2),
        # A storage network beside the rails.
        ([{"rate": 100, "layer": "Ethernet"}, NO_CARRIER, NO_CARRIER], []),
        ([{"rate": 100, "layer": "Ethernet"}, NO_CARRIER | {"times_down": 1}], [NOTED]),
    ],
)
def test_port_against_four_healthy_twins(machine, odd_ports, expected):
    add(machine, [{}] * 4 + odd_ports)
    assert brief(look()) == expected


def test_ports_that_are_all_down_warn_only_if_they_were_up(machine):
    add(machine, [DOWN] * 8)
    assert brief(look()) == []
    add(machine, [DOWN | {"times_down": 1}] * 8)
    assert brief(look()) == [WARNS] * 8


@pytest.mark.parametrize(("kind", "expected"), [("cuda", FAILS), ("npu", FAILS), ("tpu", FAILS), ("cpu", NOTED)])
def test_dead_rail_counts_on_every_accelerator(machine, kind, expected):
    add(machine, [{}, DOWN | {"times_down": 2}])
    assert brief(look(kind)) == [expected]


@pytest.mark.parametrize(
    ("adapters", "expected"), [("=mlx5_0,mlx5_1:1", [WARNS]), ("mlx5", []), ("^mlx5_0,mlx5_1", [])]
)
def test_port_that_nccl_is_told_to_use_is_not_unused(machine, monkeypatch, adapters, expected):
    add(machine, [{}, DOWN, DOWN])
    monkeypatch.setenv("NCCL_IB_HCA", adapters)
    assert brief(look()) == expected


@pytest.mark.parametrize(
    ("flags", "carriers", "above", "expected"),
    [
        ("0x1003", 1, "", [FAILS]),
        ("0x1003", 0, "", []),
        ("0x1002", 1, "", []),
        ("0x1003", 1, "upper_front", []),
        ("0x1003", 1, "upper_bond0/upper_bond0.100/upper_front", []),
        ("0x1003", 1, "upper_bond1", [FAILS]),
    ],
)
def test_roce_port_was_up_if_its_interface_had_a_carrier_and_is_wanted(machine, flags, carriers, above, expected):
    interface = f"{ADAPTERS}/mlx5_1/device/net/eth1"
    add(machine, [{"layer": "Ethernet"}, NO_CARRIER])
    machine.write(f"{interface}/flags", flags).write(f"{interface}/carrier_up_count", carriers)
    routes = [
        f"{name}\t00000000\t0100000A\t0003\t0\t0\t{cost}\t00000000\t0" for name, cost in (("eth1", 200), ("front", 9))
    ]
    machine.write("/proc/net/route", "\n".join(routes))
    machine.write(f"{interface}/{above}/operstate", "up")
    assert brief(look()) == expected


@pytest.mark.parametrize(("product_data", "expected"), [("MLX:SMDL=SW_MNG:MODL=C7010Z", []), ("MLX:MODL=CX7", [FAILS])])
def test_ports_that_manage_the_nvswitches_are_no_rails(machine, product_data, expected):
    for number in range(4):
        machine.write(f"/sys/devices/0000:05:00.{number}/vpd", "" if number else product_data)
        machine.link(f"{ADAPTERS}/mlx5_{number}/device", f"../../../devices/0000:05:00.{number}")
    add(machine, [{"rate": 100}] * 3 + [DOWN | {"times_down": 1}])
    assert brief(look()) == expected


def test_idle_virtual_function_is_no_rail(machine):
    add(machine, [{}, {}, DOWN | {"times_down": 1}]).link(f"{ADAPTERS}/mlx5_2/device/physfn", "..")
    assert brief(look()) == []


def test_efa_is_judged_by_its_interface(machine):
    add(machine, [{"layer": "Unspecified"}] * 4).link(f"{ADAPTERS}/mlx5_3/device/driver", "../drivers/efa")
    machine.write(f"{ADAPTERS}/mlx5_3/device/net/eth3/operstate", "down")
    assert brief(look()) == [WARNS]


def test_rail_that_the_last_record_saw_up_keeps_failing_until_it_is_left_out(machine, monkeypatch):
    add(machine, [{}, {}])
    healthy = look()
    add(machine, [{}, DOWN])
    first = look(after=healthy, seconds=2 * UPTIME)
    assert brief(first) == brief(look(after=first)) == [FAILS]
    monkeypatch.setenv("NCCL_IB_HCA", "^mlx5_1")
    left_out = look(after=first)
    monkeypatch.delenv("NCCL_IB_HCA")
    assert (brief(left_out), brief(look(after=left_out))) == ([NOTED], [])


def test_adapters_that_swap_their_names_at_a_boot_are_known_by_address(machine):
    def place(addresses):
        for number, address in enumerate(addresses):
            machine.link(f"{ADAPTERS}/mlx5_{number}/device", f"../../../0000:{address}:00.0")

    place(["1a", "2b"])
    add(machine, [{}, DOWN])
    before = look()
    place(["2b", "1a"])
    add(machine, [DOWN, {}])
    assert brief(look(after=before)) == []


def test_adapter_that_is_gone(machine):
    add(machine, [{}, {}])
    before = look()
    shutil.rmtree(machine.path(f"{ADAPTERS}/mlx5_1"))
    assert brief(look(after=before)) == ["ib-port-down warn system"]


def test_second_look_of_a_run_tells_only_what_changed(machine):
    add(machine, [{}, {}, {"times_down": 9}, {"rate": 100}, DOWN])
    start = look()
    assert brief(look(after=start, in_run=True)) == []
    machine.add_infiniband("mlx5_0", **DOWN)
    assert brief(look(after=start, in_run=True)) == [FAILS]


@pytest.mark.parametrize(
    ("counter", "rise", "seconds", "expected"),
    [
        ("counters/symbol_error", 0, 10, None),
        ("counters/symbol_error", 1, 10, "hardware"),
        ("counters/symbol_error", 100, 3600, None),
        ("counters/symbol_error", 500, 3600, "hardware"),
        ("counters/port_rcv_errors", 5, 10, "hardware"),
        ("counters/link_error_recovery", 1, 10, "hardware"),
        ("counters/local_link_integrity_errors", 1, 3600, "hardware"),
        ("counters/link_downed", 1, 3600, "hardware"),
        ("counters/link_downed", 1, 2 * UPTIME, None),
        ("counters/link_downed", -1, 10, None),
        ("counters/port_xmit_discards", 500, 10, None),
        ("hw_counters/local_ack_timeout_err", 500, 10, "unknown"),
        ("../../device/net/eth0/carrier_down_count", 1, 3600, "hardware"),
    ],
)
def test_only_a_rise_of_a_counter_warns(machine, counter, rise, seconds, expected):
    path = os.path.normpath(f"{ADAPTERS}/mlx5_0/ports/1/{counter}")
    add(machine, [{"layer": "Ethernet"}]).write(path, 1)
    before = look()
    machine.write(path, 1 + rise)
    warnings = [text for text in brief(look(after=before, seconds=seconds)) if " note " not in text]
    assert (brief(before), warnings) == ([], [f"ib-port-errors warn {expected}"] * bool(expected))


def test_large_total_is_a_note_and_refused_counters_are_not_checked(machine):
    add(machine, [{"times_down": 255}, {}]).deny(f"{ADAPTERS}/mlx5_1/ports/1/counters/link_downed")
    found = look()
    assert (only(found).severity, "255 link_downed" in only(found).message) == ("note", True)
    assert found.not_checked[0].startswith("the error counters of mlx5_1")


def test_last_record_is_this_hosts_own(tmp_path, monkeypatch):
    path, metrics = tmp_path / "record.json", {"ib_mlx5_0_1_active": 1}
    check = CheckResult("resources", None, "passed", metrics=metrics)
    path.write_text(record_json(Record("n1", "cuda", "quick", timestamp_now(), checks=[check])))
    assert network.last_look(Settings(host="n1", json=path), None).metrics == metrics
    assert network.last_look(Settings(host="n2", json=path), None).metrics == {}
    monkeypatch.setenv(network.LAST_RECORD_VARIABLE, str(path))
    assert network.last_look(Settings(host="n1"), None).metrics == metrics
    path.write_text("cut off")
    assert network.last_look(Settings(host="n1"), None).metrics == {}


OVERHEATED = "mlx5_port_module_event:1131:(pid 0): Port module event[error]: module 0, Cable error, High Temperature"


@pytest.mark.parametrize(
    ("text", "minutes", "port", "expected"),
    [
        (OVERHEATED, 5, {}, ["ib-port-errors warn hardware"]),
        (OVERHEATED, 300, {}, []),
        (OVERHEATED, 5, DOWN, []),
        ("Port module event: module 0, Cable plugged", 5, {}, []),
        ("mlx5_pcie_event:299:(pid 9): Detected insufficient power on the PCIe slot (27W).", 5, {}, []),
    ],
)
def test_cable_module_in_the_kernel_log(machine, text, minutes, port, expected):
    add(machine, [port]).link(f"{ADAPTERS}/mlx5_0/device", "../../../0000:5c:00.0")
    machine.log(f"mlx5_core 0000:5c:00.0: {text}", age=60 * minutes)
    assert brief(look()) == expected
