import json
import runpy
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.precision import dump, options
from pytest_accelsmoke.precision.compare.comparison import compare
from pytest_accelsmoke.precision.compare.page import as_html
from pytest_accelsmoke.precision.compare.table import as_json
from tests.precision.support import compare_command, operations, record

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return record(tmp_path_factory.mktemp("sample"), lambda: (torch.ones(2, 2) @ torch.ones(2, 2)).sum())


def test_a_dump_of_the_first_release_opens_and_agrees_with_one_of_today(tmp_path):
    data = Path(__file__).with_name("data")
    record(tmp_path, lambda: runpy.run_path(data / "train.py"), tensors=True)
    comparison = compare(data / "format1", tmp_path)
    assert not comparison.differs
    assert comparison.counts["pass"] == sum(bool(op.outputs[0].file) for op in operations(data / "format1")) > 9
    assert all(row.distance.from_values for row in comparison.all_rows() if row.verdict == "pass")


def text_of(sample):
    return (sample / "rank0" / dump.OPERATIONS_FILE).read_text()


def saved(root, text, encoding="utf-8"):
    (root / "rank0").mkdir(exist_ok=True)
    (root / "rank0" / dump.OPERATIONS_FILE).write_bytes(text.encode(encoding))
    return root


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_dump_that_went_through_windows_reads_the_same(sample, tmp_path, encoding):
    assert operations(saved(tmp_path, text_of(sample).replace("\n", "\r\n\r\n"), encoding)) == operations(sample)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "format version 2"),
        (dump.FORMAT, "other", "was not written by"),
        ('"op":', '"po":', "line 2 is damaged: no field 'op'"),
        ('"norm":2.0', '"norm":NaN', "not a finite number"),
        ('"inf":0', '"inf":0,"file":"../../secret"', "not a file of the dump"),
        ('"inputs":', '"inputs":' + "[" * 10**5, "line 2 is damaged"),
        ('"op":', " " * dump.MAX_LINE, "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_dump_is_refused_in_one_line(sample, tmp_path, capsys, old, new, cause):
    status, message = compare_command(capsys, sample, saved(tmp_path, text_of(sample).replace(old, new, 1)))
    assert (status, message.count("\n")) == (4, 1)
    assert cause in message


def test_what_is_no_dump_is_refused(sample, tmp_path, capsys):
    assert "is not a dump" in compare_command(capsys, sample, tmp_path)[1]
    assert "No such file" in compare_command(capsys, sample, tmp_path / "absent")[1]
    assert "nothing in common" in compare_command(capsys, saved(tmp_path, ""), tmp_path)[1]


def test_a_damaged_tensor_is_refused(tmp_path, capsys):
    record(tmp_path, lambda: torch.ones(9), tensors=True)
    (file,) = tmp_path.rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-4])
    status, message = compare_command(capsys, tmp_path, tmp_path)
    assert status == 4
    assert file.name in message


VALUES = st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=4), st.lists, max_leaves=3)


@quick
@given(data=st.data(), value=VALUES)
def test_any_value_in_any_field_is_compared_or_refused(sample, tmp_path_factory, data, value):
    lines = [json.loads(line) for line in text_of(sample).splitlines()]
    target = data.draw(st.sampled_from([lines[3], lines[3]["inputs"][0], lines[3]["outputs"][0]]))
    target[data.draw(st.sampled_from(sorted(target)))] = value
    root = tmp_path_factory.getbasetemp() / "mutated"
    root.mkdir(exist_ok=True)
    saved(root, "".join(json.dumps(line) + "\n" for line in lines))
    with suppress(InputError):
        comparison = compare(root, sample)
        assert json.dumps(as_json(comparison), allow_nan=False)
        assert as_html(comparison)


@quick
@given(st.sets(st.integers(0, 30), min_size=1))
def test_a_list_of_numbers_chooses_just_those(numbers):
    selection = options.spans(" , ".join(map(str, numbers)))
    assert {number for number in range(32) if options.chosen(number, selection)} == numbers


@quick
@given(st.text("0123456789-,. kKmGiBe٣", max_size=8))
def test_any_size_or_range_is_read_or_refused(text):
    with suppress(InputError):
        assert options.size(text) >= 0
    with suppress(InputError):
        assert all(low <= high for low, high in options.spans(text))


def test_sizes():
    assert [options.size(text) for text in ("12", "2k", "1.5 GiB", "3MB")] == [12, 2048, 3 << 29, 3 << 20]
