import json
import re
from xml.etree import ElementTree

import jsonschema
import pytest

from tests.running import PROJECT, run_check

QUICK = {
    *("discovery", "round-trip", "tensor-ops", "matmul-fp32", "matmul-bf16", "matmul-fp16", "convolution"),
    *("forward", "backward", "sgd-step", "collectives", "ddp", "model-parallel", "workload"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("healthy")


@pytest.fixture(scope="module")
def run(folder):
    """One run that meets many conditions which must change nothing."""
    (folder / "tmp").mkdir()
    (folder / "pytest.ini").write_text("[pytest]\naddopts = -k nothing --no-such-option\n")
    (folder / "conftest.py").write_text("raise SystemExit('the folder is not ours')")
    variables = {"TMPDIR": folder / "tmp", "HOME": None, "PYTEST_ADDOPTS": "--collect-only", "PYTEST_PLUGINS": "absent"}
    variables |= {"RANK": 3, "WORLD_SIZE": 8, "MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_USE_AGENT_STORE": True}
    options = ["--accel=CPU", "--accel-host=tn03", "--accel-prometheus={host}.prom", "--junitxml=junit.xml"]
    return run_check(folder, *options, "--accel-expect=2", "--accel-path=tmp", "--durations=2", variables=variables)


def test_is_ready_and_says_so_last(run):
    assert run.exit_code == 0
    assert re.fullmatch(r"accelsmoke: READY  tn03  cpu 2/2 devices  [\d.]+ s", run.line)
    assert run.output.splitlines()[-1] == run.record["summary"] == run.line
    assert "\x1b" not in run.output
    assert not re.search(r"session starts|collected|passed in|\.\.\.\. ", run.output), "no banner of pytest's"


@pytest.mark.parametrize("device", ["cpu:0", "cpu:1"])
def test_every_check_passes_on_every_device(run, device):
    standard = {"memory", "transformer", "corruption-fp32", "corruption-fp64", "matmul-rate-bf16", "all-reduce-rate"}
    standard |= {"workload-thorough", "reduce-scatter", "all-gather", "all-to-all", "send-recv", "fsdp"}
    assert run.ids("passed", device) >= QUICK | standard
    assert not run.ids("skipped", device)
    assert 0 < run.check("matmul-fp32", device)["metrics"]["relative_error"] < 1e-6
    assert run.check("matmul-rate-fp32", device)["metrics"]["tflops"] > 0
    assert run.check("corruption-fp32", device)["detail"] == "no corruption seen"


def test_record_follows_the_schema(run):
    jsonschema.validate(run.record, json.loads((PROJECT / "pytest_accelsmoke" / "record.schema.json").read_text()))
    assert run.record["stack"]["torch"]
    assert (run.record["level"], run.record["drill"], run.record["partial"]) == ("standard", False, False)
    assert all(device["verdict"] == "ready" and device["memory_bytes"] for device in run.record["devices"])


def test_record_lists_the_variables_that_were_changed(run):
    assert run.record["variables"]["RANK"] is None
    assert run.record["variables"]["TORCHELASTIC_USE_AGENT_STORE"] is None


def test_leaves_only_the_files_that_were_asked_for(run, folder):
    left = {path.name for path in folder.rglob("*")}
    assert left == {"tmp", "pytest.ini", "conftest.py", "record.json", "tn03.prom", "junit.xml"}


def test_pytests_reports_have_every_check(run, folder):
    assert len(ElementTree.parse(folder / "junit.xml").findall(".//testcase")) == len(run.record["checks"])
    assert "slowest 2 durations" in run.output


def test_grid_has_a_row_for_each_check(run):
    assert re.search(r"^ +cpu:0 +cpu:1\ndiscovery +ok +ok$", run.output, re.MULTILINE)


def test_baseline_of_a_much_faster_node_degrades(run, tmp_path):
    baseline = json.loads(json.dumps(run.record))
    for check in baseline["checks"]:
        check["metrics"] = {name: value * 100 for name, value in check["metrics"].items()}
    (tmp_path / "good.json").write_text(json.dumps(baseline), encoding="utf-16")
    options = ["--accel=cpu", "--accel-baseline=good.json", "-k", "matmul-rate-fp32 or all-reduce-rate"]

    strict = run_check(tmp_path, *options, "--accel-strict")
    assert (strict.verdict, strict.exit_code) == ("degraded", 1)
    assert strict.blamed() == {("slow", "cpu:0", "unknown"), ("slow", "cpu:1", "unknown")}
    assert {finding["message"].split()[0] for finding in strict.findings()} == {"matmul-rate-fp32", "all-reduce-rate"}

    accepted = run_check(tmp_path, *options, "--accel-strict", "--accel-ignore=SLOW")
    assert (accepted.verdict, accepted.exit_code) == ("ready", 0)
    assert ("slow", "cpu:0", "unknown") in accepted.blamed("note")


def test_one_device_forms_a_group_of_one(tmp_path):
    run = run_check(tmp_path, "--accel=cpu", "--accel-level=quick", "--accel-devices=5", "--accel-dtypes=BF16,float32")
    assert run.verdict == "ready"
    assert run.ids("passed", "cpu:5") == QUICK - {"model-parallel", "matmul-fp16"}
    assert "skipped: needs two devices (model-parallel)" in run.output


def test_burn_may_outlast_the_timeout(tmp_path):
    run = run_check(
        tmp_path, "--accel=cpu", "--accel-level=deep", "--accel-duration=5", "--accel-timeout=4", "-k", "burn"
    )
    assert run.verdict == "ready"
    assert run.check("burn", "cpu:0")["seconds"] >= 5
    assert run.check("burn", "cpu:0")["metrics"]["results_compared"] > 100


def test_slow_import_is_no_hang_and_happens_once(tmp_path):
    fault = f"time.sleep(5); open({str(tmp_path / 'imports')!r}, 'a').write('x')"
    run = run_check(
        tmp_path, "--accel=cpu", "--accel-devices=0-3", "--accel-timeout=4", "-k", "round-trip", fault=fault
    )
    assert run.verdict == "ready"
    assert (tmp_path / "imports").read_text() == "x"
