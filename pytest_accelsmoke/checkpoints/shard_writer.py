"""Safetensors shards that are laid out first, and filled in any order from any thread."""

import json
import os
import threading
from pathlib import Path

from pytest_accelsmoke.checkpoints.formats.safetensors_file import encode_header
from pytest_accelsmoke.checkpoints.tensors import Tensor
from pytest_accelsmoke.checkpoints.values import Array


def plan_shards(tensors: dict[str, Tensor], max_bytes: int, stem: str) -> dict[str, dict[str, Tensor]]:
    """The tensors of each file, by its name. One that is larger than the limit gets a file to itself."""
    shards: list[dict[str, Tensor]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        if shards[-1] and used + tensor.nbytes > max_bytes:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += tensor.nbytes
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {f"{stem}-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


class ShardWriter:
    def __init__(
        self, folder: Path, shards: dict[str, dict[str, Tensor]], dropped_ties: dict[str, str], stem: str
    ) -> None:
        self._places: dict[str, tuple[Path, int]] = {}
        self._lock = threading.Lock()
        self.written_bytes = 0
        for file_name, tensors in shards.items():
            ties = {alias: name for alias, name in dropped_ties.items() if name in tensors}
            header, offsets = encode_header(tensors, ties | {"format": "pt"})
            (folder / file_name).write_bytes(header)
            self._places |= {name: (folder / file_name, offset) for name, offset in offsets.items()}
        self.total_bytes = sum(tensor.nbytes for tensors in shards.values() for tensor in tensors.values())
        weight_map = {name: path.name for name, (path, _) in sorted(self._places.items())}
        index = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
        # A script may read a model through its index, however small it is. peft and diffusers expect none for one file.
        if stem == "model" or len(shards) > 1:
            self.entry_file = folder / f"{stem}.safetensors.index.json"
            self.entry_file.write_text(json.dumps(index, indent=2) + "\n")
        else:
            self.entry_file = folder / next(iter(shards))

    def write(self, name: str, start: int, bits: Array) -> None:
        path, offset = self._places[name]
        offset += start * bits.itemsize
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(bits.data)
            file.flush()
            # This starts the write to disk now, so the final fsync has little left to wait for.
            os.posix_fadvise(file.fileno(), offset, bits.nbytes, os.POSIX_FADV_DONTNEED)
        with self._lock:
            self.written_bytes += bits.nbytes
