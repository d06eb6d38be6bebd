"""Which rank is running."""

import multiprocessing
import os
import sys
import time

import torch.distributed

from pytest_accelsmoke.precision.record.sites import frames

_GROUP_SETTLING_SECONDS = 0.2


def group_rank() -> int | None:
    """The last word on the rank, once the process group exists."""
    distributed = torch.distributed
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else None


def world_group() -> object:
    return torch.distributed.group.WORLD


def settle_group(group: object) -> None:
    """Let the threads of a destroyed group release their tensors, before the last handle on it is dropped.

    They need the GIL for that, and older torch holds it while it joins them, even through Python's own handle.
    """
    if group is not None and group is not world_group():
        time.sleep(_GROUP_SETTLING_SECONDS)


def xla_thread_rank() -> int | None:
    """`torch_xla.launch` runs each device's rank in a thread, and has started the runtime by then."""
    for frame in frames(sys._getframe()):
        if frame.f_code.co_name == "_thread_fn" and frame.f_globals["__name__"].startswith("torch_xla."):
            return int(sys.modules["torch_xla.runtime"].global_ordinal())
    return None


def launcher_rank() -> int | None:
    """What `mp.spawn` or torchrun told this process."""
    for frame in frames(sys._getframe()):
        if frame.f_code.co_name == "_wrap" and frame.f_globals["__name__"] == "torch.multiprocessing.spawn":
            return int(frame.f_locals["i"])
    return environment_rank()


def environment_rank() -> int | None:
    text = os.environ.get("RANK", "")
    return int(text) if text.isdecimal() else None


def process_number() -> int:
    """0 for a main process; multiprocessing counts its children from 1."""
    identity: tuple[int, ...] = multiprocessing.current_process()._identity
    return identity[-1] if identity else 0
