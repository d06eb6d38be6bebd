import os

import libtpu


def world_size():
    return libtpu.slice_size


def global_ordinal():
    """The runtime numbers the chips by where they lie."""
    return (int(os.environ.get("CLOUD_TPU_TASK_ID", "0")) + 1) % world_size()
