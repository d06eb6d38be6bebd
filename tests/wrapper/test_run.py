"""`accelsmoke run` around small programs. tests/heavy/cluster/test_run.py has real torchrun and Slurm jobs."""

import fcntl
import os
import signal
import struct
import subprocess
import sys
import termios

import pytest

from pytest_accelsmoke.cli.main import main
from tests.wrapper.jobs import environment, python, report, run, wrapped

COUNTING = """
import signal, sys, time
got = []
signal.signal({number}, lambda *_: got.append(1))
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.6)
sys.exit(10 + len(got))
"""


def left_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.name != "tmp")


def start(folder, command, **options):
    process = subprocess.Popen(
        command, cwd=folder, env=environment(folder), stdout=subprocess.PIPE, start_new_session=True, **options
    )
    assert process.stdout.readline() == b"ready\n"
    return process


def test_success_passes_input_and_output_on_and_leaves_nothing(tmp_path):
    job = "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read()); sys.stderr.write('no line end')"
    data = bytes(range(256)) * 2000
    result = run(tmp_path, wrapped(*python(job)), input=data)
    assert (result.returncode, result.stdout, result.stderr) == (0, data, b"no line end")
    assert left_in(tmp_path) == []


def test_job_keeps_the_users_settings_and_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 7")
    job = "import os, sitecustomize as s; print(s.MINE, os.environ['TORCH_FR_BUFFER_SIZE'])"
    env = {**environment(tmp_path), "PYTHONPATH": str(tmp_path), "TORCH_FR_BUFFER_SIZE": "5"}
    assert run(tmp_path, wrapped(*python(job)), env=env).stdout == b"7 5\n"


def test_job_on_a_terminal_has_one_of_the_same_size(tmp_path):
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 31, 117, 0, 0))
    job = "import os; print([os.isatty(fd) for fd in range(3)], tuple(os.get_terminal_size(1)))"
    run(tmp_path, wrapped(*python(job)), stdin=terminal, stdout=terminal, stderr=terminal)
    assert os.read(screen, 999) == b"[True, True, True] (117, 31)\r\n"
    os.close(screen)
    os.close(terminal)


def test_output_in_a_file_is_explained_without_what_was_there_before(tmp_path):
    log = tmp_path / "job.log"
    log.write_text("RuntimeError: CUDA error: uncorrectable ECC error encountered\n")
    (tmp_path / "train.py").write_text("table = {}\ntable['labels']\n")
    with log.open("a") as file:
        result = run(tmp_path, wrapped("--", sys.executable, "train.py"), stdout=file, stderr=file)
    last = log.read_text().splitlines()[-1]
    assert result.returncode == 1
    assert last.startswith("accelsmoke: the job's fault: KeyError: 'labels' (n1), at ")
    assert last.endswith("train.py, line 2: table['labels']; the node is READY")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_reaches_the_job_once_and_is_no_failure(tmp_path, send, number):
    with start(tmp_path, wrapped(*python(COUNTING.format(number=int(number))))) as process:
        send(process.pid, number)
        assert process.wait(60) == 11
    assert left_in(tmp_path) == []


def test_job_and_its_output_outlive_a_killed_wrapper(tmp_path):
    job = "print('ready', flush=True); input(); print('still here')"
    with start(tmp_path, wrapped(*python(job)), stdin=subprocess.PIPE) as process:
        process.kill()
        process.wait()
        assert process.communicate(b"\n")[0] == b"still here\n"


@pytest.mark.parametrize("part", ["Ranks.__init__", "StallWatch.is_stalled", "Evidence.save"])
def test_failure_of_the_wrapper_leaves_the_job_its_own_status(tmp_path, part):
    setup = f"from pytest_accelsmoke.wrapper.job import *\n{part} = lambda *_: 1 / 0"
    result = run(tmp_path, wrapped("--stall=9", *python("print('ran'); exit(3)"), setup=setup))
    assert (result.returncode, result.stdout) == (3, b"ran\n")
    assert b"warning: could not" in result.stderr


def test_faulty_node_does_not_start_the_job(tmp_path):
    (tmp_path / "broken").touch()
    status, result = report(tmp_path, *python("open('ran', 'w')"))
    assert (status, result["fault"], result["job_exit"], left_in(tmp_path)) == (75, "node", None, ["broken"])


@pytest.mark.parametrize(
    ("job", "status", "fault", "code"),
    [
        ("open('broken', 'w'); exit(3)", 75, "node", "wrong-result"),
        ("raise RuntimeError('CUDA error: uncorrectable ECC error encountered')", 75, "node", "gpu-ecc-error"),
        ("raise OSError(116, 'Stale file handle')", 1, "job", "mount-broken"),
        ("raise RuntimeError('Connection closed by peer')", 1, "unknown", "peer-closed-connection"),
        ("import os; os.kill(os.getpid(), 9)", 137, "job", "process-killed"),
        ("exit(3)", 3, "job", "job-failed"),
    ],
)
def test_whose_fault(tmp_path, job, status, fault, code):
    actual, result = report(tmp_path, *python(job))
    assert (actual, result["fault"], result["findings"][0]["code"]) == (status, fault, code)
    assert left_in(tmp_path / "tmp") == []


def test_stalled_job_is_ended_and_its_line_is_named(tmp_path):
    (tmp_path / "train.py").write_text("import time\nprint('step 1', flush=True)\ntime.sleep(600)\n")
    status, result = report(tmp_path, "--stall=2", "--", sys.executable, "train.py")
    (finding,) = result["findings"]
    assert (status, finding["code"], finding["frame"]["code"]) == (143, "job-stalled", "time.sleep(600)")


def test_job_that_prints_is_not_stalled(tmp_path):
    job = "import time\nfor _ in range(45): print(end='.', flush=True); time.sleep(0.1)"
    assert run(tmp_path, wrapped("--stall=3", *python(job))).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["true"], "after `--`"),
        (["--stal=3", "--", "true"], "--stal"),
        (["--stall=soon", "--", "true"], "--stall"),
        (["--accel-level=fast", "--", "true"], "fast"),
        (["--", "no-such-program"], "cannot run no-such-program"),
    ],
)
def test_wrong_use_is_one_line_and_exit_4(capsys, arguments, message):
    assert main(["run", *arguments]) == 4
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
