"""The safetensors format: a length, a JSON header, and the tensors' bytes with nothing between them."""

import json
import math
from pathlib import Path
from typing import Any

from pytest_accelsmoke.checkpoints.findings import Damage
from pytest_accelsmoke.checkpoints.formats.opening import as_sizes, check_header_size, reading
from pytest_accelsmoke.checkpoints.tensors import Block, Checkpoint, Storage, Tensor
from pytest_accelsmoke.dtypes import DTYPES

_BY_CODE = {dtype.code: dtype for dtype in DTYPES.values()}
_PACKED_CODES = ("F4", "F6_E2M3", "F6_E3M2")


def read_safetensors(path: Path, checkpoint: Checkpoint) -> dict[str, Tensor]:
    with reading(path), path.open("rb") as file:
        file_size = path.stat().st_size
        header_size = int.from_bytes(file.read(8), "little")
        check_header_size(path, header_size)
        data_start = 8 + header_size
        if data_start > file_size:
            raise Damage("cut-off-file", path, f"has {file_size} bytes, and its header alone needs {data_start}")
        header = json.loads(file.read(header_size).decode(), object_pairs_hook=_without_repeats)
        metadata = header.pop("__metadata__", None) or {}
        storages = {}
        for name, entry in header.items():
            begin, end = as_sizes(entry["data_offsets"])
            storages[name] = Storage(path, data_start + begin, end - begin)
        tensors = {name: _tensor(name, header[name], storage) for name, storage in storages.items()}
        _check_coverage(path, storages, data_start, file_size)
        # The convention of safetensors' own `save_model`.
        ties = {alias: name for alias, name in metadata.items() if name in tensors and alias not in tensors}
    checkpoint.files.append(path)
    checkpoint.storages += storages.values()
    checkpoint.dropped_ties |= ties
    checkpoint.opaque |= {name for name, tensor in tensors.items() if tensor is None}
    checkpoint.could_not_check("changed bytes: safetensors has no checksum, so only NaN, infinity and zeros would show")
    return {name: tensor for name, tensor in tensors.items() if tensor}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError("a name occurs twice")
    return entries


def _tensor(name: str, entry: dict[str, Any], storage: Storage) -> Tensor | None:
    if entry["dtype"] in _PACKED_CODES and storage.size >= 0:
        return None
    if entry["dtype"] not in _BY_CODE:
        raise Damage("damaged-header", storage.path, f"gives {name} the unknown dtype {entry['dtype']}", name)
    dtype, shape = _BY_CODE[entry["dtype"]], as_sizes(entry["shape"])
    if math.prod(shape) * dtype.size != storage.size:
        detail = f"gives {name} {storage.size} bytes for shape {list(shape)} in {dtype.name}"
        raise Damage("damaged-header", storage.path, detail, name)
    return Tensor.whole(Block(storage, dtype, 0, shape))


def _check_coverage(path: Path, storages: dict[str, Storage], position: int, file_size: int) -> None:
    first_lost = None
    for name, storage in sorted(storages.items(), key=lambda item: (item[1].offset, item[1].size)):
        if storage.offset != position:
            raise Damage("damaged-header", path, f"has a gap or an overlap before {name}", name)
        position += storage.size
        if position > file_size and first_lost is None:
            first_lost = name
    if first_lost is not None:
        raise Damage("cut-off-file", path, f"has {file_size} bytes of {position}, and ends in {first_lost}", first_lost)
    if position < file_size:
        raise Damage("damaged-header", path, f"has {file_size - position} bytes after its last tensor")


def encode_header(tensors: dict[str, Tensor], metadata: dict[str, str]) -> tuple[bytes, dict[str, int]]:
    """The start of a file for tensors of these shapes and dtypes, and where in the file each one goes."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    begins, position = {}, 0
    # The widest dtypes go first, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.size):
        begins[name], position = position, position + tensor.nbytes
        entries[name] = {"dtype": tensor.dtype.code, "shape": tensor.shape, "data_offsets": [begins[name], position]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + begin for name, begin in begins.items()}
