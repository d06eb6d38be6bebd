import pytest

from tests.deploy.site import Site
from tests.simulators.machine import Machine


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "a site")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A made-up node with two GPUs, which this process and its children see."""
    machine = Machine(tmp_path / "machine").add_gpus(2)
    for name, value in machine.variables().items():
        monkeypatch.setenv(name, value)
    return machine
