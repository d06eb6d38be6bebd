"""Runs `accelsmoke run` with a stand-in for the check, which is what takes the time."""

import json
import os
import subprocess
import sys
from pathlib import Path

TRAINING = Path(__file__).with_name("training.py")
# The node is faulty once the file `broken` exists.
_WITH_STAND_IN = """
import pathlib, sys
from pytest_accelsmoke.cli import main, run
from pytest_accelsmoke.results import Finding, Record

def check(settings):
    record = Record("n1", "cpu", "quick", "", "ready")
    if pathlib.Path("broken").exists():
        record.verdict = "not_ready"
        record.findings = [Finding("wrong-result", "fail", "hardware", "wrong result: 3", "Drain.", "inspect", "cpu:1")]
    return record

run._check = check
{setup}
sys.exit(main.main())
"""


def wrapped(*arguments, setup=""):
    return [sys.executable, "-c", _WITH_STAND_IN.format(setup=setup), "run", "--accel-host=n1", *map(str, arguments)]


def python(code):
    return ["--", sys.executable, "-c", code]


def environment(folder):
    (folder / "tmp").mkdir(exist_ok=True)
    return {**os.environ, "TMPDIR": str(folder / "tmp"), "OMP_NUM_THREADS": "1"}


def run(folder, command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": environment(folder), **options}
    return subprocess.run(command, cwd=folder, timeout=280, check=False, **options)


def report(folder, *arguments, **options):
    result = run(folder, wrapped("--json", *arguments, **options))
    assert result.stdout, result.stderr.decode()
    return result.returncode, json.loads(result.stdout)
