import os

import pytest

from tests.checkpoints.conftest import run

__all__ = ["run"]

# The libraries read these when they are imported.
os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """A process that has started torch's threads cannot be forked safely."""
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
