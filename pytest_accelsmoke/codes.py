"""The table of the readiness run's finding codes. The manual says what each means.

A job's errors have the codes of the catalogue in `diagnosis/`, and a checkpoint's those of `checkpoints/findings.py`.
"""

from typing import NamedTuple


class Code(NamedTuple):
    can_be_ignored: bool = True
    # It says nothing about the node, so the run is INCONCLUSIVE, with this one of pytest's exit codes.
    inconclusive_exit: int | None = None
    # It spoils the later checks of its device too, so the record keeps it once for each device.
    spreads: bool = False


def _each(names: str, code: Code = Code()) -> dict[str, Code]:  # noqa: B008
    return dict.fromkeys(names.split(), code)


CODES = {
    # The run itself
    **_each("interrupted out-of-time coordinator-lost", Code(False, 2)),
    "job-limit": Code(False, 2, spreads=True),
    "internal-error": Code(False, 3, spreads=True),
    **_each("nothing-checked drill-missed", Code(False, 5)),
    **_each("wrong-result cpu-fallback device-busy", Code(False, spreads=True)),
    **_each("hang crash device-error import-failed site-check replay-failed", Code(False)),
    **_each("no-accelerator no-device device-lost device-missing too-few-devices", Code(False)),
    **_each("slow slows-when-hot baseline-unused compile-failed device-shared memory-short kernel-unrepeatable"),
    **_each("group-teardown worker-left test-failed site-warning"),
    # Across nodes
    **_each("node-fails node-slow node-differs link-fails link-slow group-fails group-slow group-not-whole"),
    # Packages and variables
    **_each("torch-missing torch-cpu-build torch-wrong-build package-missing version-mismatch version-unknown"),
    **_each("variable-arithmetic variable-slow variable-invalid variable-visibility"),
    # The layers between the bus and torch
    **_each("driver-not-loaded driver-mismatch driver-incomplete driver-silent torch-sees-none torch-sees-fewer"),
    **_each("container-without-devices devices-denied devices-hidden devices-withheld devices-passed-through"),
    # The host
    **_each("shm-small open-files-low memlock-low memory-low temp-full temp-unusable"),
    **_each("path-missing path-denied path-broken path-full path-read-only"),
    # The network
    **_each("ib-port-down ib-port-slow ib-port-errors"),
    # NVIDIA
    **_each("driver-too-old architecture-unsupported architecture-compiled cudnn-mismatch"),
    **_each("mig-without-instance mig-instance mig-change-pending compute-prohibited gpu-recovery-needed"),
    **_each("row-remap-failed row-remap-pending rows-remapped page-retirement-pending pages-retired"),
    **_each("ecc-uncorrected ecc-history sram-threshold fabric-not-ready nvlink-down"),
    **_each("ecc-off repair-pending memory-unrepairable inforom-corrupt"),
    **_each("fabric-unhealthy nvlink-errors nvswitch-fatal nvswitch-error"),
    **_each("power-limit-lowered thermal-slowdown hardware-slowdown clock-low pcie-link-degraded pcie-replays"),
    # AMD
    **_each("page-retirement-failed xgmi-down xgmi-errors gpu-reset gpu-page-fault"),
    # TPU
    **_each("tpu-lock-file tpu-chip-count tpu-hugepages tpu-launch-barrier ranks-did-not-start"),
    **_each("ici-link-down ici-link-degraded ici-link-unsteady"),
    # Ascend
    **_each("cann-missing cann-not-sourced npu-health npu-hot npu-memory-taken"),
    **_each("hccs-down hccs-degraded hccs-errors npu-port-down npu-port-unreachable"),
}


def code_of(name: str) -> Code:
    return CODES.get(name, Code())
