"""AMD GPUs, through torch.cuda in torch's ROCm builds."""

from collections.abc import Mapping

from pytest_accelsmoke.backends.amd import bus, layers
from pytest_accelsmoke.backends.nvidia import builds
from pytest_accelsmoke.backends.nvidia.backend import TORCH_SWITCHES, CudaBackend
from pytest_accelsmoke.backends.nvidia.bus import nvidia_gpus
from pytest_accelsmoke.host.installed import TorchBuild, pytorch_index_command
from pytest_accelsmoke.host.readings import Monitor, UnavailableMonitor
from pytest_accelsmoke.host.variables import SLOW, WAITS, Switch, inspect_interfaces
from pytest_accelsmoke.results import Finding, Inspection


class RocmBackend(CudaBackend):
    switches = (*TORCH_SWITCHES, Switch("HIP_LAUNCH_BLOCKING", SLOW, WAITS))
    support_commands = (("amd-smi", "static"), ("amd-smi", "metric"))

    def count_on_bus(self) -> int | None:
        """None, since a card may be split into several devices."""
        return None if bus.amd_gpus() or nvidia_gpus() else 0

    def inspect_layers(self, environ: Mapping[str, str], torch_count: int | None) -> Inspection:
        return layers.inspect_layers(environ, torch_count)

    def inspect_packages(self, torch: TorchBuild) -> Inspection:
        if not torch.hip:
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

    def open_monitor(self) -> Monitor:
        return UnavailableMonitor("AMD GPUs have no health rules here")


def _wrong_build(torch: TorchBuild, built_for: str, vendor: str, fix: str) -> Finding:
    message = f"this torch is a {built_for} build: {torch.version} cannot use this machine's {vendor} GPUs"
    return Finding("torch-wrong-build", "fail", "environment", message, fix, "configure")
