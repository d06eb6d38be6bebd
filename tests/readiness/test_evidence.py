"""What may drain a node: healthy hardware under a job's limits never does, and a faulty device always does."""

import ast
import os
import shutil
from dataclasses import replace

import pytest

from pytest_accelsmoke.analysis.failures import Siblings, describe, judge
from pytest_accelsmoke.analysis.observations import Failure
from pytest_accelsmoke.process.table import thread_count
from tests.readiness.test_planted_faults import QUICK, in_matmul_of_device_one
from tests.running import CHECK, PROJECT, run_check
from tests.simulators.machine import Machine

SOUND = Siblings(one_passed=True)
WRONG = Failure("wrong", "matmul", "it is 1", waits="device")
CRASH = Failure("crash", "matmul", "SIGSEGV", waits="device")
HANG = Failure("hang", "matmul", "no answer", waits="device", waited=60)
CUT_SHORT = replace(HANG, waited=12, was_cut_short=True)


@pytest.mark.parametrize(
    ("failure", "siblings", "evidence"),
    [
        (WRONG, SOUND, "contrast"),
        (WRONG, Siblings(), None),
        (replace(WRONG, proof="exact"), Siblings(), "exact"),
        (replace(WRONG, proof="exact"), Siblings(one_is_alike=True), None),
        (replace(WRONG, proof="exact"), Siblings(one_is_missing=True), None),
        (replace(WRONG, proof="exact"), Siblings(one_passed=True, one_is_alike=True), "contrast"),
        (replace(WRONG, proof="unrepeatable"), Siblings(), "unrepeatable"),
        (CRASH, SOUND, None),
        (replace(CRASH, came_again=False), SOUND, None),
        (replace(CRASH, came_again=True), SOUND, "contrast"),
        (replace(CRASH, came_again=True), Siblings(), None),
        (replace(CRASH, came_again=True, limit_near="ulimit -v"), SOUND, None),
        (replace(CRASH, came_again=True, waits="other"), SOUND, None),
        (replace(CRASH, came_again=True, kind="bug"), SOUND, None),
        (HANG, Siblings(), "stuck"),
        (replace(HANG, waited=3), Siblings(), "stuck"),
        (replace(CUT_SHORT, waited=21), Siblings(), "stuck"),
        (CUT_SHORT, Siblings(), None),
        (CUT_SHORT, SOUND, "contrast"),
        (replace(HANG, waits="start"), Siblings(), "stuck"),
        (replace(CUT_SHORT, waits="start", waited=50), SOUND, None),
        (replace(HANG, may_be_compiling=True), SOUND, None),
        (replace(HANG, waits="other"), SOUND, None),
        (replace(HANG, waits="peers"), Siblings(), None),
        (replace(HANG, waits="peers", stands_out=True), Siblings(), "contrast"),
    ],
)
def test_rules(failure, siblings, evidence):
    finding = judge(describe(failure), failure, siblings)
    assert finding.evidence == evidence
    assert (finding.blame in ("hardware", "system")) == (evidence is not None)


def test_no_other_code_blames_the_node():
    for path in (PROJECT / "pytest_accelsmoke").rglob("*.py"):
        for call in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)):
            if getattr(call.func, "id", "").endswith(("Finding", "replace")):
                arguments = [*call.args[2:3], *(word.value for word in call.keywords if word.arg == "blame")]
                words = {getattr(part, "value", None) for one in arguments for part in ast.walk(one)}
                assert not words & {"hardware", "system"}, f"{path}, line {call.lineno}"


def assert_drains_nothing(run):
    assert "Traceback" not in run.output
    assert not [one for one in run.findings() if one["blame"] in ("hardware", "system") or one["evidence"]], run


def test_debug_variable_of_the_job(tmp_path):
    assert_drains_nothing(run_check(tmp_path, *QUICK, "-m", "group", variables={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}))


def with_thread_limit(spare):
    """The command, under `ulimit -u`. That does not bind root, who therefore becomes a user with no other process."""
    if os.getuid():
        return ["prlimit", f"--nproc={thread_count(os.getuid()) + spare}", *CHECK]
    if not shutil.which("setpriv"):
        pytest.skip("needs setpriv")
    user = [f"--reuid={60000 + os.getpid() % 5000}", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    return ["setpriv", *user, "prlimit", f"--nproc={spare}", *CHECK]


@pytest.mark.parametrize("spare", [1, 4, 14, 18])
def test_low_limit_on_threads_is_inconclusive(tmp_path, spare):
    (tmp_path / "record.json").write_text('{"verdict": "ready"}')
    run = run_check(tmp_path, *QUICK, "--accel-timeout=10", command=with_thread_limit(spare))
    assert_drains_nothing(run)
    assert (run.verdict, run.exit_code, run.record["summary"]) in [
        ("inconclusive", 2, run.line),
        ("ready", 0, run.line),
    ]
    assert spare > 4 or run.findings()[0]["code"] == "job-limit"


@pytest.mark.parametrize(
    "action",
    [
        "os.kill(os.getpid(), signal.SIGKILL)",
        "import resource; resource.setrlimit(resource.RLIMIT_CPU, (1, -1)); sum(range(10**12))",
        "raise RuntimeError('Resource temporarily unavailable')",
        "os.kill(os.getpid(), signal.SIGSTOP)",
    ],
)
def test_limit_or_signal_that_hits_one_worker(tmp_path, action):
    limit = ["--accel-timeout=4"] if "SIGSTOP" in action else []
    run = run_check(tmp_path, *QUICK, "-k", "matmul-fp32", *limit, fault=in_matmul_of_device_one(action))
    assert (run.verdict, run.exit_code, run.blamed()) == ("inconclusive", 2, {("job-limit", "cpu:1", "environment")})


def test_kill_of_the_process_that_imported_torch(tmp_path):
    fault = in_matmul_of_device_one("os.kill(os.getppid(), signal.SIGKILL); time.sleep(60)")
    run = run_check(tmp_path, *QUICK, fault=fault)
    assert (run.exit_code, {code for code, _, _ in run.blamed()}) == (2, {"job-limit"}), run


def test_crash_that_does_not_come_again(tmp_path):
    once = f"os.path.exists({str(tmp_path / 'x')!r}) or (os.mkdir({str(tmp_path / 'x')!r}), segfault())"
    run = run_check(tmp_path, *QUICK, "-k", "matmul-fp32", fault=in_matmul_of_device_one(once))
    assert (run.verdict, run.blamed()) == ("not_ready", {("crash", "cpu:1", "unknown")})
    assert "did not come again" in run.findings()[0]["message"]


def test_error_that_stays_with_rank_zero_is_not_its_devices(tmp_path):
    fault = """
    @wrap(dist, "broadcast")
    def fault(sound, *arguments):
        if dist.get_rank() == 0:
            raise RuntimeError("a duty of rank 0")
        sound(*arguments)
    """
    run = run_check(tmp_path, *QUICK, "-k", "collectives", fault=fault)
    assert run.blamed() == {("device-error", "cpu:0", "unknown")}


def test_same_wrong_value_on_every_device(tmp_path):
    run = run_check(tmp_path, *QUICK, "--accel-inject=wrong-value@cpu:0,wrong-value@cpu:1")
    assert run.blamed() == {("wrong-result", f"cpu:{index}", "environment") for index in (0, 1)}


def test_first_collective_may_outlast_the_timeout(tmp_path):
    fault = """
    slow = [5]

    @wrap(dist, "all_reduce")
    def fault(sound, *arguments):
        time.sleep(slow.pop() if slow else 0)
        sound(*arguments)
    """
    run = run_check(tmp_path, *QUICK, "-k", "collectives", "--accel-timeout=4", fault=fault)
    assert run.verdict == "ready"
    assert run.check("collectives", "cpu:0")["seconds"] > 5


@pytest.mark.parametrize(
    ("fault", "evidence"), [("nan", "exact"), ("collective", "exact"), ("hang", "stuck"), ("crash", None)]
)
def test_drill_on_a_lone_device(tmp_path, fault, evidence):
    limit = ["--accel-timeout=4"] if fault == "hang" else []
    run = run_check(tmp_path, *QUICK, "--accel-devices=0", f"--accel-inject={fault}@cpu:0", *limit)
    assert [(finding["device"], finding["evidence"]) for finding in run.findings()] == [("cpu:0", evidence)]


@pytest.mark.parametrize("kind", ["cuda", "tpu", "auto"])
def test_devices_that_are_all_gone_from_the_bus_drain(tmp_path, kind):
    variables = {**Machine(tmp_path / "machine").variables(), "CUDA_VISIBLE_DEVICES": ""}
    run = run_check(tmp_path, f"--accel={kind}", "--accel-expect=8", variables=variables)
    assert run.line.startswith("accelsmoke: NOT READY  0 of 8 devices found (hardware)")
    assert (run.findings()[0]["code"], run.findings()[0]["evidence"]) == ("too-few-devices", "reported")


@pytest.mark.parametrize("machine", ["of another kind", "with no readable bus"])
def test_absent_devices_that_the_bus_does_not_show_to_be_gone(tmp_path, machine):
    node = Machine(tmp_path / "machine")
    node.add_gpus(8) if machine == "of another kind" else node.remove("/sys/bus/pci/devices/0000:00:00.0")
    run = run_check(tmp_path, "--accel=tpu", "--accel-expect=8", variables=node.variables())
    assert run.verdict == "not_ready"
    assert_drains_nothing(run)


def test_site_may_escalate_what_drains_nothing_by_itself(tmp_path):
    run = run_check(tmp_path, *QUICK, "--accel-dtypes=fp32", "--accel-path=absent", "--accel-escalate=path-missing")
    assert [(one["code"], one["blame"], one["evidence"]) for one in run.findings()] == [
        ("path-missing", "system", "site")
    ]
