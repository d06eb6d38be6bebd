"""Whether this build of torch fits the driver and the GPU."""

import platform
import re
from collections.abc import Mapping

from pytest_accelsmoke.backends.nvidia.bus import is_jetson
from pytest_accelsmoke.backends.nvidia.nvml import Nvml, NvmlError
from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.installed import (
    TorchBuild,
    dotted,
    is_prerelease,
    pip_command,
    pytorch_index_command,
    release,
    torch_build,
)
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Finding

# The oldest driver for each major version of CUDA. Within one major version, newer runtimes work on older drivers.
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
# pip's default wheel of torch is built for CUDA 13 from 2.11 on. On aarch64 the earlier ones have no CUDA at all.
_FIRST_WITH_CUDA_13 = (2, 11)
_LAST_WITH_CUDA_12 = "2.10.0"
# The last default wheel with kernels for the GPUs below each compute capability.
_LAST_FOR_OLD_GPUS = {(7, 0): "2.7.1", (7, 5): _LAST_WITH_CUDA_12}
_OLDEST_CAPABILITY = (5, 0)


def driver_version() -> str | None:
    if version := system.search("/proc/driver/nvidia/version", r"^NVRM version:.*?\s(\d{2,}\.\d+(?:\.\d+)?)\s"):
        return version
    try:
        return str(Nvml().ask("nvmlSystemGetDriverVersion"))
    except NvmlError:
        return None


def install_command(current: str | None = None) -> str:
    """Installs a GPU build that this machine's driver can run, of the `current` version where there is one."""
    if is_jetson():
        return "Install NVIDIA's build of torch for this JetPack release."
    is_arm = platform.machine() == "aarch64"
    numbers = release(current) if current and not is_prerelease(current) else ()
    driver = driver_version()
    lacks_cuda_13 = driver is not None and release(driver) < (_OLDEST_DRIVER[13],)
    if lacks_cuda_13 and is_arm:
        return pytorch_index_command("CUDA 12", "torch")
    if lacks_cuda_13 and not () < numbers < _FIRST_WITH_CUDA_13:
        numbers = release(_LAST_WITH_CUDA_12)
    elif is_arm and numbers < _FIRST_WITH_CUDA_13:
        numbers = ()
    # Three equals signs, since 2.9.0+cpu satisfies ==2.9.0.
    requirement = f"torch==={dotted(numbers)}" if numbers else "torch"
    return pip_command("install", *(["--force-reinstall"] if current else []), requirement)


def inspect_build(torch: TorchBuild, environ: Mapping[str, str]) -> Survey:
    driver = driver_version()
    survey = Survey(stack={name: text for name, text in (("cuda", torch.cuda), ("driver", driver)) if text})
    if torch.cuda is None:
        survey.report(cpu_build(torch, install_command(torch.version)))
    elif driver is None or is_jetson():
        survey.not_checked.append("torch's CUDA against the driver: no version of a desktop or server driver found")
    else:
        survey.report(_judge_driver(torch.version, torch.cuda, driver, environ))
    return survey


def cpu_build(torch: TorchBuild, fix: str) -> Finding:
    message = f"this torch is a CPU build: {torch.version} was compiled without CUDA"
    return Finding("torch-cpu-build", "fail", "environment", message, fix, "configure")


def inspect_architecture(built_for: list[str], capability: tuple[int, int], cuda: str) -> Finding | None:
    """A finding if none of the targets in `torch.cuda.get_arch_list()` can run on a GPU of this capability."""
    targets = [match for name in built_for if (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name))]
    if not targets:
        return None
    needs_compiling = False
    for form, major, minor, suffix in (target.groups() for target in targets):
        built = (int(major), int(minor))
        fits = built == capability if suffix == "a" else built[0] == capability[0] and built <= capability
        if fits and form == "sm":
            return None
        needs_compiling |= form == "compute" and (fits or (not suffix and built <= capability))

    seen = f"it is sm_{capability[0]}{capability[1]}, and this CUDA {cuda} build has {' '.join(built_for)}"
    fix = _architecture_fix(capability, is_too_old=all(capability < (int(t[2]), int(t[3])) for t in targets))
    if needs_compiling:
        message = f"torch must compile its kernels for this GPU: {seen}"
        return Finding("architecture-compiled", "note", "environment", message, fix, "configure")
    message = f"torch has no kernels for this GPU: {seen}"
    return Finding("architecture-unsupported", "fail", "environment", message, fix, "configure")


def _architecture_fix(capability: tuple[int, int], is_too_old: bool) -> str:
    from_source = f"Build torch from source with TORCH_CUDA_ARCH_LIST={dotted(capability)}."
    if capability < _OLDEST_CAPABILITY:
        return from_source
    last = next((version for limit, version in _LAST_FOR_OLD_GPUS.items() if capability < limit), None)
    if last:
        return pip_command("install", "--force-reinstall", f"torch==={last}")
    build = torch_build()
    # A GPU that is too old only for this build needs the usual wheel; one that is too new needs the newest.
    return install_command(build.version if build and is_too_old else "newest")


def _judge_driver(torch: str, cuda: str, driver: str, environ: Mapping[str, str]) -> Finding | None:
    oldest = _OLDEST_DRIVER.get((*release(cuda), 0)[0])
    if oldest is None:
        message = f"torch's CUDA is not in our table: {cuda} was not compared with driver {driver}"
        return Finding("version-unknown", "note", "environment", message, "See CUDA's release notes.", "none")
    if release(driver) >= (oldest,):
        return None
    seen = f"it is {driver}, and CUDA {cuda} needs {oldest} or later"
    upgrade = f"Upgrade the NVIDIA driver to {oldest} or later."
    if _has_newer_libcuda(oldest, environ):
        message = f"CUDA runs on a forward-compatibility library: the driver is older; {seen}"
        return Finding("driver-too-old", "note", "environment", message, upgrade, "none")
    fix = install_command(torch) if release(driver) >= (_OLDEST_DRIVER[12],) else upgrade
    return Finding(
        "driver-too-old", "fail", "environment", f"the driver is too old for torch: {seen}", fix, "configure"
    )


def _has_newer_libcuda(oldest: int, environ: Mapping[str, str]) -> bool:
    """Whether the loader may take libcuda from a cuda-compat package, which lets new CUDA run on an old driver."""
    if re.search(r"compat[^\0]*/libcuda\.so", system.read("/etc/ld.so.cache")):
        return True
    folder = system.library_folder("libcuda.so.1", environ)
    names = [path.name.removeprefix("libcuda.so.") for path in folder.glob("libcuda.so.*")] if folder else []
    return any(release(name) >= (oldest,) for name in names)
