"""The state of the devices in this process. A vendor's simulator subclasses it for its own oddities."""

import collections
import os
import weakref

import torch

from simulated_device.faults import Fault


class Runtime:
    device_type: str
    dispatch_key = "PrivateUse1"
    saturates = False
    # The operators whose threads add in any order.
    unordered = ()

    def __init__(self):
        self.physical_count = int(os.environ.get("SIMULATED_DEVICES", "2"))
        self.capacity = int(os.environ.get("SIMULATED_MEMORY_MB", "1024")) << 20
        self.planted = Fault.from_environment()
        self.lacks = os.environ.get("SIMULATED_LACKS", "").split(",")
        self.other_model = [int(index) for index in os.environ.get("SIMULATED_OTHER_MODEL", "").split()]
        self.used = collections.Counter()
        self.current = 0
        self.opened = set()
        self.started_in = None
        self._visible = None

    def find_visible(self):
        """The physical indexes of the devices that this process may use."""
        return list(range(self.physical_count))

    def rounding(self, product):
        """The format that the fp32 factors of a "matmul" or a "convolution" are rounded to."""
        return "fp32"

    def stored_dtype(self, dtype):
        return dtype

    def before_operator(self, name):
        pass

    def no_device_error(self):
        return RuntimeError(f"No {self.device_type.upper()} devices are available")

    def bad_index_error(self, index):
        return RuntimeError(f"invalid device index {index}")

    @property
    def visible(self):
        """Once the runtime has started, a change of the variables goes unnoticed."""
        return self.find_visible() if self._visible is None else self._visible

    @property
    def in_bad_fork(self):
        return self.started_in not in (None, os.getpid())

    def start(self):
        if self.in_bad_fork:
            name = self.device_type.upper()
            raise RuntimeError(
                f"Cannot re-initialize {name} in forked subprocess. "
                f"To use {name} with multiprocessing, you must use the 'spawn' start method"
            )
        if self.started_in is None:
            if not self.visible:
                raise self.no_device_error()
            self._visible, self.started_in = self.visible, os.getpid()

    def index(self, device=None):
        """The index that a device argument means: a number, a name, a `torch.device`, or None for the current one."""
        self.start()
        index = torch.device(device).index if isinstance(device, (str, torch.device)) else device
        index = self.current if index is None else index
        if not 0 <= index < len(self.visible):
            raise self.bad_index_error(index)
        return index

    def open(self, device=None):
        """Like `index`, for calls that need a context on the device."""
        index = self.index(device)
        if index not in self.opened:
            if fault := self.fault("start", index):
                fault.interrupt()
            self.opened.add(index)
        return index

    def fault(self, operator, index):
        fault = self.planted
        return fault if fault and operator in fault.operators and self.visible[index] == fault.physical_index else None

    def free(self, index):
        return self.capacity - self.used[index]

    def allocate(self, index, storage):
        size = storage.nbytes()
        if size > self.free(index):
            name = self.device_type.upper()
            raise torch.OutOfMemoryError(
                f"{name} out of memory. Tried to allocate {size / 2**20:.2f} MiB ({name} {index}; "
                f"{self.capacity / 2**20:.2f} MiB total capacity; {self.free(index) / 2**20:.2f} MiB free)"
            )
        self.used[index] += size
        weakref.finalize(storage, self.used.subtract, {index: size}).atexit = False
