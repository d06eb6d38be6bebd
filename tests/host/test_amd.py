import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_accelsmoke.backends import registry
from pytest_accelsmoke.backends.amd import amd_smi
from pytest_accelsmoke.backends.amd.backend import RocmBackend
from pytest_accelsmoke.backends.inspection import judge_bus
from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.readings import Holder, Sample
from pytest_accelsmoke.metrics import metric_of
from pytest_accelsmoke.plugin.hardware import _wrong_kind
from pytest_accelsmoke.results import Device
from tests.host.findings import brief, only
from tests.host.looking import inspect_layers, inspect_packages, open_monitor
from tests.simulators import amdgpu

UNCORRECTABLE = "{1}socket: 0, die: 0, 1 new uncorrectable hardware errors detected in umc block"
RESET = ["GPU reset begin!", "GPU reset(1) succeeded!"]
HOUR = 3600


@pytest.fixture(autouse=True)
def rocm_torch(site, monkeypatch):
    monkeypatch.delenv("ROCR_VISIBLE_DEVICES", raising=False)
    site.add_torch("2.9.0+rocm6.4", hip="6.4")


@pytest.fixture
def gpus(machine):
    return amdgpu.add_gpus(machine, 4)


def device(index, **known):
    return Device(f"cuda:{index}", "AMD Instinct MI300X", **known)


def look(torch_count, **environ):
    return inspect_layers("cuda", environ, torch_count)


def at_rest(index=0):
    return open_monitor("cuda").health(device(index))


def during_run(change, samples=()):
    monitor = open_monitor("cuda")
    monitor.health(device(0))
    monitor.sample(device(0))
    change()
    return monitor.health_under_load(device(0), list(samples))


def test_a_healthy_gpu(gpus):
    monitor = open_monitor("cuda")
    facts, found = monitor.facts(device(2)), monitor.health(device(2))
    assert (facts.physical_index, facts.pci, facts.uuid) == (2, "0000:12:00.0", "GPU-00000000000000a2")
    assert (facts.serial, facts.firmware) == ("692402", "113-M3000100-102")
    assert (found.findings, found.not_checked, found.stack) == ([], [], {"driver": "6.10.5"})
    assert {"ecc_uncorrected_errors", "retired_pages", "xgmi_errors", "pcie_replays"} <= set(found.metrics)
    assert {metric_of(name).kind for name in found.metrics} == {"counter"}
    assert monitor.sample(device(2)) == Sample(temperature_c=45, clock_mhz=132, power_w=140)


def test_a_look_without_load_opens_no_gpu_clears_nothing_and_starts_no_tool(gpus, monkeypatch):
    paths, locate = [], system.locate
    monkeypatch.setattr(system, "locate", lambda path: paths.append(path) or locate(path))
    monitor = open_monitor("cuda")
    for one in monitor.devices():
        monitor.facts(one), monitor.health(one), monitor.health_under_load(one, [])
    assert f"{gpus[3].folder}/ras/umc_err_count" in paths
    assert not [path for path in paths if path.endswith(("xgmi_error", "/dev/kfd", "rocm/bin"))]


def test_what_a_radeon_does_not_show_is_not_checked(machine):
    amdgpu.add_gpu(machine, "0000:03:00.0", amdgpu.RX6700)
    machine.remove("/dev/kmsg")
    found = at_rest()
    subjects = [line.partition(":")[0] for line in found.not_checked]
    assert (found.findings, found.metrics) == ([], {})
    assert subjects == ["ECC errors", "bad pages", "XGMI links", "the GPU driver's messages"]


@pytest.mark.parametrize(
    ("plant", "before", "during"),
    [
        (lambda gpu: gpu.set_errors("gfx", ue=1), "ecc-uncorrected warn", "ecc-uncorrected fail"),
        (lambda gpu: gpu.set_errors(ce=40, de=1), "ecc-history note", None),
        (lambda gpu: gpu.set_errors("xgmi_wafl", ce=2), "ecc-history note", "xgmi-errors warn"),
        (lambda gpu: gpu.set_bad_pages("RR"), "pages-retired note", "pages-retired note"),
        (lambda gpu: gpu.set_bad_pages("RP"), "page-retirement-pending warn", "page-retirement-pending warn"),
        (lambda gpu: gpu.set_bad_pages("RPF"), "page-retirement-failed fail", "page-retirement-failed fail"),
        (lambda gpu: gpu.write(pcie_replay_count=500), None, "pcie-replays warn"),
    ],
)
def test_counters(gpus, plant, before, during):
    assert brief(during_run(lambda: plant(gpus[0]))) == [f"{during} hardware"] * bool(during)
    assert brief(at_rest()) == [f"{before} hardware"] * bool(before)
    assert brief(during_run(lambda: None)) == brief(at_rest(1)) == []


def test_the_counters_of_a_newer_driver(machine):
    amdgpu.add_gpu(machine, "0000:10:00.0").write(ras__aca_umc="ue: 2\nce: 5\nde: 0")
    assert "2 in umc" in only(at_rest()).message


def test_a_counter_that_was_out_of_reach_at_first_has_not_risen(gpus):
    gpus[0].write(ras__umc_err_count="Query currently inaccessible")
    assert brief(during_run(lambda: gpus[0].set_errors(ue=4))) == []


@pytest.mark.parametrize(
    ("lines", "age", "expected"),
    [
        (["3 correctable hardware errors detected in umc block"], 0, []),
        (["0 uncorrectable hardware errors detected in gfx block"], 0, []),
        (["socket: 0, die: 0, 1 uncorrectable hardware errors detected in total in umc block"], 0, []),
        ([UNCORRECTABLE], HOUR, ["ecc-uncorrected fail hardware"]),
        ([UNCORRECTABLE, *RESET], 60, ["ecc-uncorrected fail hardware", "gpu-reset note unknown"]),
        ([UNCORRECTABLE, *RESET], HOUR, ["ecc-uncorrected warn hardware", "gpu-reset note unknown"]),
        ([UNCORRECTABLE, *RESET], 3 * HOUR, []),
        (["Saved bad pages 176 reaches threshold value 128", *RESET], 9 * HOUR, ["pages-retired fail hardware"]),
        (["RAS records:176 exceed threshold:128"], 9 * HOUR, ["pages-retired fail hardware"]),
        (["RAS records:120 exceeds 90% of threshold:128"], 60, []),
        (["GPU reset(2) failed"], 9 * HOUR, ["gpu-recovery-needed fail hardware"]),
        (["GPU reset(2) failed", *RESET], 9 * HOUR, []),
        (["Poison is consumed by client 10, kick off gpu reset flow"], 60, ["ecc-uncorrected warn hardware"]),
        (["qcm fence wait loop timeout expired"], 60, ["gpu-reset warn unknown"]),
        (RESET, 60, ["gpu-reset note unknown"]),
        (["[gfxhub0] no-retry page fault (src_id:0 ring:40 vmid:8 pasid:32770)"], 60, ["gpu-page-fault note unknown"]),
    ],
)
def test_kernel_log(gpus, lines, age, expected):
    for line in lines:
        gpus[0].log(line, age)
    assert brief(at_rest()) == expected
    assert brief(at_rest(1)) == brief(during_run(lambda: None)) == []


def test_an_error_in_the_run_is_told_once_and_a_reset_in_it_drains_nothing(gpus):
    def fail():
        gpus[0].set_errors(ue=1).log(UNCORRECTABLE).log(RESET[0]).log(RESET[1])

    assert brief(during_run(fail)) == ["ecc-uncorrected fail hardware", "gpu-reset warn unknown"]


def test_a_line_that_names_no_gpu_is_pinned_on_none(machine, gpus):
    machine.log("amdgpu: Saved bad pages 200 reaches threshold value 128")
    monitor = open_monitor("cuda")
    assert [one.device for index in range(4) for one in monitor.health(device(index)).findings] == [None]


def test_xgmi(gpus):
    gpus[0].set_links([0, 0, 1, 1])
    gpus[1].set_links([0, 0, 1, 1])
    assert [brief(at_rest(index)) for index in (0, 2)] == [["xgmi-down warn hardware"], []]


@pytest.mark.parametrize(("model", "severity"), [(amdgpu.MI250X, "warn"), (amdgpu.MI100, "note")])
def test_older_gpus_are_judged_by_their_hive_and_not_by_their_links(machine, model, severity):
    gpus = amdgpu.add_gpus(machine, 4, model)
    gpus[0].set_links([0, 4, 0, 0])
    assert brief(at_rest()) == []
    gpus[0].set_links([], hive=0)
    assert brief(at_rest()) == [f"xgmi-down {severity} hardware"]


@pytest.mark.parametrize(
    ("cause", "rise", "expected"),
    [
        ("ppt", 1000, []),
        ("socket_thermal", 50, ["thermal-slowdown note hardware"]),
        ("hbm_thermal", 600, ["thermal-slowdown warn hardware"]),
        ("prochot", 1000, ["hardware-slowdown warn hardware"]),
    ],
)
def test_slowdowns(machine, gpus, cause, rise, expected):
    def say(ticks, count):
        throttle = {"accumulation_counter": ticks, f"{cause}_accumulated": count, "vr_thermal_accumulated": "N/A"}
        amdgpu.set_amd_smi(machine, gpus, {"gpu_data": [{"gpu": 0, "throttle": throttle, "pcie": "N/A"}]})

    say(9000, 8000)
    assert brief(during_run(lambda: say(10000, 8000 + rise))) == expected


def test_heat_is_seen_without_amd_smi(gpus):
    found = during_run(lambda: None, [Sample(temperature_c=101)] * 3)
    assert brief(found) == ["thermal-slowdown warn hardware"]
    assert found.not_checked == ["slowdowns and the PCIe link: amd-smi is not installed"]
    assert brief(during_run(lambda: None, [Sample(temperature_c=95)] * 3)) == []


@pytest.mark.parametrize("output", ["ERROR:root:Driver not initialized", '{"error": "no", "code": -2}', "[[], 7]"])
def test_amd_smi_that_fails_is_not_checked(machine, gpus, output):
    amdgpu.set_amd_smi(machine, gpus, output)
    found = during_run(lambda: None)
    assert (found.findings, found.not_checked[0][:9]) == ([], "slowdowns")


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.recursive(st.none() | st.integers(), lambda inner: st.lists(inner) | st.fixed_dictionaries({"gpu_data": inner}))
)
def test_any_json_gives_a_list_of_gpus(data):
    assert all(isinstance(gpu, dict) for gpu in amd_smi.parse_gpus(json.dumps(data).encode()))


def test_devices_are_found_as_the_runtime_finds_them(gpus, monkeypatch):
    gpus[0].withhold()
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,GPU-00000000000000a1")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1,0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monitor = open_monitor("cuda")
    assert [one.pci for one in monitor.devices()] == [gpus[1].address, gpus[3].address]
    assert monitor.facts(device(0, pci=gpus[2].address)).physical_index == 2
    assert "certain" in monitor.health(device(2)).not_checked[0]


def test_holders(machine, gpus):
    gpus[1].add_user(70, "python").add_user(71, "rocminfo", vram=8192)
    machine.write("/sys/class/kfd/kfd/proc/71/queues/0/gpuid", gpus[2].gpu_ids[0])
    holders = [open_monitor("cuda").facts(device(index)).holders for index in range(3)]
    assert holders == [[], [Holder(70, "python")], [Holder(71, "rocminfo")]]


def test_partitions(machine):
    gpus = amdgpu.add_gpus(machine, 2, partitions=8)
    gpus[1].add_user(70, "python", partition=1)
    monitor = open_monitor("cuda")
    facts = [monitor.facts(one) for one in monitor.devices()]
    assert [index for index, one in enumerate(facts) if one.holders] == [9]
    assert (len(facts), facts[9].pci, facts[9].uuid) == (16, gpus[1].address, None)
    assert brief(look(16)) == brief(at_rest(9)) == []
    assert judge_bus(RocmBackend(), 16, 0) is None


@pytest.mark.parametrize("death", ["silent", "unbound", "not offered"])
def test_a_gpu_that_has_died_drains_the_node(machine, gpus, death):
    if death == "silent":
        gpus[3].set_config(b"\xff" * 64)
    else:
        machine.write(f"{gpus[3].nodes[0]}/properties", "simd_count 0")
        machine.bind(gpus[3].address, None if death == "unbound" else "amdgpu")
    finding = only(look(4 if death == "silent" else 3))
    assert (finding.code, finding.blame, finding.evidence) == ("device-lost", "hardware", "reported")
    assert gpus[3].address in finding.message


def test_fewer_on_the_bus_than_expected(gpus):
    assert judge_bus(RocmBackend(), 8, 4).blame == "hardware"
    assert judge_bus(RocmBackend(), 4, 2) is None


def test_odd_but_healthy_buses(machine, gpus):
    gpus[0].set_config(b"\xff" * 4 + bytes(60))  # A virtual function.
    gpus[1].set_config(b"\xff" * 64).log(RESET[0], age=5)
    machine.add_pci("0000:c1:00.0", 0x1002, 0x515E, 0x030000, "radeon").add_pci("0000:c2:00.0", 0x1002, *amdgpu.RX6700)
    machine.add_pci("0000:10:02.0", 0x1002, 0x74B5, 0x120000).link("/sys/bus/pci/devices/0000:10:02.0/physfn", "..")
    amdgpu.add_gpu(machine, "0000:c3:00.0", (0x164E, 0x030000))  # A processor's own graphics, which torch leaves out.
    assert brief(look(4)) == []


def test_what_a_job_is_not_given_is_not_lost(machine, gpus):
    gpus[0].withhold()
    machine.make_container().remove(*gpus[1].render_nodes)
    assert brief(look(2)) == ["devices-withheld note environment"]
    machine.remove(*gpus[2].render_nodes, *gpus[3].render_nodes)
    assert brief(look(0)) == ["container-without-devices fail environment"]


def test_a_cgroup_that_closes_every_gpu(gpus):
    for gpu in gpus:
        gpu.withhold()
    assert brief(look(0)) == ["devices-denied fail environment"]


def test_a_rocm_torch_does_not_drain_a_node_for_its_display_card(machine):
    machine.add_pci("0000:03:00.0", 0x1002, *amdgpu.RX6700)
    assert brief(look(0)) == ["driver-not-loaded fail unknown"]


def test_masks_count_one_within_the_other(gpus):
    assert brief(look(2, ROCR_VISIBLE_DEVICES="2,3", CUDA_VISIBLE_DEVICES="0,1")) == [
        "devices-withheld note environment"
    ]
    finding = look(0, ROCR_VISIBLE_DEVICES="2,3", CUDA_VISIBLE_DEVICES="2,3").findings[0]
    assert (finding.code, finding.fix) == ("devices-hidden", "unset CUDA_VISIBLE_DEVICES")
    assert brief(look(1, HIP_VISIBLE_DEVICES="0,9")) == ["variable-visibility warn environment"]
    assert brief(look(3)) == ["torch-sees-fewer warn unknown"]


def test_rocm_is_a_kind(machine, site):
    def is_served(kind, marked):
        test = type("Test", (), {"iter_markers": lambda self, name: [pytest.mark.accel(marked).mark]})()
        return _wrong_kind(kind, test) is None

    assert type(registry.backend_for(registry.parse_kind("ROCm"))) is type(registry.backend_for("cuda")) is RocmBackend
    assert [is_served("cuda", "rocm"), is_served("rocm", "cuda"), is_served("cpu", "rocm")] == [True, True, False]

    machine.add_gpus(1)
    site.add_torch(cuda="13.0")
    assert not is_served("cuda", "rocm")
    assert "--accel=cuda" in only(inspect_packages("rocm")).fix
    assert brief(inspect_layers("rocm", {}, None)) == ["no-accelerator fail environment"]
    assert judge_bus(RocmBackend(), 8, None) is None


def test_copies_are_timed_from_the_gpus_own_socket(machine, gpus, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1})
    machine.write("/sys/devices/system/node/has_cpu", "0-1")
    gpus[0].write(numa_node=0, local_cpulist="0-3")
    gpus[1].write(numa_node=1, local_cpulist="4-7")
    facts = [open_monitor("cuda").facts(device(index)) for index in range(2)]
    assert [(one.local_cores, one.may_be_far) for one in facts] == [((0, 1), False), ((), True)]
