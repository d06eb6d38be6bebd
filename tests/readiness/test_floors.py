"""Slow is slow, also when all siblings are."""

import pytest

from pytest_accelsmoke.analysis import floors, rates
from pytest_accelsmoke.host.readings import DeviceFacts
from pytest_accelsmoke.results import Device
from tests.backends.stand_ins import Node

H100 = "NVIDIA H100 80GB HBM3"


def shortfalls(check, metric, rate, name=H100, count=8, units=None, **facts):
    devices = [Device(f"cuda:{index}", name) for index in range(count)]
    subjects = [rates.Subject(device, {metric: rate}, DeviceFacts(**facts), False, units) for device in devices]
    return [shortfall.finding(check) for shortfall in rates.shortfalls(check, subjects, None)]


@pytest.mark.parametrize(
    "reading",
    [
        ("matmul-rate-bf16", "tflops", 200),
        ("matmul-rate-fp32", "tflops", 10),
        ("memory-rate", "memory_gbps", 800),
        ("host-copy-rate", "to_host_gbps", 1.5),
        ("peer-copy-rate", "fastest_gbps", 20),
        ("all-reduce-rate", "bus_gbps", 12),
        ("matmul-rate-bf16", "tflops", 100, "AMD Instinct MI300X", 8, 304),
    ],
)
def test_eight_equally_slow_devices_warn_and_drain_nothing(reading):
    found = shortfalls(*reading)

    assert [(one.code, one.severity, one.blame) for one in found] == [("slow", "warn", "unknown")] * 8
    assert "of the floor for the " in found[0].message


@pytest.mark.parametrize(
    "reading",
    [
        ("matmul-rate-bf16", "tflops", 400),  # Half the power.
        ("matmul-rate-fp16", "tflops", 20, "Tesla T4"),
        ("host-copy-rate", "to_device_gbps", 3.8),  # From the other socket.
        ("all-reduce-rate", "bus_gbps", 12, H100, 2),  # A cloud's share of a board, without its switches.
        ("all-reduce-rate", "bus_gbps", 5, "NVIDIA A100 80GB PCIe"),
        ("matmul-rate-bf16", "tflops", 60, f"{H100} MIG 1g.10gb"),
        ("matmul-rate-bf16", "tflops", 30, "NVIDIA L40S-12Q"),
        ("matmul-rate-bf16", "tflops", 80, "AMD Instinct MI300X", 8, 38),  # One of eight partitions.
    ],
)
def test_odd_but_healthy_readings_pass(reading):
    assert shortfalls(*reading) == []


def test_a_slice_has_no_floor():
    assert shortfalls("matmul-rate-bf16", "tflops", 60, is_slice=True) == []


def test_an_unknown_model_is_said_to_have_no_floor():
    known, unknown = (rates.Subject(Device("cuda:0", name), {}, DeviceFacts()) for name in (H100, "NVIDIA X1"))

    assert rates.without_floors(known) == []
    assert "NVIDIA X1 has no floor" in rates.without_floors(unknown)[0]


def test_every_figure_has_a_source():
    table = floors.table()
    for model in set(table.sections()) - {"sources"}:
        for kind in set(table[model]) - {"names", "units"}:
            figure, source = table[model][kind].split()
            assert (kind in floors._SHARES, float(figure) > 0, source in table["sources"]) == (True,) * 3, model


def test_a_node_below_its_floor_is_degraded_after_being_measured_again(tmp_path):
    run = Node(tmp_path, "cuda", 1).check("-k", "matmul-rate-bf16", level="standard", SIMULATED_FLOORS=1)

    assert (run.verdict, run.blamed()) == ("degraded", {("slow", "cuda:0", "unknown")}), run
    assert "after measuring again" in run.findings()[0]["message"]
