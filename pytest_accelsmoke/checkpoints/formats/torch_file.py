"""What `torch.save` writes: the zip format, and the legacy one of five pickles and raw data."""

import io
import math
import mmap
import os
import re
import struct
import zipfile
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, cast

from pytest_accelsmoke.checkpoints.findings import Damage
from pytest_accelsmoke.checkpoints.formats import pickles
from pytest_accelsmoke.checkpoints.formats.foreign import foreign_archive
from pytest_accelsmoke.checkpoints.formats.opening import (
    as_sizes,
    check_header_size,
    file_kind,
    foreign_file,
    other_format,
    reading,
)
from pytest_accelsmoke.checkpoints.formats.pickles import Stub
from pytest_accelsmoke.checkpoints.tensors import Block, Checkpoint, Shape, Storage, Tensor
from pytest_accelsmoke.dtypes import DTYPES, DType

# A stride of 0 lets a few bytes stand for a tensor of any size.
MAX_REPEATED_VALUES = 1 << 30

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_BY_STORAGE_CLASS = {dtype.storage_class: dtype for dtype in DTYPES.values() if dtype.storage_class}
# Storages whose tensors are not read, but must be stepped over in a legacy file.
_OTHER_ELEMENT_SIZES = {"ComplexDoubleStorage": 16, "QInt32Storage": 4}
_PLAIN_TENSORS = {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_npu_tensor"}
_HOLDING_A_TENSOR = {"_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_device_tensor_from_cpu_tensor"}
_WEIGHTS_ONLY = re.compile(
    r"collections\.(OrderedDict|Counter)|_codecs\.encode|(builtins|__builtin__)\.(set|bytearray|complex)"
    r"|torch\.(?!nn\.modules\.|optim\.).*"
)
_SCALAR_FORMATS = {"float32": "<f", "float64": "<d", "int64": "<q", "int32": "<i"}


@dataclass
class TorchFile:
    path: Path
    root: Any
    # By their key in the pickle; in a zip, the other members too.
    storages: dict[str, Storage]
    # The file's stem when it was saved. "archive" if it had none, and None in the legacy format.
    saved_as: str | None = None
    # The classes and functions that its pickle calls for.
    needs: frozenset[str] = frozenset()

    @property
    def refused_by_weights_only(self) -> list[str]:
        """What `torch.load(weights_only=True)` would stop at. Names that some release of torch allows are left out."""
        return sorted(name for name in self.needs if not _WEIGHTS_ONLY.fullmatch(name))

    def tensor(self, value: Any, name: str | None = None) -> Tensor | None:
        """The tensor that a value of the pickle stands for; None if it is no dense tensor."""
        if isinstance(value, Stub) and value.name in _HOLDING_A_TENSOR:
            value = value.arguments[0]
        if isinstance(value, Stub) and value.name == "_rebuild_from_type_v2":
            value = Stub(value.arguments[0].name, value.arguments[2])
        if isinstance(value, Stub) and value.name == "_rebuild_meta_tensor_no_storage":
            raise Damage("no-weights", self.path, f"was saved on the meta device, so {name} has no values", name)
        if not isinstance(value, Stub) or value.name not in _PLAIN_TENSORS:
            return None
        reference, start, shape, strides = value.arguments[:4]
        _, storage_class, key = reference.arguments[0][:3]
        if value.name == "_rebuild_tensor_v3":
            dtype = DTYPES.get(value.arguments[6].name)
        else:
            dtype = _BY_STORAGE_CLASS.get(storage_class.name)
        if dtype is None:
            return None
        if not isinstance(key, str) or key not in self.storages:
            raise Damage("damaged-header", self.path, f"has no data for {name or 'a tensor'}", name)
        return Tensor.whole(_view(self.storages[key], dtype, as_sizes([start])[0], as_sizes(shape), as_sizes(strides)))

    def number(self, value: Any) -> int | None:
        """A count, which optimizers keep as a number or as a tensor of one element."""
        tensor = self.tensor(value)
        if tensor and tensor.numel == 1 and tensor.dtype.name in _SCALAR_FORMATS:
            (value,) = struct.unpack(_SCALAR_FORMATS[tensor.dtype.name], first_bytes(tensor.blocks[0]))
        return int(value) if isinstance(value, (int, float)) and math.isfinite(value) else None


def first_bytes(block: Block, limit: int = 4096) -> bytes:
    with block.storage.path.open("rb") as file:
        return os.pread(file.fileno(), min(limit, block.numel * block.dtype.size), block.file_offset)


def has_varied_values(block: Block) -> bool:
    """Equal data on two ranks is no evidence of a copy if it is a start value, such as all zeros."""
    start, size = first_bytes(block), block.dtype.size
    return start != start[:size] * (len(start) // size)


def _view(storage: Storage, dtype: DType, start: int, shape: Shape, strides: Shape) -> Block:
    if 0 in shape:
        return Block(storage, dtype, 0, shape)
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (last + 1) * dtype.size > storage.size:
        raise ValueError("a tensor reaches past the end of its storage")
    if math.prod(shape) > max(storage.size, MAX_REPEATED_VALUES):
        raise ValueError(f"a tensor repeats a small storage to more than {MAX_REPEATED_VALUES} values")
    row_major = all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
    return Block(storage, dtype, start, shape, None if row_major else strides)


def read_torch_file(path: Path, checkpoint: Checkpoint) -> TorchFile:
    kind = file_kind(path)
    with reading(path), path.open("rb") as stream:
        if kind == "zip":
            file = read_zip(path, stream)
        elif kind == "legacy":
            file = _read_legacy(path, stream)
        elif kind == "pickle" and os.pread(stream.fileno(), 1, path.stat().st_size - 1) == b".":
            raise other_format(path, "a plain pickle, which torch.save did not write")
        else:
            raise foreign_file(path, f"the marks of {kind}")
    if kind == "legacy":
        checkpoint.could_not_check("changed bytes: torch's legacy format has no checksum")
    elif all(storage.crc is None for storage in file.storages.values()):
        checkpoint.could_not_check("changed bytes: saved with torch's CRCs turned off")
    checkpoint.files.append(path)
    checkpoint.storages += file.storages.values()
    return file


def read_zip(path: Path, stream: IO[bytes], base: int = 0) -> TorchFile:
    """`stream` holds one archive, which lies at `base` in the file."""
    end = stream.seek(0, os.SEEK_END)
    try:
        with zipfile.ZipFile(stream) as archive:
            members = [member for member in archive.infolist() if not member.filename.endswith("/")]
    except (zipfile.BadZipFile, OSError):
        stream.seek(max(0, end - 22))
        if stream.read(4) == b"PK\5\6":
            raise Damage("damaged-header", path, "has a damaged zip directory") from None
        raise Damage("cut-off-file", path, f"ends after {base + end} bytes, without its zip directory") from None
    if description := foreign_archive([member.filename for member in members]):
        raise other_format(path, description)
    saved_as = members[0].filename.partition("/")[0]
    named = {member.filename.removeprefix(f"{saved_as}/"): member for member in members}
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise Damage("unsupported-layout", path, "is a compressed zip, so it was packed again")
    # After set_crc32_options(False) every CRC is 0.
    has_crcs = named["data.pkl"].CRC != 0
    storages = {}
    for name, member in named.items():
        stream.seek(max(0, member.header_offset))
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
        offset = member.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        if magic != b"PK\3\4" or member.header_offset < 0 or offset + member.file_size > end:
            raise Damage("damaged-header", path, f"does not have {name} where its zip directory says")
        crc = member.CRC if has_crcs else None
        storages[name.removeprefix("data/")] = Storage(path, base + offset, member.file_size, crc)

    def content(name: str) -> bytes:
        storage = storages[name]
        check_header_size(path, storage.size)
        stream.seek(storage.offset - base)
        data = stream.read(storage.size)
        if storage.crc not in (None, zlib.crc32(data)):
            raise Damage("bad-crc", path, f"has changed bytes in its index, {name}")
        return data

    if "byteorder" in storages and content("byteorder") == b"big":
        raise Damage("unsupported-layout", path, "was saved on a big-endian machine")
    root, needs = _parse(content("data.pkl"))
    return TorchFile(path, root, storages, saved_as, needs)


# The ranks of one save mostly write the same pickle, byte for byte.
@lru_cache(maxsize=2)
def _parse(data: bytes) -> tuple[Any, frozenset[str]]:
    needs: set[str] = set()
    return pickles.load(io.BytesIO(data), needs=needs), frozenset(needs)


def _read_legacy(path: Path, file: IO[bytes]) -> TorchFile:
    # A map never reads more than is there, whatever length a damaged pickle claims.
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        references: list[Any] = []
        needs: set[str] = set()
        try:
            _, _, system, root, keys = (pickles.load(cast(IO[bytes], mapped), references, needs) for _ in range(5))
        except ValueError:
            if mapped.tell() == len(mapped):
                raise Damage("cut-off-file", path, "ends inside its index") from None
            raise
        if not system["little_endian"]:
            raise Damage("unsupported-layout", path, "was saved on a big-endian machine")
        position, end = mapped.tell(), len(mapped)
    sizes = {
        reference[2]: (*as_sizes([reference[4]]), _element_size(reference[1].name))
        for reference in references
        if reference[0] == "storage" and isinstance(reference[2], str)
    }
    if not all(isinstance(key, str) for key in keys):
        raise ValueError("a storage key is not text")
    expected = position + sum(8 + math.prod(sizes[key]) for key in keys)
    if end < expected:
        raise Damage("cut-off-file", path, f"has {end} bytes of {expected}")
    storages = {}
    for key in keys:
        count, element_size = sizes[key]
        if int.from_bytes(os.pread(file.fileno(), 8, position), "little") != count:
            raise ValueError(f"storage {key} has another length than the index says")
        storages[key] = Storage(path, position + 8, count * element_size)
        position += 8 + count * element_size
    return TorchFile(path, root, storages, needs=frozenset(needs))


def _element_size(storage_class: str) -> int:
    dtype = _BY_STORAGE_CLASS.get(storage_class)
    return dtype.size if dtype else _OTHER_ELEMENT_SIZES.get(storage_class, 1)
