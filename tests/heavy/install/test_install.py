"""The project as users get it: from a wheel and from a git URL, into an environment that holds only their torch."""

import os
import subprocess
import sys

import pytest

from tests.running import PROJECT

CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd=None, exit_code=0):
    done = subprocess.run(command, cwd=cwd, env=CLEAN, capture_output=True, text=True)
    assert done.returncode == exit_code, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin" / "pip", "install", "torch==2.13.0", "pytest")
    return folder / "bin"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", PROJECT, folder)
    return folder


def test_clone_runs_the_checks_without_an_install(programs, clone):
    run(programs / "pip", "uninstall", "--yes", "pytest-accelsmoke")
    assert "accelsmoke: READY" in run(programs / "pytest", "--accel=cpu", cwd=clone)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_checks_run_in_an_empty_folder_and_in_the_clone(programs, clone, tmp_path, source):
    run(programs / "pip", "uninstall", "--yes", "pytest-accelsmoke")
    if source == "wheel":
        run(programs / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
    installed = run(programs / "pip", "install", next(tmp_path.glob("*.whl"), f"git+file://{clone}"))
    assert "torch-" not in installed.splitlines()[-1]

    empty = tmp_path / "empty"
    empty.mkdir()
    assert "accelsmoke: READY" in run(programs / "pytest", "--accel=cpu", cwd=empty)
    assert "accelsmoke: READY" in run(programs / "pytest", "--accel=cpu", cwd=clone)
    assert "accelsmoke: READY" in run(
        programs / "accelsmoke", "check", "--accel=cpu", "--accel-json=../r.json", cwd=empty
    )
    program = "import pytest_accelsmoke as a; print(a.check(accel='cpu').verdict)"
    assert run(programs / "python", "-c", program, cwd=empty) == "ready\n"
    assert not list(empty.iterdir())
    if source == "wheel":
        table = run(programs / "accelsmoke", "selftest", "--accel=cpu", "--runs=2", cwd=empty)
        assert "accelsmoke selftest: PASSED" in table
        assert "caught: hang, drains on stuck evidence" in table
        assert [path.name for path in empty.iterdir()] == ["accelsmoke-selftest.json"]

    # These need the files that are not Python.
    (tmp_path / "job.log").write_text("RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
    assert "device-out-of-memory" in run(programs / "accelsmoke", "explain", "--json", tmp_path / "job.log")
    run(programs / "accelsmoke", "report", tmp_path / "r.json", "--html", tmp_path / "fleet.html")
    assert (tmp_path / "fleet.html").stat().st_size > 1000
