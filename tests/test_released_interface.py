"""What programs written against release 0.1.0 rely on. Lines may be added here, but never changed or removed."""

import importlib
import re

import pytest

from pytest_accelsmoke.cli.main import main
from tests.running import PROJECT, run_check

NAMES = {
    "backends.base": "Backend Inventory Traits Rendezvous Unusable DTYPES",
    "backends.cpu": "CpuBackend",
    "errors": "InputError",
    "results": "Device Finding Record",
    "record_file": "read_record",
    "fleet.drain": "drain_causes",
    "fleet.hook": "main",
    "precision": "Recorder step",
    "plugin": "pytest_addoption",
}
FLAGS = """level devices dtypes expect timeout deadline duration json prometheus host strict ignore baseline path
checkpoint checks group inject"""
METRICS_BY_CHECK = """packages variables resources discovery round-trip tensor-ops:relative_error
matmul-fp32:relative_error matmul-bf16 matmul-fp16 convolution forward backward sgd-step model-parallel collectives ddp
memory:swept_bytes corruption-fp32 corruption-fp64 corruption-bf16 corruption-fp16 transformer matmul-rate-fp32:tflops
matmul-rate-fp64:tflops matmul-rate-bf16:tflops matmul-rate-fp16:tflops memory-rate:memory_gbps
host-copy-rate:to_device_gbps,to_host_gbps peer-copy-rate:to_1_gbps,fastest_gbps all-reduce-rate:bus_gbps
burn:tflops,cold_tflops,results_compared"""
CODES = """architecture-compiled architecture-unsupported baseline-unused cann-missing cann-not-sourced clock-low
compile-failed compute-prohibited container-without-devices coordinator-lost cpu-fallback crash cudnn-mismatch
device-busy device-error device-lost device-missing device-shared devices-denied devices-hidden devices-passed-through
devices-withheld driver-incomplete driver-mismatch driver-not-loaded driver-silent driver-too-old ecc-history
ecc-uncorrected fabric-not-ready gpu-recovery-needed group-fails group-not-whole group-slow group-teardown hang
hardware-slowdown ib-port-down ib-port-slow import-failed internal-error interrupted link-fails link-slow memlock-low
memory-low memory-short mig-change-pending mig-instance mig-without-instance no-accelerator no-device node-differs
node-fails node-slow nothing-checked npu-health npu-hot npu-memory-taken nvlink-down open-files-low out-of-time
package-missing page-retirement-pending pages-retired path-broken path-denied path-full path-missing path-read-only
pcie-link-degraded pcie-replays power-limit-lowered row-remap-failed row-remap-pending rows-remapped shm-small
site-check slow slows-when-hot sram-threshold temp-full temp-unusable test-failed thermal-slowdown too-few-devices
torch-cpu-build torch-missing torch-sees-fewer torch-sees-none torch-wrong-build tpu-lock-file variable-arithmetic
variable-invalid variable-slow variable-visibility version-mismatch version-unknown worker-left wrong-result"""


@pytest.mark.parametrize("module", NAMES)
def test_names_can_be_imported(module):
    found = importlib.import_module(f"pytest_accelsmoke.{module}")
    assert [name for name in NAMES[module].split() if not hasattr(found, name)] == []


def test_flags(capsys):
    assert main(["check", "--help"]) == 0
    assert set(FLAGS.split()) <= set(re.findall(r"--accel-(\w+)", capsys.readouterr().out))


def test_finding_codes_are_documented():
    manual = "".join(page.read_text() for page in (PROJECT / "docs").glob("*.md"))
    assert [code for code in CODES.split() if f"`{code}`" not in manual] == []


def test_check_ids_and_metric_names(tmp_path):
    run = run_check(tmp_path, "--accel=cpu", "--accel-level=deep", "--accel-duration=0.2", "-k", "not compile")
    assert run.exit_code == 0, run
    found = {check["id"]: set(check["metrics"]) for check in run.record["checks"] if check["device"] != "cpu:1"}
    for name, _, metrics in (word.partition(":") for word in METRICS_BY_CHECK.split()):
        assert found[name] >= set(filter(None, metrics.split(",")))
