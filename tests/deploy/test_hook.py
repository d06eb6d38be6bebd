import json

import pytest

from tests.deploy.site import failure
from tests.fleet.records import record


@pytest.mark.parametrize(
    ("result", "init_container", "periodic"),
    [
        (record("n1", "degraded"), 0, 0),
        (failure("system"), 1, 1),
        (record("n1", "inconclusive"), 2, 2),
        (failure("environment"), 3, 2),
    ],
    ids=["degraded", "node fault", "inconclusive", "bad image"],
)
def test_exit_status_and_message(site, result, init_container, periodic):
    log = site.folder / "termination-log"
    log.touch()
    done = site.run("accelsmoke-hook init-container", result, ACCELSMOKE_TERMINATION_LOG=str(log))
    assert (done.returncode, log.read_text()) == (init_container, result["summary"] + "\n")
    done = site.run("accelsmoke-hook periodic", result)
    assert (done.returncode, done.stdout) == (periodic, result["summary"] + "\n")
    assert site.reason == "none"


def test_a_site_file_saved_on_windows_with_a_quoted_path(site):
    site.configure("""ACCELSMOKE_OPTIONS='--accel=cpu --accel-path="/a b"'""")
    path = site.folder / "site.conf"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert site.run("accelsmoke-hook nightly", record("n1")).returncode == 0
    assert site.call["options"][:2] == ["--accel=cpu", "--accel-path=/a b"]


def last_line_number(site):
    return len((site.folder / "site.conf").read_text().splitlines())


@pytest.mark.parametrize(
    "line",
    [
        "ACCELSMOKE_ACTIVATE=source ACTIVATE",
        "export ACCELSMOKE_ACTIVATE= . ACTIVATE  # the site's venv",
        'ACCELSMOKE_ACTIVATE=true && source "ACTIVATE"',
        "ACCELSMOKE_ACTIVATE='source ACTIVATE' ACCELSMOKE_OPTIONS=--accel=cpu ACCELSMOKE_SECONDS=99",
    ],
)
def test_a_value_of_several_words_needs_no_quotes(site, tmp_path, line):
    (tmp_path / "activate").write_text(f"export ACTIVATED=1 PYTHONPATH='{site.folder}'\n")
    site.configure(line.replace("ACTIVATE", str(tmp_path / "activate")).replace(f"_{tmp_path}/activate", "_ACTIVATE"))
    site.configure("ACCELSMOKE_OPTIONS=--accel=cpu --accel-expect=$((4 + 4))")
    assert site.run("accelsmoke-hook nightly", record("n1")).returncode == 0
    assert (site.call["env"]["ACTIVATED"], site.call["options"][:2]) == ("1", ["--accel=cpu", "--accel-expect=8"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ACCELSMOKE_WHOLE_NODE=maybe", "ACCELSMOKE_WHOLE_NODE must be yes or no"),
        ("ACCELSMOKE_SECONDS=2m", "ACCELSMOKE_SECONDS must be a number of seconds"),
        ("ACCELSMOKE_MAX_DRAINED=0.1", "ACCELSMOKE_MAX_DRAINED must be a number of nodes or a share"),
        ("ACCELSMOKE_SECONDS = 60", "it is not NAME=value"),
        ("ACCELSMOKE_SECONDS: 60", "it is not NAME=value"),
        ('ACCELSMOKE_OPTIONS="--accel-path=it\'s"', "ACCELSMOKE_OPTIONS has an open quote"),
        ("fi", "syntax error"),
    ],
)
def test_a_line_that_cannot_be_meant_is_named(site, line, cause):
    site.configure(line)
    done = site.prolog(failure("hardware"))
    assert (done.returncode, site.call) == (0, None)
    assert f"line {last_line_number(site)}: {cause}" in done.stdout


@pytest.mark.parametrize(
    ("line", "drains"),
    [
        ("ACCELSMOKE_OPTION=-q", True),
        ("export accelsmoke_seconds=9", True),
        ("WHOLE_NODE=yes", True),
        ("ACCELSMOKE_REPORTONLY=yes", False),
    ],
)
def test_a_misspelt_setting_is_named_and_the_check_still_runs(site, line, drains):
    site.configure("ACCELSMOKE_VENV=/opt; export NCCL_DEBUG=WARN", "export CUDA_HOME=${ACCELSMOKE_VENV}/cuda", line)
    done = site.prolog(failure("hardware"))
    assert done.returncode == drains
    for text in (done.stderr, site.log):
        assert text.count("is not a setting") == 1
        assert f"line {last_line_number(site)}: {line.split()[-1].partition('=')[0]} is not a setting" in text


def test_a_run_that_never_reaches_python_is_logged_too(site):
    site.configure("ACCELSMOKE_PYTHON=false")
    site.prolog(None)
    assert " prolog accelsmoke: INCONCLUSIVE  the site's Python cannot run" in site.log


def test_report_only_stops_no_pod_and_sets_no_condition(site):
    site.configure("ACCELSMOKE_REPORT_ONLY=True")
    roles = ("init-container", "periodic", "nightly")
    assert [site.run(f"accelsmoke-hook {role}", failure("hardware")).returncode for role in roles] == [0, 2, 1]


def test_a_missing_site_file_is_inconclusive(site):
    (site.folder / "site.conf").unlink()
    done = site.run("accelsmoke-hook periodic", record("n1"))
    assert (done.returncode, site.call) == (2, None)
    assert "cannot use the site file" in done.stdout


def test_a_check_that_leaves_no_record_still_replaces_last_nights(site, tmp_path):
    (tmp_path / "n7.json").write_text(json.dumps(record("n7")))
    done = site.run(f"accelsmoke-hook nightly --accel-host=n7 --accel-json={tmp_path}/{{host}}.json", None)
    assert (done.returncode, json.loads((tmp_path / "n7.json").read_text())["verdict"]) == (2, "inconclusive")


def test_a_check_that_overstays_its_deadline_is_ended(site):
    site.configure("ACCELSMOKE_SECONDS=4")
    (site.folder / "hang").touch()
    done = site.run("accelsmoke-hook periodic", record("n1"))
    assert done.returncode == 2
    assert "did not end" in done.stdout


def test_an_unknown_role_is_a_wrong_option(site):
    assert site.run("accelsmoke-hook dialog", None).returncode == 4


def test_node_problem_detector_runs_the_hook_and_waits_longer_than_it_may_take(site):
    config = json.loads((site.folder / "kubernetes/node-problem-detector.json").read_text())
    (rule,) = config["rules"]
    assert rule["condition"] in [condition["type"] for condition in config["conditions"]]
    done = site.run(" ".join([rule["path"].removeprefix("/opt/accelsmoke/"), *rule["args"]]), failure("hardware"))
    assert done.returncode == 1
    assert len(done.stdout) < config["pluginConfig"]["max_output_length"]
    deadline = float(site.call["options"][-1].removeprefix("--accel-deadline="))
    assert deadline + 10 < float(config["pluginConfig"]["timeout"].removesuffix("s"))
