"""Each command on the oldest Python, torch and pytest that are supported."""

import subprocess
import sys

import pytest
import torch

from tests.precision.support import run_command, write_script
from tests.running import environment, run_check

TRAINING = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
outputs = model(torch.ones(2, 4))
(outputs.half() / float(sys.argv[1])).float().sum().backward()
torch.save(model.state_dict(), "model.pt")
"""


def accelsmoke(folder, *arguments):
    command = [sys.executable, "-m", "pytest_accelsmoke", *arguments]
    return subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)


def test_these_are_the_oldest_versions():
    assert (sys.version_info[:2], torch.__version__[:4], pytest.version_tuple[0]) == ((3, 10), "2.1.", 7)


@pytest.mark.parametrize("command", [("pytest",), ("pytest_accelsmoke", "check")])
def test_healthy_node_is_ready(tmp_path, command):
    run = run_check(tmp_path, "--accel=cpu", command=[sys.executable, "-m", *command])
    assert (run.verdict, run.exit_code) == ("ready", 0)
    assert run.ids("passed", "cpu:1") >= {"ddp", "memory", "transformer", "corruption-bf16", "all-reduce-rate"}
    assert run.ids("passed", "cpu:1") >= {"workload", "workload-thorough", "all-to-all", "send-recv"}
    assert run.findings("note") == [], "every kernel that is said to repeat its bits does"
    assert accelsmoke(tmp_path, "report", "record.json").returncode == 0


def test_drills_are_found(tmp_path):
    run = run_check(tmp_path, "--accel=cpu", "--accel-devices=0-2", "--accel-inject=crash@cpu:0,wrong-value@cpu:1")
    assert run.blamed() == {("crash", "cpu:0", "system"), ("wrong-result", "cpu:1", "hardware")}


def test_precision_and_checkpoints(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    assert "train.py:6" in accelsmoke(tmp_path, "precision", "run", "--overflow", "train.py", "0").stdout
    for name in "ab":
        assert accelsmoke(tmp_path, "precision", "run", "--out", name, "train.py", "1").returncode == 0
    assert accelsmoke(tmp_path, "precision", "compare", "a", "b").returncode == 0
    assert accelsmoke(tmp_path, "checkpoint", "verify", "model.pt").returncode == 0


def test_steps_are_counted_in_a_script_that_compiles(tmp_path):
    source = """
        import torch
        model = torch.compile(torch.nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    """
    report = run_command("--overflow", write_script(tmp_path, source)).report
    assert (report["steps"], [finding["code"] for finding in report["findings"]]) == (3, ["compile-off"])


def test_recording_ends_while_gloo_still_holds_a_tensor(tmp_path):
    source = """
        import sys, torch, torch.distributed as dist
        from pytest_accelsmoke.precision import Recorder
        sys.setswitchinterval(10)  # gloo's thread gets the GIL only when this one gives it up.
        for number in range(10):
            with Recorder(overflow=True):
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
                dist.all_reduce(torch.ones(1 << 20), async_op=True)
                dist.destroy_process_group()
    """
    command = [sys.executable, write_script(tmp_path, source)]
    assert subprocess.run(command, env=environment({"GLOO_SOCKET_IFNAME": "lo"}), timeout=60).returncode == 0
