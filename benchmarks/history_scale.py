"""Time and memory of `accelsmoke history`, first and after one more night, and what it flags in a made-up fleet.

python benchmarks/history_scale.py [--hosts 1000] [--nights 90]

The default size writes about 4 GB to the temporary folder.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path

import numpy as np
from report_scale import DEVICES, make_record, parsing_seconds

COUNTER = "ecc_corrected_errors"
# Each is planted on one host in every hundred, on the device PLANTED_ON.
FAULTS = {1: "a rate that loses 12%", 2: "a counter that gains 2 a night", 3: "a failure every tenth night"}
PLANTED_ON = 3
FAILURE = {"code": "wrong-result", "severity": "fail", "blame": "hardware", "device": f"cuda:{PLANTED_ON}"}


class Fleet:
    """Rates have 2% of noise, and 1% of them are disturbed by up to 40%. Counters creep, and 1 run in 2,000 fails."""

    def __init__(self, hosts: int, nights: int) -> None:
        self.hosts, self.nights, self.chance = hosts, nights, np.random.default_rng(0)
        record = make_record(1, random.Random(0))
        rates, devices = [], []
        for check in record["checks"]:
            for name, value in check["metrics"].items():
                if name != "relative_error":
                    rates.append(value)
                    devices.append(int(check["device"].partition(":")[2]))
                    check["metrics"][name] = "%.6f"
        for device in record["devices"]:
            device["uuid"] = f"GPU-HOST-{device['id']}"
            record["checks"].append(
                {"id": "health", "device": device["id"], "outcome": "passed", "metrics": {COUNTER: "%d"}}
            )
        record.update(host="HOST", started="DATET02:00:00Z")
        failed = {**record, "verdict": "not_ready", "findings": [FAILURE]}
        # Filling in a template is many times faster than writing indented JSON.
        self.templates = [
            json.dumps(each, indent=1).replace('"%.6f"', "%.6f").replace('"%d"', "%d") for each in (record, failed)
        ]
        self.rates, self.is_planted = np.array(rates), np.array(devices) == PLANTED_ON
        self.counters = np.zeros((hosts, DEVICES))

    def write_night(self, folder: Path, night: int) -> Path:
        day = str(date(2026, 1, 1) + timedelta(days=night))
        (folder / day).mkdir()
        size = self.hosts, len(self.rates)
        rates = self.rates * self.chance.normal(1, 0.02, size)
        rates *= np.where(self.chance.random(size) < 0.01, self.chance.uniform(0.6, 1, size), 1)
        rates[1::100, self.is_planted] *= 1 - 0.12 * night / self.nights
        self.counters += self.chance.poisson(0.02, self.counters.shape)
        self.counters[2::100, PLANTED_ON] += 2
        fails = self.chance.random(self.hosts) < 1 / 2000
        fails[3::100] = night % 10 == 0
        for number in range(self.hosts):
            text = self.templates[int(fails[number])] % (*rates[number].tolist(), *self.counters[number].tolist())
            (folder / day / f"tn{number}.json").write_text(text.replace("HOST", f"tn{number}").replace("DATE", day))
        return folder / day


def run_history(folder: Path, parsing: float) -> tuple[str, set[str]]:
    """Return a line of figures, and the hosts to pull."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "pytest_accelsmoke", "history", folder, "--json"]
    command += ["--index", folder / ".index", "--html", folder / ".page.html"]
    with tempfile.TemporaryFile() as output:
        _, _, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
        wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
        output.seek(0)
        hosts = {node["host"] for node in json.load(output)["nodes"]}
    return f"{wall:.1f} s ({cpu:.1f} s of CPU, {cpu / parsing:.2f}x json.loads), {usage.ru_maxrss / 1024:.0f} MB", hosts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--nights", type=int, default=90)
    options = parser.parse_args()
    fleet = Fleet(options.hosts, options.nights)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        nights = [fleet.write_night(folder, night) for night in range(options.nights)]
        parsing = parsing_seconds(nights[0]) * options.nights
        print("first run: ", run_history(folder, parsing)[0], flush=True)
        fleet.write_night(folder, options.nights)
        figures, flagged = run_history(folder, parsing)
        print(f"next night: {figures}, index {(folder / '.index').stat().st_size / 1e6:.0f} MB")
    for first, fault in FAULTS.items():
        planted = {f"tn{number}" for number in range(first, options.hosts, 100)}
        print(f"{fault}: {len(planted & flagged)} of {len(planted)} found")
        flagged -= planted
    print(f"healthy hosts flagged: {len(flagged)}")


if __name__ == "__main__":
    main()
