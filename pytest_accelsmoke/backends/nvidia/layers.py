"""Where NVIDIA GPUs go missing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends import missing
from pytest_accelsmoke.backends.nvidia import builds, fabric, nvml
from pytest_accelsmoke.backends.nvidia.bus import has_gpu_off_the_bus, nvidia_gpus
from pytest_accelsmoke.backends.nvidia.identity import VISIBILITY_VARIABLE, selection
from pytest_accelsmoke.backends.nvidia.nvml import Gpu, Nvml, NvmlError
from pytest_accelsmoke.host import pci, system
from pytest_accelsmoke.host.installed import torch_build
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.host.visibility import select
from pytest_accelsmoke.results import Finding, Severity

_NOUN = "GPU"
_DOCKER_FIX = "Start it with --gpus all (NVIDIA_DRIVER_CAPABILITIES=compute,utility), or request nvidia.com/gpu."


@dataclass(frozen=True)
class _Kernel:
    """The layers below the driver's library."""

    # Without those that are set aside for virtual machines or excluded in the driver's settings.
    on_bus: list[pci.Function]
    nodes: list[str]
    usable_nodes: list[str]
    is_container: bool

    @property
    def bound(self) -> list[pci.Function]:
        return [function for function in self.on_bus if function.driver == "nvidia"]

    @property
    def given(self) -> int:
        """How many GPUs the driver should show to this process."""
        if self.is_container:
            return min(len(self.bound), len(self.usable_nodes))
        return len(self.bound) - (len(self.nodes) - len(self.usable_nodes))


def inspect_layers(environ: Mapping[str, str], torch_count: int | None) -> Survey:
    functions = nvidia_gpus()
    nodes = system.device_nodes("nvidia")
    on_bus = [function for function in functions if not function.passed_through and not _is_excluded(function)]
    kernel = _Kernel(on_bus, nodes, list(filter(system.can_open, nodes)), system.in_container())
    survey = Survey(metrics={"bus_devices": len(functions), "node_devices": len(kernel.usable_nodes)})
    if passed := [function for function in functions if function.passed_through]:
        survey.report(missing.passed_through(_NOUN, passed, len(functions)))

    try:
        library = Nvml()
        gpus = library.gpus()
    except NvmlError as error:
        survey.not_checked.append(f"GPUs that the driver sees: {error}")
        survey.report(_judge_kernel(kernel) or _judge_library(error, kernel, environ, torch_count))
        # Without NVML, the nodes still tell how many there are, but not their UUIDs.
        if kernel.usable_nodes and not re.search("GPU-|MIG-", environ.get(VISIBILITY_VARIABLE, "")):
            survey.report(select(VISIBILITY_VARIABLE, environ, [()] * len(kernel.usable_nodes)).finding())
        _note_hidden_instances(survey, len(_named_instances(environ)), torch_count)
        if torch_count == 0:
            survey.report(_judge_build(environ) or missing.torch_sees_fewer(_NOUN, max(kernel.given, 1), 0))
        return survey

    working = [gpu for gpu in gpus if not gpu.is_denied and not gpu.is_broken(bool(kernel.bound))]
    survey.metrics["driver_devices"] = len(working)
    survey.report(_judge_driver(kernel, gpus, working))
    if not working:
        return survey.report(_judge_kernel(kernel) or missing.no_accelerator("cuda", "NVIDIA GPU"))

    visible = selection([gpu for gpu in gpus if not gpu.is_denied], environ)
    survey.report(visible.finding())
    if torch_count == 0:
        survey.report(_judge_build(environ) or _judge_start(library, working, kernel))
    offered = min(len(visible.chosen), len(working))
    if any(gpu.has_mig for gpu in working):
        # With MIG anywhere, CUDA may show one instance and hide the rest.
        offered = 1
        _note_hidden_instances(survey, _count_under_mig(working, environ), torch_count)
    return survey.report(missing.torch_sees_fewer(_NOUN, offered, torch_count))


def has_mig(environ: Mapping[str, str]) -> bool:
    try:
        return bool(_named_instances(environ)) or any(gpu.has_mig for gpu in Nvml().gpus())
    except NvmlError:
        return False


def _named_instances(environ: Mapping[str, str]) -> set[str]:
    return {entry for entry in environ.get(VISIBILITY_VARIABLE, "").split(",") if entry.startswith("MIG-")}


def _count_under_mig(gpus: list[Gpu], environ: Mapping[str, str]) -> int:
    """Count the instances and whole GPUs that the job was given."""
    known = [uuid for gpu in gpus for uuid in gpu.slices]
    if named := _named_instances(environ):
        return sum(not known or any(uuid.startswith(entry) for uuid in known) for entry in named)
    chosen = (gpus[position] for position in selection(gpus, environ).chosen)
    return sum(len(gpu.slices) if gpu.has_mig else 1 for gpu in chosen)


def _note_hidden_instances(survey: Survey, given: int, torch_count: int | None) -> None:
    if torch_count and given > torch_count:
        survey.metrics["unopened_devices"] = given - torch_count
        survey.not_checked.append(f"{given - torch_count} of {given} devices: under MIG, one process cannot open all")


def _is_excluded(function: pci.Function) -> bool:
    information = f"/proc/driver/nvidia/gpus/{function.address}/information"
    return system.search(information, r"^(?:GPU Excluded|Blacklisted):\s*(\w+)") == "Yes"


def _judge_kernel(kernel: _Kernel) -> Finding | None:
    """Why the bus and the device nodes leave no GPU, if they leave none."""
    if has_gpu_off_the_bus():
        return None
    if kernel.on_bus and not kernel.bound:
        fix = "sudo modprobe nvidia; if that fails, install the NVIDIA driver for this kernel (sudo dkms autoinstall)."
        if any(function.driver == "nouveau" for function in kernel.on_bus):
            fix = "Install the NVIDIA driver, blacklist nouveau, and reboot."
        return missing.no_driver(_NOUN, len(kernel.on_bus), fix)
    if not kernel.nodes and not kernel.on_bus:
        return missing.no_accelerator("cuda", "NVIDIA GPU")
    if not kernel.nodes and kernel.is_container:
        return missing.none_given(_NOUN, len(kernel.on_bus), _DOCKER_FIX)
    if kernel.nodes and not kernel.usable_nodes:
        fix = "Ask the scheduler for a GPU (--gpus=1), restart the container, or join the group that owns the nodes."
        return missing.all_denied(_NOUN, kernel.nodes, fix)
    return None


def _judge_library(
    error: NvmlError, kernel: _Kernel, environ: Mapping[str, str], torch_count: int | None
) -> Finding | None:
    """What NVML's refusal to start says about CUDA."""
    if error.code == nvml.VERSION_MISMATCH:
        message = f"the driver's library and kernel module differ: the module is {builds.driver_version() or 'older'}"
        # CUDA may still start, but NCCL and nvidia-smi need NVML.
        severity: Severity = "warn" if torch_count else "fail"
        if kernel.is_container:
            fix = "Remove the driver's libraries from the image. If nvidia-smi fails on the host too, reboot it."
            return Finding("driver-mismatch", severity, "environment", message, fix, "configure")
        folder = system.library_folder("libnvidia-ml.so.1", environ)
        if folder != system.library_folder("libnvidia-ml.so.1", {}):
            fix = f"Take {folder} off LD_LIBRARY_PATH: it holds another driver's libnvidia-ml."
            return Finding("driver-mismatch", severity, "environment", message, fix, "configure")
        return reported("driver-mismatch", severity, "system", message, "sudo reboot", "reboot")
    if has_gpu_off_the_bus():
        return None
    if error.code == nvml.LIBRARY_NOT_FOUND:
        if system.library_folder("libcuda.so.1", environ):
            return None
        message = "the driver's libraries are missing: the GPU is there, and libcuda.so.1 is not on the library path"
        if kernel.is_container:
            return Finding("driver-incomplete", "fail", "environment", message, _DOCKER_FIX, "configure")
        fix = "Install the user-space packages of the NVIDIA driver."
        return reported("driver-incomplete", "fail", "system", message, fix, "configure")
    if torch_count != 0 or error.code == nvml.NO_PERMISSION:
        return None
    message = f"the GPU driver does not answer: NVML says {error}"
    if kernel.is_container:
        fix = "Run nvidia-smi on the host; if it works, start the container again."
        return Finding("driver-silent", "fail", "unknown", message, fix, "inspect")
    return reported("driver-silent", "fail", "system", message, "Read the kernel log (dmesg), then reboot.", "reboot")


def _judge_driver(kernel: _Kernel, gpus: list[Gpu], working: list[Gpu]) -> Finding | None:
    if broken := [gpu for gpu in gpus if gpu.is_broken(bool(kernel.bound))]:
        detail = "; ".join(f"GPU {gpu.pci or gpu.index} answers {gpu.error}" for gpu in broken)
        return missing.lost(_NOUN, len(working) + len(broken), len(working), detail)
    # An unbound GPU of another model may be a display card that this driver is too new for.
    models = {function.model for function in kernel.bound}
    if unbound := [each.address for each in kernel.on_bus if each.driver != "nvidia" and each.model in models]:
        detail = f"it is not bound to {', '.join(unbound)}"
        return missing.lost(_NOUN, len(kernel.bound) + len(unbound), len(kernel.bound), detail)
    if len(gpus) < kernel.given:
        absent = sorted({function.address for function in kernel.bound} - {gpu.pci or "" for gpu in gpus})
        detail = (
            f"missing {', '.join(absent)}" if kernel.given == len(kernel.bound) else f"expected {kernel.given} here"
        )
        return missing.lost(_NOUN, len(kernel.bound), len(working), detail)
    if 0 < len(working) < len(kernel.bound):
        return missing.withheld(_NOUN, len(kernel.bound), len(working))
    return None


def _judge_build(environ: Mapping[str, str]) -> Finding | None:
    build = torch_build()
    findings = builds.inspect_build(build, environ).findings if build else []
    return next((finding for finding in findings if finding.severity == "fail"), None)


def _judge_start(library: Nvml, gpus: list[Gpu], kernel: _Kernel) -> Finding | None:
    """Why CUDA does not start on GPUs that the driver sees."""
    if all(gpu.has_mig and not gpu.slices for gpu in gpus):
        message = "MIG is on and has no instance: CUDA can use only instances, and this process sees none"
        fix = "Create one (sudo nvidia-smi mig -cgi PROFILE -C), or turn MIG off (sudo nvidia-smi -mig 0)."
        return Finding("mig-without-instance", "fail", "environment", message, fix, "configure")
    for gpu in gpus:
        try:
            if finding := fabric.judge_registration(library.fabric(gpu), has_peers=True):
                finding.severity = "fail"
                return finding
        except NvmlError:
            continue
    if kernel.nodes and not system.exists("/dev/nvidia-uvm") and not has_gpu_off_the_bus():
        message = "the driver's UVM node is missing: CUDA needs /dev/nvidia-uvm"
        if kernel.is_container:
            return Finding("driver-incomplete", "fail", "environment", message, _DOCKER_FIX, "configure")
        return reported("driver-incomplete", "fail", "system", message, "sudo nvidia-modprobe -c 0 -u", "configure")
    return None
