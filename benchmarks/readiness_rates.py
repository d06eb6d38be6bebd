"""The rates that the checks report, beside plain torch loops of the same sizes on the first device.

python benchmarks/readiness_rates.py [--accel=cuda] [--pairs N]

A machine's speed drifts by more than the target from one second to the next. So each check is called in this
process, as a worker calls it, in turns with its plain loop, and the figure is the median of the pairs' ratios.
"""

import argparse
import statistics
import time

import torch
from commands import row

from pytest_accelsmoke.backends.registry import backend_for
from pytest_accelsmoke.checks import products
from pytest_accelsmoke.checks.suite import Job, check_named
from pytest_accelsmoke.checks.target import Target, torch_dtype
from pytest_accelsmoke.worker import execution, loading
from pytest_accelsmoke.worker.assignment import Assignment

LOOP_SECONDS, BURN_SECONDS = 0.03, 1.0


def calls_per_second(operation, kind, seconds):
    wait = torch.cuda.synchronize if kind == "cuda" else lambda: None
    operation()
    wait()
    calls, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        for _ in range(10):
            operation()
        wait()
        calls += 10
    return calls / (time.perf_counter() - began)


def plain_matmul(device, dtype, depth=1, seconds=LOOP_SECONDS):
    kind, side = device.torch.type, products.side(device, dtype)
    shapes = [(side, depth * side), (depth * side, side)]
    left, right = (torch.randn(shape, device=kind).to(torch_dtype(dtype)) for shape in shapes)
    return calls_per_second(lambda: left @ right, kind, seconds) * 2 * depth * side**3 / 1e12


def plain_addition(kind):
    source = torch.ones(2**28 if kind == "cuda" else 2**20, device=kind)
    result = torch.empty_like(source)
    return calls_per_second(lambda: torch.add(source, 1, out=result), kind, LOOP_SECONDS) * 8 * len(source) / 1e9


def main(kind, pairs):
    loading.load_checks()
    backend = backend_for(kind)
    traits = backend.discover(None).traits[f"{kind}:0"]
    assignment = Assignment(backend, f"{kind}:0", 0, traits, traits.dtypes, burn_seconds=BURN_SECONDS)
    device = Target(assignment.device, backend.device(0), backend, traits, traits.dtypes)
    burn_dtype = "bf16" if kind == "cuda" else "fp32"
    cases = [
        ("matmul-rate", "fp32", "tflops", lambda: plain_matmul(device, "fp32")),
        ("matmul-rate", "bf16", "tflops", lambda: plain_matmul(device, "bf16")),
        ("memory-rate", None, "memory_gbps", lambda: plain_addition(kind)),
        ("burn", None, "tflops", lambda: plain_matmul(device, burn_dtype, depth=4, seconds=BURN_SECONDS)),
    ]
    for name, dtype, metric, plain in cases:
        job = Job(check_named(name), assignment.device, dtype)
        turns = range(pairs // 4 if name == "burn" else pairs)
        ratio = statistics.median(execution.run_on_device(job, assignment).metrics[metric] / plain() for _ in turns)
        target, is_met = ("at least 0.9", ratio >= 0.9) if name == "burn" else ("0.95 to 1.05", abs(ratio - 1) <= 0.05)
        row(f"{job.id} against a plain loop", f"{ratio:.2f}", target, is_met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accel", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--pairs", type=int, default=40)
    options = parser.parse_args()
    main(options.accel, options.pairs)
