"""The variables with which libtpu starts on one host of a slice, on a part of a host, or on one chip."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from pytest_accelsmoke.backends.tpu.share import SHAPES, Share, bounds_size

LAUNCH_BARRIER = "xla_tpu_use_enhanced_launch_barrier"
# The family's name in an accelerator type, and how many of that type's units one chip makes.
_ACCELERATOR_TYPES = {"v5e": ("v5litepod", 1), "v6e": ("v6e", 1), "7x": ("tpu7x", 2)}
# A launcher only sets defaults for these, so an inherited value would win in every rank.
_SLICE_VARIABLES = (
    "CLOUD_TPU_TASK_ID",
    "TPU_PROCESS_ADDRESSES",
    "TPU_PROCESS_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS",
    "TPU_PROCESS_PORT",
    "TPU_TOPOLOGY",
    "MEGASCALE_COORDINATOR_ADDRESS",
    "MEGASCALE_NUM_SLICES",
    "MEGASCALE_SLICE_ID",
    # GKE sets these for a whole slice. The last is for slices of 64 chips or more.
    "ALT",
    "WRAP",
    "HOST_BOUNDS",
    "CHIPS_PER_HOST_BOUNDS",
    "ENABLE_ICI_RESILIENCY",
)
BOUNDS = ("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS", "TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS")


def libtpu_variables(share: Share, environ: Mapping[str, str], scratch: Path, alone: bool) -> dict[str, str | None]:
    with contextlib.suppress(OSError):  # A full disk costs the log, not the run.
        (scratch / "tpu_logs").mkdir(exist_ok=True)
    # With the barrier on, a chip's program waits until every other chip runs the same one.
    flags = [flag for flag in environ.get("LIBTPU_INIT_ARGS", "").split() if LAUNCH_BARRIER not in flag]
    return {
        "TPU_LOG_DIR": str(scratch / "tpu_logs"),
        "LIBTPU_INIT_ARGS": " ".join([*flags, f"--{LAUNCH_BARRIER}=false"]),
        **(_one_host_variables(share, environ) if alone else {}),
    }


def one_chip_variables(share: Share) -> dict[str, str]:
    """Make a process's chip a slice of its own. With a host's bounds, libtpu would take the host's one lock file."""
    shape = "1,1,1,1" if share.generation == "7x" else "1,1,1"
    return {**dict.fromkeys(BOUNDS, shape), "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}


def visibility_variables(number: int) -> dict[str, str]:
    return {"TPU_VISIBLE_DEVICES": str(number), "TPU_VISIBLE_CHIPS": str(number)}


def _one_host_variables(share: Share, environ: Mapping[str, str]) -> dict[str, str | None]:
    """Make the job's chips a slice of their own. Otherwise the runtime waits, for ever, for the slice's other hosts."""
    return {
        **dict.fromkeys(name for name in _SLICE_VARIABLES if name in environ),
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": _host_type(share, environ),
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": _shape(share, environ),
        # Only a larger slice is a torus, twisted or not.
        "TPU_TOPOLOGY_WRAP": "false,false,false",
        "TPU_TOPOLOGY_ALT": "false",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
    }


def _host_type(share: Share, environ: Mapping[str, str]) -> str:
    """Name the whole host, also for a part of it, as Ray does: there is no such type as `v3-2`."""
    family, units_per_chip = _ACCELERATOR_TYPES.get(share.generation, (share.generation, 2))
    if family == "unknown":
        family = environ.get("TPU_ACCELERATOR_TYPE", family).partition("-")[0]
    return f"{family}-{len(share.on_bus) * units_per_chip}"


def _shape(share: Share, environ: Mapping[str, str]) -> str:
    """Keep the bounds of whoever gave us the chips, since two chips may lie along either axis."""
    given = (environ.get(name, "").replace(" ", "") for name in BOUNDS[:2])
    fitting = (bounds for bounds in given if bounds_size(bounds, 3) == share.chip_count)
    return ",".join(next(fitting, SHAPES.get(share.chip_count, SHAPES[1])).split(",")[:3])
