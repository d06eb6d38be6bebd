"""Whether torch, torch_npu, CANN and the Ascend driver are there and fit each other."""

import importlib.metadata
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.installed import (
    TorchBuild,
    dotted,
    installed_version,
    is_prerelease,
    package_folder,
    pip_command,
    pytorch_index_command,
    release,
)
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Finding, Severity

_OLDEST_SERIES, _NEWEST_SERIES = (2, 1), (2, 14)
_DEFAULT_TORCH = "2.9.0"
_FIRST_TORCH_WITH_AUTOLOAD = (2, 5)
# The releases of torch_npu that were made for each CANN, from COMPATIBILITY.en.md in Ascend/pytorch.
_MADE_FOR = {
    "8.0": "2.1.0.post4 2.1.0.post6 2.1.0.post8 2.1.0.post10 2.2.0 2.2.0.post2 2.3.1 2.3.1.post2 2.3.1.post4 2.4.0 "
    "2.4.0.post2",
    "8.1": "2.1.0.post12 2.3.1.post6 2.4.0.post4 2.5.1",
    "8.2": "2.1.0.post13 2.5.1.post1 2.6.0",
    "8.3": "2.1.0.post17 2.6.0.post3 2.7.1 2.8.0",
    "8.5": "2.6.0.post5 2.7.1.post2 2.8.0.post2 2.9.0",
    "9.0": "2.7.1.post4 2.8.0.post4 2.9.0.post2 2.10.0",
    "9.1": "2.7.1.post8 2.7.1.post10 2.9.0.post6 2.9.0.post8 2.10.0.post4 2.10.0.post6 2.11.0 2.11.0.post2 2.12.0 "
    "2.12.0.post2",
    "9.2": "2.7.1.post11 2.9.0.post9 2.10.0.post7 2.11.0.post3 2.12.0.post3 2.13.0 2.14.0",
}
_CANN_RELEASES = {version: cann for cann, versions in _MADE_FOR.items() for version in versions.split()}


def compiles_convolutions(torch_npu: str) -> bool:
    """Whether even an A2 compiles at first use. Before CANN 9, torch_npu turns internal formats on, and so it does."""
    cann = _CANN_RELEASES.get(torch_npu.partition("+")[0])
    return release(cann) < (9,) if cann else release(torch_npu) < (2, 10)


def install_command(torch_version: str = "") -> str:
    """Installs a matching pair, keeping whichever half is already there."""
    numbers = release(installed_version("torch_npu") or "")[:3]
    if not numbers and _OLDEST_SERIES <= release(torch_version)[:2] <= _NEWEST_SERIES:
        # Not every patch release of torch has a torch_npu, so pip is left to pick within the series.
        series = dotted(release(torch_version)[:2])
        return pip_command("install", f"torch=={series}.*", f"torch_npu=={series}.*")
    version = dotted(numbers) or _DEFAULT_TORCH
    return pip_command("install", f"torch=={version}", f"torch_npu=={version}.*")


def driver_version() -> str | None:
    return system.search("/usr/local/Ascend/driver/version.info", r"^Version=(\S+)")


def inspect_stack(kind: str, torch: TorchBuild, environ: Mapping[str, str]) -> Survey:
    survey = Survey()
    folder = package_folder("torch_npu")
    if folder is None:
        if kind == "npu":
            message = f"torch_npu is not installed: --accel=npu needs it beside torch {torch.version}"
            fix = install_command(torch.version)
            survey.report(Finding("package-missing", "fail", "environment", message, fix, "configure"))
        return survey
    if kind != "npu" and not _is_autoloaded(torch, environ):
        return survey

    versions = {"torch_npu": installed_version("torch_npu"), "cann": _cann_version(environ), "driver": driver_version()}
    survey.stack = {name: text for name, text in versions.items() if text and (kind == "npu" or name == "torch_npu")}
    if _lacks_cann(folder, environ):
        survey.report(_cann_missing(kind, environ))
    if not (npu := versions["torch_npu"]):
        survey.not_checked.append("torch_npu version: the package has no metadata")
        return survey
    survey.report(_judge_pair(torch.version, npu))
    if kind == "npu":
        survey.report(_judge_torch_build(torch))
        if cann := versions["cann"]:
            survey.report(_judge_cann(npu, cann))
        else:
            survey.not_checked.append("CANN version: no ascend_toolkit_install.info under $ASCEND_HOME_PATH")
    return survey


def _is_autoloaded(torch: TorchBuild, environ: Mapping[str, str]) -> bool:
    if release(torch.version) < _FIRST_TORCH_WITH_AUTOLOAD or environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return False
    return any(point.module == "torch_npu" for point in importlib.metadata.entry_points(group="torch.backends"))


def _lacks_cann(package: Path, environ: Mapping[str, str]) -> bool:
    """Whether torch_npu's native library is there and the CANN library that it links to is out of reach."""
    if not (package / "lib" / "libtorch_npu.so").exists():
        return False
    # The library's and a conda interpreter's own search paths.
    if _first_file([package / "lib", Path(sys.base_prefix, "lib")], "libhccl.so"):
        return False
    return "libhccl" not in environ.get("LD_PRELOAD", "") and system.library_folder("libhccl.so", environ) is None


def _cann_missing(kind: str, environ: Mapping[str, str]) -> Finding:
    script = _set_env_script(environ)
    if script:
        message = f"CANN's environment is not set: libhccl.so is not on the library path, though {script} exists"
        return Finding("cann-not-sourced", "fail", "environment", message, f". {shlex.quote(str(script))}", "configure")
    fix = pip_command("uninstall", "torch_npu")
    if kind == "npu":
        fix = f"Install the CANN toolkit and source its set_env.sh. On a machine with no Ascend chip: {fix}"
    message = "torch_npu is installed without CANN: libhccl.so is not on the library path, so importing torch fails"
    return Finding("cann-missing", "fail", "environment", message, fix, "configure")


def _set_env_script(environ: Mapping[str, str]) -> Path | None:
    bases = [system.locate("/usr/local/Ascend"), *([Path(environ["HOME"], "Ascend")] if "HOME" in environ else [])]
    return _first_file([base / name for base in bases for name in ("cann", "ascend-toolkit")], "set_env.sh")


def _cann_version(environ: Mapping[str, str]) -> str | None:
    home = environ.get("ASCEND_HOME_PATH", "")
    folders = [system.locate(home) if home.startswith("/usr/local/Ascend") else Path(home)] if home else []
    info = _first_file(folders, "*-linux/ascend_toolkit_install.info")
    try:
        match = re.search(r"^version=(\S+)", info.read_text(errors="replace"), re.MULTILINE) if info else None
    except OSError:
        return None
    return match[1] if match else None


def _first_file(folders: list[Path], pattern: str) -> Path | None:
    try:
        return next((path for folder in folders for path in folder.glob(pattern)), None)
    except OSError:
        return None


def _judge_pair(torch: str, npu: str) -> Finding | None:
    wanted = release(npu)[:3]
    if release(torch)[:3] == wanted:
        return None
    fix = pip_command("install", f"torch=={dotted(wanted)}")
    if wanted[:2] > _NEWEST_SERIES:
        message = f"torch_npu is newer than our table: {npu}, beside torch {torch}"
        return Finding("version-unknown", "note", "environment", message, "See torch_npu's release notes.", "none")
    may_work = release(torch)[:2] == wanted[:2] or (is_prerelease(torch) and is_prerelease(npu))
    severity: Severity = "note" if may_work else "fail"
    message = f"torch and torch_npu do not match: torch is {torch}, and torch_npu {npu} needs {dotted(wanted)}"
    return Finding("version-mismatch", severity, "environment", message, fix, "configure")


def _judge_torch_build(torch: TorchBuild) -> Finding | None:
    if not (torch.cuda or torch.hip):
        return None
    # Only some releases of torch_npu refuse such a torch, and then the import says so itself.
    message = f"torch is a GPU build: {torch.version}, and torch_npu expects the CPU build"
    fix = pytorch_index_command("CPU", f"torch=={dotted(release(torch.version))}+cpu")
    return Finding("torch-wrong-build", "note", "environment", message, fix, "configure")


def _judge_cann(npu: str, cann: str) -> Finding | None:
    wanted = _CANN_RELEASES.get(npu)
    if wanted is None:
        message = f"torch_npu is not in our table: {npu} was not compared with CANN {cann}"
        return Finding("version-unknown", "note", "environment", message, "See torch_npu's release notes.", "none")
    found = release(cann)[:2]
    if found == release(wanted):
        return None
    severity: Severity = "warn" if found < release(wanted) else "note"
    message = f"CANN does not match torch_npu: it is {cann}, and torch_npu {npu} was released with {wanted}"
    fix = f"Install CANN {wanted}."
    if fitting := [version for version, series in _CANN_RELEASES.items() if release(series) == found]:
        pair = f"torch=={dotted(release(fitting[-1]))}", f"torch_npu=={fitting[-1]}"
        fix = f"Install CANN {wanted}, or: {pip_command('install', *pair)}"
    return Finding("version-mismatch", severity, "environment", message, fix, "configure")
