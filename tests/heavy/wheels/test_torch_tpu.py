"""TorchTPU's real wheel. It is only read: importing it needs libtpu, which asks the cloud's metadata server."""

import ast
import os
import re
import sys
import zipfile

import pytest

from pytest_accelsmoke.backends.tpu import torchtpu
from pytest_accelsmoke.backends.tpu.packages import uses_torch_tpu
from tests.heavy.wheels.environments import PROJECT, TORCH_TPU, run
from tests.heavy.wheels.names import LIST_OFFERED, used_names


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch_tpu")
    run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder, TORCH_TPU)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        yield archive


def source(wheel, name):
    return ast.parse(wheel.read(f"torch_tpu/{name}"))


@pytest.fixture(scope="module")
def functions(wheel):
    """The source of each function and class behind `torch.tpu`, with its decorators."""
    nodes = ast.walk(source(wheel, "_internal/device/_device_module.py"))
    return {node.name: ast.unparse(node) for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}


@pytest.fixture(scope="module")
def names(wheel, functions):
    """Everything under `torch.tpu`: the exports of its table of modules, and the private functions."""
    assignments = (node for node in source(wheel, "_internal/public_api.py").body if isinstance(node, ast.AnnAssign))
    table = next(node.value for node in assignments if node.target.id == "_PUBLIC_MODULES")
    found = {name for name in functions if name.startswith("_")}
    for module, specification in zip(table.keys, table.values, strict=True):
        exports = [
            key.value for option in specification.keywords if option.arg == "exports" for key in option.value.keys
        ]
        found |= {name.removeprefix("torch.tpu.") for name in (module.value, *(f"{module.value}.{e}" for e in exports))}
    return found


def test_every_name_that_we_call_or_simulate_exists(names):
    called = used_names(torchtpu, ["_tpu()"])
    simulator = {**os.environ, "PYTHONPATH": str(PROJECT / "tests" / "simulators" / "tpu")}
    offered = set(run(sys.executable, "-c", LIST_OFFERED, "tpu", env=simulator).split())
    assert "distributed.set_tpu_launch_env" in called & offered
    assert (called | offered) - names == set()


def test_we_call_nothing_that_it_keeps_for_torch(functions):
    refused = {name for name, text in functions.items() if re.match(r"(@classmethod\n)?@annotations.internal_or", text)}
    assert {"synchronize", "device_count"} <= refused
    assert not refused & used_names(torchtpu, ["_tpu()"])


def test_the_properties_and_the_back_ends_exist(wheel, functions):
    for name in used_names(torchtpu, ["properties"]):
        assert f"{name}: " in functions["_TpuDeviceProperties"]
    loader = ast.unparse(source(wheel, "_loader.py"))
    assert f"register_backend('{torchtpu.TorchTpuBackend.collective_library}'" in loader
    assert f"lookup_backend('{torchtpu._TRAITS.compiler}')" in loader


def test_it_reads_the_variables_that_we_set_or_remove(wheel):
    backend = torchtpu.TorchTpuBackend()
    unseen = {*torchtpu._OTHER_HOSTS, *backend.worker_variables(0, 1), "LOCAL_RANK", "WORLD_SIZE", "NODE_RANK"}
    for member in wheel.namelist():
        content = wheel.read(member)
        unseen = {name for name in unseen if name.encode() not in content}
    assert unseen == set()


def test_the_groups_that_we_leave_out_are_those_that_it_has_no_topology_for(wheel):
    tables = {
        node.target.id: {key.value for key in node.value.args[0].keys}
        for node in source(wheel, "_internal/utils/hardware.py").body
        if isinstance(node, ast.AnnAssign) and re.fullmatch(r"_V\w+_TOPOLOGY", node.target.id)
    }
    lacking = {
        (name.split("_")[1].lower().replace("v7", "7x"), count)
        for name, counts in tables.items()
        for count in {1, 2, 4, 8} - counts
    }
    assert lacking == torchtpu._WITHOUT_TOPOLOGY


def test_its_metadata_is_recognised(wheel, tmp_path, monkeypatch):
    assert not uses_torch_tpu()
    wheel.extractall(tmp_path, [member for member in wheel.namelist() if ".dist-info/" in member])
    monkeypatch.syspath_prepend(tmp_path)
    assert uses_torch_tpu()
