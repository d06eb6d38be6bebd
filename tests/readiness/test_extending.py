"""A check is one file, a vendor is one folder, and a code is in the table."""

import ast
import re
import shutil

import pytest

from pytest_accelsmoke.codes import CODES
from tests.running import PROJECT, run_check

PACKAGE = PROJECT / "pytest_accelsmoke"
HEADER = "from pytest_accelsmoke.checks.spec import check\nfrom pytest_accelsmoke.results import Finding, Inspection\n"
NEW_CHECKS = """
@check("licence", scope="node")
def test_licence(kind):
    return Inspection([Finding("no-licence", "fail", "environment", f"no licence for {kind}", "", "none")])

@check("new-rate")
def test_new_rate(device):
    device.seen.metrics["scatter_gbps"] = [100, 1][device.torch.index]

@check("new-group", scope="group", dtypes=("fp32", "bf16"))
def test_new_group(rank, dtype):
    rank.device.seen.detail = dtype
"""
NEW_VENDOR = """
from dataclasses import replace
from pytest_accelsmoke.backends import cpu

KINDS = ("acme",)
presence = cpu.presence

class AcmeBackend(cpu.CpuBackend):
    kind = "acme"

    def discover(self, wanted):
        found = super().discover(wanted)
        found.traits = {name: replace(traits, is_host=False) for name, traits in found.traits.items()}
        return found

def backend_for(kind):
    return AcmeBackend()
"""


def run_with(folder, files, *options):
    shutil.copytree(PACKAGE, folder / PACKAGE.name)
    for name, text in files.items():
        (folder / PACKAGE.name / name).parent.mkdir(exist_ok=True)
        (folder / PACKAGE.name / name).write_text(text)
    return run_check(folder, "--accel-level=quick", *options)


def test_new_checks_run_and_their_rates_are_judged_on_a_new_vendor(tmp_path):
    files = {"checks/test_new.py": HEADER + NEW_CHECKS, "backends/acme/__init__.py": NEW_VENDOR}
    run = run_with(tmp_path, files, "--accel=acme", "-k", "new")
    assert run.blamed() == {("no-licence", None, "environment"), ("slow", "cpu:1", "hardware")}
    assert run.check("new-group-bf16", "cpu:1")["detail"] == "bf16"
    assert "device health: the acme back end has no readings" in run.record["not_checked"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("test_new.py", "def test_undeclared(device): pass"),
        ("test_new.py", "@check('new', scope='rack')\ndef test_new(device): pass"),
        ("test_new.py", "@check('matmul')\ndef test_new(device): pass"),
        ("new.py", "@check('new')\ndef test_new(device): pass"),
    ],
)
def test_check_that_could_not_run_is_never_ready(tmp_path, name, text):
    run = run_with(tmp_path, {f"checks/{name}": HEADER + text}, "--accel=cpu")
    assert (run.exit_code, run.blamed()) == (3, {("internal-error", None, "unknown")})


def test_every_code_in_the_source_is_in_the_table_and_every_code_in_the_table_is_documented():
    used = set()
    for folder in ("analysis", "backends", "checks", "engine", "host", "plugin"):
        for node in (
            node for path in (PACKAGE / folder).rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))
        ):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("Finding", "reported", "_shortage"):
                used |= {first.value for first in node.args[:1] if isinstance(first, ast.Constant)}
    manual = "".join(page.read_text() for page in (PROJECT / "docs").glob("*.md"))
    assert len(used) > 80
    assert used - set(CODES) == set()
    assert [code for code in CODES if f"`{code}`" not in manual] == []


def test_every_variable_that_is_judged_is_documented():
    source = "".join(path.read_text() for path in (PACKAGE / "backends").rglob("*.py"))
    manual = "".join(page.read_text() for page in (PROJECT / "docs").glob("*.md"))
    names = re.findall(r'Switch\(\s*"(\w+)"', source)
    assert len(names) > 10
    assert [name for name in names if f"`{name}`" not in manual] == []
