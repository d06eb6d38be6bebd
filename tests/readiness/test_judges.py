"""The workload, the user's own step and the sharding collectives, through the real processes."""

import pytest

from pytest_accelsmoke.checks.exchange import culprit_of
from tests.running import run_check

WORKLOAD = ("--accel=cpu", "--accel-level=quick", "-k", "workload")
SHARDING = ("--accel=cpu", "-k", "test_sharding")
REPLAY = ("--accel=cpu", "--accel-level=quick", "-k", "replay", "--accel-replay=job/train.py:step")

# Replaces the kernel itself. `damage` sees the number of the call, and the result as 32-bit words.
SPOILED_GELU = """
torch._planted, calls = torch.library.Library("aten", "IMPL"), [0]

def gelu(values, approximate="none"):
    result = torch.ops.aten.gelu.out(values, approximate=approximate, out=torch.empty_like(values))
    calls[0] += result.dtype == torch.float32
    if result.dtype == torch.float32 and {when}:
        result.view(-1).view(torch.int32)[7] ^= 1
    return result

torch._planted.impl("gelu", gelu, "CPU")
"""

TRAINING = """
import os, random, sys
import numpy, torch
from width import WIDTH

def step(device):
    torch.set_default_dtype(torch.float64 if os.path.exists("wide") else torch.float32)
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Mish(), torch.nn.Dropout()).to(device)
    inputs = torch.tensor(numpy.random.rand(8, WIDTH).tolist()).to(device) * random.random()
    model(inputs).square().mean().backward()
    torch.optim.RMSprop(model.parameters()).step()
    {more}

if __name__ == "__main__":
    raise SystemExit("the script itself must not run")
"""


def write_step(folder, more=""):
    (folder / "job").mkdir()
    (folder / "job" / "width.py").write_text("WIDTH = 16")
    (folder / "job" / "train.py").write_text("\ufeff" + TRAINING.format(more=more), newline="\r\n")


def test_one_low_bit_is_named_by_the_vote(tmp_path):
    run = run_check(tmp_path, *WORKLOAD, "--accel-devices=0-2", fault=SPOILED_GELU.format(when="device_index == 1"))

    (finding,) = run.findings()
    assert (run.exit_code, finding["device"], finding["blame"], finding["evidence"]) == (
        1,
        "cpu:1",
        "hardware",
        "contrast",
    )
    assert "aten.gelu.default (float32, [2, 16, 32]) in the encoder fails the vote" in finding["message"]
    assert [device["verdict"] for device in run.record["devices"]] == ["ready", "not_ready", "ready"]


def test_the_users_step_is_seeded_and_goes_before_the_judges(tmp_path):
    write_step(tmp_path)
    run = run_check(tmp_path, *REPLAY, "--accel-devices=0-2", "--accel-inject=op:mish_backward@cpu:2")

    assert run.blamed() == {("wrong-result", "cpu:2", "hardware")}, run
    assert "replay gave wrong values: aten.mish_backward.default (float32, [8, 16]) in step" in run.output
    metrics = run.check("replay", "cpu:0")["metrics"]
    assert metrics["operations_voted"] == metrics["operations"] > 20
    assert not list(tmp_path.rglob("__pycache__"))


@pytest.mark.parametrize(
    ("option", "error"),
    [
        ("--accel-replay=job/train.py", "is not FILE.py:FUNCTION"),
        ("--accel-replay=train.py:step", "there is no file"),
        ("--accel-replay=job/train.py:ste", "has no function ste"),
        ("--accel-inject=op:@cpu:0", "names no operation"),
    ],
)
def test_wrong_options(tmp_path, option, error):
    write_step(tmp_path)
    run = run_check(tmp_path, "--accel=cpu", option)

    assert (run.exit_code, error in run.output) == (4, True), run


def test_each_collective_names_the_rank_at_fault(tmp_path):
    fault = """
    def spoil(name, rank, argument, is_before):
        @wrap(dist, name)
        def fault(sound, *tensors, **options):
            is_hit = device_index == rank and tensors[argument].dtype == torch.bfloat16
            if is_hit and is_before:
                tensors[argument][..., -1] += 1
            sound(*tensors, **options)
            if is_hit and not is_before:
                tensors[argument][..., -1] += 1

    spoil("reduce_scatter_single", 4, 0, is_before=False)
    spoil("all_gather_single", 3, 1, is_before=True)
    spoil("all_to_all_single", 5, 0, is_before=False)

    @wrap(dist, "batch_isend_irecv")
    def fault(sound, batch):
        if device_index == 1:
            batch[0].tensor.view(-1)[0] += 1
        return sound(batch)
    """
    run = run_check(tmp_path, *SHARDING, "--accel-devices=0-5", fault=fault)

    failed = {check["id"]: check["device"] for check in run.record["checks"] if check["outcome"] == "failed"}
    assert failed == {"reduce-scatter": "cpu:4", "all-gather": "cpu:3", "all-to-all": "cpu:5", "send-recv": "cpu:1"}, (
        run
    )
    assert run.blamed() == {("wrong-result", device, "hardware") for device in failed.values()}
    assert "fsdp" in run.ids("passed", "cpu:0")


@pytest.mark.parametrize(
    ("pairs", "culprit"),
    [({(0, 2), (1, 2)}, 2), ({(1, 0), (1, 2)}, 1), ({(1, 1)}, 1), ({(0, 1)}, None), ({(0, 1), (2, 3)}, None)],
)
def test_one_wrong_pair_names_neither_end(pairs, culprit):
    assert culprit_of(pairs) == culprit
