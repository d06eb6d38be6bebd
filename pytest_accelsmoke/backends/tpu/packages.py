"""Whether torch, torch_xla (or TorchTPU) and libtpu fit each other."""

import importlib.metadata
from collections.abc import Mapping

from pytest_accelsmoke.host.installed import (
    TorchBuild,
    dotted,
    installed_version,
    is_prerelease,
    package_folder,
    pip_command,
    release,
)
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Finding, Severity

_OLDEST_XLA, _NEWEST_XLA = (2, 4), (2, 9)
_LIBTPU_PINS = {"2.6.0": "0.0.7.1", "2.7.0": "0.0.11.1", "2.8.1": "0.0.17", "2.9.0": "0.0.21"}
_TORCH_TPU_OLDEST_TORCH = (2, 11)


def uses_torch_tpu() -> bool:
    """Whether TorchTPU is installed, and so serves TPUs. Sophgo's package of the same name has no such entry point."""
    try:
        entries = importlib.metadata.distribution("torch-tpu").entry_points
    except importlib.metadata.PackageNotFoundError:
        return False
    return any(entry.group == "torch.backends" and entry.module == "torch_tpu._loader" for entry in entries)


def install_command(kind: str, torch_version: str = "") -> str:
    """Installs a matching pair, keeping whichever half is already there."""
    if kind == "tpu" and uses_torch_tpu():
        return pip_command("install", "torch_tpu", f"torch>={dotted(_TORCH_TPU_OLDEST_TORCH)}")
    series = release(installed_version("torch_xla") or "")[:2]
    if not series:
        wanted = release(torch_version)[:2]
        series = wanted if _OLDEST_XLA <= wanted <= _NEWEST_XLA else _NEWEST_XLA
    extra = "[tpu]" if kind == "tpu" else ""
    return pip_command("install", f"torch=={dotted(series)}.*", f"torch_xla{extra}=={dotted(series)}.*")


def inspect_stack(kind: str, torch: TorchBuild, environ: Mapping[str, str]) -> Survey:
    names = ("torch_xla", "torch_tpu", "libtpu", "libtpu_nightly")
    survey = Survey(stack={name: version for name in names if (version := installed_version(name))})
    fix = install_command(kind, torch.version)
    if kind == "tpu" and uses_torch_tpu():
        if release(torch.version) < _TORCH_TPU_OLDEST_TORCH:
            message = (
                f"torch is too old for TorchTPU: {torch.version}, expected {dotted(_TORCH_TPU_OLDEST_TORCH)} or later"
            )
            survey.report(Finding("version-mismatch", "fail", "environment", message, fix, "configure"))
    elif package_folder("torch_xla") is None:
        message = f"torch_xla is not installed: --accel={kind} needs it beside torch {torch.version}"
        survey.report(Finding("package-missing", "fail", "environment", message, fix, "configure"))
    elif xla := survey.stack.get("torch_xla"):
        survey.report(_judge_pair(torch.version, xla, fix))
        if kind == "tpu" and not environ.get("TPU_LIBRARY_PATH"):
            survey.report(_judge_libtpu(xla, survey.stack.get("libtpu"), fix))
    else:
        survey.not_checked.append("torch_xla version: the package has no metadata")
    return survey


def _judge_pair(torch: str, xla: str, fix: str) -> Finding | None:
    series = release(xla)[:2]
    if release(torch)[:2] == series:
        return None
    if series > _NEWEST_XLA:
        message = f"torch_xla is newer than our table: {xla}, beside torch {torch}"
        return Finding("version-unknown", "note", "environment", message, f"If it does not import: {fix}", "none")
    severity: Severity = "note" if is_prerelease(torch) and is_prerelease(xla) else "fail"
    message = f"torch and torch_xla do not match: torch is {torch}, and torch_xla {xla} needs {dotted(series)}"
    return Finding("version-mismatch", severity, "environment", message, fix, "configure")


def _judge_libtpu(xla: str, libtpu: str | None, fix: str) -> Finding | None:
    folder = package_folder("torch_xla")
    is_bundled = folder is not None and (folder / "lib" / "libtpu.so").exists()
    if package_folder("libtpu") is None and not is_bundled:
        message = f"libtpu is not installed: without it torch_xla {xla} falls back to the CPU"
        return Finding("package-missing", "fail", "environment", message, fix, "configure")
    pin = _LIBTPU_PINS.get(xla)
    if pin is None or libtpu is None or release(libtpu) == release(pin):
        return None
    severity: Severity = "warn" if release(libtpu) < release(pin) else "note"
    message = f"libtpu does not match torch_xla: it is {libtpu}, and torch_xla {xla} was released with {pin}"
    return Finding(
        "version-mismatch", severity, "environment", message, pip_command("install", f"libtpu=={pin}"), "configure"
    )
