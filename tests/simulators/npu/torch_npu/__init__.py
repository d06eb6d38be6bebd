"""A simulated Ascend. With the folder above on PYTHONPATH, `import torch` or `import torch_npu` gives `torch.npu`.

SIMULATED_CHIP       `A2` (the default), or `910A` for the first generation: no bf16, fp32 products through fp16,
                     and fp16 that saturates at 65504. Its groups have 1, 2, 4 or 8 chips, and no all-to-all. A `310P`
                     computes alike; its broadcast does nothing, and it joins no group once it has taken memory.
SIMULATED_DEVICES    How many chips. Default 2.
SIMULATED_MEMORY_MB  The memory of each. Default 1024.
SIMULATED_FALLBACK   An operator, such as `convolution`, that falls back to the CPU with the vendor's warning.
SIMULATED_FAULT      KIND:OPERATORS@DEVICE, such as `wrong:mm,addmm@1`; see core/simulated_device/__init__.py.
SIMULATED_PLOG       A line for CANN's own log, written when the runtime starts.

As on a healthy chip there is no float64, convolutions use HF32, and ASCEND_RT_VISIBLE_DEVICES must ascend.
"""

import sys
from pathlib import Path

__version__ = "2.13.0"


def _autoload():
    """torch calls this, maybe in the middle of the import below. Importing the package is all that is needed."""


def npu_fusion_attention(*args, **kwargs):
    """transformers imports this name wherever it finds torch_npu."""
    raise NotImplementedError("the simulated Ascend has only torch's own operators")


sys.path.append(str(Path(__file__).parents[2] / "core"))

from torch_npu import npu  # noqa: E402, F401
