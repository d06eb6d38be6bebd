"""The few variables that workers do not simply inherit. The user's environment is the thing under test."""

import os
from pathlib import Path

from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.host.variables import ARITHMETIC, acting

# A launcher's settings would make our private process group wait for the job's ranks.
_RENDEZVOUS = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def worker_variables(backend: Backend, scratch: Path, alone: bool = True) -> dict[str, str | None]:
    removed = [name for name in os.environ if name in _RENDEZVOUS or name.startswith("TORCHELASTIC_")]
    # So that the fp32 checks judge the hardware.
    removed += [switch.name for switch in acting(backend.switches, os.environ) if switch.code == ARITHMETIC]
    return {
        **dict.fromkeys(removed),
        # numpy would start a thread for each core on import, and a process with threads is not safe to fork.
        "OPENBLAS_NUM_THREADS": "1",
        # Or each worker starts a pool of up to 32 compilers, for one kernel.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TMPDIR": str(scratch),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
        **backend.variables(scratch, alone),
    }
