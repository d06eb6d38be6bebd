import os
import threading

import pytest
from tqdm import tqdm

from tests.checkpoints.conftest import run

__all__ = ["run"]

# The libraries read these when they are imported.
os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
# tqdm's own lock is shared with forked jobs, and one that is killed while it holds the lock would hang all the others.
tqdm.set_lock(threading.RLock())
# Its monitor thread could hold this lock at the moment of a fork.
tqdm.monitor_interval = 0


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """A process that has started torch's threads cannot be forked safely."""
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
