"""`accelsmoke fleet` with the real ClusterShell and remote command, and stand-ins for ssh and the check.

tests/heavy/cluster has the real ones.
"""

import json
import os
import signal
import subprocess
import sys

import pytest

from pytest_accelsmoke.cli.main import main
from tests.fleet.records import finding, record, save

SSH = """#!/bin/bash
host=${*: -2:1}
export HOST=${host#*@}
printf '%s\\n' "${@:1:$#-1}" > "$HOME/$HOST.ssh"
case $HOST in
    dead) echo "ssh: connect to host dead port 22: No route to host" >&2; exit 255 ;;
    hung) exec sleep 60 ;;
    chatty) printf '{"motd": 1}\\n\\377 Welcome'; echo Authorised use only >&2 ;;
esac
exec sh -c "${*: -1}"
"""
CHECK = """#!/bin/bash
printf '%s\\n' "$@" "VENV=$VENV" > "$HOME/$HOST.check"
path=${*: -1}
echo "collected 40 items"
[[ $HOST == picky ]] && { echo "accelsmoke: error: no such kind" >&2; exit 4; }
cp "$HOME/canned/$HOST.json" "${path#*=}" && grep -q '"verdict": "ready", "summary"' "${path#*=}"
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name, script in {"ssh": SSH, "accelsmoke": CHECK, "python": CHECK}.items():
        (tmp_path / "bin" / name).write_text(script)
        (tmp_path / "bin" / name).chmod(0o755)
    save(tmp_path / "canned", record("a", rack=7), record("b"), record("chatty"))
    save(tmp_path / "canned", record("bad", "not_ready", findings=[finding()]))
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def fleet(hosts, *arguments):
    return main(["fleet", hosts, "--out", "out", *arguments])


def saved(home, host):
    return json.loads((home / "out" / f"{host}.json").read_text())


def words(home, name):
    return (home / name).read_text().splitlines()


def test_no_host_spoils_another(home, capsys):
    (home / "canned" / "garbled.json").write_text('{"schema": 1, "ho')
    assert fleet("hung,dead,ops@a,bad,chatty,garbled,picky,silent", "--timeout", "2", "--json") == 1
    output = capsys.readouterr()
    result = json.loads(output.out)
    assert {host["host"]: [found["code"] for found in host["findings"]] for host in result["hosts"]} == {
        "a": [],
        "chatty": [],
        "bad": ["wrong-result"],
        "dead": ["unreachable"],
        "hung": ["no-answer"],
        "garbled": ["no-result"],
        "picky": ["options-refused"],
        "silent": ["no-result"],
    }
    assert (result["counts"]["inconclusive"], result["drain"]) == (5, "bad")
    assert "No route to host" in saved(home, "dead")["summary"]
    assert saved(home, "a")["rack"] == 7
    assert output.err.splitlines()[-1].startswith("[8/8] hung: INCONCLUSIVE")
    assert not list((home / "tmp").iterdir())


@pytest.mark.parametrize(("hosts", "status"), [("a,b", 0), ("a,dead", 2), ("picky", 4)])
def test_exit_status(home, hosts, status):
    assert fleet(hosts) == status


def test_a_drill_that_was_caught_does_not_exit_0(home):
    save(home / "canned", record("b", "not_ready", drill=True))
    assert fleet("a,b") == 1


def test_options_reach_the_check_as_typed_and_a_hosts_own_come_last(home):
    (home / "hosts").write_text("a\nb accel=npu expect=4 activate='set -e; export VENV=cann'\n")
    odd = "--accel-path=/a b/$(touch oops);'%h\""
    assert fleet("hosts", "--timeout=100", "--activate", "export VENV=usual", "--", "--accel=cuda", odd) == 0
    assert words(home, "a.check")[:5] == ["check", "--accel=cuda", odd, "--accel-deadline=80", "--accel-host=a"]
    assert words(home, "b.check")[4:7] == ["--accel=npu", "--accel-expect=4", "--accel-host=b"]
    assert (words(home, "a.check")[-1], words(home, "b.check")[-1]) == ("VENV=usual", "VENV=cann")


def test_a_failing_check_is_reported_after_an_activation_that_sets_errexit(home):
    assert fleet("bad", "--activate", "set -eu") == 1


def test_the_remote_python(home):
    assert fleet("a", "--python", "~/bin/python") == 0
    assert words(home, "a.check")[:3] == ["-m", "pytest_accelsmoke", "check"]


@pytest.mark.parametrize(
    ("option", "code", "reason"),
    [
        ("--python=/absent/python", "not-installed", "No such file"),
        ("--activate=source /absent/activate", "activation-failed", "/absent/activate"),
        ("--activate=echo no CANN here; exit 4", "activation-failed", "no CANN here"),
        ("--activate=false", "activation-failed", "it printed nothing"),
    ],
)
def test_a_host_that_lacks_the_tool(home, option, code, reason):
    assert fleet("a", option) == 2
    assert saved(home, "a")["findings"][0]["code"] == code
    assert reason in saved(home, "a")["summary"]


def test_ssh_gets_the_users_options_and_none_about_host_keys(home):
    fleet("a", "-o", "ProxyJump=login", "-F", "/dev/null")
    given = words(home, "a.ssh")
    assert given[:3] == ["-oProxyJump=login", "-F", "/dev/null"]
    assert not [word for word in given if "hostkey" in word.lower() or "knownhosts" in word.lower()]


def test_rerun_checks_only_the_hosts_that_did_not_pass(home, capsys):
    save(home / "out", record("a"), record("b", "not_ready"), record("unrelated", "not_ready"))
    assert fleet("a,b,chatty", "--rerun") == 0
    assert sorted(path.stem for path in home.glob("*.ssh")) == ["b", "chatty"]
    assert "3 READY" in capsys.readouterr().out


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_ended_keeps_what_arrived_and_no_earlier_ready(home, ending):
    save(home / "out", record("hung"))
    command = [sys.executable, "-m", "pytest_accelsmoke", "fleet", "hung,a", "--out", "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        next(line for line in process.stderr if line.startswith("[1/2] a"))
        os.killpg(process.pid, ending)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode in (2, -signal.SIGKILL)
    assert (saved(home, "a")["verdict"], saved(home, "hung")["verdict"]) == ("ready", "inconclusive")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--accel=cpu"], "go after `--`"),
        (["--fanout=0"], "at least 1"),
        (["--timeout=0"], "above zero"),
        (["-F", "absent"], "does not exist"),
        (["--out", "bin/ssh"], "cannot use bin/ssh"),
        (["--", "--accel-json", "x"], "leave out --accel-json"),
        (["--", "--accel-levle=quick"], "unknown option --accel-levle"),
        (["--", "--accel-level=quikc"], "choose from quick"),
        (["--", "--accel=cdua"], "cdua"),
    ],
)
def test_a_wrong_option_reaches_no_host_and_loses_no_record(home, capsys, arguments, cause):
    save(home / "out", record("a"))
    assert fleet("a", *arguments) == 4
    assert cause in capsys.readouterr().err
    assert not (home / "a.ssh").exists()
    assert saved(home, "a")["verdict"] == "ready"


def test_without_the_extra_it_says_what_to_install(home, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ClusterShell", None)
    assert fleet("a") == 4
    assert "`fleet` extra" in capsys.readouterr().err
