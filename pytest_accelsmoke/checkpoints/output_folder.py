"""A folder that appears whole or not at all."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.text import size_text


def check_destination(out: Path, sources: list[Path], overwrite: bool) -> None:
    target = Path(os.path.realpath(out))
    # A source file may be a link, and then neither the link nor what it leads to may be replaced.
    places = {place for path in sources for place in (path.resolve(), path.parent.resolve() / path.name)}
    if any(Path(os.path.normpath(place)).is_relative_to(target) for place in places):
        raise InputError(f"{out} holds the source, which a merge never changes")
    try:
        entries = list(out.iterdir())
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot use {out} as a folder: {error.strerror}") from None
    if entries and not overwrite:
        raise InputError(f"{out} exists; pass --overwrite to replace it")
    if any(entry.is_dir() for entry in entries) and not _is_merged_pipeline(out):
        raise InputError(f"{out} has folders in it, so it is not the output of a merge and is not replaced")


def _is_merged_pipeline(folder: Path) -> bool:
    """Whether each folder in it is a component that its pipeline's index names."""
    try:
        names = json.loads((folder / "model_index.json").read_bytes())
        return all(entry.name in names for entry in folder.iterdir() if entry.is_dir())
    except (OSError, ValueError, TypeError):
        return False


def check_room(folder: Path, needed: int) -> None:
    existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if free < needed:
        raise InputError(f"too little disk space for {folder}: {size_text(needed)} needed, {size_text(free)} free")


@contextmanager
def draft_of(out: Path) -> Iterator[Path]:
    """An empty folder beside `out`, removed at the end unless it was published.

    Its name is fixed, so that the next run clears what a killed one left; the lock keeps two runs apart.
    """
    draft = out.with_name(f".{out.name}.partial")
    draft.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(draft, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        _lock(descriptor, out)
        try:
            for leftover in draft.iterdir():
                shutil.rmtree(leftover) if leftover.is_dir() and not leftover.is_symlink() else leftover.unlink()
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    finally:
        os.close(descriptor)


def _lock(descriptor: int, out: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another merge is writing {out}") from None
    except OSError:
        pass  # Lustre and NFS may have no locks.


def publish(draft: Path, out: Path, overwrite: bool) -> None:
    # Without this, a crash soon after the rename could leave files of the right size, full of zeros.
    for path in filter(Path.is_file, draft.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    if not (overwrite and out.exists()):
        draft.rename(out)  # This replaces an empty folder, and no other.
        return
    previous = out.rename(out.with_name(f".{out.name}.{os.urandom(4).hex()}.old"))
    try:
        draft.rename(out)
    except BaseException:
        previous.rename(out)
        raise
    shutil.rmtree(previous)
