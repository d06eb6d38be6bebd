"""The real torch_npu wheel, imported against stubs of CANN's libraries. Needs gcc and nm."""

import os
import re
import sys
import sysconfig
from pathlib import Path

import pytest

from pytest_accelsmoke.backends.ascend import backend, hccl
from tests.heavy.wheels.environments import PROJECT, environment_with_torch_npu, packages_folder, run
from tests.heavy.wheels.names import LIST_OFFERED, used_names

CANN_LIBRARIES = ("ascendcl", "hccl", "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph")

LIST_MISSING = """
import functools, sys, torch_npu

for name in sys.argv[1:]:
    # The HF32 settings answer None to any name.
    if functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), torch_npu.npu) is None:
        print("missing", name)
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return environment_with_torch_npu(tmp_path_factory.mktemp("torch_npu"))


@pytest.fixture(scope="module")
def package(python):
    return packages_folder(python) / "torch_npu"


@pytest.fixture(scope="module")
def native_library(package):
    return (package / "lib" / "libtorch_npu.so").read_bytes()


@pytest.fixture(scope="module")
def with_stubs(python, package, tmp_path_factory):
    """Runs a script in which every function of CANN returns 0 and does nothing."""
    folder = tmp_path_factory.mktemp("cann")
    binaries = [*package.glob("_C.*.so"), *package.glob("lib/*.so")]
    of_torch = Path(sysconfig.get_path("purelib"), "torch", "lib").glob("*.so")
    # The system's libraries version their symbols, which the pattern leaves out.
    needed = set(re.findall(r" U (?!_?Py)(\w+)$", run("nm", "-D", *binaries), re.MULTILINE))
    of_cann = needed - set(run("nm", "-D", "--defined-only", *binaries, *of_torch).split())
    (folder / "stubs.c").write_text("".join(f"long {name}() {{ return 0; }}\n" for name in of_cann))
    for library in CANN_LIBRARIES:
        run("gcc", "-shared", "-fPIC", "-o", folder / f"lib{library}.so", folder / "stubs.c")
    environment = {**os.environ, "LD_LIBRARY_PATH": str(folder), "HOME": str(folder)}
    return lambda script, *arguments: run(python, "-c", script, *arguments, env=environment, cwd=folder)


def test_every_name_that_we_call_or_simulate_exists(with_stubs):
    called = used_names(backend, ["npu", "_npu()"]) | {"matmul.allow_hf32", "conv.allow_hf32"}
    simulator = {**os.environ, "PYTHONPATH": str(PROJECT / "tests" / "simulators" / "npu")}
    offered = set(run(sys.executable, "-c", LIST_OFFERED, "npu", env=simulator).split())
    assert {"mem_get_info", "utils.is_support_inf_nan"} <= called & offered

    output = with_stubs(LIST_MISSING, "conv.allow_hf23", *called | offered)

    assert re.findall(r"^missing (.*)", output, re.MULTILINE) == ["conv.allow_hf23"]


def test_the_properties_and_the_collective_library_exist(with_stubs):
    script = """
import torch, torch_npu
print(*dir(torch_npu._C._NPUDeviceProperties), *torch.distributed.Backend.backend_list)
"""
    expected = {*used_names(backend, ["properties"]), "uuid", backend.NpuBackend.collective_library}
    assert expected <= set(with_stubs(script).split())


def test_the_back_end_says_why_it_has_no_device(with_stubs):
    script = """
from pytest_accelsmoke.backends.base import Unusable
from pytest_accelsmoke.backends.ascend.backend import NpuBackend

backend = NpuBackend()
backend.load()
print("inherited:", backend.inherited_device_state())
try:
    backend.discover(None)
except (Unusable, RuntimeError) as error:
    print("refused:", error)
"""
    assert re.search(r"inherited: False\n.*refused: \w", with_stubs(script), re.DOTALL)


def test_a_real_fallback_is_seen(with_stubs):
    script = """
import contextlib, os
from pytest_accelsmoke.backends.ascend.backend import NpuBackend

backend = NpuBackend()
backend.load()
import torch

os.dup2(os.open("worker.out", os.O_WRONLY | os.O_CREAT), 2)
with backend.host_fallbacks() as operators, contextlib.suppress(NotImplementedError):
    # With no chip there is no NPU tensor, so a host tensor is sent down the NPU's path. Only the copy back fails.
    npu_path = torch.DispatchKeySet(torch.DispatchKey.PrivateUse1)
    torch.ops.aten.special_airy_ai.out.redispatch(npu_path, torch.ones(1), out=torch.ones(1))
print("fell back:", operators)
"""
    assert "fell back: ['aten::special_airy_ai.out']" in with_stubs(script)


def test_every_fallback_warning_in_the_wheel_is_recognised(native_library):
    warnings = [
        text.decode() for text in re.findall(rb"CAUTION: The operator[^\0]*aten::[^\0]*on the CPU", native_library)
    ]
    assert len(warnings) > 3
    assert [text for text in warnings if not backend._FALLBACK_WARNING.search(text)] == []


def test_the_wheel_reads_the_variables_that_hide_that_warning(native_library):
    for name in backend._HIDES_FALLBACKS:
        assert name.encode() in native_library or not name.startswith("TORCH_NPU_")


def test_only_first_generation_chips_get_the_fp16_tolerance(native_library):
    chips = {name.decode() for name in re.findall(rb"\0(Ascend9[15]0\w+)(?=\0)", native_library)}
    assert {"Ascend910B3", "Ascend910_9391"} < chips
    first_generation = {"Ascend910A", "Ascend910B", "Ascend910ProA", "Ascend910ProB", "Ascend910PremiumA"}
    assert set(filter(hccl.is_first_generation, chips)) == first_generation
