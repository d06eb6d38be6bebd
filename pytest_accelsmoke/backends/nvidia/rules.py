"""The health of an NVIDIA GPU at rest. Each rule gives a finding or None, or raises NvmlError if it cannot look."""

from collections.abc import Callable

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends.nvidia.nvml import Gpu, Nvml, NvmlError
from pytest_accelsmoke.results import Action, Finding, NodeBlame, Severity
from pytest_accelsmoke.text import counted

CORRECTED, UNCORRECTED = 0, 1
VOLATILE, AGGREGATE = 0, 1
COMPUTE_PROHIBITED, COMPUTE_EXCLUSIVE = 2, 3
REPLACE = "Drain the node and have the GPU replaced."
_MOST_RETIRED_PAGES = 63
_LOWEST_POWER_SHARE = 0.9
_RECOVERY_ACTIONS: dict[int, tuple[str, NodeBlame, Action]] = {
    1: ("a reset", "hardware", "reset"),
    2: ("a reboot", "system", "reboot"),
    3: ("an end to peer traffic", "system", "reset"),
    4: ("a drain and a reset", "hardware", "reset"),
    5: ("a recovery of its IMEX domain", "system", "inspect"),
    6: ("a bus reset", "hardware", "reboot"),
    7: ("a reboot", "system", "reboot"),
}


def smi_command(gpu: Gpu, option: str) -> str:
    return f"sudo nvidia-smi -i {gpu.uuid or gpu.index} {option}"


def reset_fix(gpu: Gpu) -> str:
    return f"Stop the GPU's processes, then: {smi_command(gpu, '--gpu-reset')}"


def recovery(nvml: Nvml, gpu: Gpu) -> Finding | None:
    code = nvml.recovery_action(gpu)
    if not code:
        return None
    need, blame, action = _RECOVERY_ACTIONS.get(code, ("a recovery", "system", "inspect"))
    fix = {"reset": reset_fix(gpu), "reboot": "sudo reboot"}.get(action, f"Read: {smi_command(gpu, '-q')}")
    message = f"the GPU needs {need}: the driver's recovery action is {code}, expected 0 (none)"
    return reported("gpu-recovery-needed", "fail", blame, message, fix, action)


def row_remaps(nvml: Nvml, gpu: Gpu) -> Finding | None:
    corrected, uncorrected, is_pending, has_failed = nvml.ask("nvmlDeviceGetRemappedRows", gpu.handle)
    seen = f"{counted(uncorrected, 'row')} remapped for uncorrectable errors, {corrected} for correctable ones"
    if has_failed:
        return reported(
            "row-remap-failed", "fail", "hardware", f"a memory row remap failed: {seen}", REPLACE, "inspect"
        )
    if is_pending:
        message = f"a memory row remap is pending: the bad row stays in use until a reset; {seen}"
        return reported("row-remap-pending", "fail", "hardware", message, reset_fix(gpu), "reset")
    if corrected or uncorrected:
        message = f"memory rows were remapped: {seen}"
        return reported("rows-remapped", "note", "hardware", message, "Nothing: spare rows have taken over.", "none")
    return None


def retired_pages(nvml: Nvml, gpu: Gpu) -> Finding | None:
    if nvml.ask("nvmlDeviceGetRetiredPagesPendingStatus", gpu.handle):
        message = "a memory page retirement is pending: the bad page stays in use until a reset"
        return reported("page-retirement-pending", "fail", "hardware", message, reset_fix(gpu), "reset")
    count = sum(len(nvml.ask("nvmlDeviceGetRetiredPages", gpu.handle, cause)) for cause in (0, 1))
    message = f"memory pages were retired: {count}, of at most {_MOST_RETIRED_PAGES}"
    if count >= _MOST_RETIRED_PAGES:
        return reported("pages-retired", "fail", "hardware", message, REPLACE, "inspect")
    return (
        reported("pages-retired", "note", "hardware", message, "Nothing: they are out of use.", "none")
        if count
        else None
    )


def ecc_errors(nvml: Nvml, gpu: Gpu) -> Finding | None:
    if recent := nvml.ask("nvmlDeviceGetTotalEccErrors", gpu.handle, UNCORRECTED, VOLATILE):
        message = f"uncorrectable ECC errors: {recent} since the driver loaded, expected 0"
        return reported("ecc-uncorrected", "warn", "hardware", message, reset_fix(gpu), "reset")
    corrected = nvml.maybe("nvmlDeviceGetTotalEccErrors", gpu.handle, CORRECTED, VOLATILE) or 0
    lifetime = nvml.maybe("nvmlDeviceGetTotalEccErrors", gpu.handle, UNCORRECTED, AGGREGATE) or 0
    if not corrected and not lifetime:
        return None
    message = f"past ECC errors: {corrected} corrected since the driver loaded, {lifetime} uncorrectable in its life"
    return reported("ecc-history", "note", "hardware", message, "Nothing, unless the counts keep rising.", "none")


def sram_errors(nvml: Nvml, gpu: Gpu) -> Finding | None:
    if not nvml.sram_threshold_exceeded(gpu):
        return None
    message = "too many SRAM errors: the driver's threshold for uncorrectable ones is exceeded"
    return reported("sram-threshold", "fail", "hardware", message, REPLACE, "inspect")


def fabric(nvml: Nvml, gpu: Gpu) -> Finding | None:
    problem = nvml.fabric_problem(gpu)
    if problem is None:
        return None
    fix = "With the Fabric Manager of the driver's own version installed: sudo systemctl restart nvidia-fabricmanager"
    return reported(
        "fabric-not-ready", "warn", "system", f"the NVLink fabric is not ready: {problem}", fix, "configure"
    )


def power_limit(nvml: Nvml, gpu: Gpu) -> Finding | None:
    limit = nvml.ask("nvmlDeviceGetPowerManagementLimit", gpu.handle) // 1000
    default = nvml.ask("nvmlDeviceGetPowerManagementDefaultLimit", gpu.handle) // 1000
    if limit >= default:
        return None
    severity: Severity = "warn" if limit < default * _LOWEST_POWER_SHARE else "note"
    message = f"the power limit is lowered: {limit} W, and the default is {default} W"
    return reported("power-limit-lowered", severity, "system", message, smi_command(gpu, f"-pl {default}"), "configure")


def compute_mode(nvml: Nvml, gpu: Gpu) -> Finding | None:
    if nvml.ask("nvmlDeviceGetComputeMode", gpu.handle) != COMPUTE_PROHIBITED:
        return None
    message = "computing is prohibited: the compute mode is Prohibited, expected Default or Exclusive Process"
    return reported("compute-prohibited", "fail", "system", message, smi_command(gpu, "-c DEFAULT"), "configure")


def mig(nvml: Nvml, gpu: Gpu) -> Finding | None:
    current, pending = nvml.ask("nvmlDeviceGetMigMode", gpu.handle)
    if current != pending:
        message = f"a change of MIG mode is pending: the next reset turns it {'on' if pending else 'off'}"
        return reported("mig-change-pending", "note", "system", message, reset_fix(gpu), "none")
    if not current:
        return None
    message = "this is a MIG instance: collectives and the speeds of a whole GPU do not apply"
    return Finding("mig-instance", "note", "environment", message, "Nothing, if the job needs no more.", "none")


def nvlinks(active: int, twins: list[int]) -> Finding | None:
    """`twins` has the active links of each other GPU of the same model."""
    if active >= max(twins, default=0):
        return None
    # Bridges join PCIe cards in pairs, so among those a card with no link at all may just be unbridged.
    may_be_unbridged = active == 0 and (0 in twins or len(twins) % 2 == 0)
    message = f"NVLinks are down: {active} active, and its twins have {max(twins)}"
    fix = "Compare the GPUs in nvidia-smi nvlink --status. Reset this one; if the links stay down, have it inspected."
    return reported("nvlink-down", "note" if may_be_unbridged else "warn", "hardware", message, fix, "inspect")


def unreachable(gpu: Gpu, error: NvmlError, is_lost: bool) -> Finding:
    if is_lost:
        fix = "Power-cycle the node. If it happens again, reseat or replace the GPU."
        return reported("device-lost", "fail", "hardware", f"the GPU is lost: NVML says {error}", fix, "reboot")
    message = f"the GPU needs a reset: NVML says {error}"
    return reported("gpu-recovery-needed", "fail", "hardware", message, reset_fix(gpu), "reset")


RULES: dict[str, Callable[[Nvml, Gpu], Finding | None]] = {
    "recovery action": recovery,
    "row remaps": row_remaps,
    "retired pages": retired_pages,
    "ECC errors": ecc_errors,
    "SRAM errors": sram_errors,
    "fabric state": fabric,
    "power limit": power_limit,
    "compute mode": compute_mode,
    "MIG mode": mig,
}
