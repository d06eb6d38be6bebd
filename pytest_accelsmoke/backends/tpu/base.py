"""What both TPU runtimes share: the chips, and the host around them."""

import os
from collections.abc import Mapping

from pytest_accelsmoke.analysis.trace import GROUPS, Kernels
from pytest_accelsmoke.backends.base import Backend, Unusable
from pytest_accelsmoke.backends.missing import no_accelerator
from pytest_accelsmoke.backends.tpu import job_variables, layers, links, packages
from pytest_accelsmoke.backends.tpu.chips import tpu_chips
from pytest_accelsmoke.backends.tpu.monitor import TpuMonitor
from pytest_accelsmoke.backends.tpu.share import job_share
from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.installed import TorchBuild
from pytest_accelsmoke.host.readings import Monitor, Needs
from pytest_accelsmoke.host.variables import INVALID, variable_finding
from pytest_accelsmoke.results import Inspection

ALONE = "this host alone, not its slice"

# The compiler fixes the order of every sum, so a TPU repeats its bits. Random numbers are left out.
TPU_KERNELS = Kernels(GROUPS - {"random"}, accuracy="bfloat16")
LAZY_LACKS = {
    "send-recv": "all ranks of this back end must run the same graph",
    "fsdp": "FSDP2 would compile a graph for each of its collectives",
}


class TpuHostBackend(Backend):
    noun = "TPU chip"

    def __init__(self) -> None:
        # Read now: a worker's variables show it only its own chip.
        self._share = job_share(os.environ)

    def preflight(self) -> None:
        if not self._wants_chips(os.environ):
            return
        # Without a chip, libtpu goes looking for the cloud's metadata server.
        if not self._share.on_bus:
            raise Unusable(no_accelerator("tpu", "TPU chip"))
        if reason := layers.reason_not_to_start(self._share, os.environ):
            raise Unusable(reason)

    def locks_jobs_out(self) -> bool:
        return self._wants_chips(os.environ)

    def count_on_bus(self) -> int | None:
        return sum(chip.devices_per_chip for chip in tpu_chips()) if self._wants_chips(os.environ) else None

    def inspect_layers(self, environ: Mapping[str, str], torch_count: int | None) -> Inspection | None:
        return layers.inspect_layers(environ, torch_count) if self._wants_chips(environ) else None

    def inspect_packages(self, torch: TorchBuild) -> Inspection:
        return packages.inspect_stack(self.kind, torch, os.environ)

    def torch_install_command(self) -> str:
        return packages.install_command(self.kind)

    def inspect_variables(self, environ: Mapping[str, str]) -> Inspection:
        findings = list(job_variables.judge_for_libtpu(environ)) if self._wants_chips(environ) else []
        if self.kind == "tpu" and (library := environ.get("TPU_LIBRARY_PATH")) and not os.access(library, os.R_OK):
            findings.append(variable_finding(INVALID, "TPU_LIBRARY_PATH", environ, "names no readable file"))
        return Inspection(findings)

    def needs(self) -> Needs:
        return Needs(basics=True, locked_memory=self.kind == "tpu" and system.exists("/dev/vfio"))

    def open_monitor(self) -> Monitor:
        return TpuMonitor(self.kind) if self._wants_chips(os.environ) else Monitor()

    def health_in_rank(self) -> Inspection | None:
        return links.read_links(self._share.is_whole_host and self._share.chip_count > 1)

    def _wants_chips(self, environ: Mapping[str, str]) -> bool:
        """Whether the run is on TPU chips. The kind `xla` may also be on another of its runtimes."""
        return self.kind == "tpu" or environ.get("PJRT_DEVICE", "TPU" if tpu_chips() else "").upper() == "TPU"
