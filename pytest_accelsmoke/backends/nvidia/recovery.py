"""What the driver wants done to a GPU. Each generation of drivers says it in another way."""

import os
import shutil
import subprocess
from functools import cached_property

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends.nvidia.nvml import NOT_SUPPORTED, Gpu, Nvml, NvmlError
from pytest_accelsmoke.backends.nvidia.rules import reset_fix, smi_command
from pytest_accelsmoke.host import system
from pytest_accelsmoke.results import Action, Finding, NodeBlame

# The first is there from driver 570. The others are in driver 560, and deprecated after it.
ACTION_FIELD, RESET_FIELD, DRAIN_FIELD = 230, 226, 227
_RESET, _DRAIN_AND_RESET = 1, 4
_SMI_QUERY = "--query-gpu=uuid,reset_status.reset_required,reset_status.drain_and_reset_recommended"
_ACTIONS: dict[int, tuple[str, NodeBlame, Action]] = {
    _RESET: ("a reset", "hardware", "reset"),
    2: ("a reboot", "system", "reboot"),
    3: ("an end to peer traffic", "system", "reset"),
    _DRAIN_AND_RESET: ("a drain and a reset", "hardware", "reset"),
    5: ("a recovery of its IMEX domain", "system", "inspect"),
    6: ("a bus reset", "hardware", "reboot"),
    7: ("a reboot", "system", "reboot"),
}


class Recovery:
    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml

    def judge(self, gpu: Gpu) -> Finding | None:
        """Raises NvmlError if the driver does not tell."""
        code = self._action(gpu)
        if not code:
            return None
        need, blame, action = _ACTIONS.get(code, ("a recovery", "system", "inspect"))
        fix = {"reset": reset_fix(gpu), "reboot": "sudo reboot"}.get(action, f"Read: {smi_command(gpu, '-q')}")
        message = f"the GPU needs {need}: the driver's recovery action is {code}, expected 0 (none)"
        return reported("gpu-recovery-needed", "fail", blame, message, fix, action)

    def needs_none(self, gpu: Gpu) -> bool:
        """Whether the driver says that the GPU needs no recovery. Silence is not enough."""
        try:
            return gpu.error is None and self._action(gpu) == 0
        except NvmlError:
            return False

    def _action(self, gpu: Gpu) -> int:
        [action] = self._nvml.fields(gpu, [ACTION_FIELD])
        if action is not None:
            return action
        reset, drain = self._nvml.fields(gpu, [RESET_FIELD, DRAIN_FIELD])
        if reset is None and not drain:
            reset, drain = self._from_nvidia_smi.get(gpu.uuid or "", (None, None))
        if reset is None and not drain:
            raise NvmlError(NOT_SUPPORTED, "Not Supported")
        return _RESET if reset else _DRAIN_AND_RESET if drain else 0

    @cached_property
    def _from_nvidia_smi(self) -> dict[str, tuple[int | None, ...]]:
        """The two flags by UUID, which driver 535 gives only to its own tool. One call serves all GPUs."""
        folders = filter(None, [str(system.locate("/usr/bin")), os.environ.get("PATH")])
        program = shutil.which("nvidia-smi", path=os.pathsep.join(folders))
        if program is None:
            return {}
        command = [program, _SMI_QUERY, "--format=csv,noheader"]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        except OSError:
            return {}
        rows = (line.split(", ") for line in done.stdout.decode(errors="replace").splitlines())
        return {row[0]: tuple(map({"No": 0, "Yes": 1}.get, row[1:])) for row in rows if len(row) == 3}
