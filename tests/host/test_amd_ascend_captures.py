"""Public captures from AMD and Ascend nodes, replayed through the product's readers and rules."""

import pytest

from pytest_accelsmoke.text import decode
from tests.host.findings import brief
from tests.host.replay import amd, ascend
from tests.shared_data import shared_data

# How many devices each has, and the findings.
PUBLIC = {
    "amd/amd-smi-ecc-blocks.txt": (1, []),
    "amd/amd-smi-pcie.txt": (2, []),
    "amd/amd-smi-power.json": (1, []),
    "amd/amd-smi-throttle.txt": (2, []),
    "amd/amd-smi-xgmi.txt": (8, []),
    "amd/rocm-smi-mi100-6.0.2.json": (4, []),
    "amd/rocm-smi-rx6700xt-6.1.2.json": (1, []),
    "npu-smi/310b4-23.0.0-alarm.txt": (1, ["npu-health warn unknown"]),
    "npu-smi/310p3-25.5.1-container-slice.txt": (1, []),
    "npu-smi/310p3-25.5.1.txt": (2, []),
    "npu-smi/910a-22.0.3.1.txt": (8, []),
    "npu-smi/910a-24.1.rc2-warning-busy.txt": (8, ["npu-health warn hardware"] * 2),
    "npu-smi/910b3-24.1.rc1.txt": (8, []),
    "npu-smi/910b3-26.0.rc1-busy.txt": (2, []),
    "npu-smi/950-idle.txt": (1, []),
    "npu-smi/a3-25.2.0-busy.txt": (4, []),
    "npu-smi/a3-container-one-die-shown-twice.txt": (1, []),
    "npu-smi/a3-two-chips-per-card.txt": (4, []),
    "npu-smi/ecc-910a-clean.txt": (2, []),
    "npu-smi/hccn-link-stat-down.txt": (2, ["npu-port-down fail hardware"]),
    "npu-smi/hccn-link-up.txt": (2, []),
    "npu-smi/hccn-net-health-init.txt": (2, []),
    "npu-smi/hccn-net-health-socket-failed.txt": (2, ["npu-port-unreachable warn unknown"]),
    "npu-smi/hccs-910b2-ok.txt": (2, []),
    "npu-smi/health-310b4-alarm.txt": (2, ["npu-health warn unknown"]),
    "npu-smi/health-alarm-three-codes.txt": (2, ["npu-health fail hardware"]),
    "npu-smi/health-ok.txt": (2, []),
}


@pytest.fixture
def replay(machine):
    def run(name, *edit):
        text = decode(shared_data(name).read_bytes())
        assert not edit or edit[0] in text
        text = text.replace(*edit, 1) if edit else text
        return amd.replay(machine, text) if name.startswith("amd/") else ascend.replay(machine, text, name)

    return run


@pytest.mark.parametrize("folder", ["amd", "npu-smi"])
def test_every_capture_is_listed_and_its_vendor_recognised(folder):
    for path in shared_data(folder).iterdir():
        if path.name != "SOURCES.txt":
            text = decode(path.read_bytes())
            assert f"{folder}/{path.name}" in PUBLIC
            assert (bool(amd.recognises(text)), bool(ascend.recognises(text))) == (folder == "amd", folder != "amd")


@pytest.mark.parametrize("name", PUBLIC)
def test_public_capture(replay, name):
    found, devices = replay(name)
    assert (len(devices), brief(found)) == PUBLIC[name]
    assert not [line for _, survey in devices for line in survey.not_checked if "certain" in line]


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("amd/amd-smi-ecc-blocks.txt", "UNCORRECTABLE_COUNT: 0", "UNCORRECTABLE_COUNT: 3", "ecc-uncorrected warn"),
        ("amd/amd-smi-pcie.txt", "WIDTH: 16", "WIDTH: 8", "pcie-link-degraded warn"),
        (
            "amd/amd-smi-throttle.txt",
            "HBM_THERMAL_VIOLATION_STATUS: NOT ",
            "HBM_THERMAL_VIOLATION_STATUS: ",
            "thermal-slowdown warn",
        ),
        ("amd/amd-smi-xgmi.txt", "N/A          2 KB", "N/A          N/A", "xgmi-down warn"),
        (
            "npu-smi/ecc-910a-clean.txt",
            "HBM Double Bit Error Count               : 0",
            "HBM Double Bit Error Count : 2",
            "ecc-uncorrected warn",
        ),
        ("npu-smi/hccs-910b2-ok.txt", ": OK", ": NOK", "hccs-down fail"),
        ("npu-smi/hccn-link-up.txt", "UP", "DOWN", "npu-port-down fail"),
    ],
)
def test_a_fault_written_into_a_capture_is_found(replay, name, old, new, expected):
    assert brief(replay(name, old, new)[0]) == [f"{expected} hardware"]


def test_what_is_read_from_an_mi100(replay):
    facts, survey = next(one for one in replay("amd/rocm-smi-mi100-6.0.2.json")[1] if one[0].pci == "0000:83:00.0")
    assert (facts.uuid, facts.serial, facts.firmware) == ("GPU-0000000000000001", None, "113-D3431401-101")
    assert survey.metrics == {"pcie_replays": 0, "temperature_c": 55, "power_w": 36}
    assert any(line.startswith("ECC errors") for line in survey.not_checked)


@pytest.mark.parametrize(
    ("name", "holders", "is_slice"),
    [
        ("910b3-26.0.rc1-busy", [[410233], [410871]], False),
        ("a3-25.2.0-busy", [[], [], [], [520344]], False),
        ("310p3-25.5.1", [[], []], False),
        ("310p3-25.5.1-container-slice", [[]], True),
        ("a3-container-one-die-shown-twice", [[]], True),
    ],
)
def test_holders_and_slices(replay, name, holders, is_slice):
    facts = [facts for facts, _ in replay(f"npu-smi/{name}.txt")[1]]
    assert [[holder.pid for holder in one.holders] for one in facts] == holders
    assert {one.is_slice for one in facts} == {is_slice}


def test_three_codes_ask_for_a_reset(replay):
    [finding] = replay("npu-smi/health-alarm-three-codes.txt")[0].findings
    assert (finding.headline, finding.action) == ("the NPU needs a reset", "reset")
