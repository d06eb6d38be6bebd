"""Reading users' small files, and writing files that others may be reading."""

import os
from pathlib import Path

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.text import decode, size_text


def working_folder() -> Path | None:
    """Return the current folder, or None if it has been deleted."""
    try:
        return Path.cwd()
    except OSError:
        return None


def read_text(path: Path, limit: int) -> str:
    """The text of a file of at most `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise InputError(f"{path} is larger than the limit of {size_text(limit)}")
    return decode(data)


def write_atomically(path: Path, text: str) -> None:
    """Replace `path` in one step, so that a reader sees the old file or the new one, whole."""
    try:
        if path.exists() and not path.is_file():
            # Renaming over /dev/stdout or a pipe would replace the node itself.
            path.write_text(text, encoding="utf-8", errors="backslashreplace")
            return
        draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")
            draft.chmod(0o644)  # Collectors run as another user.
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
