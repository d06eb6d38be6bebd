"""Faults planted inside torch, below all of our code, through the real processes."""

import pytest

from tests.running import run_check
from tests.simulators.machine import Machine

QUICK = ("--accel=cpu", "--accel-level=quick")

# Replaces the kernel itself, for every dtype: a reference that used it would be wrong in the same way.
SPOILED_KERNEL = """
library = torch.library.Library("aten", "IMPL")
torch._planted = library

def mm(left, right):
    result = torch.addmm(left.new_zeros(()), left, right)
    if device_index == 1:
        result[5, 7] += {error}
    return result

library.impl("mm", mm, "CPU")
"""


def in_matmul_of_device_one(action):
    return f"""
    @wrap(torch.Tensor, "__matmul__")
    def fault(sound, left, right):
        if device_index == 1:
            {action}
        return sound(left, right)
    """


def in_all_reduce_of_rank_one(action):
    return f"""
    @wrap(dist, "all_reduce")
    def fault(sound, tensor):
        if dist.get_rank() == 1 and dist.get_world_size() == 3:
            {action}
        return sound(tensor)
    """


@pytest.mark.parametrize("error", ["0.001", "float('nan')"])
def test_one_wrong_matmul_element(tmp_path, error):
    run = run_check(tmp_path, *QUICK, fault=SPOILED_KERNEL.format(error=error), variables={"PYTHONOPTIMIZE": 1})
    assert (run.verdict, run.exit_code) == ("not_ready", 1)
    assert run.line.startswith("accelsmoke: NOT READY  cpu:1 matmul gave wrong values (hardware)")
    assert run.blamed() == {("wrong-result", "cpu:1", "hardware")}
    assert "at [5, 7]" in run.findings()[0]["message"]
    assert run.ids("passed", "cpu:0") >= {"matmul-fp32", "collectives", "ddp"}
    assert run.ids("skipped", "cpu:1") == {"collectives", "ddp", "model-parallel"}
    assert "Traceback" not in run.output


def test_zero_gradients_and_an_idle_optimizer(tmp_path):
    fault = """
    @wrap(torch.Tensor, "backward")
    def fault(sound, loss):
        sound(loss * 0 if device_index == 0 else loss)

    @wrap(torch.optim.SGD, "step")
    def fault(sound, optimizer):
        if device_index != 1:
            sound(optimizer)
    """
    run = run_check(tmp_path, *QUICK, fault=fault)
    assert run.verdict == "not_ready"
    assert run.ids("failed", "cpu:0") == {"backward", "sgd-step"}
    assert run.ids("failed", "cpu:1") == {"sgd-step"}


def test_all_reduce_that_does_nothing_blames_no_one_device_and_drains_nothing(tmp_path):
    run = run_check(tmp_path, *QUICK, fault="dist.all_reduce = lambda tensor: None")
    assert run.verdict == "not_ready"
    assert run.blamed() == {("wrong-result", None, "unknown")}
    assert "collectives" in run.ids("failed", "cpu:0") & run.ids("failed", "cpu:1")


def test_timed_all_reduce_checks_its_values(tmp_path):
    run = run_check(tmp_path, "--accel=cpu", "-k", "all-reduce-rate", "--accel-inject=collective@cpu:0")
    assert run.blamed() == {("wrong-result", "cpu:0", "hardware")}


def test_ddp_that_shares_no_gradient(tmp_path):
    fault = "torch.nn.parallel.DistributedDataParallel.forward = lambda self, inputs: self.module(inputs)"
    run = run_check(tmp_path, *QUICK, "-m", "group", fault=fault)
    assert run.verdict == "not_ready"
    assert run.ids("failed", "cpu:0") == {"ddp"}


def test_checkpoint_that_loads_wrong_on_one_rank(tmp_path):
    fault = """
    @wrap(torch, "load")
    def fault(sound, *args, **kwargs):
        state = sound(*args, **kwargs)
        state["0.bias"][3] += 1e-6 * dist.get_rank()
        return state
    """
    run = run_check(tmp_path, *QUICK, "-k", "ddp", fault=fault)
    assert run.blamed() == {("wrong-result", "cpu:1", "hardware")}
    assert "from the checkpoint" in run.findings()[0]["message"]


def test_hang_segfault_abort_and_silent_exit_each_name_device_and_step(tmp_path):
    fault = """
    @wrap(torch.Tensor, "__matmul__")
    def fault(sound, left, right):
        [int, hang, segfault, os.abort, lambda: os._exit(0)][device_index]()
        return sound(left, right)
    """
    run = run_check(tmp_path, *QUICK, "--accel-devices=0-4", "--timeout=5", "-v", fault=fault)
    assert (run.verdict, run.exit_code) == ("not_ready", 1)
    messages = {finding["device"]: finding["message"] for finding in run.findings()}
    assert messages["cpu:1"] == "matmul hung: no answer within 5 s, at: fp32 product of integers"
    assert "SIGSEGV" in messages["cpu:2"]
    assert "SIGABRT" in messages["cpu:3"]
    assert "exited with code 0 and no result" in messages["cpu:4"]
    assert {(code, blame) for code, _, blame in run.blamed()} == {("hang", "system"), ("crash", "system")}
    assert run.check("convolution", "cpu:1")["detail"] == "not run: matmul-fp32 ended the worker"
    assert run.ids("passed", "cpu:0") >= {"sgd-step", "ddp"}
    assert "in hang" in run.output, "-v shows the stack of the worker that hung"


@pytest.mark.parametrize(
    ("action", "code"),
    [
        ("segfault()", "crash"),
        ("hang()", "hang"),
        ("time.sleep(3600)", "hang"),
        ("raise RuntimeError('x')", "device-error"),
    ],
)
def test_rank_that_fails_is_blamed_and_its_peers_go_on(tmp_path, action, code):
    limit = 3 if code == "hang" else 200
    options = ["--accel-devices=0-2", f"--accel-timeout={limit}", "-m", "group"]
    run = run_check(tmp_path, *QUICK, *options, fault=in_all_reduce_of_rank_one(action))
    assert [(finding["code"], finding["device"]) for finding in run.findings()] == [(code, "cpu:1")]
    assert run.findings()[0]["evidence"] == "contrast"
    assert "ddp" in run.ids("passed", "cpu:0") & run.ids("passed", "cpu:2")
    assert run.record["seconds"] < 200, "nobody waited for a timeout"


def test_rank_that_sends_wrong_values_is_blamed_not_those_that_receive_them(tmp_path):
    fault = """
    @wrap(dist, "all_gather")
    def fault(sound, parts, own):
        sound(parts, own + (dist.get_rank() == 2))
    """
    run = run_check(tmp_path, *QUICK, "--accel-devices=0-2", "-k", "collectives", fault=fault)
    assert run.blamed() == {("wrong-result", "cpu:2", "hardware")}


def test_runtime_error_is_named_by_the_catalogue(tmp_path):
    fault = in_matmul_of_device_one("raise RuntimeError('CUDA error: uncorrectable ECC error encountered')")
    run = run_check(tmp_path, *QUICK, fault=fault)
    assert (run.verdict, run.findings()[0]["device"], run.findings()[0]["blame"]) == ("not_ready", "cpu:1", "hardware")
    assert "error in GPU memory" in run.line


@pytest.mark.parametrize(("devices", "blame"), [("0,1", "hardware"), ("1", "unknown")])
def test_kernel_that_dies_is_the_devices_fault_if_a_sibling_runs_it(tmp_path, devices, blame):
    fault = in_matmul_of_device_one("raise RuntimeError('CUDA error: unspecified launch failure')")
    run = run_check(tmp_path, *QUICK, f"--accel-devices={devices}", "-k", "matmul", fault=fault)
    assert [(finding["device"], finding["blame"]) for finding in run.findings()] == [("cpu:1", blame)]


def test_crash_in_a_late_import_is_the_images_fault(tmp_path):
    fault = """
    import sys

    class Crashes:
        def find_spec(self, name, path=None, target=None):
            if name == "torch._dynamo":
                segfault()

    sys.meta_path.insert(0, Crashes())
    """
    run = run_check(tmp_path, *QUICK, fault=fault)
    assert (run.verdict, run.blamed()) == ("not_ready", {("import-failed", None, "environment")})


def test_kill_by_the_jobs_own_memory_limit_drains_nothing(tmp_path):
    machine = Machine(tmp_path / "machine")
    machine.write("/proc/self/cgroup", "0::/job\n")
    machine.write("/sys/fs/cgroup/job/memory.events", "oom 1\noom_kill 1\n")
    fault = in_matmul_of_device_one("os.kill(os.getpid(), signal.SIGKILL)")
    run = run_check(tmp_path, *QUICK, "-k", "matmul", fault=fault, variables=machine.variables())
    assert run.blamed() == {("crash", "cpu:1", "environment")}


def test_group_that_cannot_be_left_degrades(tmp_path):
    fault = "dist.destroy_process_group = lambda: dist.get_rank() and segfault()"
    run = run_check(tmp_path, *QUICK, "-k", "collectives", fault=fault)
    assert (run.verdict, run.blamed()) == ("degraded", {("group-teardown", "cpu:1", "unknown")})


def test_hang_between_devices_is_pinned_on_neither_and_waited_for_once(tmp_path):
    fault = "torch.nn.Sequential.__getitem__ = lambda self, key: hang() if isinstance(key, slice) else list(self)[key]"
    run = run_check(tmp_path, *QUICK, "-k", "model-parallel", "--accel-timeout=4", fault=fault)
    assert run.blamed() == {("hang", None, "system")}
    assert "from cpu:0 to cpu:1" in run.findings()[0]["message"]
    assert run.check("model-parallel", "cpu:1")["detail"] == "not run: the links between the devices hang"


def test_device_with_no_memory_left_is_busy(tmp_path):
    fault = in_matmul_of_device_one("raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 MiB')")
    run = run_check(tmp_path, *QUICK, fault=fault)
    assert (run.verdict, run.exit_code, run.blamed()) == ("inconclusive", 2, {("device-busy", "cpu:1", "busy")})


def test_exception_of_another_kind_is_our_own_bug(tmp_path):
    run = run_check(tmp_path, *QUICK, fault=in_matmul_of_device_one("raise KeyError('oops')"))
    assert (run.verdict, run.exit_code, run.blamed()) == ("inconclusive", 3, {("internal-error", "cpu:1", "unknown")})


def test_sixteen_devices_with_one_fault_print_one_finding(tmp_path):
    fault = "wrap(torch.Tensor, '__matmul__')(lambda sound, left, right: sound(left, right) + 1)"
    run = run_check(tmp_path, *QUICK, "--accel-devices=0-15", "-k", "matmul", fault=fault)
    assert run.output.count("fix:") == 1
    assert "on all 16 devices" in run.output
    assert len(run.output.splitlines()) < 20
    assert len(run.findings()) == 16


@pytest.mark.parametrize(
    ("fault", "level", "code", "check"),
    [
        ("wrong-value", "quick", "wrong-result", "matmul-fp32"),
        ("nan", "quick", "wrong-result", "matmul-fp32"),
        ("bit-flip", "standard", "wrong-result", "memory"),
        ("crash", "quick", "crash", "matmul-fp32"),
        ("hang", "quick", "hang", "matmul-fp32"),
        ("collective", "quick", "wrong-result", "collectives"),
    ],
)
def test_drill_is_found_on_its_device(tmp_path, fault, level, code, check):
    limit = ["--accel-timeout=5"] if fault == "hang" else []
    options = [f"--accel-level={level}", f"--accel-inject={fault}@cpu:1", "-k", "not workload", *limit]
    run = run_check(tmp_path, "--accel=cpu", *options)
    assert (run.exit_code, run.record["drill"]) == (1, True)
    assert run.line.startswith("accelsmoke: NOT READY  drill: cpu:1 ")
    assert [(finding["code"], finding["device"]) for finding in run.findings()] == [(code, "cpu:1")]
    assert run.findings()[0]["evidence"] == {"crash": "contrast", "hang": "stuck"}.get(fault, "exact")
    assert check in run.ids("failed", "cpu:1")


def test_slow_drill_needs_a_baseline_on_cpu(tmp_path):
    # A clock that only sleeping and reading advance, so that other work on this machine cannot change a rate.
    clock = """
    now = [0.0]

    def read():
        now[0] += 0.001
        return now[0]

    time.perf_counter = read
    time.sleep = lambda seconds: now.__setitem__(0, now[0] + seconds)
    """
    drill = ("--accel=cpu", "-k", "matmul-rate-fp32", "--accel-inject=slow@cpu:1")
    unjudged = run_check(tmp_path, *drill, fault=clock)
    assert unjudged.line.startswith("accelsmoke: INCONCLUSIVE  drill: cpu:1 the planted fault was not found")
    assert unjudged.exit_code == 5

    (tmp_path / "record.json").rename(tmp_path / "baseline.json")
    judged = run_check(tmp_path, *drill, "--accel-baseline=baseline.json", fault=clock)
    assert (judged.exit_code, judged.blamed()) == (0, {("slow", "cpu:1", "hardware")})
    assert judged.line.startswith("accelsmoke: DEGRADED  drill: cpu:1 matmul-rate-fp32 is slow")


def test_drill_on_an_absent_device_is_a_wrong_option(tmp_path):
    run = run_check(tmp_path, *QUICK, "--accel-inject=nan@cpu:7")
    assert run.exit_code == 4
    assert "there is no cpu:7; choose from cpu:0, cpu:1" in run.output
