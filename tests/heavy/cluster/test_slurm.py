"""deploy/slurm under a real Slurm with two nodes, and the real check."""

import json
import sys
from pathlib import Path

import pytest

from tests.deploy.site import DEPLOY
from tests.heavy.rig import Rig, wait_until
from tests.heavy.rig.slurm import node_status, start_slurm

DRILL = "--accel-inject=wrong-value@cpu:1"


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path, ["n1", "n2"]) as rig:
        install(rig)
        configure(
            rig,
            f'ACCELSMOKE_OPTIONS="--accel=cpu --accel-json={rig.local}/last.json $(cat {rig.local}/options)"',
            "ACCELSMOKE_REPORT_ONLY=no",
        )
        for node in rig.nodes:
            set_options(rig, node, "")
        yield rig


def install(rig):
    command = [sys.executable, "-m", "pytest_accelsmoke", "install", "slurm", "--prefix=deploy", "--json"]
    # With no slurm.conf yet, scontrol would look for a controller in the DNS.
    path = rig.env["PATH"] if (rig.folder / "slurm").exists() else "/absent"
    return json.loads(rig.run("ctl", ["env", f"PATH={path}", *command], check=True).stdout)


def configure(rig, *lines):
    with (rig.folder / "deploy" / "site.conf").open("a") as site:
        site.writelines(f"{line}\n" for line in lines)


def log_of(rig, node):
    path = rig.folder / "deploy/state" / node / "hook.log"
    return path.read_text() if path.exists() else ""


def set_options(rig, node, options):
    (rig.disk(node) / "options").write_text(options)


def start_with_prolog(rig, *settings):
    start_slurm(rig, f"Prolog={rig.folder}/deploy/slurm/prolog", "PrologFlags=Alloc", *settings)


def health_check(rig, node):
    """One run, with the variables that Slurm gives it."""
    return rig.run(node, ["env", "-i", f"SLURMD_NODENAME={node}", rig.folder / "deploy/slurm/health-check"])


def job(rig, node, gpus=2):
    return rig.run("ctl", ["srun", "--nodelist", node, f"--gres=gpu:{gpus}", "hostname"])


def test_the_prolog_keeps_a_job_off_a_drilled_node_which_comes_back_when_healthy(rig):
    start_with_prolog(rig, "SchedulerParameters=nohold_on_prolog_fail")
    set_options(rig, "n2", DRILL)
    assert job(rig, "n1").stdout == "n1\n"
    assert job(rig, "n2", gpus=1).stdout == "n2\n", "the faulty device is not this job's"

    refused = job(rig, "n2")
    assert (refused.returncode != 0, refused.stdout) == (True, "")
    wait_until(lambda: node_status(rig, "n2")[0] == "drained", "n2 to drain")
    reason = node_status(rig, "n2")[1]
    assert all(word in reason for word in ("accelsmoke: NOT READY", "cpu:1", "(hardware)")), reason
    assert "drill wrong-result" in rig.run("ctl", "sinfo -R").stdout
    assert node_status(rig, "n1") == ("idle", "none")

    set_options(rig, "n2", "")
    assert health_check(rig, "n2").stdout.startswith("accelsmoke: READY")
    assert job(rig, "n2").stdout == "n2\n"


def test_slurms_own_health_check_drains_and_resumes(rig):
    start_slurm(rig, f"HealthCheckProgram={rig.folder}/deploy/slurm/health-check", "HealthCheckInterval=20")
    set_options(rig, "n1", DRILL)
    wait_until(lambda: node_status(rig, "n1")[0] == "drained", "n1 to drain", 150)
    assert "drill" in node_status(rig, "n1")[1]
    assert rig.run("ctl", "srun hostname").stdout == "n2\n"

    set_options(rig, "n1", "")
    wait_until(lambda: node_status(rig, "n1") == ("idle", "none"), "n1 to come back", 150)
    assert json.loads((rig.disk("n2") / "last.json").read_text())["level"] == "quick"


def test_an_administrators_reason_outlasts_a_failed_prolog_and_a_passed_check(rig):
    start_with_prolog(rig)
    # The administrator drains the node while its prolog is starting.
    drain = "scontrol update nodename=n1 state=drain reason=PSU"
    configure(rig, f"[[ -z $SLURM_JOB_ID ]] || {drain}")
    set_options(rig, "n1", DRILL)
    assert job(rig, "n1").returncode != 0
    set_options(rig, "n1", "")
    assert health_check(rig, "n1").stdout.startswith("accelsmoke: READY")
    assert node_status(rig, "n1") == ("drained", "PSU")


def test_a_bad_environment_drains_nothing(rig):
    start_with_prolog(rig)
    (rig.folder / "broken").mkdir()
    (rig.folder / "broken" / "torch.py").write_text("raise ImportError('No module named torch._C')")
    configure(rig, f"ACCELSMOKE_ACTIVATE='export PYTHONPATH={rig.folder}/broken'")
    assert job(rig, "n1").stdout == "n1\n"
    assert health_check(rig, "n1").stdout.startswith("accelsmoke: NOT READY")
    assert node_status(rig, "n1") == ("idle", "none")


def test_with_the_lines_that_install_prints_a_slow_check_does_not_kill_the_job(rig):
    lines = [line for step in install(rig)["steps"] if "slurm.conf" in step["step"] for line in step["lines"]]
    # Slurm also runs the health check as each node starts, and waits for it.
    start_slurm(rig, *(line for line in lines if not line.startswith("HealthCheckProgram")))
    assert install(rig)["findings"][0]["code"] == "site-file", "no setting of Slurm's is wrong"
    configure(rig, "ACCELSMOKE_ACTIVATE='[[ $SLURM_SCRIPT_CONTEXT == epilog* ]] || sleep 25'")
    batch = rig.start("ctl", "sbatch --wait --nodelist=n2 --gres=gpu:2 --output=job.log --wrap='srun hostname'")
    assert job(rig, "n1").stdout == "n1\n"
    assert (batch.wait(120), (rig.folder / "job.log").read_text()) == (0, "n2\n")
    assert all(" prolog accelsmoke: READY" in log_of(rig, node) for node in rig.nodes)


def test_the_epilog_drains_after_a_failed_job_and_the_health_check_is_passive_beside_one(rig):
    start_slurm(rig, f"Epilog={rig.folder}/deploy/slurm/epilog")
    set_options(rig, "n1", DRILL)
    waiting = rig.start("ctl", "srun --nodelist=n1 --gres=gpu:2 sh -c 'until [ -e go ]; do sleep 0.2; done'")
    wait_until(lambda: node_status(rig, "n1")[0] in ("mixed", "allocated"), "the job")
    health_check(rig, "n1")
    assert json.loads((rig.disk("n1") / "last.json").read_text())["level"] == "passive"
    (rig.folder / "go").touch()
    assert waiting.wait(60) == 0
    wait_until(lambda: node_status(rig, "n1") == ("idle", "none"), "the epilog")
    assert " epilog " not in log_of(rig, "n1")

    rig.run("ctl", "srun --nodelist=n1 --gres=gpu:2 false")
    wait_until(lambda: node_status(rig, "n1")[0] == "drained", "n1 to drain", 150)
    assert node_status(rig, "n1")[1].startswith("drill wrong-result@cpu:1 ")


def test_two_nodes_that_fail_together_never_pass_the_cap(rig):
    start_with_prolog(rig)
    for node in rig.nodes:
        set_options(rig, node, DRILL)
    jobs = [rig.start("ctl", ["srun", "--nodelist", node, "--gres=gpu:2", "true"]) for node in rig.nodes]
    assert sorted(each.wait(180) == 0 for each in jobs) == [False, True]
    assert sorted(node_status(rig, node)[1] == "none" for node in rig.nodes) == [False, True]
    assert "cap reached: 1 of the 2 nodes" in log_of(rig, "n1") + log_of(rig, "n2")


@pytest.mark.parametrize(("options", "trains"), [("", True), (DRILL, False)])
def test_the_line_for_a_batch_script(rig, options, trains):
    start_slurm(rig)
    set_options(rig, "n2", options)
    (rig.folder / "train.py").write_text("print('training')")
    # The rig has no accelerator for `auto` to find.
    example = (DEPLOY / "slurm/job.sbatch").read_text()
    on_cpu = f"sh -c 'accelsmoke \"$@\" --accel=cpu $(cat {rig.local}/options)' - check"
    (rig.folder / "job.sbatch").write_text(example.replace("accelsmoke check", on_cpu))
    path = f"{Path(sys.executable).parent}:{rig.env['PATH']}"
    done = rig.run("ctl", "sbatch --wait --output=job.log job.sbatch", env={"PATH": path}, timeout=180)
    log = (rig.folder / "job.log").read_text()
    assert (done.returncode == 0, "training" in log) == (trains, trains), log
    assert log.count("accelsmoke: READY") == (2 if trains else 1), log
