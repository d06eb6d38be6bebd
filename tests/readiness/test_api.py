"""`pytest_accelsmoke.check`, and the engine without pytest."""

import subprocess
import sys

import pytest

import pytest_accelsmoke
from pytest_accelsmoke.engine.passive import passive_check
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.fleet.drain import drain_causes
from pytest_accelsmoke.record_file import read_record
from pytest_accelsmoke.settings import Settings
from tests.running import environment
from tests.simulators.machine import NVML_FOLDER, Machine

PROGRAM = """
import logging, signal, sys
import pytest_accelsmoke

logging.basicConfig(level=logging.DEBUG)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
before = signal.getsignal(signal.SIGTERM)
record = pytest_accelsmoke.check(accel="cpu", level="quick", devices=[0, 2], inject=["crash@cpu:2"], strict=False)
assert not {"pytest", "torch"} & set(sys.modules) and signal.getsignal(signal.SIGTERM) == before
assert [(one.code, one.device, one.evidence) for one in record.findings[:1]] == [("crash", "cpu:2", "contrast")]
"""


def test_prints_nothing_and_loads_neither_pytest_nor_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('not the real one')")
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_in_a_process_that_has_used_its_devices(tmp_path):
    import torch

    torch.ones(256, 256, requires_grad=True).mm(torch.ones(256, 256)).sum().backward()
    record = pytest_accelsmoke.check("CPU", level="quick", devices="0", json=tmp_path / "record.json", timeout=None)
    assert record.verdict == "ready"
    assert read_record(tmp_path / "record.json") == record


def test_wrong_keyword_or_value():
    with pytest.raises(TypeError, match="did you mean level"):
        pytest_accelsmoke.check(levle="quick")
    with pytest.raises(InputError, match="level: unknown value 'fast'"):
        pytest_accelsmoke.check(level="fast")


@pytest.mark.parametrize(("state", "causes"), [({}, []), ({"remapped_rows": [0, 1, 0, 1]}, ["row-remap-failed"])])
def test_passive_check_reads_the_driver_beside_a_job(tmp_path, monkeypatch, state, causes):
    machine = Machine(tmp_path).add_gpus(2).set_nvml(gpus=[{"processes": [42], "compute_mode": 3}, state])
    for name, value in machine.variables().items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(NVML_FOLDER)
    record = passive_check(Settings("cuda", host="tn03"))
    assert [(cause.code, cause.device) for cause in drain_causes(record)] == [(code, "cuda:1") for code in causes]
    assert [device.id for device in record.devices] == ["cuda:0", "cuda:1"]
    assert [(one.device, one.severity) for one in record.findings if one.blame == "busy"] == [("cuda:0", "note")]
