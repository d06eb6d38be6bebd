"""What real nodes printed, replayed through the readers and the rules."""

import re
from pathlib import Path

import pytest

from tests.host.replay import replay
from tests.shared_data import shared_data

REPORTS = sorted((Path(__file__).parent / "replay" / "reports").iterdir())
# The codes that decide each verdict, and the notes that must be there. SOURCES.txt gives the verdicts themselves.
CAPTURES = {
    "smi-h100x8-535-power-brake.txt": ("hardware-slowdown", ""),
    "smi-a10-535-remap-pending.txt": ("row-remap-pending", ""),
    "smi-rtx4090x8-535-power-cap.txt": ("", ""),
    "smi-titanv-560.txt": ("", ""),
    "smi-t4-515-vm-x8.xml": ("", "pcie-link-degraded device-shared"),
    "smi-a100-535-mig.xml": ("", "mig-instance"),
    "smi-rtx3060-570.xml": ("", ""),
    "smi-rtx4000ada-595-ecc-off.xml": ("", ""),
    "smi-h200-590-vm.txt": ("", "device-shared"),
    "smi-h100-590-mig.txt": ("", "mig-instance"),
    "nvlink-a100x8.txt": ("", ""),
    "ibstat-h100-two-rails-down.txt": ("ib-port-down", ""),
    "ibstat-h100-all-up.txt": ("", ""),
    "ibstat-h100-unused-ports.txt": ("", ""),
    "ibstat-a100-all-up.txt": ("", ""),
    "ib-sysfs-h100.txt": ("", "ib-port-errors"),
    "dmesg-xid-119.log": ("xid-119", ""),
    "dmesg-xid-79-sxid-20034.log": ("xid-79 nvswitch-fatal", ""),
    "dmesg-xid-48-63-94.log": ("xid-48", "xid-63 xid-94"),
    "dmesg-xid-13-43.log": ("", "xid-13 xid-43"),
    "dmesg-hgx-boot.log": ("", ""),
}


def replayed(tmp_path, text):
    (tmp_path / "capture").write_text(text)
    return replay(tmp_path / "capture")


@pytest.mark.parametrize("name", CAPTURES)
def test_capture_gets_its_verdict(name):
    sources = shared_data("nvidia/SOURCES.txt").read_text()
    right = re.search(rf"^{re.escape(name)} .*?Right: (NOT READY|DEGRADED|READY)", sources, re.MULTILINE | re.DOTALL)[1]
    result, (codes, notes) = replay(shared_data(f"nvidia/{name}")), CAPTURES[name]
    assert (result.verdict, result.codes()) == (right.lower().replace(" ", "_"), set(codes.split()))
    assert result.codes("note") >= set(notes.split())
    assert {finding.blame for finding in result.findings if finding.severity == "fail"} <= {"hardware"}


def test_every_capture_is_replayed():
    assert {path.name for path in shared_data("nvidia").iterdir()} == {*CAPTURES, "SOURCES.txt"}


@pytest.mark.parametrize("path", REPORTS, ids=lambda path: path.name)
def test_report_gets_the_verdict_in_its_name(path):
    result = replay(path)
    assert result.verdict == path.name.partition("-")[0], result.findings


@pytest.mark.parametrize(
    ("name", "sound", "faulty", "code"),
    [
        ("smi-h200-590-vm.txt", r"(TPC Repair Pending +: )No", "Yes", "repair-pending"),
        ("smi-h200-590-vm.txt", r"(Unrepairable Memory +: )No", "Yes", "memory-unrepairable"),
        ("smi-h200-590-vm.txt", r"(Route Unhealthy +: )N/A", "True", "fabric-unhealthy"),
        ("smi-h200-590-vm.txt", r"(Incorrect Configuration +: )N/A", "No Partition", "fabric-unhealthy"),
        ("smi-h200-590-vm.txt", r"(Summary +: )N/A", "Limited Capacity", "fabric-unhealthy"),
        ("smi-h200-590-vm.txt", r"(Status +: )Success", "Insufficient Resources", "fabric-not-ready"),
        ("smi-h200-590-vm.txt", r"(Recovery Action +: )None", "Drain and Reset", "gpu-recovery-needed"),
        ("smi-h200-590-vm.txt", r"(ECC Mode\s+Current +: )Enabled", "Disabled", "ecc-off"),
        ("smi-h200-590-vm.txt", r"(SEC-DED +: )0", "2", "ecc-uncorrected"),
        ("smi-h200-590-vm.txt", r"(Current Power Limit +: )700", "300", "power-limit-lowered"),
        ("smi-titanv-560.txt", r"(Reset Required +: )No", "Yes", "gpu-recovery-needed"),
        ("smi-t4-515-vm-x8.xml", "(<pending_retirement>)No", "Yes", "page-retirement-pending"),
        ("smi-t4-515-vm-x8.xml", "(_hw_power_brake_slowdown>)Not Active", "Active", "hardware-slowdown"),
        ("smi-a100-535-mig.xml", "(<dram_uncorrectable>)0", "1", "ecc-uncorrected"),
        ("smi-rtx4000ada-595-ecc-off.xml", "(<remapped_row_failure>)No", "Yes", "row-remap-failed"),
        ("nvlink-a100x8.txt", "(Link 11: )25 GB/s", "<inactive>", "nvlink-down"),
    ],
)
def test_fault_written_into_a_healthy_capture_is_found(tmp_path, name, sound, faulty, code):
    text = re.sub(sound, rf"\g<1>{faulty}", shared_data(f"nvidia/{name}").read_text())
    assert replayed(tmp_path, text).codes() == {code}


IBSTAT = "CA 'mlx5_{}'\n\tCA type: MT4129\n\tPort 1:\n\t\tState: {}\n\t\tPhysical state: {}\n\t\tRate: 400\n"


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("Jan 5 10:00:00 n1 kernel: NVRM: Xid (PCI:0000:3b:00): 95, Uncontained", {"xid-95"}),
        (
            "[9.1] NVRM: The NVIDIA GPU 0000:3b:00.0\n NVRM: (PCI ID: 10de:2330) has\n NVRM: fallen off the bus",
            {"xid-79"},
        ),
        ("4,9,1,-;nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 2", {"nvswitch-fatal"}),
        ("mlx5_core 0000:5c:00.0: Port module event[error]: module 0, Cable error, Bad cable", {"ib-port-errors"}),
        ("Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error", {"device-lost"}),
        ("Failed to initialize NVML: Driver/library version mismatch", {"driver-mismatch"}),
        ("<nvidia_smi_log><gpu><compute_mode>Prohibited</compute_mode></gpu></nvidia_smi_log>", {"compute-prohibited"}),
        ("<nvidia_smi_log><gpu><compute_mode>Prohibited</compute_mode><fan_sp", {"compute-prohibited"}),
        ("GPU 00000000:3B:00.0\n    Temperature\n        GPU Current Temp : GPU is lost", {"device-lost"}),
        ("WARNING: infoROM is corrupted at gpu 0001:00:00.0", {"inforom-corrupt"}),
        ("$ amd-smi metric -e\nGPU: 0\n  ECC:\n    TOTAL_UNCORRECTABLE_COUNT: 2\n", {"ecc-uncorrected"}),
        ('{"card0": {"GPU ID": "0x738c", "Temperature (Sensor edge) (C)": "N/A (Secondary die)"}}', set()),
        (IBSTAT.format(0, "Active", "LinkUp") + IBSTAT.format(1, "Initializing", "LinkUp"), {"ib-port-down"}),
    ],
)
def test_each_form_is_read_also_as_windows_saves_it(tmp_path, text, codes):
    assert replayed(tmp_path, "\ufeff" + text.replace("\n", "\r\n")).codes() == codes


def test_text_of_no_known_form_is_refused(tmp_path):
    with pytest.raises(ValueError, match="neither"):
        replayed(tmp_path, "hello")
