from types import SimpleNamespace

import pytest

from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.analysis.rates import Subject, shortfalls
from pytest_accelsmoke.backends.base import Inventory, Traits
from pytest_accelsmoke.checks.suite import Job, check_named
from pytest_accelsmoke.engine import remeasure
from pytest_accelsmoke.engine.node import Node
from pytest_accelsmoke.host.readings import DeviceFacts
from pytest_accelsmoke.results import CheckResult, Device, Finding, Record
from pytest_accelsmoke.settings import Settings

H200 = DeviceFacts(memory_peak_gbps=4814, link_peak_gbps=63)


def slow(metric, rates, facts=H200, baseline=None, names=None, is_host=False):
    devices = [Device(f"cuda:{index}", names[index] if names else "H200") for index in range(len(rates))]
    subjects = [Subject(device, {metric: rate}, facts, is_host) for device, rate in zip(devices, rates, strict=True)]
    return [(found.device, found.source) for found in shortfalls("rate", subjects, baseline)]


def baseline(rate, name="H200"):
    return Record(
        "good",
        "cuda",
        "standard",
        "",
        devices=[Device("cuda:0", name)],
        checks=[CheckResult("rate", "cuda:0", "passed", metrics={"tflops": rate})],
    )


def test_device_is_judged_against_its_siblings():
    assert slow("tflops", [786, 720, 780, 770]) == []
    assert slow("tflops", [786, 500, 780, 770]) == [("cuda:1", "its siblings")]
    assert slow("tflops", [786, 60], names=["H200", "T4"]) == []


def test_lone_device_is_judged_against_what_it_says_of_itself():
    assert slow("memory_gbps", [4140]) == slow("to_device_gbps", [45]) == []
    assert slow("memory_gbps", [2000]) == [("cuda:0", "its bus width and clock")]
    assert slow("to_host_gbps", [6]) == [("cuda:0", "its link")]


def test_narrow_hop_beyond_the_devices_own_link_is_only_a_note():
    subjects = [Subject(Device(f"cuda:{index}", "H100"), {"to_device_gbps": 14.2}, H200) for index in range(8)]
    assert {found.finding("rate").severity for found in shortfalls("rate", subjects, None)} == {"note"}


def test_devices_that_are_all_slow_show_against_a_baseline_of_their_model():
    assert slow("tflops", [500, 500], baseline=baseline(786)) == [
        ("cuda:0", "the baseline"),
        ("cuda:1", "the baseline"),
    ]
    assert slow("tflops", [500, 500], baseline=baseline(2000, "B200")) == []


def test_shared_devices_are_judged_only_against_a_baseline():
    assert slow("tflops", [1, 100], is_host=True) == []
    assert slow("memory_gbps", [500, 4000], facts=DeviceFacts(is_slice=True, memory_peak_gbps=4814)) == []
    assert slow("tflops", [1, 100], is_host=True, baseline=baseline(100)) == [("cuda:0", "the baseline")]


WRONG = Result("failed", findings=[Finding("wrong-result", "fail", "hardware", "wrong", "", "inspect", "cuda:1")])


@pytest.mark.parametrize(
    ("later_rates", "is_shared", "codes", "recorded"),
    [
        ([780], False, [], 780),
        ([300, 410, 400], False, ["slow"], 410),
        ([400] * 3, True, [], 400),
        ([WRONG], False, ["wrong-result"], 400),
    ],
    ids=["recovers", "stays slow", "a job has started on it", "turns out wrong"],
)
def test_slow_reading_is_taken_again_before_it_counts(monkeypatch, later_rates, is_shared, codes, recorded):
    monkeypatch.setattr(remeasure, "time", SimpleNamespace(sleep=lambda seconds: None))
    devices = [Device("cuda:0", "H200"), Device("cuda:1", "H200")]
    node = Node(Settings(), None, Inventory(devices, {device.id: Traits(("bf16",)) for device in devices}), devices)
    jobs = [Job(check_named("matmul-rate"), device.id, "bf16") for device in devices]
    first = {job: Result("passed", metrics={"tflops": rate}) for job, rate in zip(jobs, (786, 400), strict=True)}
    readings = [again if again is WRONG else Result("passed", metrics={"tflops": again}) for again in later_rates]

    judged = remeasure.judge_rates(first, node, None, lambda job: readings.pop(0), lambda job: is_shared)

    assert not readings
    assert [finding.code for result in judged.values() for finding in result.findings] == codes
    assert judged[jobs[1]].metrics == {"tflops": recorded}


@pytest.mark.parametrize(("rates", "evidence"), [([786, 400], ["contrast"]), ([400, 400], [None, None])])
def test_only_a_faster_sibling_makes_slowness_the_hardwares(rates, evidence):
    subjects = [Subject(Device(f"cuda:{n}", "H200"), {"tflops": rate}, H200) for n, rate in enumerate(rates)]
    findings = [found.finding("rate") for found in shortfalls("rate", subjects, baseline(786))]
    assert [(one.blame, one.evidence) for one in findings] == [("hardware" if e else "unknown", e) for e in evidence]


@pytest.mark.parametrize("metric", ["scatter_gbps", "int8_tops", "tokens_per_second"])
def test_rate_that_no_table_lists_is_judged(metric):
    assert slow(metric, [100, 10, 100]) == [("cuda:1", "its siblings")]
