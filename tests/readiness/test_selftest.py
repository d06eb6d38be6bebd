"""`accelsmoke selftest`. The whole of it, on a healthy node, runs in tests/heavy/install."""

import json
import subprocess
from dataclasses import replace

import pytest

from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.checks.suite import Job, check_named
from pytest_accelsmoke.results import CheckResult, Device, Finding, Record
from pytest_accelsmoke.selftest.judgement import judge_margins, judge_trial, margins
from pytest_accelsmoke.selftest.trials import Trial
from pytest_accelsmoke.settings import Drill
from tests.running import CHECK, environment, plant


def trial(fault, *found, devices=2, checks=()):
    """`found` has the code, the device and the blame of each failure."""
    findings = [Finding(code, "fail", blame, "it broke", "", "none", device) for code, device, blame in found]
    record = Record("tn03", "cuda", "quick", "", "not_ready" if found else "ready", findings=findings, checks=[*checks])
    record.devices = [Device(f"cuda:{index}", "H200") for index in range(devices)]
    return Trial(record, {}, Drill(fault, "cuda:0") if fault else None)


@pytest.mark.parametrize(
    ("run", "code"),
    [
        (trial(None), None),
        (trial(None, ("hang", "cuda:0", "system")), "not-ready-here"),
        (trial("nan", ("wrong-result", "cuda:0", "hardware")), None),
        (trial("nan"), "drill-missed"),
        (trial("nan", ("wrong-result", "cuda:1", "hardware")), "drill-missed"),
        (trial("nan", ("wrong-result", "cuda:0", "unknown")), "drill-missed"),
        (trial("nan", ("wrong-result", "cuda:0", "hardware"), ("hang", "cuda:1", "system")), "drill-missed"),
        (trial("crash", ("crash", "cuda:0", "unknown")), "drill-missed"),
        (trial("crash", ("crash", "cuda:0", "unknown"), devices=1), None),
        (trial("collective", checks=[CheckResult("collectives", "cuda:0", "skipped", detail="a slice")]), None),
    ],
)
def test_each_run_is_judged(run, code):
    assert getattr(judge_trial(run)[1], "code", None) == code


@pytest.mark.parametrize(
    ("seconds", "share", "thin"), [(1, 0.2, []), (30, 0.2, ["time limit"]), (1, 0.9, ["tolerance"])]
)
def test_worst_healthy_reading_shows_a_thin_margin(seconds, share, thin):
    job = Job(check_named("matmul"), "cuda:0", "fp32")
    readings = [
        Result("passed", *pair[:1], limit=60, closest_call=(pair[1], 1e-5)) for pair in [(seconds, share), (0.1, 0.1)]
    ]
    found = margins(replace(trial(None), results={job: result}) for result in readings)
    assert [(one.check, one.seconds, one.tolerance_used) for one in found] == [("matmul-fp32", seconds, share)]
    assert [finding.headline.rpartition("its ")[2] for finding in judge_margins(found)] == thin


def test_false_alarm_fails_it_and_is_in_the_file(tmp_path):
    planted = plant(tmp_path, "wrap(torch.Tensor, '__matmul__')(lambda sound, left, right: sound(left, right) + 1)")
    command = [*CHECK[:-1], "selftest", "--accel=cpu", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(python_path=[planted]), capture_output=True, text=True)
    printed, written = json.loads(done.stdout), json.loads((tmp_path / "accelsmoke-selftest.json").read_text())
    assert (done.returncode, printed["ok"], printed["findings"][0]["code"]) == (1, False, "not-ready-here")
    assert "WrongValues" in written["records"][0]["tracebacks"]["matmul-fp32 on cpu:0"]
