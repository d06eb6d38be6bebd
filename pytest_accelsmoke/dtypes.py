"""The table of dtypes: their names in torch, in options and in files, and their sizes."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    code: str  # In a safetensors header.
    storage_class: str | None  # In a torch pickle.
    size: int
    # The least bit pattern, sign aside, that is not a finite number. None where values are not scanned.
    non_finite: int | None = None


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", "F64", "DoubleStorage", 8, 0x7FF << 52),
        DType("float32", "F32", "FloatStorage", 4, 0x7F800000),
        DType("float16", "F16", "HalfStorage", 2, 0x7C00),
        DType("bfloat16", "BF16", "BFloat16Storage", 2, 0x7F80),
        DType("float8_e5m2", "F8_E5M2", None, 1, 0x7C),
        DType("float8_e4m3fn", "F8_E4M3", None, 1, 0x7F),
        DType("float8_e5m2fnuz", "F8_E5M2FNUZ", None, 1),
        DType("float8_e4m3fnuz", "F8_E4M3FNUZ", None, 1),
        DType("float8_e8m0fnu", "F8_E8M0", None, 1),
        DType("complex64", "C64", "ComplexFloatStorage", 8),
        DType("int64", "I64", "LongStorage", 8),
        DType("int32", "I32", "IntStorage", 4),
        DType("int16", "I16", "ShortStorage", 2),
        DType("int8", "I8", "CharStorage", 1),
        DType("uint64", "U64", None, 8),
        DType("uint32", "U32", None, 4),
        DType("uint16", "U16", None, 2),
        DType("uint8", "U8", "ByteStorage", 1),
        DType("bool", "BOOL", "BoolStorage", 1),
    )
}

# The dtypes that the checks compute in: the names that options and check ids use, and torch's own.
SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}


def short_name(name: str) -> str:
    """Return `fp32` for `float32`, in any letter case. Other names come back in lower case."""
    return next((short for short, long in SHORT_NAMES.items() if long == name.lower()), name.lower())
