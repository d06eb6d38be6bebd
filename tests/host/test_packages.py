import platform
import shlex
import subprocess
import sys

import pytest

from pytest_accelsmoke.backends.nvidia.builds import inspect_architecture
from pytest_accelsmoke.host.installed import installed_version
from tests.host.findings import brief, only
from tests.host.looking import inspect_packages

PIP = f"{shlex.quote(sys.executable)} -m pip"
CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture(autouse=True)
def x86_virtual_environment(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(sys, "base_prefix", "/elsewhere")


@pytest.fixture
def cann(machine, monkeypatch):
    def install(version):
        home = "/usr/local/Ascend/cann"
        machine.write(f"{home}/x86_64-linux/ascend_toolkit_install.info", f"package_name=toolkit\nversion={version}")
        machine.write(f"{home}/lib64/libhccl.so")
        monkeypatch.setenv("ASCEND_HOME_PATH", home)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(machine.path(f"{home}/lib64")))

    return install


def add_torch_npu(site, torch, npu):
    site.add_torch(torch).add("torch_npu", npu, files=["lib/libtorch_npu.so"], autoload=True)


def test_looking_at_the_host_imports_neither_torch_nor_pytest(tmp_path):
    script = """
import pathlib, sys
from tests.host import looking
for kind in "cpu", "cuda", "tpu", "xla", "npu", "other":
    assert looking.inspect_packages(kind).stack["torch"]
    looking.inspect_variables(kind, {})
    looking.inspect_resources(kind, pathlib.Path.cwd())
    looking.inspect_layers(kind, {}, None)
    looking.open_monitor(kind)
print({"torch", "pytest", "numpy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_installed_version(site):
    site.add("torch_xla", "2.9.0").write("half-1.0.dist-info/RECORD", "")
    assert [installed_version(name) for name in ("torch-xla", "absent", "half")] == ["2.9.0", None, None]


@pytest.mark.parametrize(
    ("kind", "requirements"),
    [
        ("cpu", "torch"),
        ("cuda", "torch"),
        ("other", "torch"),
        ("xla", "'torch==2.9.*' 'torch_xla==2.9.*'"),
        ("tpu", "'torch==2.9.*' 'torch_xla[tpu]==2.9.*'"),
        ("npu", "torch==2.9.0 'torch_npu==2.9.0.*'"),
    ],
)
def test_no_torch(site, kind, requirements):
    site.write("torch/left_by_an_uninstall.txt", "")
    inspection = inspect_packages(kind)
    assert brief(inspection) == ["torch-missing fail environment"]
    assert only(inspection).fix == f"{PIP} install {requirements}"


def test_fix_works_in_an_environment_without_pip(site, machine, monkeypatch):
    (site.folder / "pip/__init__.py").unlink()
    python = shlex.quote(sys.executable)
    assert only(inspect_packages("cpu")).fix == f"{python} -m ensurepip && {PIP} install torch"
    machine.write("/bin/uv").path("/bin/uv").chmod(0o755)
    monkeypatch.setenv("PATH", str(machine.path("/bin")))
    assert only(inspect_packages("cpu")).fix == f"uv pip install --python {python} torch"


def test_torch_that_tells_no_version_is_not_checked(site):
    site.add("torch", "2.9.0")
    inspection = inspect_packages("cuda")
    assert (inspection.findings, len(inspection.not_checked)) == ([], 1)


def test_healthy_cuda_stack(site, machine):
    machine.add_gpus(1)
    site.add_torch(cuda="13.0")
    inspection = inspect_packages("cuda")
    assert (inspection.findings, inspection.not_checked) == ([], [])
    assert inspection.stack == {"torch": "2.11.0+cu130", "cuda": "13.0", "driver": "580.178.04"}


@pytest.mark.parametrize(
    ("torch", "driver", "wanted"),
    [("2.13.0+cpu", "580.1", "2.13.0"), ("2.13.0+cpu", "550.54.15", "2.10.0"), ("2.6.0", "550.54.15", "2.6.0")],
)
def test_cpu_build_is_replaced_by_one_that_the_driver_runs(site, machine, torch, driver, wanted):
    machine.add_gpus(1, driver)
    site.add_torch(torch)
    assert brief(inspect_packages("cuda")) == ["torch-cpu-build fail environment"]
    assert only(inspect_packages("cuda")).fix == f"{PIP} install --force-reinstall torch==={wanted}"
    assert brief(inspect_packages("cpu")) == []


@pytest.mark.parametrize(
    ("cuda", "driver", "expected"),
    [
        ("13.0", "570.86.15", ["driver-too-old fail environment"]),
        ("12.1", "470.82.01", ["driver-too-old fail environment"]),
        ("12.8", "535.104.05", []),
        ("11.8", "580.178.04", []),
        ("14.0", "580.178.04", ["version-unknown note environment"]),
    ],
)
def test_cuda_against_the_driver(site, machine, cuda, driver, expected):
    machine.add_gpus(1, driver)
    site.add_torch(cuda=cuda)
    assert brief(inspect_packages("cuda")) == expected


def test_driver_version_comes_from_nvml_where_proc_lacks_it(site, machine):
    machine.set_nvml(driver="560.94")
    site.add_torch(cuda="13.0")
    assert "it is 560.94, and CUDA 13.0 needs 580" in only(inspect_packages("cuda")).message


def test_forward_compatibility_library_excuses_an_old_driver(site, machine, monkeypatch):
    machine.add_gpus(1, "535.104.05").write("/compat/libcuda.so.1").write("/compat/libcuda.so.580.65.06")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(machine.path("/compat")))
    site.add_torch(cuda="13.0")
    assert brief(inspect_packages("cuda")) == ["driver-too-old note environment"]


def test_jetson_is_not_judged_by_desktop_drivers(site, machine):
    machine.write("/etc/nv_tegra_release").set_nvml(driver="35.4.1")
    site.add_torch(cuda="11.4")
    inspection = inspect_packages("cuda")
    assert (inspection.findings, len(inspection.not_checked)) == ([], 1)


@pytest.mark.parametrize(
    ("build", "has_amd", "expected"),
    [
        ({"hip": "6.4"}, True, []),
        ({"hip": "6.4"}, False, ["torch-wrong-build fail environment"]),
        ({"cuda": "13.0"}, True, ["torch-wrong-build fail environment"]),
    ],
)
def test_build_against_the_vendor(site, machine, build, has_amd, expected):
    machine.add_amd_gpus(1) if has_amd else machine.add_gpus(1)
    site.add_torch(**build)
    assert brief(inspect_packages("cuda")) == expected


@pytest.mark.parametrize(
    ("built_for", "capability"),
    [(CU130, (9, 0)), (CU130, (8, 9)), (CU130, (10, 3)), (["sm_90a"], (9, 0)), (["gfx942"], (9, 4)), ([], (9, 0))],
)
def test_architecture_that_fits(built_for, capability):
    assert inspect_architecture(built_for, capability, "13.0") is None


@pytest.mark.parametrize(
    ("built_for", "capability", "severity", "requirement"),
    [
        (CU130, (7, 0), "fail", "torch===2.10.0"),
        (CU130, (6, 1), "fail", "torch===2.7.1"),
        (["sm_86", "sm_90", "compute_90"], (8, 0), "fail", "torch===2.11.0"),
        (["sm_80", "sm_90"], (12, 0), "fail", "torch"),
        (["sm_100a", "compute_100a"], (10, 3), "fail", "torch"),
        (["sm_90", "compute_90"], (12, 0), "note", "torch"),
    ],
)
def test_architecture_that_is_missing(site, built_for, capability, severity, requirement):
    site.add_torch(cuda="13.0")
    finding = inspect_architecture(built_for, capability, "13.0")
    assert (finding.severity, finding.fix) == (severity, f"{PIP} install --force-reinstall {requirement}")


@pytest.mark.parametrize(
    ("torch", "xla", "libtpu", "expected"),
    [
        ("2.9.1", "2.9.0", "0.0.21", []),
        ("2.9.1", "2.8.1", "0.0.17", ["version-mismatch fail environment"]),
        ("2.16.0", "2.9.0", "0.0.21", ["version-mismatch fail environment"]),
        ("2.10.0a0+git12", "2.9.0+git34", "0.0.21", ["version-mismatch note environment"]),
        ("2.13.0", "3.0.0", "1.0", ["version-unknown note environment"]),
        ("2.9.0", "2.9.0", "0.0.17", ["version-mismatch warn environment"]),
        ("2.9.0", "2.9.0", "0.0.30", ["version-mismatch note environment"]),
    ],
)
def test_tpu_versions(site, torch, xla, libtpu, expected):
    site.add_torch(torch).add("torch_xla", xla).add("libtpu", libtpu)
    inspection = inspect_packages("tpu")
    assert brief(inspection) == expected
    assert inspection.stack == {"torch": torch, "torch_xla": xla, "libtpu": libtpu}
    assert brief(inspect_packages("cpu")) == []


def test_only_tpu_needs_libtpu(site, monkeypatch):
    site.add_torch("2.8.0").add("torch_xla", "2.8.1")
    assert only(inspect_packages("tpu")).fix == f"{PIP} install 'torch==2.8.*' 'torch_xla[tpu]==2.8.*'"
    assert brief(inspect_packages("xla")) == []
    monkeypatch.setenv("TPU_LIBRARY_PATH", "/lib/libtpu.so")
    assert brief(inspect_packages("tpu")) == []


@pytest.mark.parametrize(("torch", "expected"), [("2.13.0", []), ("2.9.0", ["version-mismatch fail environment"])])
def test_torch_tpu_stands_in_for_torch_xla(site, torch, expected):
    site.add_torch(torch).add("torch_tpu", "0.2.0")
    assert brief(inspect_packages("tpu")) == expected


@pytest.mark.parametrize(("kind", "package"), [("xla", "torch_xla"), ("npu", "torch_npu")])
def test_missing_vendor_package_is_matched_to_torch(site, kind, package):
    site.add_torch("2.7.1+cpu")
    assert brief(inspect_packages(kind)) == ["package-missing fail environment"]
    assert only(inspect_packages(kind)).fix == f"{PIP} install 'torch==2.7.*' '{package}==2.7.*'"


@pytest.mark.parametrize("kind", ["cpu", "other", "npu"])
def test_torch_npu_without_cann_breaks_every_kind(site, kind):
    add_torch_npu(site, "2.13.0+cpu", "2.13.0")
    assert brief(inspect_packages(kind)) == ["cann-missing fail environment"]
    assert only(inspect_packages(kind)).fix.endswith(f"{PIP} uninstall -y torch_npu")


def test_torch_npu_that_is_not_autoloaded_breaks_only_npu(site, monkeypatch):
    add_torch_npu(site, "2.13.0+cpu", "2.13.0")
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    assert brief(inspect_packages("cpu")) == []
    assert brief(inspect_packages("npu")) == ["cann-missing fail environment"]


@pytest.mark.parametrize("kind", ["cpu", "npu"])
def test_cann_that_is_installed_and_not_sourced(site, machine, kind):
    add_torch_npu(site, "2.9.0", "2.9.0")
    script = "/usr/local/Ascend/ascend-toolkit/set_env.sh"
    machine.write(script)
    assert only(inspect_packages(kind)).fix == f". {machine.path(script)}"


def test_cann_in_the_loaders_cache_is_found(site, machine):
    add_torch_npu(site, "2.9.0", "2.9.0")
    machine.write("/etc/ld.so.cache", "glibc\0libhccl.so\0/opt/cann/libhccl.so\0").write("/opt/cann/libhccl.so")
    assert brief(inspect_packages("cpu")) == []


@pytest.mark.parametrize(
    ("torch", "npu", "toolkit", "expected"),
    [
        ("2.9.0+cpu", "2.9.0.post2", "9.0.0", []),
        ("2.8.0", "2.9.0", "8.5.0", ["version-mismatch fail environment"]),
        ("2.9.1", "2.9.0", "8.5.0", ["version-mismatch note environment"]),
        ("2.9.0", "2.9.0", "8.2.RC1", ["version-mismatch warn environment"]),
        ("2.9.0", "2.9.0", "10.0.0", ["version-mismatch note environment"]),
        ("2.20.0", "26.0.0", "10.0.0", ["version-unknown note environment"] * 2),
    ],
)
def test_ascend_versions(site, machine, cann, torch, npu, toolkit, expected):
    machine.add_npus(1)
    add_torch_npu(site, torch, npu)
    cann(toolkit)
    inspection = inspect_packages("npu")
    assert brief(inspection) == expected
    assert inspection.stack == {"torch": torch, "torch_npu": npu, "cann": toolkit, "driver": "24.1.rc1"}


def test_gpu_build_beside_torch_npu_is_noted(site, cann):
    site.add_torch("2.9.0", cuda="12.8").add("torch_npu", "2.9.0")
    cann("8.5.0")
    assert brief(inspect_packages("npu")) == ["torch-wrong-build note environment"]
