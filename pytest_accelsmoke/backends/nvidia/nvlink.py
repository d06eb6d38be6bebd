"""Whether a GPU's NVLinks are up. How many should be depends on how the node joins its GPUs."""

import re
from functools import cached_property

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends.nvidia import bus
from pytest_accelsmoke.backends.nvidia.fabric import has_fabric
from pytest_accelsmoke.backends.nvidia.nvml import NOT_SUPPORTED, Gpu, Nvml, NvmlError
from pytest_accelsmoke.results import Finding, Severity

# The links in use on a board, by model. The export models A800 and H800 use fewer than their chips have.
_BOARD_LINKS = {"A100": 12, "A800": 8, "H800": 8, "H100": 18, "H200": 18, "B200": 18, "GB200": 18}
# Cards have links that no bridge uses: a healthy pair of H100 NVL shows 12 of 18. A GH200 may stand alone.
_NOT_ON_A_BOARD = re.compile(r"PCIe|NVL|GH200|RTX", re.IGNORECASE)
_SMALLEST_BOARD, _BOARD_WITH_SWITCHES = 4, 8
_FIX = "Compare the GPUs in nvidia-smi nvlink --status. Reset this one; if the links stay down, have it inspected."


class NvLinks:
    def __init__(self, nvml: Nvml, gpus: list[Gpu]) -> None:
        self._nvml, self._gpus = nvml, gpus
        self._at_start: dict[int, dict[int, bool]] = {}

    def active(self, gpu: Gpu) -> list[int]:
        """Return the links that were up when the GPU was first looked at."""
        try:
            return [] if gpu.has_mig else [link for link, is_up in self._links(gpu).items() if is_up]
        except NvmlError:
            return []

    def judge(self, gpu: Gpu) -> Finding | None:
        """Raises NvmlError if there is nothing to judge, or nothing to judge it by."""
        links = {} if gpu.has_mig else self._links(gpu)
        twins = [len(self.active(twin)) for twin in self._twins(gpu)]
        if gpu.has_mig or not (links or any(twins)):
            raise NvmlError(NOT_SUPPORTED, "Not Supported")
        active, of_model = sum(links.values()), _board_links(gpu)
        if self._is_behind_a_switch(gpu):
            expected = of_model or max([len(links), *twins])
            finding = self._finding("fail", active, expected, f"expected {expected} to the NVSwitches")
            if finding and not active and not any(twins):
                finding.fix = f"Check that nvidia-fabricmanager is running, since it brings the links up. {_FIX}"
            return finding
        if of_model and self._is_on_a_whole_board(gpu):
            return self._finding("warn", active, of_model, f"expected {of_model} on this board")
        if not twins:
            raise NvmlError(NOT_SUPPORTED, "no other GPU of this model to compare with")
        # Bridges join PCIe cards in pairs, so among those a card with no link at all may just be unbridged.
        may_be_unbridged = active == 0 and not _is_sxm(gpu) and (0 in twins or len(twins) % 2 == 0)
        # Eight V100s form a mesh, of which a guest may have a corner, with more links inside it for some.
        may_be_a_corner = "V100" in (gpu.name or "") and len(twins) < 7 and self._nvml.is_guest(gpu)
        severity: Severity = "note" if may_be_unbridged or may_be_a_corner else "warn"
        return self._finding(severity, active, max(twins), f"and its twins have {max(twins)}")

    def judge_change(self, gpu: Gpu) -> Finding | None:
        """Report the links that were up at the start and are not now."""
        before = self.active(gpu)
        try:
            now = self._nvml.nvlinks(gpu) if before else {}
        except NvmlError:
            return None  # The rules at rest report a GPU that no longer answers.
        left = sum(now.get(link, False) for link in before)
        return self._finding("fail", left, len(before), f"and {len(before)} at the start of the run")

    def _finding(self, severity: Severity, active: int, expected: int, comparison: str) -> Finding | None:
        if active >= expected:
            return None
        # A lone GPU has no use for its links, and NVML calls those that lead to a GPU in MIG mode down.
        if len(self._gpus) == 1 or any(gpu.has_mig for gpu in self._gpus):
            severity = "note"
        message = f"NVLinks are down: {active} active, {comparison}"
        return reported("nvlink-down", severity, "hardware", message, _FIX, "inspect")

    def _links(self, gpu: Gpu) -> dict[int, bool]:
        if gpu.index not in self._at_start:
            self._at_start[gpu.index] = self._nvml.nvlinks(gpu)
        return self._at_start[gpu.index]

    def _twins(self, gpu: Gpu) -> list[Gpu]:
        others = (other for other in self._gpus if other is not gpu and other.name == gpu.name)
        return [other for other in others if not other.error and not other.has_mig]

    @cached_property
    def _has_switch_on_bus(self) -> bool:
        return bus.has_nvswitch()

    def _is_behind_a_switch(self, gpu: Gpu) -> bool:
        if _NOT_ON_A_BOARD.search(gpu.name or ""):
            return False
        if self._has_switch_on_bus:
            # A guest with a part of a board may have only some of its switches, and so only some links.
            return not self._nvml.is_guest(gpu) or len(bus.nvidia_gpus()) >= _BOARD_WITH_SWITCHES
        try:
            return has_fabric(self._nvml.fabric(gpu))
        except NvmlError:
            return False

    def _is_on_a_whole_board(self, gpu: Gpu) -> bool:
        return _is_sxm(gpu) and not self._nvml.is_guest(gpu) and len(bus.bound_addresses()) >= _SMALLEST_BOARD


def _board_links(gpu: Gpu) -> int | None:
    return next((_BOARD_LINKS[word] for word in re.split(r"[ -]", gpu.name or "") if word in _BOARD_LINKS), None)


def _is_sxm(gpu: Gpu) -> bool:
    """An H100 SXM calls itself H100 80GB HBM3."""
    return re.search("SXM|HBM3", gpu.name or "") is not None
