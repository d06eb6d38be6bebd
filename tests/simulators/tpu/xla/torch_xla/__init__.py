"""A simulated torch_xla on chips of v4 or later, each in a process of its own, which the real CPU runtime never has.

It reads the variables of core/simulated_device/__init__.py and of library/libtpu. It is not lazy, and its tensors are
on the device type `tpu`, since only the real package can give torch the type `xla`. As in the real one:

- The import reads the accelerator's type, and turns the launch barrier off only if LIBTPU_INIT_ARGS does not name it.
- A rank's variables are only defaults, and its number is not its chip's.
- An error for a full memory does not say so.
"""

import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path += [str(Path(__file__).parents[3] / "core"), str(Path(__file__).parents[2] / "library")]

import libtpu
import torch

from torch_xla._device import chips

__version__ = "2.13.0"
_XLAC = SimpleNamespace(_xla_runtime_is_initialized=lambda: chips.started_in is not None)

if not os.environ.get("TPU_SKIP_MDS_QUERY"):
    raise OSError("Failed to get TPU metadata")
generation = int(re.match(r"(?:v|tpu)(\d)[A-Za-z]{0,7}-\d+$", os.environ.get("TPU_ACCELERATOR_TYPE"))[1])
os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
if "xla_tpu_use_enhanced_launch_barrier" not in os.environ.setdefault("LIBTPU_INIT_ARGS", ""):
    os.environ["LIBTPU_INIT_ARGS"] += " --xla_tpu_use_enhanced_launch_barrier=false"


def devices():
    chips.start()
    return [torch.device("tpu", index) for index in range(len(chips.visible))]


def real_devices():
    return [f"TPU:{device.index}" for device in devices()]


def device(index=None):
    chips.current = chips.open(index)
    return torch.device("tpu", chips.current)


def sync():
    libtpu.run_program()
