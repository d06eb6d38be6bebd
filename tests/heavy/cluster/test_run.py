"""`accelsmoke run` around real torchrun jobs, and under a real Slurm with one wrapper on each node."""

import os
import sys
from pathlib import Path

import pytest

from tests.heavy.rig import Rig
from tests.heavy.rig.slurm import start_slurm
from tests.wrapper.jobs import TRAINING, report, run, wrapped

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
LOCAL = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1"]
# The site's check of a node that the job can break.
SITE_CHECK = """
import pathlib

def test_fan():
    assert not pathlib.Path({flag!r}).exists()
"""


def lead(result):
    finding = result["findings"][0]
    return result["fault"], finding["code"], finding["ranks"], finding["hosts"], (finding["frame"] or {}).get("code")


@pytest.mark.parametrize(
    ("options", "job", "expected"),
    [
        (["--stall=5"], ["sleep", 1], ("rank-stalled", [1], ["n1"], "time.sleep(600)")),
        ([], ["sleep", 1, 5], ("rank-stalled", [1], ["n1"], "time.sleep(600)")),
        ([], ["raise", 1], ("unknown-error", [1], ["n1"], 'raise KeyError("labels")')),
        ([], ["kill", 1], ("process-killed", [1], ["n1"], None)),
    ],
    ids=["stall", "timeout", "raise", "kill"],
)
def test_faulty_rank_is_named(tmp_path, options, job, expected):
    status, result = report(tmp_path, *options, "--", *LOCAL, "--nproc-per-node=2", TRAINING, *job)
    assert lead(result) == ("job", *expected)
    assert status == result["job_exit"] != 0


def test_mismatched_collective_is_the_programs_bug(tmp_path):
    _, result = report(tmp_path, "--", *LOCAL, "--nproc-per-node=3", "--redirects=3", TRAINING, "broadcast", 2, 5)
    assert lead(result) == ("job", "collective-mismatch", [2], ["n1"], "dist.broadcast(value, src=0)")


def test_rank_killed_for_memory(tmp_path):
    group = Path(f"/sys/fs/cgroup/memory/accelsmoke-{os.getpid()}")
    limit = "memory.limit_in_bytes"
    if not group.parent.is_dir():
        group, limit = Path("/sys/fs/cgroup", group.name), "memory.max"
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a control group: {error}")
    try:
        if not (group / limit).exists():
            pytest.skip("this control group has no memory controller")
        (group / limit).write_text("1200M")
        enter = f"open({str(group / 'cgroup.procs')!r}, 'w').write('0')"
        _, result = report(tmp_path, "--", *LOCAL, "--nproc-per-node=2", TRAINING, "allocate", 1, setup=enter)
    finally:
        group.rmdir()
    assert lead(result) == ("job", "job-memory-limit", [1], ["n1"], None)


def test_success_with_the_real_check_prints_only_the_jobs_output(tmp_path):
    command = [sys.executable, "-m", "pytest_accelsmoke", "run", "--accel=cpu", "--accel-level=quick", "--stall=30"]
    result = run(tmp_path, [*command, "--", *LOCAL, TRAINING, "none", "0"])
    assert (result.returncode, result.stdout.count(b"\n"), b"accelsmoke:" in result.stderr) == (0, 6, False)
    assert not [path for path in tmp_path.rglob("*") if "accelsmoke" in path.name]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("slurm"), ["n1", "n2"]) as rig:
        start_slurm(rig)
        yield rig


def srun(rig, wrapper, port, *job):
    """One rank on each node. Gives srun's status, and each node's last line."""
    variables = f"RANK=$SLURM_PROCID WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT={port}"
    rank = ["sh", "-c", f'{variables} exec "$@"', "sh", sys.executable, TRAINING, *job]
    command = ["srun", "--nodes=2", "--label", *map(str, [*wrapper, "--", *rank])]
    result = rig.run("ctl", command, cwd=rig.folder, env={"OMP_NUM_THREADS": "1"}, timeout=280)
    lines = sorted(line for line in result.stderr.splitlines() if "accelsmoke: " in line and "fault" in line)
    assert len(lines) == 2, result.stderr
    return result.returncode, [line.partition("accelsmoke: ")[2] for line in lines]


def test_both_nodes_name_the_rank_that_sleeps_on_one(rig):
    wrapper = [word for word in wrapped("--stall=8") if word != "--accel-host=n1"]
    status, lines = srun(rig, wrapper, 29601, "sleep", 1)
    assert status not in (0, 75)
    for line in lines:
        assert line.startswith("the job's fault: the other ranks wait for rank 1 (rank 1 on n2), at ")
        assert "time.sleep(600)" in line


def test_node_that_goes_bad_in_mid_run_makes_srun_exit_75(rig):
    flag = f"{rig.local}/fan-stopped"
    (rig.folder / "site").mkdir()
    (rig.folder / "site/test_site.py").write_text(SITE_CHECK.format(flag=flag))
    check = ["--accel=cpu", "--accel-level=quick", "--accel-devices=0", f"--accel-checks={rig.folder}/site"]
    wrapper = [sys.executable, "-m", "pytest_accelsmoke", "run", *check, "--accel-escalate=site-check"]
    status, lines = srun(rig, wrapper, 29602, f"break:{flag}", 1)
    assert status == 75
    assert all(line.startswith("the node's fault: ") and "(n2" in line for line in lines), lines
