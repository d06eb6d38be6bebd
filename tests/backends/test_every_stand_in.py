"""The readiness run on each simulated accelerator."""

import pytest

from tests.backends.stand_ins import Node

QUICK = {
    *("discovery", "round-trip", "tensor-ops", "matmul-fp32", "convolution"),
    *("forward", "backward", "sgd-step", "collectives", "ddp", "workload"),
}
STANDARD = {"memory", "corruption-fp32", "transformer", "matmul-rate-fp32", "host-copy-rate", "all-reduce-rate"}
STANDARD |= {"workload-thorough", "reduce-scatter", "all-gather", "all-to-all"}


@pytest.mark.parametrize(
    ("kind", "chip", "half_precision"),
    [
        ("cuda", None, {"bf16", "fp16"}),
        ("npu", "A2", {"bf16", "fp16"}),
        ("npu", "910A", {"fp16"}),
        ("tpu", None, {"bf16"}),
    ],
)
def test_a_healthy_node_raises_no_alarm(tmp_path, kind, chip, half_precision):
    # Two devices that share the processor with other tests cannot be held to each other's speed.
    run = Node(tmp_path, kind).check(
        "--accel-ignore=slow",
        level="standard",
        SIMULATED_CHIP=chip,
        SIMULATED_WORKLOAD="quick" if chip == "A2" else "whole",
    )

    assert (run.exit_code, run.verdict, run.findings()) == (0, "ready", []), run
    assert "kernel-unrepeatable" not in [finding["code"] for finding in run.findings("note")]
    assert any("health" in line for line in run.record["not_checked"]) == (kind == "tpu")
    for device in (f"{kind}:0", f"{kind}:1"):
        passed = run.ids("passed", device)
        assert passed >= (QUICK | STANDARD) - ({"all-to-all"} if chip == "910A" else set()), run
        assert {dtype for dtype in ("bf16", "fp16") if f"matmul-{dtype}" in passed} == half_precision
        assert run.check("memory", device)["metrics"]["swept_fraction"] > 0.9
    assert ("model-parallel" in run.ids("passed", f"{kind}:0")) == (kind != "tpu")


@pytest.mark.parametrize("kind", ["cuda", "npu", "tpu"])
def test_one_wrong_element_condemns_only_its_device(tmp_path, kind):
    run = Node(tmp_path, kind).check(SIMULATED_FAULT="wrong:mm@1")

    assert (run.exit_code, run.blamed()) == (1, {("wrong-result", f"{kind}:1", "hardware")}), run
    assert [device["verdict"] for device in run.record["devices"]] == ["ready", "not_ready"]
    assert f"NOT READY  {kind}:1" in run.line
