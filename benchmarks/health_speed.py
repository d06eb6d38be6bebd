"""The time of `accelsmoke health` on a made-up node with eight GPUs, beside that of `import torch`.

python benchmarks/health_speed.py

A real driver takes time of its own to answer, which this leaves out.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import commands  # noqa: F401  (It compiles the package.)

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.simulators.machine import Machine

TURNS = 5
COMMANDS = {
    "accelsmoke health": ["-m", "pytest_accelsmoke", "health", "--accel=cuda"],
    "import torch": ["-c", "import torch"],
}


def timed(arguments: list[str], variables: dict[str, str]) -> tuple[float, float]:
    """Return the wall seconds and the CPU seconds."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], env=variables, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed with wait status {status}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        variables = {**os.environ, **Machine(scratch).add_gpus(8).variables()}
        turns = [[timed(arguments, variables) for arguments in COMMANDS.values()] for _ in range(TURNS)]
    medians = [[*map(statistics.median, zip(*times, strict=True))] for times in zip(*turns, strict=True)]
    for name, (wall, cpu) in zip(COMMANDS, medians, strict=True):
        print(f"{name}: {wall:.2f} s ({cpu:.2f} s of CPU), {wall / medians[-1][0]:.2f}x import torch")


if __name__ == "__main__":
    main()
