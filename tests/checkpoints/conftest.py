import json
from dataclasses import dataclass

import pytest

from pytest_accelsmoke.cli.main import main


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def codes(self):
        return [finding["code"] for finding in self.json["findings"]]

    @property
    def faults(self):
        return [finding for finding in self.json["findings"] if finding["severity"] != "note"]

    def assert_healthy(self):
        assert (self.status, self.faults) == (0, [])

    def assert_fault(self, code, *words):
        assert self.status == 1
        assert {finding["code"] for finding in self.faults} == {code}
        messages = " ".join(finding["message"] for finding in self.faults)
        assert all(word in messages for word in words), messages

    def assert_usage_error(self, words):
        assert (self.status, self.out, self.err.count("\n")) == (4, "", 1)
        assert words in self.err


@pytest.fixture
def run(capsys):
    """Runs `accelsmoke checkpoint ...`, with --json unless told otherwise."""

    def run(*arguments, text=False):
        capsys.readouterr()
        status = main(["checkpoint", *map(str, arguments), *([] if text else ["--json"])])
        return Run(status, *capsys.readouterr())

    return run


@pytest.fixture
def small_chunks(monkeypatch):
    """Tiny tensors then cross the borders between reads, as large ones do."""
    monkeypatch.setattr("pytest_accelsmoke.checkpoints.streaming.CHUNK_BYTES", 256)
    monkeypatch.setattr("pytest_accelsmoke.checkpoints.diff.CHUNK_ELEMENTS", 50)
