from tests.running import run_check

SITE_TESTS = """
import ctypes, os, pytest

def test_passes(record_property, from_conftest):
    record_property("scratch_gbps", from_conftest)

def test_hangs():
    ctypes.PyDLL(None).sleep(600)

def test_crashes():
    os.abort()

@pytest.mark.storage
def test_fails(record_property):
    record_property("blame", "system")
    record_property("fix", "Mount it.")
    assert os.path.exists("/no/such/mount"), "not mounted"

def test_skips():
    pytest.skip("not here")

def test_on_each_device(accel_device):
    assert accel_device.index == 0
"""


def site(tmp_path, tests):
    folder = tmp_path / "site"
    folder.mkdir()
    (folder / "conftest.py").write_text("import pytest\n@pytest.fixture\ndef from_conftest(): return 2.5")
    (folder / "test_site.py").write_text(tests)
    return ["--accel=cpu", "--accel-level=quick", "--accel-checks=site"]


def test_site_tests_are_isolated_and_counted(tmp_path):
    run = run_check(tmp_path, *site(tmp_path, SITE_TESTS), "--accel-timeout=4", "-k", "round-trip or test_site.py")
    assert (run.verdict, run.exit_code) == ("not_ready", 1)
    assert run.blamed() == {
        ("hang", None, "unknown"),
        ("crash", None, "unknown"),
        ("site-check", None, "system"),
        ("site-check", "cpu:1", "unknown"),
    }
    assert run.findings()[0]["evidence"] == "site"
    assert "test_hangs" in run.findings()[1]["message"]
    assert "fix: Mount it." in run.output
    assert run.check("site:test_site.py::test_passes")["metrics"] == {"scratch_gbps": 2.5}
    assert run.check("site:test_site.py::test_skips")["detail"] == "not here"
    assert "site:test_site.py::test_on_each_device[cpu:0]" in run.ids("passed", "cpu:0")
    assert {path.name for path in (tmp_path / "site").iterdir()} == {"conftest.py", "test_site.py"}


def test_site_tests_can_be_deselected_by_their_markers(tmp_path):
    tests = "import pytest\ndef test_passes(): pass\n@pytest.mark.storage\ndef test_fails(): assert False"
    run = run_check(tmp_path, *site(tmp_path, tests), "-m", "not storage")
    assert (run.verdict, run.record["partial"]) == ("ready", True)
    assert run.check("site:test_site.py::test_passes")["outcome"] == "passed"


def test_site_file_that_cannot_be_imported_is_never_ready(tmp_path):
    run = run_check(tmp_path, *site(tmp_path, "import absent_module"), "-k", "round-trip")
    assert (run.verdict, run.exit_code) == ("inconclusive", 3)
    assert "absent_module" in run.findings()[0]["message"]


def test_folder_without_tests_is_a_wrong_option(tmp_path):
    run = run_check(tmp_path, *site(tmp_path, ""))
    assert run.exit_code == 4
    assert "holds no test" in run.output


def test_mistyped_blame_is_an_error_and_a_check_may_only_warn(tmp_path):
    tests = """
def test_mistyped(record_property):
    record_property("blame", "sytem")
    assert False

def test_warns(record_property):
    record_property("blame", "System")
    record_property("severity", "warn")
    assert False
"""
    run = run_check(tmp_path, *site(tmp_path, tests), "-k", "round-trip or test_site.py")
    assert (run.exit_code, run.blamed()) == (
        3,
        {("internal-error", None, "environment"), ("site-warning", None, "system")},
    )
    assert "did you mean system?" in run.output
