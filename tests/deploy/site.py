"""A node with deploy/ installed, stand-ins for Slurm's commands, and a check that returns the record it is told to."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from pytest_accelsmoke.record_file import parse_record
from pytest_accelsmoke.verdict import verdict_line
from tests.fleet.records import finding, record

DEPLOY = Path(__file__).parents[2] / "deploy"
GPU_VARIABLES = ("SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES")

# Python loads this at start-up, in the hook and in the check that the hook starts.
CANNED_CHECK = """
import json, os, pathlib, sys, time

if sys.orig_argv[2:4] == ["pytest_accelsmoke", "health"]:
    os._exit(2)
if sys.orig_argv[2:4] == ["pytest_accelsmoke", "check"]:
    here = pathlib.Path(__file__).parent
    (here / "call.json").write_text(json.dumps({"options": sys.orig_argv[4:], "env": dict(os.environ)}))
    if (here / "hang").exists():
        time.sleep(60)
    if not (here / "record.json").exists():
        os._exit(139)
    path = [word for word in sys.orig_argv if word.startswith("--accel-json=")][-1].partition("=")[2]
    pathlib.Path(path).write_text((here / "record.json").read_text())
    os._exit(0)
"""
SINFO = '#!/bin/sh\ncat "${0%/*}/reason"\n'
SCONTROL = """#!/bin/sh
case "$2 $3" in
    "nodename=n1 state=drain") echo "${4#reason=}" ;;
    "nodename=n1 state=resume") echo none ;;
esac > "${0%/*}/reason"
"""


def failure(*blames, drill=False):
    """With the real verdict line, since the hooks must recognise it as a drain reason."""
    fields = record("n1", "not_ready", drill=drill, findings=[finding(blame=blame) for blame in blames])
    return {**fields, "summary": verdict_line(parse_record(json.dumps(fields), "it"), ["partial 3/40"])}


class Site:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(DEPLOY, folder, dirs_exist_ok=True)
        (folder / "sitecustomize.py").write_text(CANNED_CHECK)
        for name, script in {"sinfo": SINFO, "scontrol": SCONTROL}.items():
            (folder / name).write_text(script)
            (folder / name).chmod(0o755)
        self.reason = "none"
        self.variables = {"ACCELSMOKE_SITE": str(folder / "site.conf"), "SLURMD_NODENAME": "n1"}
        self.variables["ACCELSMOKE_STATE"] = str(folder / "state")
        self.configure(
            f"PATH='{folder}':$PATH",
            f"ACCELSMOKE_STATE='{folder}/state'",
            f"ACCELSMOKE_PYTHON='{sys.executable}'",
            f"ACCELSMOKE_ACTIVATE=\"export PYTHONPATH='{folder}:{DEPLOY.parent}'\"",
        )

    def configure(self, *lines):
        with (self.folder / "site.conf").open("a") as file:
            file.writelines(f"{line}\n" for line in lines)

    @property
    def reason(self):
        return (self.folder / "reason").read_text().strip()

    @reason.setter
    def reason(self, text):
        (self.folder / "reason").write_text(f"{text}\n")

    @property
    def call(self):
        """The options and variables that the check was given; None if it was not started."""
        path = self.folder / "call.json"
        return json.loads(path.read_text()) if path.exists() else None

    def return_from_check(self, result):
        (self.folder / "record.json").write_text(json.dumps(result))

    def run(self, command, result, **variables):
        """As Slurm runs it: with no PATH and no HOME."""
        if result:
            self.return_from_check(result)
        program, *arguments = command.split()
        env = {**self.variables, **variables}
        return subprocess.run([self.folder / program, *arguments], env=env, capture_output=True, text=True, timeout=60)

    @property
    def log(self):
        return (self.folder / "state/n1/hook.log").read_text()

    def prolog(self, result, gpus="3"):
        return self.run("slurm/prolog", result, **(dict.fromkeys(GPU_VARIABLES, gpus) if gpus else {}))

    def health_check(self, result):
        return self.run("slurm/health-check", result)
