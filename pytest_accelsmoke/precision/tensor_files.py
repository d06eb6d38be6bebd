"""Stored values: one tensor in each safetensors file, under the name `values`."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pytest_accelsmoke.checkpoints.findings import Damage
from pytest_accelsmoke.checkpoints.formats.safetensors_file import encode_header, read_safetensors
from pytest_accelsmoke.checkpoints.tensors import Checkpoint, Tensor
from pytest_accelsmoke.checkpoints.values import read_bits, to_numbers
from pytest_accelsmoke.dtypes import DTYPES
from pytest_accelsmoke.errors import InputError

NAME = "values"
# Any other is stored as float64.
STORED_DTYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")


def header_for(dtype: str, shape: tuple[int, ...]) -> bytes:
    """What precedes the tensor's bytes in its file."""
    return encode_header({NAME: Tensor(DTYPES[dtype], shape, blocks=())}, {"format": "pt"})[0]


def read_values(path: Path) -> NDArray[np.float64]:
    """The elements of a stored tensor, flat."""
    try:
        tensor = read_safetensors(path, Checkpoint(path)).get(NAME)
        if tensor is None or tensor.dtype.name not in STORED_DTYPES or tensor.numel == 0:
            raise InputError(f"{path} is not a tensor of a dump")
        values = to_numbers(read_bits(tensor, 0, tensor.numel), tensor.dtype)
    except Damage as damage:
        raise InputError(f"the dump {path.parents[1]} is damaged: {damage}") from None
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        return values.astype(np.float64)
