"""What `accelsmoke run` adds to a training step: a small model under DDP and gloo, with and without the wrapper.

python benchmarks/run_overhead.py [--pairs 7] [--seconds 5]

The job prints each step to a pipe, which is the wrapper's dearest case. The plain job has the flight recorder off.
Each step is divided by a silent one without DDP that follows it, since a machine's speed drifts by far more than 1%.
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WRAPPER = [sys.executable, "-m", "pytest_accelsmoke", "run", "--accel=cpu", "--accel-level=quick", "--stall=60", "--"]


def helpers_seconds() -> float:
    """The CPU time of this job's parent and siblings: under the wrapper, all of its processes."""
    from pytest_accelsmoke.process.table import descendants

    helpers = {os.getppid(), *descendants(os.getppid())} - {os.getpid()}
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in helpers) / 1e9


def train(seconds: float) -> None:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        layers = [layer for _ in range(8) for layer in (torch.nn.Linear(512, 512), torch.nn.GELU())]
        alone, batch = torch.nn.Sequential(*layers), torch.randn(128, 512)
        model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))

        def step(net: torch.nn.Module, prints: bool) -> float:
            start = time.process_time()
            net.zero_grad()
            loss = net(batch).square().mean()
            loss.backward()
            if prints:
                print(f"loss {loss.item():.4f}", flush=True)
            return time.process_time() - start

        steps: list[tuple[float, float]] = []
        helpers = helpers_seconds()
        while sum(map(sum, steps)) < seconds:
            steps.append((step(model, prints=True), step(alone, prints=False)))
        times = [ours for ours, _ in steps]
        share = (helpers_seconds() - helpers) / sum(times)
        relative = statistics.median(ours / reference for ours, reference in steps)
        print(json.dumps({"step": statistics.median(times), "relative": relative, "helpers": share}))
        dist.destroy_process_group()


def measure(prefix: list[str], seconds: float, **variables: str) -> dict[str, float]:
    command = [*prefix, sys.executable, __file__, "--train", f"--seconds={seconds}"]
    output = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.seconds)
        return
    pairs = [
        (measure([], options.seconds, TORCH_FR_BUFFER_SIZE="0"), measure(WRAPPER, options.seconds))
        for _ in range(options.pairs)
    ]
    ratios = [ours["relative"] / plain["relative"] for plain, ours in pairs]
    print(f"a plain step: {statistics.median(plain['step'] for plain, _ in pairs) * 1000:.1f} ms of CPU time")
    print(f"under the wrapper: {statistics.median(ratios):.3f} times that ({min(ratios):.3f} to {max(ratios):.3f})")
    print(f"the wrapper's own processes: {statistics.median(ours['helpers'] for _, ours in pairs):.2%} of the job's")


if __name__ == "__main__":
    main()
