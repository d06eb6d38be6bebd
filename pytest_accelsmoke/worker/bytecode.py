"""A private bytecode cache, for images that ship torch without .pyc files and so compile it at every start."""

import importlib.util
import os
import stat
import sys
import zlib
from pathlib import Path

CACHE_VARIABLE = "ACCELSMOKE_CACHE"


def use_private_cache() -> None:
    """Call before `import torch`. Does nothing if torch has bytecode, or if no safe folder is to be had."""
    try:
        folder = _cache_folder()
    except (OSError, RuntimeError, ValueError, ImportError):
        return
    if folder is not None:
        sys.pycache_prefix = str(folder)
        sys.dont_write_bytecode = False


def _cache_folder() -> Path | None:
    choice = os.environ.get(CACHE_VARIABLE, "")
    if choice.lower() in ("off", "0", "no", "false"):
        return None
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None or Path(importlib.util.cache_from_source(spec.origin)).exists():
        return None
    package = Path(spec.origin).parent
    if not sys.dont_write_bytecode and (sys.pycache_prefix or os.access(package, os.W_OK)):
        return None  # Python is about to write its own.
    root = Path(choice) if choice else Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "accelsmoke")
    # Images reset file times, which Python relies on to notice a changed source; so each torch has its own folder.
    build = zlib.crc32((package / "version.py").read_bytes() + sys.version.encode())
    folder = root.resolve() / f"bytecode-{build:08x}"
    return folder if root.is_absolute() and _make_private(folder) else None


def _make_private(folder: Path) -> bool:
    """Create `folder`, unless another user could put code in it: that code may run as root."""
    for path in [*reversed(folder.parents), folder]:
        if not os.path.lexists(path):
            path.mkdir(mode=0o700, exist_ok=True)
        status = path.lstat()
        others_may_write = status.st_mode & 0o022 and not status.st_mode & stat.S_ISVTX
        if not stat.S_ISDIR(status.st_mode) or status.st_uid not in (0, os.geteuid()) or others_may_write:
            return False
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077
