import json
import os
import subprocess
import sys

import pytest

from pytest_accelsmoke.cli.main import main
from pytest_accelsmoke.schedulers import install as installing
from tests.deploy.site import CANNED_CHECK, failure

GOOD_CONFIG = {
    "BatchStartTimeout": "10 sec",
    "Epilog": "(null)",
    "GresTypes": "gpu,mps",
    "HealthCheckInterval": "300 sec",
    "HealthCheckNodeState": "ANY",
    "PrologEpilogTimeout": "65534",
    "PrologFlags": "Alloc,Contain",
    "SchedulerParameters": "bf_continue,nohold_on_prolog_fail",
}


@pytest.fixture
def install(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(installing, "SYSTEM_SITE_FILE", tmp_path / "etc/site.conf")
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def install(target, config=None):
        if config:
            lines = "\n".join(f"{name:<24}= {value}" for name, value in config.items())
            (tmp_path / "bin/scontrol").write_text(f"#!/bin/sh\necho '{lines}'\n")
            (tmp_path / "bin/scontrol").chmod(0o755)
        assert main(["install", target, "--prefix", str(tmp_path / "a prefix"), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return install


def lines(result):
    return [line for step in result["steps"] for line in step["lines"]]


def test_a_new_install_works_as_written_and_only_reports(install, tmp_path):
    result = install("slurm")
    assert f"Prolog={tmp_path}/a prefix/slurm/prolog" in lines(result)
    assert "PrologFlags=Alloc" in lines(result)
    assert "were not checked" in result["findings"][0]["message"]
    assert f"\nACCELSMOKE_PYTHON={sys.executable}\n" in (tmp_path / "a prefix/site.conf").read_text()

    (tmp_path / "sitecustomize.py").write_text(CANNED_CHECK)
    (tmp_path / "record.json").write_text(json.dumps(failure("hardware")))
    variables = {"SLURMD_NODENAME": "n1", "SLURM_JOB_GPUS": "0", "ACCELSMOKE_SITE": result["site_file"]}
    variables |= {"PYTHONPATH": str(tmp_path), "PATH": str(tmp_path / "bin")}
    (tmp_path / "bin/sinfo").symlink_to("/bin/false")
    assert subprocess.run([tmp_path / "a prefix/slurm/prolog"], env=variables).returncode == 0
    assert "report-only: would drain" in (tmp_path / "a prefix/state/n1/hook.log").read_text()


def test_a_second_install_renews_the_scripts_and_keeps_what_was_edited(install, tmp_path):
    install("systemd")
    site, service, hook = (
        tmp_path / "a prefix" / name for name in ("site.conf", "systemd/accelsmoke.service", "accelsmoke-hook")
    )
    assert f"ExecStart='{hook}' periodic" in service.read_text()
    assert install("systemd")["written"] == [str(hook)]
    for path in (site, service, hook):
        path.write_text("# edited\n")
    result = install("systemd")
    assert (site.read_text(), service.read_text()) == ("# edited\n", "# edited\n")
    assert (hook.read_text().startswith("#!"), os.access(hook, os.X_OK)) == (True, True)
    assert f"{site}.new" in result["written"]
    assert "will drain nodes" in result["findings"][0]["message"]


def test_the_detector_is_pointed_at_the_installed_hook(install, tmp_path):
    install("node-problem-detector")
    config = json.loads((tmp_path / "a prefix/kubernetes/node-problem-detector.json").read_text())
    assert os.access(config["rules"][0]["path"], os.X_OK)


def test_a_system_site_file_that_would_win_is_named(install, tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/site.conf").touch()
    assert "another site file comes first" in install("systemd")["findings"][0]["message"]


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({}, None),
        ({"PrologFlags": "(null)", "BatchStartTimeout": "300 sec"}, None),
        ({"HealthCheckNodeState": "CYCLE"}, None),
        ({"PrologFlags": "(null)"}, "PrologFlags lacks Alloc"),
        ({"PrologFlags": "Alloc,RunInJob"}, "PrologFlags has RunInJob"),
        ({"PrologEpilogTimeout": "90"}, "PrologEpilogTimeout is 90 s"),
        ({"HealthCheckTimeout": "30 sec"}, "HealthCheckTimeout is 30 s"),
        ({"Prolog[0]": "/etc/slurm/prolog"}, "Prolog is already /etc/slurm/prolog"),
        ({"HealthCheckProgram": "/usr/sbin/nhc"}, "HealthCheckProgram is already /usr/sbin/nhc"),
        ({"HealthCheckInterval": "0 sec"}, "HealthCheckInterval is 0"),
        ({"HealthCheckNodeState": "ALLOC,CYCLE"}, "HealthCheckNodeState is ALLOC"),
        ({"SchedulerParameters": "(null)"}, "SchedulerParameters lacks"),
        ({"GresTypes": "(null)"}, "GresTypes has no gpu"),
    ],
)
def test_each_slurm_setting_that_would_break_a_hook_is_named(install, change, warning):
    messages = [finding["message"] for finding in install("slurm", GOOD_CONFIG | change)["findings"]]
    assert [message.startswith(warning) for message in messages] == [True] * bool(warning)


def test_the_lines_to_add_keep_what_slurm_has(install, tmp_path):
    added = lines(install("slurm", GOOD_CONFIG | {"Prolog": "/own", "SchedulerParameters": "defer"}))
    assert "SchedulerParameters=defer,nohold_on_prolog_fail" in added
    assert not [line for line in added if line.startswith(("Prolog", "HealthCheckInterval"))]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["pbs"], "invalid choice"),
        (["slurm", "--prefix=/dev/null/x"], "cannot write"),
        (["slurm", "--prefix=/dev/null/$x"], "cannot be given"),
    ],
)
def test_unusable_input_is_one_line_and_exit_4(capsys, arguments, cause):
    assert main(["install", *arguments]) == 4
    assert cause in capsys.readouterr().err
