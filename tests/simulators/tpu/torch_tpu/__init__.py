"""A simulated TorchTPU. With the folder above on PYTHONPATH, `import torch` gives `torch.tpu`.

It reads the variables of core/simulated_device/__init__.py, with 4 chips by default, and follows the real one:

- fp32 products are rounded to bf16.
- A process has one chip, and always calls it `tpu:0`. TPU_VISIBLE_DEVICES chooses it, or else LOCAL_RANK.
- The runtime starts as a rank if WORLD_SIZE is set by then. A process that started alone cannot join `tpu_dist`.
- SIMULATED_CHIP is v5p, or v6e, which has no group of two.
- It starts on library/libtpu, whose lock file it waives only for ranks.
- The functions that `torch.accelerator` also has may be called only by torch itself.
"""

import sys
from pathlib import Path

sys.path += [str(Path(__file__).parents[2] / "core"), str(Path(__file__).parents[1] / "library")]
