"""The planted fault."""

import ctypes
import os
import re
import signal
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Fault:
    kind: str
    operators: tuple[str, ...]
    physical_index: int

    @classmethod
    def from_environment(cls):
        text = os.environ.get("SIMULATED_FAULT")
        if not text:
            return None
        match = re.fullmatch(r"(wrong|bit|nan|zero|skip|hang|crash|error):([\w,]+)@(\d+)", text)
        if match is None:
            raise ValueError(f"SIMULATED_FAULT is not KIND:OPERATORS@DEVICE: {text}")
        return cls(match[1], tuple(match[2].split(",")), int(match[3]))

    def interrupt(self):
        if self.kind == "hang":
            # PyDLL keeps the GIL, as a call into a wedged driver does.
            while True:
                ctypes.PyDLL(None).sleep(3600)
        if self.kind == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.kind == "error":
            raise RuntimeError(os.environ.get("SIMULATED_ERROR", "the device reported an error"))

    def corrupt(self, result):
        if result.numel() == 0:
            return
        middle = tuple(size // 2 for size in result.shape)
        if self.kind == "zero":
            result.zero_()
        elif self.kind == "bit":
            result.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[result.itemsize])[middle] ^= 1
        elif self.kind == "nan" and result.is_floating_point():
            result[middle] = torch.nan
        elif self.kind == "wrong" and result.is_floating_point():
            result[middle] += 1 + result.abs().max()
        elif self.kind == "wrong":
            result[middle] ^= True
