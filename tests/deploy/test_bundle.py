import json
import socket
import tarfile

import pytest

from pytest_accelsmoke.bundle import evidence
from pytest_accelsmoke.cli.main import main
from pytest_accelsmoke.record_file import parse_record
from pytest_accelsmoke.schedulers.node_folder import NodeFolder
from tests.fleet.records import finding, record, save
from tests.simulators.machine import NVML_FOLDER

HOST = socket.gethostname()
CARD = {
    "id": "cuda:3",
    "name": "H200",
    "uuid": "GPU-77",
    "serial": "165402",
    "pci": "0000:3b:00.0",
    "firmware": "96.00",
}


def failed(host=HOST, **fields):
    return {**record(host, "not_ready", **{"findings": [finding()], **fields}), "devices": [CARD]}


def keep(tmp_path, *records):
    for each in records:
        NodeFolder(tmp_path / "state", HOST).keep(
            "prolog", parse_record(json.dumps(each), ""), bool(each["findings"]), 9
        )


@pytest.fixture
def bundle(machine, tmp_path, monkeypatch, capsys):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("ACCELSMOKE_STATE", str(tmp_path / "state"))

    def bundle(given=None, smi=None):
        """Return the printed object, and the archive's files by name."""
        if smi:
            (tmp_path / "bin/nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
            (tmp_path / "bin/nvidia-smi").chmod(0o755)
        named = [str(path) for path in save(tmp_path / "given", given).iterdir()] if given else []
        assert main(["bundle", *named, "--out", str(tmp_path / "out.tar.gz"), "--json"]) == 0
        with tarfile.open(tmp_path / "out.tar.gz", "r:gz") as archive:
            files = {each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive}
        return json.loads(capsys.readouterr().out), files

    return bundle


def test_it_holds_what_a_vendor_asks_for(bundle, machine, tmp_path):
    machine.log("NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus").log("EXT4-fs (sda1): mounted")
    machine.write("/sys/class/dmi/id/product_serial", "CHASSIS-9")
    keep(tmp_path, failed(age=7200), record(HOST, age=3600), failed(), failed(drill=True))
    result, files = bundle(smi='echo "Serial Number: $*"')
    ticket = files["ticket.txt"]
    assert ticket.startswith(f"Subject: {HOST}: cuda:3 matmul gave wrong values\n")
    assert "cuda:3: H200, serial 165402, UUID GPU-77, PCI 0000:3b:00.0, firmware 96.00" in ticket
    assert "\n  accelsmoke check --accel=cuda --accel-level=standard\n" in ticket
    assert "wrong-result is also in 1 of the 2 other records" in ticket
    assert all(word in ticket for word in ("serial CHASSIS-9", "Xid (PCI:0000:3b:00): 79", "driver 580.65"))
    assert files["vendor/nvidia-smi-q.txt"] == "$ nvidia-smi -q\nSerial Number: -q\n"
    assert files["kernel.log"].count("\n") == 1
    assert not parse_record(files["record.json"], "").drill
    assert sum(name.startswith("recent/") for name in files) == 3
    assert (result["ticket"], [each["code"] for each in result["findings"]]) == (ticket, ["wrong-result"])


def test_it_holds_no_secret(bundle, machine, monkeypatch):
    secrets = {"HF_TOKEN": "hunter2-a1", "NCCL_PRIVATE": "hunter2-b2", "AWS_SECRET_ACCESS_KEY": 'hunter2-"c3'}
    for name, value in {**secrets, "NCCL_DEBUG": "WARN"}.items():
        monkeypatch.setenv(name, value)
    machine.log("Kernel command line: nvidia.x=1 luks=hunter2").log("NVRM: pid=7, name=job --token=hunter2")
    message = 'failed: hunter2-"c3 and hunter2-d4 at https://me:hunter2@example.org'
    variables = {"WANDB_API_KEY": "hunter2-d4", "OTHER": "hunter2", "OMP_NUM_THREADS": "1"}
    result, files = bundle(
        failed(findings=[finding(message=message)], variables=variables, note="hunter2"), "echo $HF_TOKEN"
    )
    assert "hunter2" not in "".join(files.values()) + json.dumps(result)
    assert json.loads(files["node.json"])["variables"]["NCCL_DEBUG"] == "WARN"
    assert json.loads(files["record.json"])["variables"] == {"OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize(
    ("smi", "gap"),
    [(None, "cannot be run"), ("echo lost; exit 15", "exited with status 15"), ("exec /bin/sleep 60", "did not end")],
)
def test_what_cannot_be_collected_is_named(bundle, machine, monkeypatch, smi, gap):
    monkeypatch.setattr(evidence, "COMMAND_SECONDS", 0.2 if "did not" in gap else 60)
    machine.remove("/dev/kmsg")
    ticket = bundle(failed(), smi)[1]["ticket.txt"]
    assert f"`nvidia-smi -q` {gap}" in ticket
    assert "the kernel log cannot be read" in ticket


def test_a_drill_and_another_hosts_record_are_called_that(bundle):
    result, files = bundle(failed("../other\x1b[2J", drill=True, accel="cuda; reboot"))
    assert [each["code"] for each in result["findings"][1:3]] == ["bundle-of-drill", "bundle-of-other-host"]
    assert "'--accel=cuda; reboot'" in files["ticket.txt"]
    assert files["ticket.txt"].replace("\n", "").isprintable()


def test_with_no_recent_failure_it_looks_now(bundle, machine, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(NVML_FOLDER)
    keep(tmp_path, failed(age=30 * 86400))
    machine.set_nvml(gpus=[{}, {"remapped_rows": [0, 1, 0, 1]}])
    result, files = bundle()
    assert result["findings"][0]["code"] == "row-remap-failed"
    assert "accelsmoke health --accel=cuda" in files["ticket.txt"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.json", "--out=t.tar.gz"], "cannot read"),
        (["a.json", "--out=a.json"], "looks like a record"),
        (["a.json", "--out=."], "is a folder"),
        (["a.json", "--out=a.json/t.tar.gz"], "cannot write"),
        (["a.json", "--out=t.tar.gz", "--state=absent"], "not a folder"),
    ],
)
def test_unusable_input_is_one_line_and_exit_4(machine, capsys, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(save(tmp_path, record("a", accel="cpu")))
    assert main(["bundle", *arguments]) == 4
    assert cause in capsys.readouterr().err
