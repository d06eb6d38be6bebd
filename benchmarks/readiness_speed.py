"""The readiness run's time and memory, beside the floor script.

python benchmarks/readiness_speed.py [--accel=cuda] [--repeats N]
"""

import argparse
import contextlib
import importlib.util
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from commands import CHECK, record_of, row, times_in_turns, wall_time

FLOOR = [sys.executable, str(Path(__file__).with_name("floor.py"))]
PYTEST = [sys.executable, "-m", "pytest"]


def against_the_floor(kind, repeats):
    check, quick, eight = [*CHECK, f"--accel={kind}"], "--accel-level=quick", "--accel-devices=0-7"
    commands = {"floor": [*FLOOR, kind], "quick": [*check, quick], "standard": check}
    if kind == "cpu":
        commands |= {
            "pytest": [*PYTEST, "--accel=cpu", quick],
            "quick, 8": [*check, quick, eight],
        }
    times = times_in_turns(commands, repeats)

    def ratio(what, name, base, most):
        figure = f"{times[name]:.2f} s / {times[base]:.2f} s = {times[name] / times[base]:.2f}"
        row(what, figure, f"at most {most}", times[name] <= most * times[base])

    if kind == "cpu":
        ratio("accelsmoke check, quick, against the floor", "quick", "floor", 1.0)
        ratio("accelsmoke check, standard, against the floor", "standard", "floor", 1.35)
        ratio("pytest --accel, quick, against the floor", "pytest", "floor", 1.5)
        ratio("8 devices against 2, quick", "quick, 8", "quick", 1.6)
        return
    for level, most in (("quick", 5), ("standard", 8)):
        row(level, f"{times[level]:.2f} s (floor {times['floor']:.2f} s)", f"at most {most} s", times[level] <= most)
    swept = min(
        c["metrics"].get("swept_fraction", 0) for c in record_of(f"--accel={kind}")["checks"] if c["id"] == "memory"
    )
    row("free memory that was swept", f"{swept:.1%}", "at least 90%", swept >= 0.9)


def without_bytecode(kind, repeats):
    """On a copy of the packages that torch imports, without their .pyc files, as in images that ship none."""
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        packages = Path(importlib.util.find_spec("torch").origin).parents[1]
        for entry in packages.iterdir():
            if entry.name.removesuffix(".libs") in ("torch", "torchgen", "sympy", "mpmath", "networkx", "numpy"):
                ignore = shutil.ignore_patterns("__pycache__")
                shutil.copytree(
                    entry, Path(folder, entry.name), ignore=ignore, copy_function=lambda a, b: Path(b).symlink_to(a)
                )
        variables = {"PYTHONPATH": folder, "PYTHONDONTWRITEBYTECODE": "1", "ACCELSMOKE_CACHE": f"{folder}/cache"}
        quick = [*CHECK, f"--accel={kind}", "--accel-level=quick"]
        first = wall_time(quick, variables)
        times = times_in_turns({"floor": [*FLOOR, kind], "quick": quick}, min(repeats, 3), variables)
    figure = f"{times['quick']:.2f} s / {times['floor']:.2f} s = {times['quick'] / times['floor']:.2f}"
    row("no bytecode: quick against the floor", figure, "at most 0.5", times["quick"] <= 0.5 * times["floor"])
    print(f"no bytecode: the first run, which fills the cache, took {first:.2f} s")


def peak_memory():
    process = subprocess.Popen([*CHECK, "--accel=cpu"], stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        peak = max(peak, sum(map(proportional_size, family(process.pid))))
        time.sleep(0.005)
    row("peak memory of a standard run, all processes", f"{peak / 1e6:.0f} MB", "under 1000 MB", peak < 1e9)


def family(pid):
    yield pid
    with contextlib.suppress(OSError):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from family(int(child))


def proportional_size(pid):
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) * 1024
    return 0


def idle_cost(repeats):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_other.py").write_text("import sys\ndef test_it(): assert 'torch' not in sys.modules")
        commands = {"with": [*PYTEST, folder], "without": [*PYTEST, "-p", "no:accelsmoke", folder]}
        # The best of each, since the difference is far below the spread.
        times = times_in_turns(commands, 6 * repeats, pick=min)
    added = (times["with"] - times["without"]) * 1000
    row("added to an unrelated suite", f"{added:.1f} ms of {times['with'] * 1000:.0f}", "under 20 ms", added < 20)


def time_to_stop():
    process = subprocess.Popen(
        [*CHECK, "--accel=cpu", "--accel-inject=hang@cpu:0", "-v"], stdout=subprocess.PIPE, text=True
    )
    next(line for line in process.stdout if "sgd" in line)
    began = time.perf_counter()
    process.terminate()
    process.communicate()
    seconds = time.perf_counter() - began
    row("from SIGTERM to the verdict, with a hung worker", f"{seconds:.2f} s", "at most 2 s", seconds <= 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accel", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    against_the_floor(options.accel, options.repeats)
    without_bytecode(options.accel, options.repeats)
    if options.accel == "cpu":
        peak_memory()
        idle_cost(options.repeats)
        time_to_stop()
