"""The readiness run on the real torch_xla, whose CPU runtime gives four devices."""

import subprocess
import sys

from tests.running import CHECK, PROJECT, environment, run_check
from tests.simulators.machine import Machine

DEVICES = [f"xla:{index}" for index in range(4)]
QUICK = ("--accel=xla", "--accel-level=quick")


def test_cpu_runtime_is_ready_and_named(tmp_path):
    run = run_check(tmp_path, "--accel=xla", "--accel-level=deep", "--accel-duration=1", "--accel-expect=4")
    assert (run.verdict, run.exit_code) == ("ready", 0)
    assert "xla (CPU) 4/4 devices" in run.line
    for device in DEVICES:
        assert run.ids("passed", device) >= {
            "collectives",
            "ddp",
            "model-parallel",
            "all-reduce-rate",
            "workload",
            "workload-thorough",
            "reduce-scatter",
            "all-gather",
            "all-to-all",
            "burn",
            "compile",
        }
        assert "one step" in run.check("ddp", device)["detail"]


def test_runtime_starts_once_and_compiles_few_graphs():
    command = [sys.executable, PROJECT / "benchmarks" / "xla_graphs.py", "--levels", "standard"]
    run = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (run.returncode, run.stdout.count(" met\n")) == (0, 2), run.stdout + run.stderr


def test_single_device_takes_the_full_ddp(tmp_path):
    run = run_check(tmp_path, *QUICK, "-m", "group", variables={"CPU_NUM_DEVICES": 1})
    assert run.verdict == "ready"
    assert "detail" not in run.check("ddp", "xla:0")


def test_cpu_runtime_is_no_tpu(tmp_path):
    assert run_check(tmp_path, "--accel=tpu").line.startswith("accelsmoke: NOT READY  no TPU chip found")


def test_job_that_would_leave_its_chips_idle_is_not_ready(tmp_path):
    # Only our own detection sees these chips. torch_xla reads the real bus, and stays on its CPU runtime.
    machine = Machine(tmp_path / "machine").add_tpus(4)
    run = run_check(
        tmp_path, "--accel=tpu", variables={"ACCELSMOKE_HOST_ROOT": machine.variables()["ACCELSMOKE_HOST_ROOT"]}
    )
    assert (run.verdict, run.exit_code) == ("not_ready", 1)
    assert ("cpu-fallback", None, "environment") in run.blamed()
    assert run.record["variables"]["TPU_HOST_BOUNDS"] == "1,1,1"


def test_silent_fallback_to_the_cpu_runtime_is_not_ready(tmp_path):
    run = run_check(tmp_path, *QUICK, variables={"PJRT_DEVICE": None})
    assert run.verdict == "not_ready"
    assert ("cpu-fallback", None, "environment") in run.blamed()


def test_operation_that_runs_on_the_host_does_not_pass(tmp_path):
    fault = "wrap(torch.Tensor, 'relu')(lambda sound, values: (torch.unique(values), sound(values))[1])"
    run = run_check(tmp_path, *QUICK, "--accel-devices=1", "-k", "tensor-ops", fault=fault)
    assert run.blamed() == {("cpu-fallback", "xla:1", "environment")}
    assert "unique" in run.findings()[0]["message"]


def test_variable_that_rounds_fp32_degrades_and_the_hardware_is_still_judged(tmp_path):
    run = run_check(tmp_path, *QUICK, "-k", "matmul or round-trip", variables={"XLA_USE_BF16": 1})
    assert (run.verdict, run.findings()[0]["blame"]) == ("degraded", "environment")
    assert "XLA_USE_BF16" in run.line


def test_crash_of_the_sole_owner_spares_the_other_devices(tmp_path):
    run = run_check(
        tmp_path, *QUICK, "-k", "not workload", "--accel-inject=bit-flip@xla:0,crash@xla:1,wrong-value@xla:2"
    )
    wrong = {("wrong-result", device, "hardware") for device in ("xla:0", "xla:2")}
    assert run.blamed() == {("crash", "xla:1", "system"), *wrong}
    assert "sgd-step" in run.ids("passed", "xla:3")


def test_wrong_operation_is_named_after_its_graph_differs(tmp_path):
    drill = ["-k", "workload", "--accel-devices=0,1", "--accel-inject=op:silu@xla:1"]
    run = run_check(tmp_path, *QUICK, *drill)
    assert run.blamed() == {("wrong-result", "xla:1", "hardware")}
    assert "aten.silu.default" in run.findings()[0]["message"]


def test_hang_that_holds_the_gil_is_named_though_the_devices_share_a_process(tmp_path):
    run = run_check(tmp_path, *QUICK, "-k", "matmul-fp32", "--accel-inject=hang@xla:2", "--accel-timeout=20")
    assert run.blamed() == {("hang", "xla:2", "system")}
    assert "matmul-fp32" in run.ids("passed", "xla:3")


def test_collective_fault_names_its_rank(tmp_path):
    run = run_check(tmp_path, *QUICK, "-m", "group", "--accel-inject=collective@xla:2")
    assert run.blamed() == {("wrong-result", "xla:2", "hardware")}


def test_slice_needs_no_launcher(tmp_path):
    run = run_check(tmp_path, *QUICK, "--accel-group", "-k", "round-trip or cross-node")
    assert run.verdict == "ready"
    assert run.ids("passed", None) >= {"cross-node-collectives", "cross-node-ddp"}


def test_fixtures(tmp_path):
    (tmp_path / "test_own.py").write_text(
        "import torch, torch.distributed as dist\n"
        "def test_device(accel_device, accel):\n"
        "    accel.assert_close(torch.ones(3, device=accel_device) * 2, [2, 2, 2])\n"
        "def total(rank, device, synchronize):\n"
        "    value = torch.tensor([rank + 1.0]).to(device)\n"
        "    dist.all_reduce(value)\n"
        "    synchronize()\n"
        "    return value.cpu().item()\n"
        "def test_ranks(accel_ranks):\n"
        "    assert accel_ranks(total) == [10] * 4\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "pytest_accelsmoke.plugin", "--accel=xla", "test_own.py"]
    variables = environment({"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1})
    output = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True).stdout
    assert "5 passed" in output, output
    assert "xla (CPU) 4/4 devices  user tests" in output


def test_torch_xla_of_another_version_gets_a_fix_that_works(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", tmp_path / "venv"], check=True)
    python = str(tmp_path / "venv" / "bin" / "python")
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", "torch_xla==2.8.1"], check=True)
    check = {"command": [python, *CHECK[1:]]}

    broken = run_check(tmp_path, *QUICK, **check)
    assert (broken.verdict, {blame for _, _, blame in broken.blamed()}) == ("not_ready", {"environment"})

    subprocess.run(broken.findings()[0]["fix"], shell=True, check=True)
    assert run_check(tmp_path, *QUICK, "-k", "matmul", **check).verdict == "ready"
