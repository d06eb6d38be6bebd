"""The least that a healthy device of a known model gives, whatever its siblings do. The figures are in floors.ini."""

import configparser
import functools
import re
from pathlib import Path
from typing import NamedTuple

# A floor is this share of the table's figure. Healthy readings are 70% or more of a best shape and 50% or more of a
# peak, and a low power cap takes up to 40% off either. A virtual machine's slot, or the other socket, may leave a tenth
# of a copy's mark. The marks of a board are for messages a hundred times as long as ours.
_SHARES = {"half": 0.4, "fp32": 0.2, "memory": 0.3, "host": 0.07, "peer": 0.15, "bus": 0.2}
# The figure for each check and metric.
_FIGURES = {
    ("matmul-rate-bf16", "tflops"): "half",
    ("matmul-rate-fp16", "tflops"): "half",
    ("matmul-rate-fp32", "tflops"): "fp32",
    ("memory-rate", "memory_gbps"): "memory",
    ("host-copy-rate", "to_device_gbps"): "host",
    ("host-copy-rate", "to_host_gbps"): "host",
    ("peer-copy-rate", "fastest_gbps"): "peer",
    ("all-reduce-rate", "bus_gbps"): "bus",
}
# Clouds let out a few devices of a board without its switches, so the links have floors only on a whole one.
_BOARD = 8
_OF_A_BOARD = ("peer", "bus")


class Floor(NamedTuple):
    rate: float
    model: str
    # The healthy figure that it is a share of.
    figure: float


def model_of(name: str, multiprocessors: int | None = None) -> str | None:
    """Return the table's section for a whole device that torch calls `name`, if there is one."""
    for model, row in table().items():
        if "names" in row and re.fullmatch(row["names"], name):
            return model if "units" not in row or row.getint("units") == multiprocessors else None
    return None


def floor_of(model: str, check: str, metric: str, devices: int) -> Floor | None:
    """Return the floor of one rate, as measured on a node where `devices` of this model took part."""
    kind = _FIGURES.get((check, metric))
    if kind is None or kind not in table()[model] or (kind in _OF_A_BOARD and devices != _BOARD):
        return None
    figure = float(table()[model][kind].split()[0])
    return Floor(_SHARES[kind] * figure, model, figure)


@functools.cache
def table() -> configparser.ConfigParser:
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(Path(__file__).with_suffix(".ini").read_text())
    return parser
