"""On PYTHONPATH, it gives the simulated devices the sizes of a CPU, since that is what does their work.

Python runs each of their kernels, so the workload has few repeats, and only one small part unless SIMULATED_WORKLOAD
is `quick`, for the whole of that level's, or `whole`. They are no match for their models' floors either, which apply
only with SIMULATED_FLOORS set.
"""

import importlib.machinery
import os
import sys

from pytest_accelsmoke.analysis import floors
from pytest_accelsmoke.checks.target import Target


def shortened(depth, is_whole):
    def parts(*arguments):
        every = depth.parts(*arguments)
        return every if is_whole else [next((part for part in every if part.title == "AdamW"), every[-1])]

    return depth._replace(parts=parts, repeats=depth.repeats._replace(operator=1, dtype=1, other=0), passes=2)


class AfterTheWorkload:
    """Its module imports torch, so it cannot be imported here."""

    def find_spec(self, name, path=None, target=None):
        if name != "pytest_accelsmoke.checks.workload.passes":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load, wanted = spec.loader.exec_module, os.environ.get("SIMULATED_WORKLOAD")

        def exec_module(module):
            load(module)
            module.QUICK = shortened(module.QUICK, wanted in ("quick", "whole"))
            module.THOROUGH = shortened(module.THOROUGH, wanted == "whole")

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AfterTheWorkload())
Target.size = lambda target, large, small: small
if "SIMULATED_FLOORS" not in os.environ:
    floors.floor_of = lambda *arguments: None
