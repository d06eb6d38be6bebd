"""AMD GPUs, through torch.cuda in torch's ROCm builds."""

from collections.abc import Mapping
from dataclasses import replace

from pytest_accelsmoke.backends.amd import bus, layers
from pytest_accelsmoke.backends.base import Inventory, Unusable
from pytest_accelsmoke.backends.nvidia import builds
from pytest_accelsmoke.backends.nvidia.backend import TORCH_SWITCHES, CudaBackend
from pytest_accelsmoke.backends.nvidia.bus import nvidia_gpus
from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.installed import TorchBuild, pytorch_index_command
from pytest_accelsmoke.host.readings import Monitor, Needs
from pytest_accelsmoke.host.variables import SLOW, WAITS, Switch, inspect_interfaces
from pytest_accelsmoke.results import Finding, Inspection


class RocmBackend(CudaBackend):
    switches = (
        *TORCH_SWITCHES,
        Switch("HIP_LAUNCH_BLOCKING", SLOW, WAITS),
        Switch("AMD_SERIALIZE_KERNEL", SLOW, WAITS),
    )
    # A plain `amd-smi metric` would read `xgmi_error`, which clears it.
    support_commands = (
        ("amd-smi", "static"),
        ("amd-smi", "metric", "--ecc", "--pcie", "--power", "--temperature"),
        ("amd-smi", "bad-pages"),
    )

    def count_on_bus(self) -> int | None:
        gpus = bus.amd_gpus()
        # Radeons are not counted beside another build of torch.
        is_uncounted = system.exists("/dev/dxg") or (not gpus and (nvidia_gpus() or not bus.is_rocm()))
        return None if is_uncounted or any(map(bus.is_partitioned, gpus)) else len(gpus)

    def inspect_layers(self, environ: Mapping[str, str], torch_count: int | None) -> Inspection:
        return layers.inspect_layers(environ, torch_count)

    def inspect_packages(self, torch: TorchBuild) -> Inspection:
        if not torch.hip:
            if torch.cuda and not bus.amd_gpus():
                return Inspection([_not_rocm(torch.version)])
            fix = self.torch_install_command()
            return Inspection([_wrong_build(torch, "CUDA", "AMD", fix) if torch.cuda else builds.cpu_build(torch, fix)])
        found = Inspection(stack={"rocm": torch.hip})
        if nvidia_gpus() and not bus.amd_gpus():
            found.findings.append(_wrong_build(torch, "ROCm", "NVIDIA", builds.install_command(torch.version)))
        return found

    def torch_install_command(self) -> str:
        return pytorch_index_command("ROCm", "torch")

    def inspect_variables(self, environ: Mapping[str, str]) -> Inspection:
        return inspect_interfaces("NCCL_SOCKET_IFNAME", environ)

    def needs(self) -> Needs:
        return replace(super().needs(), shared_memory=len(bus.amd_gpus()) > 1)

    def open_monitor(self) -> Monitor:
        from pytest_accelsmoke.backends.amd.monitor import AmdMonitor

        return AmdMonitor()

    def discover(self, wanted: tuple[int, ...] | None) -> Inventory:
        import torch

        # Or `--accel=rocm` would run on NVIDIA's GPUs.
        if not torch.version.hip and torch.cuda.is_available():
            raise Unusable(_not_rocm(torch.__version__))
        return super().discover(wanted)


def _not_rocm(version: str) -> Finding:
    message = f"this torch is a CUDA build: {version}, and --accel=rocm needs a ROCm build"
    fix = f"For NVIDIA's GPUs, use --accel=cuda. For AMD's: {pytorch_index_command('ROCm', 'torch')}"
    return Finding("torch-wrong-build", "fail", "environment", message, fix, "configure")


def _wrong_build(torch: TorchBuild, built_for: str, vendor: str, fix: str) -> Finding:
    message = f"this torch is a {built_for} build: {torch.version} cannot use this machine's {vendor} GPUs"
    return Finding("torch-wrong-build", "fail", "environment", message, fix, "configure")
