"""The health of an NVIDIA GPU at rest. Each rule gives a finding or None, or raises NvmlError if it cannot look."""

from collections.abc import Callable

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends.nvidia.nvml import CORRUPTED_INFOROM, Gpu, Nvml, NvmlError
from pytest_accelsmoke.results import Finding, Severity
from pytest_accelsmoke.text import counted

CORRECTED, UNCORRECTED = 0, 1
VOLATILE, AGGREGATE = 0, 1
COMPUTE_PROHIBITED, COMPUTE_EXCLUSIVE = 2, 3
REPLACE = "Drain the node and have the GPU replaced."
_MOST_RETIRED_PAGES = 63
_LOWEST_POWER_SHARE = 0.9


def smi_command(gpu: Gpu, option: str) -> str:
    return f"sudo nvidia-smi -i {gpu.uuid or gpu.index} {option}"


def reset_fix(gpu: Gpu) -> str:
    return f"Stop the GPU's processes, then: {smi_command(gpu, '--gpu-reset')}"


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


def repairs(nvml: Nvml, gpu: Gpu) -> Finding | None:
    flags = nvml.ask("nvmlDeviceGetRepairStatus", gpu.handle)
    parts = [part for part, is_pending in zip(("a memory channel", "a TPC"), flags, strict=False) if is_pending]
    if not parts:
        return None
    message = f"a repair is pending: the next reset swaps {' and '.join(parts)} for a spare"
    return reported("repair-pending", "fail", "hardware", message, reset_fix(gpu), "reset")


def unrepairable_memory(nvml: Nvml, gpu: Gpu) -> Finding | None:
    if not nvml.ask("nvmlDeviceGetUnrepairableMemoryFlag_v1", gpu.handle):
        return None
    message = "the memory cannot be repaired: the driver has set its flag for unrepairable memory"
    return reported("memory-unrepairable", "fail", "hardware", message, REPLACE, "inspect")


def ecc_mode(nvml: Nvml, gpu: Gpu) -> Finding | None:
    current, pending = nvml.ask("nvmlDeviceGetEccMode", gpu.handle)
    # Desktop cards run without ECC, and that of a virtual GPU is its host's choice.
    if current or nvml.is_virtual(gpu):
        return None
    if nvml.ask("nvmlDeviceGetDefaultEccMode", gpu.handle) not in (1, [1]):  # The bindings wrap it in a list.
        return None
    message = "ECC is switched off: memory errors go unseen, and this card's default is on"
    if pending:
        return reported("ecc-off", "warn", "system", message, "sudo reboot", "reboot")
    return reported("ecc-off", "warn", "system", message, f"{smi_command(gpu, '-e 1')}, then reboot.", "configure")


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


def inforom(nvml: Nvml, gpu: Gpu) -> Finding | None:
    # `nvmlDeviceValidateInforom` would read the whole flash, which DCGM does only once an hour.
    try:
        nvml.ask("nvmlDeviceGetInforomConfigurationChecksum", gpu.handle)
    except NvmlError as error:
        if error.code != CORRUPTED_INFOROM:
            raise
        message = "the infoROM is corrupt: NVML says so, and the GPU's record of its memory errors cannot be trusted"
        return reported("inforom-corrupt", "warn", "hardware", message, "Ask the vendor to repair the GPU.", "inspect")
    return None


def unreachable(gpu: Gpu, error: NvmlError, is_lost: bool) -> Finding:
    if is_lost:
        fix = "Power-cycle the node. If it happens again, reseat or replace the GPU."
        return reported("device-lost", "fail", "hardware", f"the GPU is lost: NVML says {error}", fix, "reboot")
    message = f"the GPU needs a reset: NVML says {error}"
    return reported("gpu-recovery-needed", "fail", "hardware", message, reset_fix(gpu), "reset")


RULES: dict[str, Callable[[Nvml, Gpu], Finding | None]] = {
    "row remaps": row_remaps,
    "retired pages": retired_pages,
    "ECC errors": ecc_errors,
    "SRAM errors": sram_errors,
    "pending repairs": repairs,
    "unrepairable memory": unrepairable_memory,
    "ECC mode": ecc_mode,
    "infoROM": inforom,
    "power limit": power_limit,
    "compute mode": compute_mode,
    "MIG mode": mig,
}
