"""Runs a judged check in this process, as the worker of one logical device of the `cpu` back end would."""

import torch

from pytest_accelsmoke.backends.registry import backend_for
from pytest_accelsmoke.checks.suite import Job, check_named
from pytest_accelsmoke.checks.target import Target

LEVELS = {"quick": ["workload"], "standard": ["workload", "workload-thorough"]}


class QuietTarget(Target):
    def step(self, name, waits=None):
        """There is no engine to tell."""

    still_working = step


def run_check(check, index, scrutiny):
    torch.set_num_threads(1)
    backend, name = backend_for("cpu"), f"cpu:{index}"
    traits = backend.discover((index,)).traits[name]
    device = QuietTarget(name, backend.device(index), backend, traits, traits.dtypes, scrutiny=scrutiny)
    Job(check_named(check), name).function(device)
    return device.seen
