"""`explain` on dumps of the flight recorder."""

import json
import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_accelsmoke.cli.main import main
from pytest_accelsmoke.diagnosis.hangs.dumps import read_dump
from pytest_accelsmoke.errors import InputError
from tests.diagnosis.logs import timeout, traceback
from tests.shared_data import shared_data


def dump(*calls, library="gloo", groups=None, first_record=0, counters=None):
    """Each call is "GROUP NUMBER [OPERATION]", with a "?" after it if it has not finished."""
    entries = []
    for record, call in enumerate(calls, first_record):
        group, number, *operation = call.rstrip("?").split()
        name = " ".join(operation) or "all_reduce"
        entries.append(
            {
                "record_id": record,
                "pg_id": int(group),
                "process_group": (group, ""),
                "collective_seq_id": int(number),
                "profiling_name": f"{library}:{name}",
                "is_p2p": name.startswith(("send", "recv")),
                "input_sizes": [[4]],
                "retired": not call.endswith("?"),
            }
        )
    return {
        "pg_config": {name: {"ranks": str(ranks)} for name, ranks in (groups or {}).items()},
        "pg_status": {key: {"last_enqueued_collective": value} for key, value in (counters or {}).items()},
        "entries": entries,
    }


def nccl(*calls, **options):
    return dump(*calls, library="nccl", groups={"0": [0, 1, 2]}, **options)


def write(folder, dumps, form="pickle"):
    for rank, content in enumerate(dumps):
        if content is not None:
            data = pickle.dumps(content, 2) if form == "pickle" else json.dumps(content).encode("utf-8-sig")
            (folder / f"trace_{rank}{'.json' * (form == 'json')}").write_bytes(data)
    return folder


def verdict(result):
    return [(finding["code"], finding["ranks"]) for finding in result["findings"]]


STALLED = "rank-stalled"
CASES = {
    "healthy": ([dump("0 1", "0 2")] * 3, None),
    "behind": ([dump("0 1", "0 2"), dump("0 1"), dump("0 1", "0 2")], (STALLED, [1])),
    "no-dump": ([dump("0 1"), None, dump("0 1")], (STALLED, [1])),
    "uncollected": ([dump("0 1", "0 2"), None, dump("0 1"), dump("0 1", "0 2")], (STALLED, [2])),
    "chain": ([dump("1 1", "1 2"), dump("1 1", "2 1", "2 2"), dump("2 1")], (STALLED, [2])),
    "other-operation": ([dump("0 1"), dump("0 1 broadcast"), dump("0 1")], ("collective-mismatch", [1])),
    "cycle": ([dump("1 1", "2 1", "2 2")] + [dump("1 1", "2 1", "1 2")] * 2, ("collective-deadlock", [0])),
    "quiet-group-dropped-out": (
        [dump("1 7", "0 30", first_record=40), dump("0 29", "0 30", first_record=41, counters={"1": 7})],
        None,
    ),
    "device-stuck": ([nccl("0 5?", "0 6?", "0 7?"), nccl("0 6", "0 7?"), nccl("0 6", "0 7?")], (STALLED, [0])),
    "waits-in-a-receive": ([nccl("0 1", "0 0 recv 0<-1?"), nccl("0 1"), nccl("0 1", "0 2?")], (STALLED, [1])),
    "send-not-received": ([nccl("0 1", "0 0 send 0->2?"), nccl("0 1"), nccl("0 1")], (STALLED, [2])),
    "both-receive": (
        [nccl("0 1", "0 0 recv 0<-1?"), nccl("0 1", "0 0 recv 1<-0?"), nccl("0 1")],
        ("collective-deadlock", [0, 1]),
    ),
    "all-inside": ([nccl("0 1", "0 2?")] * 3, ("collective-unfinished", [])),
}


@pytest.mark.parametrize("form", ["pickle", "json"])
@pytest.mark.parametrize("name", CASES)
def test_cause_of_a_hang(tmp_path, explain_paths, name, form):
    dumps, expected = CASES[name]
    assert verdict(explain_paths(write(tmp_path, dumps, form))) == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nccl-gpu-error-1st", (STALLED, [12, 14])),
        ("nccl-gpu-error-2nd", (STALLED, [9, 14])),
        ("nccl-lock-gil-1st", (STALLED, [9, 14])),
        ("gloo-stall", (STALLED, [1])),
        ("gloo-stall-json", (STALLED, [1])),
        ("gloo-before-timeout", (STALLED, [0])),
        ("gloo-no-dump", (STALLED, [1])),
        ("gloo-killed-json", (STALLED, [2])),
        ("gloo-wrapped", (STALLED, [2])),
        ("gloo-first-collective-json", (STALLED, [0])),
        ("gloo-two-stalled", (STALLED, [1, 2])),
        ("gloo-chain", (STALLED, [2])),
        ("gloo-p2p", (STALLED, [0, 1])),
        ("gloo-cycle", ("collective-deadlock", [0])),
        ("gloo-other-operation", ("collective-mismatch", [1])),
        ("gloo-healthy", None),
    ],
)
def test_public_dumps(explain_paths, name, expected):
    assert verdict(explain_paths(shared_data("flight-recorder") / name)) == ([expected] if expected else [])


def test_dumps_lead_over_timeouts_and_follow_a_ranks_own_error(tmp_path, explain_paths):
    write(tmp_path, CASES["behind"][0])
    (tmp_path / "job.log").write_text(timeout(0))
    assert verdict(explain_paths(tmp_path)) == [(STALLED, [1]), ("collective-timeout", [])]
    (tmp_path / "job.log").write_text(traceback("KeyError: 3", "[rank1]: "))
    assert verdict(explain_paths(tmp_path)) == [("unknown-error", [1]), (STALLED, [1])]


def test_half_a_dump_is_reported_and_the_others_still_tell(tmp_path, explain_paths):
    write(tmp_path, [dump("0 1")] * 3)
    (tmp_path / "trace_1").write_bytes((tmp_path / "trace_1").read_bytes()[:-20])
    result = explain_paths(tmp_path)
    assert verdict(result) == [(STALLED, [1])]
    assert "trace_1 is cut short" in result["not_read"][0]


def test_pickle_with_a_global_is_refused_and_never_run(tmp_path, capsys):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "trace_0").write_bytes(pickle.dumps({"entries": [MakesFolder()]}))
    assert main(["explain", str(tmp_path / "trace_0")]) == 4
    assert "mkdir" in capsys.readouterr().err
    assert not (tmp_path / "made").exists()


def test_dump_whose_name_has_no_rank_is_refused(tmp_path, capsys):
    (tmp_path / "trace").write_bytes(pickle.dumps(dump("0 1")))
    assert main(["explain", str(tmp_path / "trace")]) == 4
    assert "must end with its rank" in capsys.readouterr().err


VALUES = st.recursive(st.none() | st.integers() | st.text(max_size=4), lambda inner: st.lists(inner, max_size=3))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.sampled_from(sorted(dump("0 1")["entries"][0])), VALUES)
def test_odd_value_is_read_or_refused_in_one_line(key, value):
    content = dump("0 1")
    content["entries"][0][key] = value
    try:
        groups = read_dump(json.dumps(content).encode(), 0, "trace_0").groups
    except InputError:
        return
    assert all(isinstance(name, str) for name in groups)
