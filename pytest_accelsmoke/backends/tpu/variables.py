"""The variables that let torch_xla check one host of a TPU slice by itself."""

import os
from collections.abc import Sequence

from pytest_accelsmoke.backends.tpu.chips import TpuChip

_CHIP_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}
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
    "TPU_TOPOLOGY_WRAP",
    "MEGASCALE_COORDINATOR_ADDRESS",
    "MEGASCALE_NUM_SLICES",
    "MEGASCALE_SLICE_ID",
)


def one_host_variables(chips: Sequence[TpuChip]) -> dict[str, str | None]:
    """Make this host a slice of its own. Otherwise its runtime waits, for ever, for the slice's other hosts."""
    generation = chips[0].generation
    family, units_per_chip = _ACCELERATOR_TYPES.get(generation, (generation, 2))
    # A user who gave us some of the chips has also described their layout.
    inherited = () if "TPU_VISIBLE_CHIPS" in os.environ else _SLICE_VARIABLES
    return {
        **dict.fromkeys(name for name in inherited if name in os.environ),
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": f"{family}-{len(chips) * units_per_chip}",
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": _CHIP_BOUNDS.get(len(chips), f"1,{len(chips)},1"),
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
    }
