import pytest

from pytest_accelsmoke.fleet.history.runs import is_error_counter
from pytest_accelsmoke.metrics import metric_of
from pytest_accelsmoke.results import Device
from tests.host.findings import brief, only
from tests.host.looking import open_monitor
from tests.simulators.machine import gpu_address, gpu_uuid

GPU = Device("cuda:0", "NVIDIA H200", uuid=gpu_uuid(0).removeprefix("GPU-"))
CHECKSUM = "nvmlDeviceGetInforomConfigurationChecksum"
SXID = "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 62 LTSSM Fault Up"


@pytest.fixture
def node(machine):
    return machine.add_gpus(1)


def health(node, *gpus):
    node.set_nvml(gpus=gpus or [{}])
    return open_monitor("cuda").health(GPU)


def under_load(node, *readings, before=None):
    """One sample for each of the readings, the last of which stay."""
    node.set_nvml(gpus=[before or {}])
    monitor = open_monitor("cuda")
    monitor.health(GPU)
    samples = []
    for reading in readings:
        node.set_nvml(gpus=[reading])
        samples.append(monitor.sample(GPU))
    return monitor.health_under_load(GPU, samples)


def xid(number, text="pid=1, name=python", gpu=0):
    return f"NVRM: Xid (PCI:{gpu_address(gpu)[:-2]}): {number}, {text}"


def test_healthy_gpu_lists_what_it_does_not_support(node):
    inspection = health(node)
    assert inspection.findings == []
    assert inspection.not_checked == ["retired pages: Not Supported", "NVLink state: Not Supported"]


@pytest.mark.parametrize(
    ("readings", "expected", "action"),
    [
        ({"recovery_action": 1}, "gpu-recovery-needed fail hardware", "reset"),
        ({"recovery_action": 2}, "gpu-recovery-needed fail system", "reboot"),
        ({"recovery_action": 99}, "gpu-recovery-needed fail system", "inspect"),
        ({"remapped_rows": [0, 1, 1, 0]}, "row-remap-pending fail hardware", "reset"),
        ({"remapped_rows": [0, 9, 1, 1]}, "row-remap-failed fail hardware", "inspect"),
        ({"remapped_rows": [2, 1, 0, 0]}, "rows-remapped note hardware", "none"),
        ({"retirement_pending": 1, "retired_pages": 1}, "page-retirement-pending fail hardware", "reset"),
        ({"retirement_pending": 0, "retired_pages": 63}, "pages-retired fail hardware", "inspect"),
        ({"retirement_pending": 0, "retired_pages": 2}, "pages-retired note hardware", "none"),
        ({"recovery_action": None, "reset_required": 1}, "gpu-recovery-needed fail hardware", "reset"),
        ({"recovery_action": None, "drain_and_reset": 1}, "gpu-recovery-needed fail hardware", "reset"),
        ({"repair_pending": [1, 0]}, "repair-pending fail hardware", "reset"),
        ({"repair_pending": [0, 1]}, "repair-pending fail hardware", "reset"),
        ({"unrepairable": 1}, "memory-unrepairable fail hardware", "inspect"),
        ({"ecc_mode": [0, 0]}, "ecc-off warn system", "configure"),
        ({"ecc_mode": [0, 1]}, "ecc-off warn system", "reboot"),
        ({"errors": {CHECKSUM: "CORRUPTED_INFOROM"}}, "inforom-corrupt warn hardware", "inspect"),
        ({"ecc_uncorrected": 1}, "ecc-uncorrected warn hardware", "reset"),
        ({"ecc_corrected": 5000}, "ecc-history note hardware", "none"),
        ({"ecc_uncorrected_lifetime": 2}, "ecc-history note hardware", "none"),
        ({"sram_threshold_exceeded": 1}, "sram-threshold fail hardware", "inspect"),
        ({"fabric": [1, 0]}, "fabric-not-ready warn system", "configure"),
        ({"fabric": [3, 999]}, "fabric-not-ready warn system", "configure"),
        ({"power_limit_mw": 400_000}, "power-limit-lowered warn system", "configure"),
        ({"power_limit_mw": 680_000}, "power-limit-lowered note system", "configure"),
        ({"compute_mode": 2}, "compute-prohibited fail system", "configure"),
        ({"mig_mode": [1, 1]}, "mig-instance note environment", "none"),
        ({"mig_mode": [0, 1]}, "mig-change-pending note system", "none"),
        ({"errors": {"nvmlDeviceGetRemappedRows": "GPU_IS_LOST"}}, "device-lost fail hardware", "reboot"),
        ({"errors": {"nvmlDeviceGetRemappedRows": "RESET_REQUIRED"}}, "gpu-recovery-needed fail hardware", "reset"),
    ],
)
def test_fault_at_rest(node, readings, expected, action):
    inspection = health(node, readings)
    assert brief(inspection) == [expected]
    assert (only(inspection).device, only(inspection).action) == ("cuda:0", action)


@pytest.mark.parametrize(
    "readings",
    [
        {"fabric": [3, 0]},
        {"fabric": [3, 3]},
        {"retirement_pending": 0, "retired_pages": 0},
        {"compute_mode": 3},
        {"inforom_checksum": None},
        {"ecc_mode": [0, 0], "default_ecc_mode": 0},
        {"ecc_mode": [0, 0], "default_ecc_mode": None},
        {"ecc_mode": [0, 0], "virtualization": 2},
        {"power_limit_mw": 750_000},
    ],
)
def test_no_fault_at_rest(node, readings):
    assert brief(health(node, readings)) == []


def test_denied_query_is_not_checked(node):
    inspection = health(node, {"ecc_uncorrected": 3, "errors": {"nvmlDeviceGetTotalEccErrors": "NO_PERMISSION"}})
    assert inspection.findings == []
    assert "ECC errors: Insufficient Permissions" in inspection.not_checked


def test_healthy_gpu_at_its_power_cap(node):
    inspection = under_load(node, {"temperature": 70}, {"clock_mhz": 1980}, {})
    assert (inspection.findings, inspection.not_checked) == ([], [])
    assert inspection.metrics.items() >= {"temperature_c": 70, "clock_mhz": 1470, "power_w": 690}.items()


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        ([{"clock_events": 0x24}] * 3, ["thermal-slowdown warn hardware"]),
        ([{"clock_events": 0x48}] * 3, ["thermal-slowdown warn hardware"]),
        ([{"clock_events": 0x88}] * 3, ["hardware-slowdown warn hardware"]),
        ([{"clock_events": 0x08}] * 3, ["hardware-slowdown warn hardware"]),
        ([{}, {"clock_events": 0x08}, {}], ["hardware-slowdown note hardware"]),
        ([{"clock_events": 0x21}] * 3, []),
        ([{"link_width": 8, "virtualization": 1}], ["pcie-link-degraded note hardware"]),
        ([{"link_generation": 1, "utilization": 0}] * 3, []),
        ([{"link_width": 8}], ["pcie-link-degraded warn hardware"]),
        ([{"link_generation": 3}] * 2, ["pcie-link-degraded warn hardware"]),
        ([{"link_generation": 1}, {}, {"link_generation": 1}], []),
        ([{"link_generation": 1, "clock_events": 0x1}] * 3, []),
        ([{"link_width": 1, "chip_to_chip": 1}], []),
        ([{"replays": 500}], ["pcie-replays warn hardware"]),
        ([{"replays": 3}], []),
        ([{"ecc_uncorrected": 1}], ["ecc-uncorrected fail hardware"]),
        ([{"remapped_rows": [0, 1, 1, 0]}], ["row-remap-pending fail hardware"]),
        ([{"errors": {"*": "GPU_IS_LOST"}}], ["device-lost fail hardware"]),
    ],
)
def test_under_load(node, readings, expected):
    inspection = under_load(node, *readings)
    assert brief(inspection) == expected
    assert all(finding.device == "cuda:0" for finding in inspection.findings)


def test_what_was_there_before_is_not_reported_again(node):
    worn = {"replays": 9000, "ecc_uncorrected": 2, "remapped_rows": [0, 1, 1, 0]}
    node.log(xid(48))
    assert brief(under_load(node, worn, before=worn)) == []


def test_run_without_load_finds_a_lasting_slowdown_and_does_not_judge_the_link(node):
    inspection = under_load(node, before={"clock_events": 0x89, "link_width": 1})
    assert brief(inspection) == ["hardware-slowdown warn hardware"]
    assert inspection.not_checked == ["PCIe link: no reading under load"]


@pytest.mark.parametrize(
    ("file", "most", "reading", "healthy"),
    [
        ("../max_link_width", 8, "link_width", 8),
        ("max_link_width", 8, "link_width", 8),
        ("../max_link_speed", "16.0 GT/s PCIe", "link_generation", 4),
        ("../max_link_speed", "8 GT/s", "link_generation", 3),
        ("../max_link_speed", "Unknown", "link_generation", 5),
    ],
)
def test_link_is_judged_by_what_the_slot_and_the_card_have(node, file, most, reading, healthy):
    node.write(f"/sys/bus/pci/devices/{gpu_address(0)}/{file}", most)
    assert brief(under_load(node, *[{reading: healthy}] * 2)) == []
    assert brief(under_load(node, *[{reading: healthy // 2}] * 2)) == ["pcie-link-degraded warn hardware"]


@pytest.mark.parametrize(
    ("line", "minutes", "recovery_action", "expected"),
    [
        (xid(48), 1, 0, ["xid-48 fail hardware"]),
        (xid(48), 60, 0, ["xid-48 warn hardware"]),
        (xid(48), 60, None, ["xid-48 fail hardware"]),
        (xid(48), 180, None, []),
        (xid(48, gpu=1), 1, 0, []),
        (xid(31), 1, 0, ["xid-31 note unknown"]),
        (xid(94), 1, 0, ["xid-94 note unknown"]),
        *((xid(number), 1, 0, [f"xid-{number} fail hardware"]) for number in (151, 167, 169, 173)),
        (xid(109), 1, 0, ["xid-109 note unknown"]),
        (SXID, 1, 0, ["nvswitch-fatal fail hardware"]),
        (SXID, 60, 0, ["nvswitch-fatal warn hardware"]),
        (SXID, 180, None, []),
        (SXID.replace("Fatal", "Non-fatal"), 1, 0, ["nvswitch-error note unknown"]),
        (SXID.replace("Fatal, Link 62 LTSSM Fault Up", "Severity 1 Engine instance 62"), 1, 0, []),
        (xid(999), 1, 0, ["xid-999 note unknown"]),
        (xid(145, "RLW_RXPIPE Fatal XC0"), 1, 0, ["xid-145 fail hardware"]),
        (xid(145, "RLW_RXPIPE Nonfatal XC0"), 1, 0, ["xid-145 note unknown"]),
        (
            rf"NVRM: The NVIDIA GPU {gpu_address(0)}\x0aNVRM: has\x0aNVRM: fallen off the bus",
            1,
            0,
            ["xid-79 fail hardware"],
        ),
        ("r8169 0000:10:00.0 eth0: RTL8168h, XID 48, IRQ 130", 1, 0, []),
    ],
)
def test_kernel_log(node, line, minutes, recovery_action, expected):
    node.log(line, age=minutes * 60).log(line, age=minutes * 60)
    assert brief(health(node, {"recovery_action": recovery_action})) == expected


def test_xid_during_the_run(node):
    monitor = open_monitor("cuda")
    monitor.health(GPU)
    node.log(xid(119))
    assert brief(monitor.health_under_load(GPU, [])) == ["xid-119 fail hardware"]


def test_xid_of_a_later_gpu_during_the_run(node):
    node.set_nvml(gpus=[{}, {}])
    monitor = open_monitor("cuda")
    devices = monitor.devices()
    assert [monitor.health(device).findings for device in devices] == [[], []]
    node.log(xid(119, gpu=1))
    assert [brief(monitor.health_under_load(device, [])) for device in devices] == [[], ["xid-119 fail hardware"]]


def test_unreadable_or_empty_kernel_log_is_not_checked(node):
    assert health(node.write("/dev/kmsg")).not_checked[-1].startswith("Xids: the kernel log is empty")
    assert health(node.remove("/dev/kmsg")).not_checked[-1].startswith("Xids: the kernel log cannot be read")


@pytest.mark.parametrize(("events", "expected"), [(0, ["clock-low warn system"]), (0x4, []), (0x1, [])])
def test_low_clock_counts_unless_the_gpu_is_capped_or_idle(node, events, expected):
    reading = {"clock_mhz": 500, "clock_events": events}
    assert brief(under_load(node, reading, reading)) == expected


@pytest.mark.parametrize("rest", [{"utilization": 0}, {"default_clock_mhz": 585}])
def test_t4_at_its_default_clock_between_kernels_is_healthy(node, rest):
    reading = {"clock_mhz": 585, "max_clock_mhz": 1590, "clock_events": 0, **rest}
    assert brief(under_load(node, {}, reading, reading)) == []


@pytest.mark.parametrize(
    ("events", "code"), [(0x88, "hardware-slowdown"), (0x08, "hardware-slowdown"), (0x48, "thermal-slowdown")]
)
def test_gpu_that_is_braked_throughout_fails(node, events, code):
    braked = {"clock_events": events, "clock_mhz": 86}
    assert brief(under_load(node, before=braked)) == [f"{code} fail hardware"]
    assert brief(under_load(node, braked, {}, braked, before=braked)) == [f"{code} warn hardware"]


def test_narrow_link_in_an_unknown_slot_counts_only_beside_a_wider_twin(node):
    node.remove(f"/sys/devices/port-{gpu_address(0)}/max_link_width")
    for twin_width, severity in ((8, "note"), (16, "warn")):
        node.set_nvml(gpus=[{"link_width": 8}, {"link_width": twin_width}])
        monitor = open_monitor("cuda")
        assert brief(monitor.health_under_load(GPU, [monitor.sample(GPU)])) == [
            f"pcie-link-degraded {severity} hardware"
        ]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("No, [N/A]", ["xid-119 warn hardware"]),
        ("Yes, No", ["gpu-recovery-needed fail hardware", "xid-119 fail hardware"]),
        ("No, Yes", ["gpu-recovery-needed fail hardware", "xid-119 fail hardware"]),
        ("[N/A], [N/A]", ["xid-119 fail hardware"]),
    ],
)
def test_driver_535_tells_through_nvidia_smi_whether_the_gpu_was_reset(node, answer, expected):
    node.log(xid(119), age=90 * 60).set_nvidia_smi(f"{gpu_uuid(1)}, Yes, Yes\n{gpu_uuid(0)}, {answer}")
    assert brief(health(node, {"recovery_action": None})) == expected


def test_driver_560_tells_that_the_gpu_was_reset(node):
    node.log(xid(119), age=90 * 60)
    assert brief(health(node, {"recovery_action": None, "reset_required": 0})) == ["xid-119 warn hardware"]


def test_xid_from_before_the_driver_was_loaded_again_does_not_fail(node):
    node.log(xid(119), age=120).log("NVRM: loading NVIDIA UNIX x86_64 Kernel Module  535.129.03", age=60)
    assert brief(health(node, {"recovery_action": None})) == ["xid-119 warn hardware"]
    assert brief(health(node.log(xid(119)), {"recovery_action": None})) == ["xid-119 fail hardware"]


def test_only_the_last_change_of_the_recovery_action_counts(node):
    node.log(xid(154, "GPU recovery action changed from 0x0 (None) to 0x3 (Drain P2P)"))
    node.log(xid(154, "GPU recovery action changed from 0x3 (Drain P2P) to 0x0 (None)"))
    assert brief(health(node)) == ["xid-154 note unknown"]


def test_switch_fault_is_the_nodes_and_is_told_once(node):
    node.log(SXID).set_nvml(gpus=[{}, {}])
    monitor = open_monitor("cuda")
    first, second = map(monitor.health, monitor.devices())
    assert (only(first).device, second.findings) == (None, [])


def test_error_counters_are_recorded_under_names_that_the_history_follows(node):
    worn = {"ecc_corrected": 7, "remapped_rows": [2, 1, 0, 0], "replays": 4, "retired_pages": 5}
    worn |= {"nvlinks": [1, 1], "fields": {161: [1, 2], 162: [0, 0], 163: [4, 4]}}
    metrics = health(node, worn).metrics
    assert metrics == {
        "ecc_corrected_errors": 7,
        "ecc_uncorrected_errors": 0,
        "row_remaps": 3,
        "retired_pages": 5,
        "pcie_replays": 4,
        "nvlink_replays": 3,
        "nvlink_recovery_errors": 0,
        "nvlink_crc_errors": 8,
    }
    assert all(metric_of(name).kind == "counter" and is_error_counter(name) for name in metrics)
