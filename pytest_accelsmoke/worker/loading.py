"""The imports of a worker, which are most of a run's time and count against no check's limit."""

import contextlib
import gc
import importlib
import os
from pathlib import Path

from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.process.server import step
from pytest_accelsmoke.worker.bytecode import use_private_cache

# torch imports these on first use: of an optimizer, of DDP, of a data loader's profiler hook, of a checkpoint.
_LAZY_TORCH_MODULES = ("torch._dynamo", "torch.profiler._cupti_monitor", "torch.utils.serialization")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def load_backend(backend: Backend, scratch: Path) -> None:
    step("import", "import")
    use_private_cache()
    backend.load()
    # Vendor libraries write into the current folder.
    os.chdir(scratch)


def load_checks() -> None:
    step("import", "import")
    for name in _LAZY_TORCH_MODULES:
        # Not every version has each. One that is there but broken fails again in the check that needs it.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    importlib.import_module("pytest_accelsmoke.worker.execution")
    importlib.import_module("pytest_accelsmoke.checks.workload.passes").prepare()
    gc.freeze()
    gc.enable()
    _keep_freed_memory()


def _keep_freed_memory() -> None:
    """glibc hands each large block back to the kernel, and page faults then cost more than the references do."""
    with contextlib.suppress(ImportError, AttributeError):
        import ctypes

        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 32 << 20)
