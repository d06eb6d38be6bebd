"""What recording costs on a ResNet-18 training step, as a ratio to the plain step, and whether memory stays flat.

Run it from the repository's root: python -m benchmarks.precision [--memory]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_accelsmoke.precision import Recorder
from tests.precision.resnet import ResNet

TARGETS = {"overflow": 1.5, "summaries": 3.0}
# On a step of about 10 ms, the fixed cost of each operation outweighs the work.
SHORT_STEP_TARGETS = {"overflow": 2.0, "summaries": 3.5}
# Growth of the resident set, from the end of the first tenth of the steps to the last.
MEMORY_TARGET_MIB = 5.0


class EmptyMode(TorchDispatchMode):
    """Only runs each operation, to show the cost of watching the dispatcher from Python at all."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func._op(*args, **(kwargs or {}))


def training_step(width: int, batch: int, side: int) -> Callable[[], None]:
    model = ResNet(width)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step() -> None:
        optimizer.zero_grad()
        images, labels = torch.randn(batch, 3, side, side), torch.randint(10, (batch,))
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


def measure_time(step: Callable[[], None], rounds: int, folder: Path, targets: dict[str, float]) -> bool:
    sides: dict[str, AbstractContextManager[object]] = {
        "plain": nullcontext(),
        "empty mode": EmptyMode(),
        "overflow": Recorder(overflow=True),
        "summaries": Recorder(folder),
    }
    # With one thread, CPU time leaves out the waits that other work on the machine causes.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            with side:
                step()  # Not timed, as the first step of a run would not be.
                start = clock()
                step()
                seconds[name].append(clock() - start)
    print(f"plain      {statistics.median(seconds['plain']) * 1000:.0f} ms a step")
    ratios = {
        name: statistics.median(ours / plain for ours, plain in zip(seconds[name], seconds["plain"], strict=True))
        for name in list(sides)[1:]
    }
    for name, ratio in ratios.items():
        print(
            f"{name:<10} {ratio:.2f} times the plain step"
            + (f" (target: at most {targets[name]})" if name in targets else "")
        )
    return all(ratios[name] <= target for name, target in targets.items())


def resident_mib() -> float:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) / 1024


def measure_memory(step: Callable[[], None], steps: int, folder: Path) -> bool:
    sizes = []
    with Recorder(folder, overflow=True) as recorder:
        for _ in range(steps):
            step()
            sizes.append(resident_mib())
    tenth = steps // 10
    early, late = statistics.median(sizes[tenth : 2 * tenth]), statistics.median(sizes[-tenth:])
    print(f"memory     {early:.1f} MiB in the second tenth of {steps} steps, {late:.1f} MiB in the last")
    print(f"           {recorder.operations} operations; growth {late - early:.1f} MiB (target: {MEMORY_TARGET_MIB})")
    return late - early <= MEMORY_TARGET_MIB and not recorder.failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true", help="measure memory over 1,000 steps instead of time")
    parser.add_argument("--short", action="store_true", help="a step of about 10 ms: --width 16 --batch 8 --side 32")
    parser.add_argument("--width", type=int, default=64, help="channels of the first stage; 64 is ResNet-18")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--side", type=int, default=64, help="height and width of the images")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    step = training_step(16, 8, 32) if given.short else training_step(given.width, given.batch, given.side)
    with tempfile.TemporaryDirectory() as folder:
        if given.memory:
            return int(not measure_memory(step, 1000, Path(folder)))
        return int(not measure_time(step, given.rounds, Path(folder), SHORT_STEP_TARGETS if given.short else TARGETS))


if __name__ == "__main__":
    raise SystemExit(main())
