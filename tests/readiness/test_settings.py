import contextlib
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_accelsmoke import __version__, plugin
from pytest_accelsmoke.cli.main import main
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.options import OPTIONS
from pytest_accelsmoke.plugin.settings import read_settings
from pytest_accelsmoke.settings import MOST_DEVICES, Drill, Settings, parse_devices
from tests.running import PROJECT, run_check


@pytest.fixture
def read(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.plugins.append(plugin)
    return lambda *arguments: read_settings(pytester.parseconfig(*arguments))


def test_defaults(read):
    assert read() == Settings(host=socket.gethostname())


def test_flags_in_any_letter_case(read, pytester):
    found = read(
        *("--accel=NPU", "--accel-level=Deep", "--accel-devices=3, 0 - 1", "--accel-dtypes=FP32,bfloat16"),
        *("--accel-host=a/b", "--accel-json={host}.json", "--accel-ignore=SLOW,xid-79", "--accel-inject=NaN@NPU:1"),
    )
    assert (found.kind, found.level, found.devices, found.dtypes) == ("npu", "deep", (0, 1, 3), ("fp32", "bf16"))
    assert (found.json, found.ignore, found.drills) == (
        pytester.path / "a_b.json",
        {"slow", "xid-79"},
        (Drill("nan", "npu:1"),),
    )


VALUES = 'accel_expect = 8\naccel_timeout = 1.5\naccel_strict = true\naccel_devices = [0, 2]\naccel_path = ["a", "b c"]'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "pytest.ini",
            "[pytest]\r\naccel_expect = 8\r\naccel_timeout = 1.5\r\naccel_strict = Yes\r\n"
            "accel_devices = 0,2\r\naccel_path =\r\n  a\r\n  b c",
        ),
        ("pyproject.toml", f"[tool.pytest.ini_options]\n{VALUES}"),
        pytest.param(
            "pyproject.toml",
            f"[tool.pytest]\n{VALUES}",
            marks=pytest.mark.skipif(pytest.version_tuple < (9,), reason="native TOML"),
        ),
    ],
)
def test_settings_file_with_paths_relative_to_it_and_flags_that_win(read, pytester, monkeypatch, name, text):
    (pytester.path / name).write_text(text)
    monkeypatch.chdir(pytester.mkdir("below"))
    found = read()
    assert (found.expect, found.timeout, found.strict, found.devices) == (8, 1.5, True, (0, 2))
    assert found.paths == (pytester.path / "a", pytester.path / "b c")
    assert read("--accel-expect=2").expect == 2


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--accel=gpu", "--accel: unknown kind 'gpu'; choose from cpu, cuda, npu, .*tpu, xla, auto"),
        ("--accel=", "choose from cpu"),
        ("--accel-level=fast", "choose from quick, standard, deep"),
        ("--accel-dtypes=int8", "choose from fp32, bf16, fp16, fp64"),
        ("--accel-devices=3-1", "as in 0,2-3"),
        ("--accel-devices=", "as in 0,2-3"),
        ("--accel-devices=0-99999", "from 0 to 127"),
        ("--accel-expect=0", "from 1 up"),
        ("--accel-timeout=nan", "a time above zero"),
        ("--accel-deadline=-1", "a time above zero"),
        ("--accel-ignore=wrong-result", "cannot be ignored"),
        ("--accel-ignore=shm-smal", "no finding has the code 'shm-smal'; did you mean shm-small"),
        ("--accel-escalate=slwo", "did you mean slow"),
        ("--accel-escalate=interrupted", "cannot be escalated"),
        ("--accel-inject=fire@cpu:0", "choose from wrong-value, bit-flip"),
        ("--accel-inject=nan", "is not FAULT@DEVICE"),
        ("--accel-json=", "is not a path"),
    ],
)
def test_wrong_value_lists_the_right_ones(read, argument, message):
    with pytest.raises(InputError, match=message):
        read(argument)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--accel=gpu"],
        ["--accel-level=fast"],
        ["--no-such"],
        ["tests"],
        ["--accel-baseline=absent"],
        ["--accel-json=."],
        ["--accel-group"],
    ],
)
def test_wrong_option_exits_4_without_a_traceback(tmp_path, arguments):
    run = run_check(tmp_path, "--accel=cpu", *arguments, variables={"RANK": None, "SLURM_STEP_ID": None})
    assert run.exit_code == 4
    assert "error" in run.output.lower()
    assert "Traceback" not in run.output


def test_default_timeout_fits_inside_any_deadline():
    for compiles_first in (False, True):
        assert 5 * Settings().check_limit(compiles_first) <= Settings().run_limit(compiles_first)
        assert Settings(deadline=50).check_limit(compiles_first) == 25
    assert Settings(level="deep", duration=3600).run_limit(False) > 3600


def test_help_and_docs_name_every_option(capsys):
    assert main(["check", "--help"]) == main(["--version"]) == 0
    shown, manual = capsys.readouterr().out, (PROJECT / "docs" / "options.md").read_text()
    assert f"accelsmoke {__version__}" in shown
    assert all(option.flag in shown and f"`{option.flag}" in manual for option in OPTIONS)


@settings(derandomize=True, database=None)
@given(st.sets(st.integers(0, MOST_DEVICES - 1), min_size=1), st.sampled_from([",", ", ", " "]))
def test_any_list_of_devices_is_read_back(indexes, separator):
    assert parse_devices(separator.join(f"{index}-{index}" if index % 2 else str(index) for index in indexes)) == tuple(
        sorted(indexes)
    )


@settings(derandomize=True, database=None)
@given(st.text("0123456789,- :a²\n"))
def test_any_text_is_a_list_of_devices_or_a_clear_error(text):
    with contextlib.suppress(InputError):
        assert all(0 <= index < MOST_DEVICES for index in parse_devices(text))
