"""Reads a log as it comes (compressed, UTF-16, coloured) in blocks of whole lines, in bounded memory."""

import codecs
import importlib
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

from pytest_accelsmoke.errors import InputError

BLOCK_BYTES = 256 * 1024
# A line longer than a block is cut into pieces that overlap by this much, so that no message is cut in all of them.
OVERLAP_BYTES = 1024

_DECOMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh91AY&SY": "bz2", b"\xfd7zXZ\x00": "lzma"}
_UNSUPPORTED = {b"\x28\xb5\x2f\xfd": "zstdcat", b"PK\x03\x04": "unzip -p"}
# Colour codes: raw, or as JSON and syslog escape them. One pattern each, since a fixed start is found far faster.
_COLOURS = {start: re.compile(re.escape(start) + rb"\[[0-9;?]*[A-Za-z]") for start in (b"\x1b", b"\\u001b", b"#033")}
# JSON logs and printed exceptions hold whole tracebacks on one line. A Windows path (\numpy\core) is no such break.
_ESCAPED_NEWLINE = re.compile(rb"\\n(?![a-z_]\w{0,60}(?:\\|\.(?:dll|py)))(?:\\t)?")


class DamagedLogError(InputError):
    """The rest of a compressed log cannot be read. The blocks before it are sound."""


def read_blocks(stream: IO[bytes], name: str) -> Iterator[bytes]:
    return whole_lines(_as_utf8(_decompressed(stream, name)))


def whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Blocks that end with a line. In them LF ends a line of the file, and CR a line within one."""
    rest = b""
    has_lf = False
    for chunk in chunks:
        data = rest + chunk
        has_lf = has_lf or b"\n" in data
        end = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1
        if end:
            block, rest = data[:end], data[end:]
        elif len(data) >= BLOCK_BYTES:
            block, rest = data, data[-OVERLAP_BYTES:]
        else:
            block, rest = b"", data
        if block:
            yield _plain(block if has_lf else block.replace(b"\r", b"\n"))
    if rest:
        yield _plain(rest)


def _plain(block: bytes) -> bytes:
    for start, colour in _COLOURS.items():
        if start[:1] in block:
            block = colour.sub(b"", block)
    if b"\\" in block:
        block = _ESCAPED_NEWLINE.sub(b"\r", block)
    # A shell that appends UTF-16 to a UTF-8 file leaves a zero byte beside each letter.
    return block.replace(b"\0", b"")


def _decompressed(stream: IO[bytes], name: str) -> Iterator[bytes]:
    start = stream.read(BLOCK_BYTES)
    for magic, command in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise InputError(f"cannot unpack {name}; try `{command} FILE | accelsmoke explain`")
    module = next((module for magic, module in _DECOMPRESSORS.items() if start.startswith(magic)), None)
    if module is None:
        return chain([start], iter(lambda: stream.read(BLOCK_BYTES), b""))
    return _unpack(module, _Rewound(start, stream), name)


def _unpack(module_name: str, stream: io.RawIOBase, name: str) -> Iterator[bytes]:
    module = importlib.import_module(module_name)
    chunk = b""
    try:
        with module.open(stream) as file:
            # Unlike `read`, `read1` loses nothing of what came before a damaged spot.
            while piece := file.read1(BLOCK_BYTES):
                chunk += piece
                if len(chunk) >= BLOCK_BYTES:
                    yield chunk
                    chunk = b""
    except MemoryError:
        raise InputError(f"unpacking {name} needs more memory than there is") from None
    except (EOFError, OSError, zlib.error, getattr(module, "LZMAError", OSError)) as error:
        yield chunk + b"\n"
        raise DamagedLogError(f"{name} is cut short or damaged: {error}") from None
    yield chunk


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, start: bytes, stream: IO[bytes]) -> None:
        self._start = io.BytesIO(start)
        self._stream = stream

    def read(self, size: int = -1) -> bytes:
        return self._start.read(size) or self._stream.read(size)


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    start = next(chunks, b"")
    # A log that was truncated while open starts with a run of zero bytes, which would pass for UTF-32.
    encoding = "utf-8" if start.startswith(b"\0\0") else json.detect_encoding(start)
    if encoding.startswith("utf-8"):
        return chain([start.removeprefix(codecs.BOM_UTF8)], chunks)
    return (text.encode() for text in codecs.iterdecode(chain([start], chunks), encoding, errors="replace"))
