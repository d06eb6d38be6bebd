"""Which drill each level catches, and whether a healthy machine is ever condemned.

python benchmarks/readiness_trust.py [--accel=cuda] [--runs N] [--no-drills]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commands import record_of, row

from pytest_accelsmoke.checks.spec import LEVELS
from pytest_accelsmoke.settings import FAULTS

SIMULATED = [("cuda", None), ("npu", "A2"), ("npu", "910A"), ("tpu", None)]


def drill_matrix(kind):
    healthy = record_of(f"--accel={kind}")
    device = healthy["devices"][-1]["id"]
    with tempfile.TemporaryDirectory() as folder:
        baseline = Path(folder, "baseline.json")
        baseline.write_text(json.dumps(healthy))
        # Compiling takes most of a minute on a small machine, and no drill aims at it.
        options = [f"--accel={kind}", f"--accel-baseline={baseline}", "--accel-duration=2", "-k", "not compile"]
        print(f"{'fault on ' + device:<18}" + "".join(f"{level:<26}" for level in LEVELS))
        for fault in (*FAULTS, "op:silu"):
            drill = [*options, f"--accel-inject={fault}@{device}", "--accel-timeout=10"]
            cells = [outcome(record_of(*drill, f"--accel-level={level}"), device) for level in LEVELS]
            print(f"{fault:<18}" + "".join(f"{cell:<26}" for cell in cells), flush=True)


def outcome(record, device):
    # `drill-missed` names the device too, and says the opposite.
    findings = [finding for finding in record["findings"] if finding["code"] != "drill-missed"]
    blamed = {finding["device"] for finding in findings if finding["severity"] != "note"}
    return "not caught" if not blamed else "caught, right device" if blamed == {device} else "caught, WRONG device"


def healthy_record(kind, number):
    """On `cpu`, every second run is on one of the simulated accelerators, in turn."""
    if kind != "cpu" or number % 2 == 0:
        return record_of(f"--accel={kind}")
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.backends.stand_ins import Node

    simulated, chip = SIMULATED[number // 2 % len(SIMULATED)]
    with tempfile.TemporaryDirectory() as folder:
        # They take turns on the processor, so their rates mean nothing.
        node = Node(Path(folder), simulated)
        return node.check(
            "--accel-ignore=slow", level="standard", SIMULATED_CHIP=chip, SIMULATED_WORKLOAD="whole"
        ).record


def false_alarms(kind, runs):
    """On `cpu`, the second half keeps every core busy by running two at once for each. A GPU's runs take turns."""
    cores = len(os.sched_getaffinity(0))

    def is_alarm(number):
        record = healthy_record(kind, number)
        print(f"{number + 1:>4} {record['summary']}", flush=True)
        return record["verdict"] != "ready"

    alarms = sum(map(is_alarm, range(runs // 2)))
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(cores * (kind != "cpu"))]
    try:
        with ThreadPoolExecutor(1 if spinners else 2 * cores) as pool:
            alarms += sum(pool.map(is_alarm, range(runs // 2, runs)))
    finally:
        for spinner in spinners:
            spinner.kill()
    row(f"false alarms in {runs} standard runs, half with all cores busy", str(alarms), "none", not alarms)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accel", default="cpu")
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--no-drills", action="store_true")
    options = parser.parse_args()
    if not options.no_drills:
        drill_matrix(options.accel)
    false_alarms(options.accel, options.runs)
