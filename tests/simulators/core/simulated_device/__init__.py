"""An accelerator made of host memory, on which the simulated vendor packages are built.

Its tensors are plain `torch.Tensor`s on a real device type, and its kernels sit where a vendor's do: under autograd,
autocast and every dispatch mode. Installing it cannot be undone, so it is used only in subprocesses.

All simulators read these variables:

SIMULATED_DEVICES    How many devices the machine has. Default 2.
SIMULATED_MEMORY_MB  The memory of each. Default 1024.
SIMULATED_FAULT      KIND:OPERATORS@DEVICE, such as `wrong:mm,addmm@1`. DEVICE is the physical index. An operator is
                     named as in aten or c10d, without overload or trailing underscore; `_to_copy` and `copy` are the
                     transfers, and `start` is the first use of the device. KIND is `wrong` (one element), `bit`
                     (its lowest bit), `nan`, `zero`, `skip` (an in-place operator does nothing), `hang`, `crash` or
                     `error`.
SIMULATED_LACKS      Operators that have no kernel, with commas between them.
SIMULATED_OTHER_MODEL
                     The physical indexes, with spaces between them, of devices that sum their products in another
                     order. The simulated GPU gives them the same name and fewer multiprocessors.
SIMULATED_ERROR      What an `error` fault says.
"""

from simulated_device import autocast, collectives, kernels, patches
from simulated_device.runtime import Runtime


def install(runtime: Runtime) -> None:
    kernels.register(runtime)
    collectives.register(runtime)
    patches.apply(runtime)
    if runtime.dispatch_key == "PrivateUse1":
        autocast.register(runtime.device_type)
