"""Opening a checkpoint's file: telling its format by the first bytes, and turning any trouble into `Damage`."""

import json
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile

from pytest_accelsmoke.checkpoints.findings import Damage, finding
from pytest_accelsmoke.checkpoints.formats.foreign import START_BYTES, foreign_format
from pytest_accelsmoke.checkpoints.tensors import Checkpoint, Shape
from pytest_accelsmoke.text import size_text

# The limit of the safetensors library, applied to every kind of index.
MAX_HEADER_BYTES = 100_000_000
MAX_DIMENSIONS = 32

FileKind = Literal["zip", "legacy", "pickle", "safetensors", "json"]

# What a parser raises when an index holds something other than its format promises.
_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    NotImplementedError,
    EOFError,
    BadZipFile,
    struct.error,
    re.error,
)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Damage("missing-file", path, f"is not in {path.parent}") from None
    except OSError as error:
        raise Damage("unreadable-file", path, f"cannot be read ({error.strerror})") from None
    except _MALFORMED as error:
        reason = f"no entry {error}" if isinstance(error, KeyError) else str(error)
        raise Damage("damaged-header", path, f"cannot be parsed ({reason[:200]})") from None


def file_kind(path: Path) -> FileKind:
    with reading(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise Damage("unreadable-file", path, "is not a regular file")
        with path.open("rb") as file:
            start = file.read(START_BYTES)
    if not start:
        raise Damage("empty-file", path, "has 0 bytes")
    # A safetensors length may begin with any byte, `<` and `{` included, so it is told first.
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if description := foreign_format(path, start):
        raise other_format(path, description)
    if start.startswith(b"PK\3\4"):
        return "zip"
    if start.startswith(b"\x80"):
        return "legacy" if b"\x8a\x0a\x6c\xfc\x9c\x46" in start[:20] else "pickle"
    text = start.decode(json.detect_encoding(start), errors="replace").lstrip().lower()
    if text.startswith("version https://git-lfs"):
        raise Damage("lfs-pointer", path, "is only the pointer")
    if text.startswith("<") and text[:9].replace("\n", "").isprintable():
        raise Damage("html-page", path, "is a web page")
    if start[8:9] == b"{":
        return "safetensors"
    if text.startswith("{"):
        return "json"
    if len(start) < 9:
        raise Damage("cut-off-file", path, f"has only {len(start)} bytes")
    raise foreign_file(path, "zeros" if not any(start[:9]) else repr(start[:9]))


def refuse_failed_download(path: Path) -> None:
    """Name a Git LFS pointer or a web page in place of a file of any format. A vocabulary may start with `<s>`."""
    with reading(path), path.open("rb") as file:
        start = file.read(START_BYTES).lstrip().lower()
    if start.startswith((b"version https://git-lfs", b"<!doctype html", b"<html")):
        file_kind(path)  # It raises the finding for each of these.


def other_format(path: Path, description: str) -> Damage:
    fix = "Check it with the tool that wrote it, or give the safetensors or torch file that it was made from."
    return Damage("unsupported-layout", path, f"is {description}, a format that is not read", fix=fix)


def foreign_file(path: Path, start: str) -> Damage:
    return Damage("damaged-header", path, f"is neither safetensors nor a torch file (it starts with {start})")


def check_header_size(path: Path, size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise Damage("damaged-header", path, f"has an index of {size_text(size)}, past the limit of 100 MB")


def read_json(path: Path, checkpoint: Checkpoint) -> dict[str, Any]:
    """Read a JSON object. Its loader takes plain UTF-8 alone, so any other encoding is noted as a loader's fault."""
    with reading(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise Damage("unreadable-file", path, "is not a regular file")
        check_header_size(path, path.stat().st_size)
        data = path.read_bytes()
        try:
            content = json.loads(data)
        except ValueError as error:
            if not data or data.lstrip().startswith((b"<", b"version https")):
                file_kind(path)  # It names an empty file, a web page and a Git LFS pointer.
            if not data.rstrip().endswith(b"}") and data.lstrip().startswith(b"{"):
                raise Damage("cut-off-file", path, f"ends after {len(data)} bytes, inside its JSON") from None
            raise Damage("damaged-header", path, f"is not JSON ({error})") from None
    if not isinstance(content, dict):
        raise Damage("damaged-header", path, "holds no JSON object")
    if (encoding := json.detect_encoding(data)) != "utf-8":
        how = "starts with a byte-order mark" if encoding == "utf-8-sig" else f"is in {encoding.upper()}"
        fix = "Save it as UTF-8 without a byte-order mark."
        checkpoint.loader_faults.append(finding("unloadable-file", f"{path.name} {how}", path, fix=fix))
    return content


def as_sizes(values: Any) -> Shape:
    """A shape, strides or offsets from an index."""
    if not isinstance(values, (list, tuple)) or len(values) > MAX_DIMENSIONS:
        raise ValueError("a shape is not a short list")
    if not all(type(value) is int and 0 <= value < 1 << 63 for value in values):
        raise ValueError("a size is not a whole number")
    return tuple(values)


def file_beside(index: Path, name: str) -> Path:
    """The file that an index names, which must not lead out of its folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise Damage("damaged-header", index, f"names a file outside its folder, {name}")
    return index.parent / name
