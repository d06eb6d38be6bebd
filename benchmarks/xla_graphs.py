"""Counts the runtime's starts and compilations in a run on the real torch_xla, and times it beside another checkout.

    PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 TPU_SKIP_MDS_QUERY=1 python benchmarks/xla_graphs.py [--against CHECKOUT]

The counts are torch_xla's own. On its CPU runtime all devices share one process and one cache of graphs, so the
compilations of that process are those that each chip's process has on a TPU.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from commands import CHECK, row, wall_time

PROJECT = Path(__file__).resolve().parents[1]
MOST_GRAPHS = {"quick": 12, "standard": 25}
MOST_TIME = 1.5

# Workers are killed, not left to exit, so each writes down its counts before every answer that it sends.
_SITECUSTOMIZE = """
import json, os, socket, sys

send = socket.socket.sendall

def sendall(self, *arguments):
    xla = sys.modules.get("_XLAC")
    if hasattr(xla, "_xla_runtime_is_initialized") and xla._xla_runtime_is_initialized():
        frame, check = sys._getframe(), None
        while frame:
            check = getattr(frame.f_locals.get("job"), "id", check) if frame.f_code.co_name == "_run" else check
            frame = frame.f_back
        with open(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.counts"), "a") as file:
            print(json.dumps([check, (xla._xla_metric_data("CompileTime") or [0])[0]]), file=file)
    return send(self, *arguments)

socket.socket.sendall = sendall
"""


def command(level):
    return [*CHECK, "--accel=xla", f"--accel-level={level}", "-v"]


def count(checkout, level):
    """Return how many processes started the runtime, and the graphs that they compiled in each check."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(_SITECUSTOMIZE)
        wall_time(command(level), {"PYTHONPATH": os.pathsep.join([folder, str(checkout)])})
        processes = [list(map(json.loads, path.read_text().splitlines())) for path in Path(folder).glob("*.counts")]
    graphs = Counter()
    for readings in processes:
        running, seen = None, 0
        for check, total in readings:
            graphs[running] += max(0, total - seen)
            running, seen = check or running, max(seen, total)
    return len(processes), +graphs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--levels", nargs="*", default=list(MOST_GRAPHS), choices=list(MOST_GRAPHS))
    parser.add_argument("--against", type=Path, help="a checkout whose quick level is timed beside this one's")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if os.environ.get("PJRT_DEVICE") != "CPU":
        sys.exit("This is for torch_xla's CPU runtime: set PJRT_DEVICE=CPU.")
    for level in options.levels:
        starts, graphs = count(PROJECT, level)
        most = MOST_GRAPHS[level]
        row(f"{level}: starts of the runtime", str(starts), "1", starts == 1)
        row(f"{level}: compilations", str(graphs.total()), f"at most {most}", graphs.total() <= most)
        print("   ", ", ".join(f"{check} {number}" for check, number in graphs.items()))
    if options.against:
        checkouts = (PROJECT, options.against.resolve())
        turns = [
            [wall_time(command("quick"), {"PYTHONPATH": str(checkout)}) for checkout in checkouts]
            for _ in range(options.repeats)
        ]
        ours, theirs = map(min, zip(*turns, strict=True))
        figure = f"{ours / theirs:.2f} ({ours:.1f} s and {theirs:.1f} s)"
        row("quick: wall time, over the other checkout's", figure, f"at most {MOST_TIME}", ours <= MOST_TIME * theirs)


if __name__ == "__main__":
    main()
