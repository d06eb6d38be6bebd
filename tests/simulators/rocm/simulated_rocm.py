"""The simulated CUDA, as a ROCm build of torch shows it. With this folder on PYTHONPATH, `import torch` installs it.

HIP_VISIBLE_DEVICES, or else CUDA_VISIBLE_DEVICES, counts within what ROCR_VISIBLE_DEVICES leaves.
"""

import itertools
import os
import runpy
from pathlib import Path

import torch


def find_visible(runtime):
    visible = list(range(runtime.physical_count))
    of_hip = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    for listed in (os.environ.get("ROCR_VISIBLE_DEVICES"), of_hip):
        if listed is not None:
            known = {str(position): index for position, index in enumerate(visible)}
            visible = [known[word] for word in itertools.takewhile(known.__contains__, listed.split(","))]
    return visible


def install():
    cuda = runpy.run_path(str(Path(__file__).parents[1] / "cuda" / "simulated_cuda.py"))
    runtime, of_nvidia = cuda["Cuda"], cuda["Cuda"].properties

    def properties(self, device=None):
        found = of_nvidia(self, device)
        vars(found).update(name="AMD Instinct MI300X", major=9, minor=4, multi_processor_count=304)
        return found

    runtime.find_visible, runtime.properties = find_visible, properties
    runtime.no_device_error = lambda self: RuntimeError("No HIP GPUs are available")
    cuda["install"]()
    torch.version.cuda, torch.version.hip = None, "6.4.43482"
