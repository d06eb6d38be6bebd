"""What `accelsmoke run` adds to a training step: a small model under DDP and gloo, with and without the wrapper.

python benchmarks/run_overhead.py [--pairs 7] [--seconds 5]

The job prints each step to a pipe, which is the wrapper's dearest case. The plain job has the flight recorder off.
"""

import argparse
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
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(128, 512)
        steps: list[float] = []
        helpers, end = helpers_seconds(), time.monotonic() + seconds
        while time.monotonic() < end:
            start = time.process_time()
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            print(f"step {len(steps)} loss {loss.item():.4f}", flush=True)
            steps.append(time.process_time() - start)
        share = (helpers_seconds() - helpers) / sum(steps)
        print(json.dumps({"step": statistics.quantiles(steps, n=10)[0], "helpers": share}))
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
    ratios = [ours["step"] / plain["step"] for plain, ours in pairs]
    print(f"a plain step: {statistics.median(plain['step'] for plain, _ in pairs) * 1000:.1f} ms of CPU time")
    print(f"under the wrapper: {statistics.median(ratios):.3f} times that ({min(ratios):.3f} to {max(ratios):.3f})")
    print(f"the wrapper's own processes: {statistics.median(ours['helpers'] for _, ours in pairs):.2%} of the job's")


if __name__ == "__main__":
    main()
