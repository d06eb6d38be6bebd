"""Runs and times the commands that the readiness benchmarks compare."""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECK = [sys.executable, "-m", "pytest_accelsmoke", "check"]

# As pip does when it installs the package. A checkout has no bytecode if PYTHONDONTWRITEBYTECODE is set.
compileall.compile_dir(Path(__file__).parents[1] / "pytest_accelsmoke", quiet=2)


def wall_time(command, variables=None):
    with tempfile.TemporaryDirectory() as empty:
        began = time.perf_counter()
        run = subprocess.run(
            command, cwd=empty, env={**os.environ, **(variables or {})}, capture_output=True, text=True
        )
        seconds = time.perf_counter() - began
    if run.returncode:
        sys.exit(f"{' '.join(map(str, command))} exited {run.returncode}:\n{run.stdout}{run.stderr}")
    return seconds


def times_in_turns(commands, repeats, variables=None, pick=statistics.median):
    """The commands take turns, so that a change in the machine's load hits all of them. The first turn warms up."""
    turns = [{name: wall_time(command, variables) for name, command in commands.items()} for _ in range(repeats + 1)]
    return {name: pick(turn[name] for turn in turns[1:]) for name in commands}


def record_of(*options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "record.json")
        subprocess.run([*CHECK, f"--accel-json={path}", *options], capture_output=True)
        return json.loads(path.read_text())


def row(what, figure, target, is_met):
    print(f"{what:<62}{figure:<34}{target:<18}{'met' if is_met else 'MISSED'}", flush=True)
