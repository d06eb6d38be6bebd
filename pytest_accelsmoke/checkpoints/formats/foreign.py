"""Formats that are known but not read, so that a whole file of one is never called damaged."""

import re
from pathlib import Path

# Enough to reach the mark of a tar archive.
START_BYTES = 512

_BY_START = {
    rb"GGUF": "a GGUF file",
    rb"lmgg|fmgg|tjgg|algg": "a GGML file",
    rb"\x93NUMPY": "a NumPy npy file",
    rb"\x89HDF\r\n": "an HDF5 file, as Keras writes",
    rb"....TFL3": "a TensorFlow Lite file",
    rb"....ET\d\d": "an ExecuTorch program",
    rb"....ORTM": "an ONNX Runtime file",
    rb"ftrt|ptrt": "a TensorRT engine",
    # A protobuf that begins with a small IR version, and then the producer, the domain, a version or the graph.
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x3a]": "an ONNX model",
    rb"\x1f\x8b\x08": "a gzip archive",
    rb"\x28\xb5\x2f\xfd": "a Zstandard archive",
    rb"\xfd7zXZ\0": "an xz archive",
    rb"BZh[1-9]1AY": "a bzip2 archive",
    rb"7z\xbc\xaf\x27\x1c": "a 7-Zip archive",
    rb".{257}ustar": "a tar archive, as NeMo writes",
}
# These have no mark of their own, so the name must agree with the first byte.
_BY_NAME = {
    r".*\.msgpack": (rb"[\x81-\x8f\xde\xdf]", "a Flax msgpack file"),
    r".*\.ckpt": (rb"\x0a..", "a MindSpore checkpoint"),
    r".*\.pb": (rb"[\x08\x0a]", "a TensorFlow graph"),
    r".*\.(data-\d{5}-of-\d{5}|index)": (rb"", "a part of a TensorFlow checkpoint"),
    r".*\.onnx[._]data": (rb"", "the weights of an ONNX model"),
}
_FOREIGN_NAME = re.compile(
    r".*\.(gguf|ggml|npz|npy|onnx|ort|h5|hdf5|keras|msgpack|tflite|pte|pt2|engine|plan|nemo|pb|pdparams"
    r"|data-\d{5}-of-\d{5})",
    re.IGNORECASE,
)
# Files that show whose checkpoint a folder is.
_FOLDER_MARKS = {
    r"_CHECKPOINT_METADATA|manifest\.ocdbt": "an Orbax checkpoint",
    r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors": "a distributed checkpoint whose chunks are safetensors",
    r"__\d+\.metadata": "a distributed checkpoint with an index for each rank",
}


def foreign_format(path: Path, start: bytes) -> str | None:
    """Name the format of a file that begins with `start`, if it is another tool's."""
    if start.startswith(b"PK\3\4"):
        first_member = start[30 : 30 + int.from_bytes(start[26:28], "little")]
        return "a NumPy npz archive" if first_member.endswith(b".npy") else None
    for name, (pattern, description) in _BY_NAME.items():
        if re.fullmatch(name, path.name, re.IGNORECASE) and re.match(pattern, start, re.DOTALL):
            return description
    return next((what for pattern, what in _BY_START.items() if re.match(pattern, start, re.DOTALL)), None)


def foreign_archive(members: list[str]) -> str | None:
    """Name a zip archive with these members, unless torch.save wrote it."""
    names = {member.partition("/")[2] or member for member in members}
    if "constants.pkl" in names:
        return "a TorchScript archive"
    if "archive_format" in names:
        return "a torch.export archive"
    if "model.weights.h5" in names:
        return "a Keras archive"
    # Either member is enough: a changed byte in the other's name is damage.
    return None if names & {"data.pkl", "version"} else "a zip archive that torch.save did not write"


def has_foreign_name(name: str) -> bool:
    return bool(_FOREIGN_NAME.fullmatch(name))


def foreign_folder(name: str) -> str | None:
    """Name the layout of a folder that has a file of this name, if it is one that is not read."""
    return next((what for pattern, what in _FOLDER_MARKS.items() if re.fullmatch(pattern, name)), None)
