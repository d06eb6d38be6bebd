"""`pytest --accel=KIND` in other people's folders, and pytest's own options in that run."""

import json
import os
import pty
import shutil
import subprocess
import sys

import pytest

from tests.running import PROJECT, environment

pytestmark = pytest.mark.usefixtures("with_plugin")


def test_runs_the_bundled_checks_whatever_the_folder_collects(pytester):
    pytester.makeini(
        """
        [pytest]
        testpaths = suite
        addopts = suite --strict-markers -W error --doctest-modules --import-mode=importlib
        python_files = check_*.py
        python_functions = check_
        accel_level = quick
        accel_json = out/{host}.json
        accel_host = from-the-file
        timeout = 0.001
        """
    )
    pytester.makeconftest("raise SystemExit('broken')")
    pytester.makepyfile(**{"suite/check_own": "def check_own(): assert False"})
    pytester.makepyfile(spy="import sys\ndef pytest_unconfigure(): print('has torch:', 'torch' in sys.modules)")
    result = pytester.runpytest_subprocess("--accel", "cpu", "-n", "2", "-q", "-p", "spy", "--accel-host=typed")
    result.stdout.fnmatch_lines(
        ["31 passed in *", "accelsmoke: READY  typed  cpu 2/2 devices  * s", "has torch: False"]
    )
    assert result.ret == 0
    assert json.loads((pytester.path / "out" / "typed.json").read_text())["level"] == "quick"
    assert not (pytester.path / ".pytest_cache").exists()


def test_collect_only_lists_checks_by_device_and_gives_no_verdict(pytester):
    result = pytester.runpytest_subprocess(
        "--accel=cpu", "--collect-only", "-q", "-m", "standard", "--accel-json=r.json"
    )
    result.stdout.fnmatch_lines(["*::test_memory_keeps_a_pattern_and_its_inverse[[]cpu:1[]]"])
    result.stdout.no_fnmatch_line("*forward*")
    result.stdout.no_fnmatch_line("accelsmoke:*")
    assert result.ret == 0
    assert not (pytester.path / "r.json").exists()


def test_exitfirst_stops_at_the_first_failure(pytester):
    result = pytester.runpytest_subprocess("--accel=cpu", "-x", "--no-summary", "--accel-inject=nan@cpu:0")
    assert result.ret == 1
    assert result.parseoutcomes()["failed"] == 1
    result.stdout.fnmatch_lines(["not run: stopped at a failure*", "accelsmoke: NOT READY*"])


def test_device_that_was_deselected_has_no_evidence(pytester):
    result = pytester.runpytest_subprocess("--accel=cpu", "-k", "cpu:0 and round-trip")
    assert result.ret == 5
    result.stdout.fnmatch_lines(["accelsmoke: INCONCLUSIVE  no value was checked on cpu:1 *partial 1/*"])


@pytest.mark.parametrize("where", ["addopts", "setting", "variable"])
def test_kind_that_is_not_typed_only_picks_the_back_end(pytester, monkeypatch, where):
    pytester.makeini(
        {"addopts": "[pytest]\naddopts = --accel=cpu", "setting": "[pytest]\naccel = cpu"}.get(where, "[pytest]")
    )
    monkeypatch.setenv("PYTEST_ADDOPTS", "--accel=cpu" if where == "variable" else "")
    pytester.makepyfile("def test_own(): pass")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("accelsmoke:*")


def test_idle_plugin_imports_no_torch_and_leaves_a_suite_its_own_names(pytester):
    pytester.makeini("[pytest]\nmarkers = accel: of this suite")
    pytester.makepyfile(
        """
        import sys, pytest

        @pytest.fixture
        def accel_device():
            return "mine"

        @pytest.mark.accel
        def test_own(accel_device):
            assert accel_device == "mine"
            assert not {"torch", "numpy", "pynvml", "pytest_accelsmoke.engine"} & set(sys.modules)
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("accelsmoke:*")


def test_bare_checkout_runs_the_checks_in_colour_on_a_terminal(tmp_path):
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(PROJECT / name, tmp_path)
    shutil.copytree(PROJECT / "pytest_accelsmoke", tmp_path / "pytest_accelsmoke")
    (tmp_path / "tests").mkdir()
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_PLUGINS": None, "TERM": "xterm", "NO_COLOR": None}
    options = ["--accel=cpu", "--accel-level=deep", "--accel-duration=1.5", "-k", "burn"]
    reader, terminal = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest", *options], cwd=tmp_path, env=environment(variables), stdout=terminal
    )
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError, match="Input/output"), os.fdopen(reader, "rb", 0) as screen:  # noqa: PT012
        while True:
            shown += screen.read(4096)
    assert process.wait() == 0
    assert b"\x1b[32maccelsmoke: READY" in shown
    assert b"burn: 1 of 1.5 s" in shown


def test_back_end_joins_by_entry_point(pytester):
    pytester.makepyfile(
        acme="""
        from dataclasses import replace
        from pytest_accelsmoke.backends.cpu import CpuBackend
        from pytest_accelsmoke.results import Finding

        class AcmeBackend(CpuBackend):
            kind = "acme"
            forks_after_load = False

            def discover(self, wanted):
                inventory = super().discover((0,))
                inventory.devices = [replace(inventory.devices[0], id="acme:0", name="Acme One")]
                inventory.traits = {"acme:0": inventory.traits["cpu:0"]}
                assert not self.sole_owner and not self.effective_layout.forks_after_load
                inventory.findings = [Finding("acme-warm", "warn", "hardware", "it is warm", "Cool it.", "inspect")]
                return inventory
        """
    )
    metadata = pytester.mkdir("acme-1.0.dist-info")
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[accelsmoke.backends]\nacme = acme:AcmeBackend\n")
    result = pytester.runpytest_subprocess("--accel=Acme", "--accel-level=quick", "--accel-ignore=acme-warm")
    result.stdout.fnmatch_lines(["not checked: device health: the acme back end has no readings"])
    result.stdout.fnmatch_lines(["NOTE it is warm*acme-warm, blame hardware, evidence reported*"])
    result.stdout.fnmatch_lines(["accelsmoke: READY *acme 1/1 devices*"])
