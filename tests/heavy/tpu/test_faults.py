"""Faults of a TPU host whose chips each have a process, and in which the loss of one takes the others with it."""

import pytest

from tests.heavy.tpu.host import FEW_CHECKS, Host

FAILED = "TPU initialization failed: TPU_RET_CHECK failure"


def evidence(run):
    return {(one["code"], one["device"], one["blame"], one.get("evidence")) for one in run.findings("fail")}


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("crash", ("crash", "tpu:2", "system", "contrast")),
        ("error", ("device-error", "tpu:2", "hardware", "contrast")),
        ("wrong", ("wrong-result", "tpu:2", "hardware", "exact")),
    ],
)
def test_fault_is_named_on_its_chip_and_the_others_finish(tmp_path, fault, expected):
    host = Host(tmp_path)
    run = host.check("-k", "matmul-fp32 or convolution or collectives", SIMULATED_FAULT=f"{fault}:mm@2")
    assert evidence(run) == {expected}, run
    assert all("convolution" in run.ids("passed", f"tpu:{index}") for index in (0, 1, 3))
    assert host.starts().count(2) == (1 if fault == "wrong" else 2)


def test_hang_is_named_on_its_chip(tmp_path):
    run = Host(tmp_path, chips=2).check(*FEW_CHECKS, "--accel-timeout=10", SIMULATED_FAULT="hang:mm@1")
    assert evidence(run) == {("hang", "tpu:1", "system", "stuck")}, run


def test_crash_that_does_not_come_again_drains_nothing_and_spares_the_ranks_that_it_took_along(tmp_path):
    fault = """
        @wrap(torch.Tensor, "__matmul__")
        def _(sound, *operands):
            if os.environ.get("TPU_PROCESS_PORT"):
                segfault() if os.environ["TPU_VISIBLE_CHIPS"] == "1" else time.sleep(60)
            return sound(*operands)
    """
    run = Host(tmp_path, chips=2).check(*FEW_CHECKS, fault=fault)
    assert evidence(run) == {("crash", "tpu:1", "unknown", None)}, run
    assert "matmul-fp32" in run.ids("passed", "tpu:0")


def test_sender_of_wrong_values_is_named_by_its_chip_and_not_by_its_rank(tmp_path):
    fault = """
        @wrap(dist, "all_gather")
        def _(sound, parts, own):
            return sound(parts, own + (os.environ["TPU_VISIBLE_CHIPS"] == "2"))
    """
    run = Host(tmp_path).check("-k", "collectives", fault=fault)
    assert run.blamed() == {("wrong-result", "tpu:2", "hardware")}, run


def test_chip_that_does_not_start_is_named_with_its_log(tmp_path):
    broken = {"SIMULATED_START_FAULT": f"0:99:{FAILED}", "SIMULATED_START_LOG": "HBM training gave up"}
    run = Host(tmp_path, chips=2).check(*FEW_CHECKS, **broken)
    assert evidence(run) == {("tpu-init-failed", "tpu:0", "hardware", "contrast")}, run
    assert "HBM training gave up" in run.findings("fail")[0]["message"]


@pytest.mark.parametrize("runtime", ["torch_xla", "torch_tpu"])
def test_start_that_fails_on_every_chip_keeps_its_log_and_drains_nothing(tmp_path, runtime):
    broken = {"SIMULATED_START_FAULT": f"0:99:{FAILED}", "SIMULATED_START_LOG": "HBM training gave up"}
    run = Host(tmp_path, runtime, chips=1).check(*FEW_CHECKS, **broken)
    (finding,) = run.findings("fail")
    assert (run.exit_code, finding["code"], finding["blame"]) == (1, "tpu-init-failed", "unknown"), run
    assert "HBM training gave up" in finding["message"]
    assert "/tmp/tpu_logs" not in finding["fix"]


def test_cause_that_only_the_log_gives(tmp_path):
    broken = {
        "SIMULATED_START_FAULT": f"1:99:{FAILED}",
        "SIMULATED_START_LOG": "Couldn't mmap: Operation not permitted",
    }
    run = Host(tmp_path, chips=2).check(*FEW_CHECKS, **broken)
    assert run.blamed() == {("tpu-memory-lock", None, "environment")}, run


def test_one_ranks_busy_chip_is_told_while_the_other_rank_waits(tmp_path):
    busy = "1:99:open(/dev/vfio/1): Device or resource busy"
    run = Host(tmp_path, chips=2).check(*FEW_CHECKS, SIMULATED_START_FAULT=busy)
    assert (run.exit_code, run.blamed()) == (2, {("tpu-busy", None, "busy")}), run


def test_start_that_fails_once_degrades(tmp_path):
    run = Host(tmp_path, chips=2).check(*FEW_CHECKS, SIMULATED_START_FAULT=f"1:1:{FAILED}")
    assert (run.verdict, run.blamed()) == ("degraded", {("ranks-did-not-start", None, "unknown")}), run
    assert "collectives" in run.ids("passed", "tpu:1")


def test_slow_start_under_a_schedulers_deadline_is_inconclusive(tmp_path):
    run = Host(tmp_path, chips=1).check("--accel-deadline=24", SIMULATED_START_FAULT="0:99:hang")
    assert (run.exit_code, run.blamed()) == (2, {("out-of-time", None, "unknown")}), run


def test_no_chip_is_taken_from_a_job_that_has_only_begun_to_open_them(tmp_path):
    host = Host(tmp_path)
    host.machine.add_process(4242, "train", holds=["/dev/vfio/10"])
    run = host.check()
    assert (run.exit_code, run.blamed(), host.starts()) == (2, {("device-busy", None, "busy")}, []), run


def test_no_runtime_is_started_on_three_chips(tmp_path):
    host = Host(tmp_path, chips=3)
    run = host.check(TPU_ACCELERATOR_TYPE="v6e-4")
    assert (evidence(run), host.starts()) == ({("device-lost", None, "hardware", "reported")}, []), run


def test_dead_link_fails_the_node(tmp_path):
    run = Host(tmp_path, chips=2).check(*FEW_CHECKS, SIMULATED_LINKS="tray1.chip0.ici0.int: 0;tray1.chip1.ici2.int: 10")
    assert evidence(run) == {("ici-link-down", None, "hardware", "reported")}, run
