import os
import sys

import libtpu
import simulated_device
import torch
from simulated_device.module import common_functions, name_private_device
from simulated_device.runtime import Runtime


class _Chips(Runtime):
    device_type = "tpu"

    def find_visible(self):
        listed = os.environ.get("TPU_VISIBLE_CHIPS")
        return [int(chip) for chip in listed.split(",")] if listed else super().find_visible()

    def start(self):
        if self.started_in is None:
            libtpu.start(self.visible, watches_peers=True)
        super().start()

    def rounding(self, product):
        return "bf16"

    def allocate(self, index, storage):
        if storage.nbytes() > self.free(index) - int(os.environ.get("SIMULATED_UNUSABLE_MB", "0")) * 2**20:
            size = f"{storage.nbytes() / 2**20:.2f}M"
            raise RuntimeError(f"Error allocating device buffer: Attempting to allocate {size}. That was not possible.")
        super().allocate(index, storage)


def get_amp_supported_dtype():
    return [torch.bfloat16]


chips = _Chips()
globals().update(common_functions(chips))
name_private_device("tpu", sys.modules[__name__])
simulated_device.install(chips)
