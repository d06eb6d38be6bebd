"""`accelsmoke fleet` over real sshd hosts, with the real check."""

import json
import sys
from pathlib import Path

from tests.heavy.rig import Rig, wait_until

ACCELSMOKE = [sys.executable, "-m", "pytest_accelsmoke"]
QUICK = ["--", "--accel=cpu", "--accel-level=quick"]
ACTIVATE = f"--activate=export PATH={Path(sys.executable).parent}:$PATH"


def fleet(rig, hosts, *arguments):
    done = rig.run("ctl", [*ACCELSMOKE, "fleet", hosts, "--out=out", ACTIVATE, "--json", *arguments], timeout=300)
    return done.returncode, {host["host"]: host for host in json.loads(done.stdout)["hosts"]}


def test_a_dead_a_hung_and_a_bare_host_spoil_nothing_else(tmp_path):
    with Rig(tmp_path, ["n1", "n2", "short", "hung", "bare", "stranger"], dead=["dead"]) as rig:
        (rig.folder / "banner").write_text('Authorised use only {"schema": 1}\n')
        talkative = [f"Banner {rig.folder}/banner", 'ForceCommand printf Welcome; eval "$SSH_ORIGINAL_COMMAND"']
        rig.start_sshd("n1", "short", "hung", "bare")
        rig.start_sshd("n2", options=talkative)
        rig.start_sshd("stranger", known=False)
        lines = ["n[1-2] slots=2", "short expect=3", "hung activate=sleep 12345", "bare activate=PATH=/usr/bin:/bin"]
        (rig.folder / "hosts.txt").write_text("\r\n".join([*lines, "stranger  # its key is unknown", "dead"]))

        status, hosts = fleet(rig, "hosts.txt", "--timeout=60", *QUICK)
        assert status == 1
        assert [hosts[name]["verdict"] for name in ("n1", "n2", "short")] == ["ready", "ready", "not_ready"]
        for name, reason in {
            "dead": "unreachable: ssh: connect to host dead",
            "hung": "timed out",
            "bare": "not installed",
            "stranger": "Host key verification failed",
        }.items():
            assert hosts[name]["verdict"] == "inconclusive"
            assert reason in hosts[name]["summary"]
        wait_until(lambda: rig.run("ctl", ["pgrep", "-xf", "sleep 12345"]).returncode == 1, "the hung command to end")

        arrived = {path.stem: path.stat().st_mtime for path in (rig.folder / "out").iterdir()}
        assert arrived["n1"] < arrived["hung"]
        status, hosts = fleet(rig, "n[1-2],hung", "--rerun", *QUICK)
        assert (status, hosts["hung"]["verdict"]) == (0, "ready")
        assert (rig.folder / "out" / "n1.json").stat().st_mtime == arrived["n1"]

        report = rig.run("ctl", [*ACCELSMOKE, "report", "out", "--hosts=hosts.txt", "--max-age=1h", "--json"])
        assert json.loads(report.stdout)["exclude"] == "bare,dead,short,stranger"


def test_a_hung_device_comes_back_as_a_verdict_before_the_timeout_of_a_host_on_its_own_port(tmp_path):
    with Rig(tmp_path, ["n1"]) as rig:
        rig.start_sshd("n1", options=["Port 2222"])
        command = [*ACCELSMOKE, "fleet", "n1 port=2222", "--out=out", f"--python={sys.executable}", "--timeout=60"]
        assert rig.run("ctl", [*command, *QUICK, "--accel-inject=hang@cpu:1"]).returncode == 1
        record = json.loads((rig.folder / "out" / "n1.json").read_text())
        assert (record["findings"][0]["code"], record["findings"][0]["device"]) == ("hang", "cpu:1")
