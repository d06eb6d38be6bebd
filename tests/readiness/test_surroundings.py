"""Trouble in the tool's own surroundings: the record holds this run's verdict, and the exit code agrees with it."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.running import CHECK, environment, run_check

PYTEST = [sys.executable, "-m", "pytest", "-p", "pytest_accelsmoke.plugin"]
QUICK = ("--accel=cpu", "--accel-level=quick")


def in_shell(folder, template, command, *options, **variables):
    """Runs the command where `template` has {}, over an earlier run's record. Returns the exit code, and the record."""
    record = folder / "record.json"
    record.write_text('{"verdict": "ready", "summary": "an earlier run"}')
    (folder / "here").mkdir()
    words = shlex.join([*command, *QUICK, "--accel-devices=0", f"--accel-json={record}", *options])
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", template.format(words)],
        cwd=folder / "here",
        env=environment({"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, **variables}),
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stdout + done.stderr
    found = json.loads(record.read_text())
    assert found["summary"].startswith("accelsmoke: ")
    return done.returncode, found["verdict"]


@pytest.mark.parametrize(
    ("template", "command", "options"),
    [
        ("{} >/dev/full 2>/dev/full", CHECK, ()),
        ("{} <&- >&- 2>&-", CHECK, ("--json",)),
        ("{} | head -1", CHECK, ("-k", "round-trip", "-v")),
        ("{} >/dev/full 2>&-", PYTEST, ("-k", "round-trip")),
        ("{} >&-", PYTEST, ("-k", "round-trip")),
        ("rmdir ../here; {}", CHECK, ("-k", "round-trip")),
        ("for name in random torch json typing; do echo 1/0 > $name.py; done; {}", CHECK, ()),
    ],
)
def test_healthy_node_stays_ready(tmp_path, template, command, options):
    assert in_shell(tmp_path, template, command, *options) == (0, "ready")


def test_faulty_node_stays_not_ready_with_nowhere_to_print(tmp_path):
    assert in_shell(tmp_path, "{} >/dev/full", CHECK, "--accel-inject=nan@cpu:0") == (1, "not_ready")


def test_no_temporary_folder_is_inconclusive(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\nos.statvfs = lambda path: os.stat('/no/such/folder')")
    assert in_shell(tmp_path, "{}", CHECK, PYTHONPATH=str(tmp_path)) == (3, "inconclusive")


def test_pytest_that_cannot_be_imported_is_inconclusive(tmp_path):
    (tmp_path / "pytest.py").write_text("raise ImportError('half installed')")
    assert in_shell(tmp_path, "{}", CHECK, "-v", PYTHONPATH=str(tmp_path)) == (3, "inconclusive")


@pytest.mark.parametrize(
    ("command", "typed", "meant"),
    [
        (CHECK, ["--accel-levle", "quick"], "--accel-level"),
        (CHECK, ["--level=quick"], "--accel-level"),
        (CHECK, ["--jsno"], "--json"),
        (CHECK, ["--junitxm=x"], "--junitxml"),
        (PYTEST, ["--accel-expct=2"], "--accel-expect"),
        ([*CHECK[:-1], "selftest"], ["--rnus=2"], "--runs"),
    ],
)
def test_mistyped_option_is_named_with_the_nearest(tmp_path, command, typed, meant):
    variables = environment({"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1})
    done = subprocess.run(
        [*command, "--accel=cpu", *typed], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    (line,) = done.stderr.strip().splitlines()
    assert done.returncode == 4
    assert typed[0].partition("=")[0] in line
    assert f"did you mean {meant}?" in line


def test_json_prints_the_record_alone_and_the_log_has_timed_steps(tmp_path):
    run = run_check(tmp_path, *QUICK, "--json", "--accel-log=logs/{host}.log", "--accel-host=tn03")
    assert json.loads(run.output) == run.record
    log = (tmp_path / "logs" / "tn03.log").read_text()
    assert "matmul-fp32 on cpu:1: passed after 0." in log
    assert log.splitlines()[-1].endswith(run.record["summary"])
