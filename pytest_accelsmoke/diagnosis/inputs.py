"""Finds the logs and the flight-recorder dumps under the paths that a user names."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_accelsmoke.diagnosis.job.prefixes import Origin
from pytest_accelsmoke.errors import InputError

MOST_FILES = 100_000
START_BYTES = 4096
# What else lies in a run's folder. Source files quote errors, and data can hold any text.
_NO_LOGS = frozenset(
    ".py .pyc .sh .sbatch .ipynb .md .rst .yaml .yml .toml .ini .cfg .csv .tsv .html .c .cc .cpp .cu .h .so"  # noqa: SIM905
    " .pt .pth .bin .ckpt .safetensors .distcp .npy .npz .parquet .arrow .model .zip .tar .tgz .png .jpg .wandb".split()
)
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "merges.txt")
_PACKED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\xff\xfe", b"\xfe\xff")
_CONTROL = bytes(range(1, 7)) + bytes(range(14, 27))
_TORCHRUN_TREE = re.compile(r"attempt_\d+/(\d{1,4})/[^/]+$")
_RANK_IN_NAME = re.compile(r"(?i)(local[_-]?)?rank[_-]?(\d{1,6})(?!\d)[^/]*(?:/[^/]+)?$")
_LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,6})(?:\.[A-Za-z]+)*$")


def files_under(folder: Path) -> Iterator[Path]:
    """Every plain file that may be a log or a dump, at any depth. Links to folders are not followed."""

    def refuse(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise InputError(f"cannot read {folder}: {error.strerror}")

    count = 0
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted((name for name in folders if not name.startswith((".", "__"))), key=_natural)
        for path in (Path(parent, name) for name in sorted(names, key=_natural)):
            count += 1
            if count > MOST_FILES:
                raise InputError(f"{folder} holds more than {MOST_FILES} files; name the folder of the logs")
            if path.suffix.lower() not in _NO_LOGS and path.name not in _TOKENIZER_FILES and path.is_file():
                yield path


def looks_like_log(start: bytes) -> bool:
    return start.startswith(_PACKED) or 100 * (len(start) - len(start.translate(None, _CONTROL))) <= len(start)


def writer_of(path: str) -> Origin:
    """The process that a log's path names, as in `attempt_0/3/stderr.log` or `rank3.log`."""
    if match := _TORCHRUN_TREE.search(path):
        return Origin(local_rank=int(match[1]))
    if match := _RANK_IN_NAME.search(path):
        return Origin(local_rank=int(match[2])) if match[1] else Origin(rank=int(match[2]))
    return Origin()


def rank_of_dump(path: Path) -> int:
    match = _LAST_NUMBER.search(path.name)
    if match is None:
        raise InputError(f"{path} is a flight-recorder dump, so its name must end with its rank")
    return int(match[1])


def _natural(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
