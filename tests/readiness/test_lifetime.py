"""However a run ends, it gives a verdict, and leaves nothing behind."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from tests.running import finish, run_check, start_check

QUICK = ("--accel=cpu", "--accel-level=quick")


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes_of(folder):
    """Every process of a run inherits its TMPDIR, whatever becomes of its parent."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if f"TMPDIR={folder / 'tmp'}".encode() in (entry / "environ").read_bytes():
                found.append(int(entry.name))
        except OSError:
            continue
    return found


def start_hanging(folder, *options, more=""):
    """Returns once a worker hangs with the GIL held, after starting a process that has left its session."""
    fault = f"""
    import subprocess
    {more}

    @wrap(torch.Tensor, "__matmul__")
    def fault(sound, left, right):
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        open({str(folder / "hanging")!r}, "w").close()
        hang()
    """
    (folder / "tmp").mkdir()
    process = start_check(folder, *QUICK, *options, fault=fault, variables={"TMPDIR": folder / "tmp"})
    wait_for((folder / "hanging").exists)
    assert len(processes_of(folder)) > 4
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signal_ends_the_run_with_a_verdict(tmp_path, number):
    process = start_hanging(tmp_path)
    # A scheduler signals every process of the job. None may be taken for a crashed device.
    for pid in sorted(processes_of(tmp_path), reverse=True) if number != signal.SIGINT else [process.pid]:
        os.kill(pid, number)
    run = finish(process, tmp_path, timeout=30)
    assert (run.verdict, run.exit_code) == ("inconclusive", 2)
    assert f"interrupted by {number.name}" in run.line
    assert not processes_of(tmp_path)
    assert not list((tmp_path / "tmp").iterdir())


def test_sigkill_leaves_no_process_no_file_and_no_ready_record(tmp_path):
    (tmp_path / "record.json").write_text('{"verdict": "ready"}')
    process = start_hanging(tmp_path)
    process.kill()
    process.communicate(timeout=30)
    wait_for(lambda: not processes_of(tmp_path), 30)
    assert not list((tmp_path / "tmp").iterdir())
    assert json.loads((tmp_path / "record.json").read_text())["verdict"] == "inconclusive"


def test_deadline_ends_a_hanging_import(tmp_path):
    run = run_check(tmp_path, *QUICK, "--accel-deadline=2", fault="hang()")
    assert (run.verdict, run.exit_code, run.blamed()) == ("inconclusive", 2, {("out-of-time", None, "unknown")})


def test_worker_that_cannot_be_killed_is_reported(tmp_path):
    # No process can be made unkillable from here, so the signal is what is taken away.
    (tmp_path / "sitecustomize.py").write_text("import os\nos.kill = os.killpg = lambda pid, number: None")
    run = run_check(tmp_path, *QUICK, "-k", "round-trip", "--accel-timeout=5", python_path=[tmp_path])
    (finding,) = [finding for finding in run.findings("note") if finding["code"] == "worker-left"]
    assert "PID " in finding["message"]


def test_runs_at_once_do_not_collide(tmp_path):
    folders = [tmp_path / name for name in "abc"]
    processes = []
    for folder in folders:
        folder.mkdir()
        processes.append(start_check(folder, *QUICK, "-m", "group", variables={"MASTER_PORT": 29500}))
    assert [finish(process, folder).verdict for process, folder in zip(processes, folders, strict=True)] == [
        "ready"
    ] * 3


def test_hung_mount_is_a_finding_not_a_hung_run(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\n"
        "def stuck(sound):\n"
        "    return lambda path, *a, **k: time.sleep(600) if 'dead-mount' in str(path) else sound(path, *a, **k)\n"
        "os.stat, os.scandir = stuck(os.stat), stuck(os.scandir)\n"
    )
    options = ["--accel-timeout=4", "--accel-path=dead-mount", "--accel-path=absent", "--accel-checkpoint=absent.pt"]
    run = run_check(tmp_path, *QUICK, *options, "-k", "round-trip or path or checkpoint", python_path=[tmp_path])
    assert run.verdict == "not_ready"
    assert "dead-mount does not answer" in run.line
    assert {blame for _, _, blame in run.blamed()} == {"unknown", "environment", "data"}
    assert run.check(f"path:{tmp_path / 'absent'}")["outcome"] == "failed"
    assert "round-trip" in run.ids("passed", "cpu:0")
