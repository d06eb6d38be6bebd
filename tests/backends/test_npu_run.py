"""What only an Ascend does."""

from tests.backends.stand_ins import Node
from tests.simulators.machine import npu_smi_table


def test_an_operator_that_runs_on_the_cpu_does_not_pass(tmp_path):
    run = Node(tmp_path, "npu", count=1).check(SIMULATED_FALLBACK="convolution", TORCH_NPU_FALLBACK_CPU_DISABLE="1")

    assert (run.verdict, run.blamed()) == ("not_ready", {("cpu-fallback", "npu:0", "environment")}), run
    assert "aten::convolution" in run.findings()[0]["message"]
    assert run.ids("failed", "npu:0") == {"convolution"}


def test_a_first_chip_that_will_not_start_is_explained_and_two_of_the_other_910as_form_a_group(tmp_path):
    run = Node(tmp_path, "npu", count=4).check(
        SIMULATED_CHIP="910A",
        SIMULATED_FAULT="error:start@0",
        SIMULATED_ERROR="SetDevice failed: ERR00100 PTA call acl api failed",
        SIMULATED_PLOG="[ERROR] RUNTIME(71,python): HBM MULTI BIT ECC ERROR on device 0",
        HOME=tmp_path / "home",
    )

    assert {(device, blame) for _, device, blame in run.blamed()} == {("npu:0", "hardware")}, run
    assert [device["verdict"] for device in run.record["devices"]] == ["not_ready", "ready", "ready", "ready"]
    assert ["ddp" in run.ids("passed", f"npu:{index}") for index in range(4)] == [False, True, True, False]
    assert not (tmp_path / "home" / "ascend").exists()


def test_a_310p_is_ready_though_it_has_no_broadcast_and_must_join_a_group_first(tmp_path):
    node = Node(tmp_path, "npu")
    node.machine.add_npus(2, model=0xD500).set_npu_smi(npu_smi_table([{}, {}], "310P3"))
    run = node.check("-k", "discovery or round-trip or collectives or ddp", SIMULATED_CHIP="310P")

    assert (run.verdict, run.findings()) == ("ready", []), run
    assert [run.check(name, "npu:1")["outcome"] for name in ("collectives", "ddp")] == ["passed", "skipped"]
    assert any(line.startswith("broadcast") for line in run.record["not_checked"])


def test_a_list_that_does_not_ascend_is_named(tmp_path):
    run = Node(tmp_path, "npu").check(ASCEND_RT_VISIBLE_DEVICES="1,0")

    assert run.verdict == "not_ready"
    assert {finding["blame"] for finding in run.findings()} == {"environment"}, run
    assert "ASCEND_RT_VISIBLE_DEVICES" in run.line
