"""What this interpreter has installed, read without importing it, and the commands that change that."""

import importlib.metadata
import importlib.util
import re
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from pytest_accelsmoke.host import system


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None
    hip: str | None


def installed_version(distribution: str) -> str | None:
    try:
        # An interrupted install leaves a folder with no metadata, which each Python reports in its own way.
        metadata = importlib.metadata.metadata(distribution)
        return metadata["Version"] if "Version" in metadata else None  # noqa: SIM401
    except (ImportError, OSError, TypeError, ValueError):
        return None


def package_folder(module: str) -> Path | None:
    """The folder that `import module` would load. An empty folder that an uninstall left behind does not count."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def torch_build() -> TorchBuild | None:
    """None if torch is absent or its version.py cannot be read."""
    folder = package_folder("torch")
    if folder is None:
        return None
    try:
        # Like the driver's files, it can be replaced under another root.
        source = system.read(f"{folder}/version.py") or (folder / "version.py").read_text(errors="replace")
    except OSError:
        return None
    values = dict(re.findall(r"""^(\w+)(?:\s*:[^=\n]+)?\s*=\s*['"]([^'"\n]+)['"]""", source, re.MULTILINE))
    return TorchBuild(values["__version__"], values.get("cuda"), values.get("hip")) if "__version__" in values else None


def release(version: str) -> tuple[int, ...]:
    """The leading numbers: (2, 9, 0) for 2.9.0.post2+cpu."""
    match = re.match(r"\d+(?:\.\d+)*", version)
    return tuple(map(int, match[0].split("."))) if match else ()


def dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def is_prerelease(version: str) -> bool:
    """A nightly or a build from source, whose number says little about what it fits."""
    return re.search(r"\da\d|dev|git", version) is not None


def pip_command(verb: str, *arguments: str) -> str:
    """The shell command that makes pip, or what stands in for it, act on this very interpreter."""
    python = shlex.quote(sys.executable)
    if sys.prefix == sys.base_prefix and Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED").exists():
        arguments = ("--break-system-packages", *arguments)
    has_pip = package_folder("pip") is not None
    if not has_pip and shutil.which("uv"):
        return f"uv pip {verb} --python {python} {shlex.join(arguments)}"
    if verb == "uninstall":
        arguments = ("-y", *arguments)
    command = f"{python} -m pip {verb} {shlex.join(arguments)}"
    return command if has_pip else f"{python} -m ensurepip && {command}"


def pytorch_index_command(flavour: str, requirement: str) -> str:
    """For the builds of torch that pip's default index does not carry."""
    command = pip_command("install", "--force-reinstall", requirement)
    return f"With PIP_INDEX_URL set to PyTorch's index of {flavour} wheels: {command}"
