"""Plants each kind of fault in each operator that real models use, on one of three devices, and counts those caught.

python benchmarks/workload_faults.py [--devices N] [--sample N]

The checks and the judges are the product's own. The healthy devices' passes are made once and used for every fault.
"""

import argparse
import functools
import multiprocessing
import random
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import real_models
import torch
from commands import row
from logical_devices import LEVELS, run_check

from pytest_accelsmoke.analysis.trace import Scrutiny
from pytest_accelsmoke.engine.judging import judge_siblings
from pytest_accelsmoke.operations.dispatch import OperationMode

FAULTY = 1
TARGETS = {"quick": 0.8, "standard": 0.95}
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def wrong_element(values):
    middle = tuple(size // 2 for size in values.shape)
    if values.is_floating_point():
        values[middle] += 1 + values.nan_to_num(0, 0, 0).abs().max()
    else:
        values[middle] = values[middle] == 0 if values.dtype is torch.bool else values[middle] + 3


def low_bit(values):
    values.view(WORDS[values.element_size()])[tuple(size // 2 for size in values.shape)] ^= 1


def five_percent_off(values):
    if values.is_floating_point():
        values.mul_(1.05)


# The damage, and how many calls there are to one that suffers it. The fiftieth is the first, which is the worst case.
KINDS = {
    "wrong element": (wrong_element, 1),
    "one low bit": (low_bit, 1),
    "5% off": (five_percent_off, 1),
    "one call in 50": (wrong_element, 50),
}


class Fault(OperationMode):
    def __init__(self, operator, kind):
        super().__init__()
        self.operator, (self.damage, self.period), self.calls = operator, KINDS[kind], 0

    def on_operation(self, operator, args, kwargs, execute):
        result = execute()
        if operator.name != self.operator:
            return result
        self.calls += 1
        value = real_models.first_result(operator, args, kwargs, result)
        if self.calls % self.period or value is None:
            return result
        if not isinstance(value, torch.Tensor):
            self.damage(boxed := torch.tensor([value]))
            return boxed.item()
        if value.numel() and "float8" not in str(value.dtype):
            self.damage(value)
        return result


healthy = functools.cache(run_check)


def findings_by_level(operator, kind, devices):
    fault, found, by_level = Fault(operator, kind), [], {}

    def run(check, index, scrutiny):
        if index != FAULTY:
            return healthy(check, index, scrutiny)
        with fault:
            return run_check(check, index, scrutiny)

    def rerun(check, names, scrutiny):
        return {name: run(check, int(name[4:]), scrutiny) for name in names}

    for level, checks in LEVELS.items():
        # A level only adds checks, so what the one before has named stays named.
        if not any(finding.evidence for finding in found):
            results = {f"cpu:{n}": run(checks[-1], n, Scrutiny((n, devices))) for n in range(devices)}
            judged = judge_siblings(checks[-1], results, functools.partial(rerun, checks[-1]))
            found = [one for result in judged.values() for one in result.findings if one.severity == "fail"] or found
        by_level[level] = found
    return by_level


def outcome(findings, operator):
    drained = {finding.device for finding in findings if finding.evidence}
    if drained == {f"cpu:{FAULTY}"}:
        return "named" if any(f" {operator} " in finding.message for finding in findings) else "named the device only"
    return "WRONG device" if drained else "no device named" if findings else "missed"


def outcomes(operator, kind, devices):
    """In a process of its own, since a wrong index may crash a kernel."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            found = pool.submit(findings_by_level, operator, kind, devices).result()
        except BrokenProcessPool:
            return dict.fromkeys(LEVELS, "crashed")
    return {level: outcome(findings, operator) for level, findings in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=3)
    parser.add_argument("--sample", type=int, help="plant only this many, drawn with a fixed seed")
    options = parser.parse_args()
    models = real_models.census().values()
    operators = sorted({name for census in models for name in census.seconds})
    scalable = {name for census in models for name in census.scalable}
    faults = [(name, kind) for name in operators for kind in KINDS if kind != "5% off" or name in scalable]
    faults = random.Random(0).sample(faults, options.sample or len(faults))
    for check in LEVELS["standard"]:
        for index in set(range(options.devices)) - {FAULTY}:
            healthy(check, index, Scrutiny((index, options.devices)))
            healthy(check, index, Scrutiny(is_second_look=True))

    counts = defaultdict(Counter)
    for number, (operator, kind) in enumerate(faults):
        if number % 25 == 0:
            named = {level: sum(counts[level, kind]["named"] for kind in KINDS) for level in LEVELS}
            print(f"{number} of {len(faults)} planted; device and operator named: {named}", file=sys.stderr, flush=True)
        for level, result in outcomes(operator, kind, options.devices).items():
            counts[level, kind][result] += 1
            if result != "named" and (level == "standard" or result != "missed"):
                print(f"  {level}: {kind} in {operator}: {result}", flush=True)
    for level, target in TARGETS.items():
        for kind in KINDS:
            print(f"{level}, {kind}: {dict(counts[level, kind])}")
        caught = sum(counts[level, kind]["named"] + counts[level, kind]["named the device only"] for kind in KINDS)
        figure = f"{caught} of {len(faults)}, {caught / len(faults):.1%}"
        row(
            f"{level}: faults caught, and their device named",
            figure,
            f"at least {target:.0%}",
            caught >= target * len(faults),
        )
