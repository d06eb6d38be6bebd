"""More faults before the judges, each through the real processes, and the manual's own example."""

import re

from tests.backends.stand_ins import Node
from tests.readiness.test_judges import REPLAY, SPOILED_GELU, WORKLOAD, write_step
from tests.running import PROJECT, run_check


def test_two_devices_that_only_differ_drain_nothing(tmp_path):
    run = run_check(tmp_path, *WORKLOAD, fault=SPOILED_GELU.format(when="device_index == 1"))

    assert (run.verdict, run.blamed()) == ("not_ready", {("wrong-result", None, "unknown")})
    assert "cpu:0 against cpu:1" in run.findings()[0]["message"]


def test_a_low_bit_once_in_fifty_calls_drains_a_lone_device(tmp_path):
    run = run_check(tmp_path, *WORKLOAD, "--accel-devices=0", fault=SPOILED_GELU.format(when="calls[0] % 50 == 0"))

    assert [(finding["device"], finding["evidence"]) for finding in run.findings()] == [("cpu:0", "unrepeatable")]
    assert "aten.gelu.default" in run.findings()[0]["message"]


def test_drills_name_their_operations(tmp_path):
    drills = "--accel-inject=op:Softmax@cpu:0,op:aten._fused_adamw_.default@cpu:1,op:arange@cpu:2,op:absent@cpu:3"
    run = run_check(tmp_path, *WORKLOAD, "--accel-devices=0-3", drills)

    messages = {finding["device"]: finding["message"] for finding in run.findings()}
    assert run.blamed() == {("drill-missed", "cpu:3", "unknown")} | {
        ("wrong-result", f"cpu:{n}", "hardware") for n in range(3)
    }
    for device, operation in enumerate(["aten._softmax.", "aten._fused_adamw_.", "aten.arange."]):
        assert f"values: {operation}" in messages[f"cpu:{device}"]


def test_a_simulated_gpu_is_judged_by_its_own_digests_and_only_beside_its_own_model(tmp_path):
    simulation = {"SIMULATED_OTHER_MODEL": "2", "SIMULATED_FAULT": "wrong:sum@1", "SIMULATED_LACKS": "histc"}
    run = Node(tmp_path, "cuda", 3).check("-k", "workload", SIMULATED_WORKLOAD="quick", **simulation)

    assert run.blamed() == {("wrong-result", "cuda:1", "hardware")}, run
    assert "values: aten.sum." in run.findings()[0]["message"], "though the digests are sums too"
    alone = run.check("workload", "cuda:2")["metrics"]
    assert (alone["operations_voted"], alone["operations_referenced"] > 0.9 * alone["operations"]) == (0, True)
    assert [line for line in run.record["not_checked"] if line.startswith("workload: aten.histc.default, since")]


def test_a_lazy_back_end_looks_for_the_operation_after_a_mismatch(tmp_path):
    run = Node(tmp_path, "tpu").check("-k", "workload", SIMULATED_FAULT="wrong:lerp@1")

    assert run.blamed() == {("wrong-result", "tpu:1", "hardware")}, run
    assert "values: aten.lerp_.Scalar" in run.findings()[0]["message"]


def test_whatever_goes_wrong_in_the_users_step_drains_nothing(tmp_path):
    write_step(tmp_path, more="[int, lambda: 1 / 0, sys.exit, os.abort][device.index]()")
    (tmp_path / "wide").touch()
    run = run_check(tmp_path, *REPLAY[:2], "-k", "replay or ddp", REPLAY[-1], "--accel-devices=0-3")

    failed = {("replay-failed", f"cpu:{index}", "environment") for index in (1, 2)}
    assert (run.verdict, run.blamed()) == ("not_ready", {*failed, ("crash", "cpu:3", "unknown")}), run
    assert "train.py:step, ZeroDivisionError: division by zero (line 12)" in run.output
    assert run.ids("passed", "cpu:0") == {"replay", "ddp"}


def test_fsdp_that_shares_no_gradient_and_a_collective_that_is_lacking(tmp_path):
    fault = """
    def lacking(*tensors):
        raise RuntimeError("Backend gloo does not support alltoall")

    def own_part(output, input, *arguments, **options):
        output.copy_(input.view(dist.get_world_size(), -1)[dist.get_rank()])

    dist.all_to_all_single, dist.reduce_scatter_single = lacking, own_part
    """
    run = run_check(tmp_path, "--accel=cpu", "-k", "fsdp or all-to-all", fault=fault)

    assert (run.ids("failed", "cpu:0"), run.blamed()) == ({"fsdp"}, {("wrong-result", None, "unknown")}), run
    assert "all-to-all: Backend gloo does not support alltoall" in run.record["not_checked"]


def test_the_manuals_transformers_step_is_ready_until_a_fault_is_planted(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (PROJECT / "docs" / "replay.md").read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(example)
    options = ["--accel=cpu", "--accel-level=quick", "--accel-replay=train.py:step", "-k", "replay"]

    healthy = run_check(tmp_path, *options)
    assert (healthy.verdict, healthy.findings("fail", "warn", "note")) == ("ready", []), healthy
    metrics = healthy.check("replay", "cpu:1")["metrics"]
    assert metrics["operations_voted"] == metrics["operations"] > 300

    drilled = run_check(tmp_path, *options, "--accel-inject=op:silu@cpu:1")
    assert drilled.line.startswith("accelsmoke: NOT READY  drill: cpu:1 replay gave wrong values (hardware)")
