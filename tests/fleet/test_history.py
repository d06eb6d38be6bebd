import json
import random
import shutil
from datetime import datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_accelsmoke.cli.main import main
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.fleet.history.labels import read_labels
from tests.fleet.records import finding, record, save

COUNTER = "ecc_corrected_errors"


def night(host, number, *, failing=(), rate=1.0, errors=0, cards=None, hour=2, blame="hardware", **fields):
    """A record with two devices. `rate` and `errors` are those of cuda:1, and rates have 1% of noise."""
    chance = random.Random(f"{host} {number}")
    cards = cards or [{"uuid": f"GPU-{host}-{index}"} for index in range(2)]
    checks = []
    for index in range(len(cards)):
        common = {"device": f"cuda:{index}", "outcome": "passed"}
        tflops = 650 * chance.gauss(rate if index else 1, 0.01) * fields.get("speed", 1)
        checks.append({"id": "matmul-rate", "metrics": {"tflops": tflops}, **common})
        checks.append({"id": "health", "metrics": {COUNTER: errors * index}, **common})
    return {
        **record(host, "not_ready" if failing else "ready", devices=0),
        "started": (datetime(2026, 1, 1) + timedelta(days=number, hours=hour)).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "devices": [{"id": f"cuda:{index}", "name": "H200", **card} for index, card in enumerate(cards)],
        "checks": checks,
        "findings": [finding(device=device, blame=blame) for device in failing],
        **fields,
    }


def store(folder, records):
    for each in records:
        (folder / each["started"][:7]).mkdir(parents=True, exist_ok=True)
        save(folder / each["started"][:7] / each["started"][8:16].replace(":", ""), each)
    return folder


def healthy(hosts="abc", nights=20):
    return [night(host, number) for host in hosts for number in range(nights)]


def failing(host, pattern, device="cuda:1", **fields):
    return [night(host, at, failing=[device] * (mark == "x"), **fields) for at, mark in enumerate(pattern)]


@pytest.fixture
def history(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def history(records, *arguments):
        status = main(["history", str(store(tmp_path / "results", records)), *map(str, arguments), "--json"])
        result = json.loads(capsys.readouterr().out)
        assert status == bool(result["nodes"])
        return result

    return history


def found(result):
    return [(each["code"], each["host"], each["uuid"]) for each in result["findings"]]


def test_a_healthy_fleet_with_its_usual_troubles_has_no_finding(history):
    chance = random.Random(0)
    records = healthy("abcdef")
    records += [night("noisy", at, rate=0.6 if at in (3, 17, 19) else 1) for at in range(20)]
    records += [night("burst", at, errors=900 * (at > 5)) for at in range(20)]
    records += failing("once", ".....x........") + failing("image", "..x.xxx.x", None, blame="environment")
    records += failing("drilled", "x.x.x.x", drill=True)
    records += [night("outage", 1, hour=hour, failing=["cuda:0"]) for hour in range(9)]
    shared = [finding("device-shared", "busy", "note")]
    records += [night("shared", at, **({"rate": 0.5, "findings": shared} if at > 9 else {})) for at in range(20)]
    chance.shuffle(records)
    assert found(history(records)) == []


@pytest.mark.parametrize(
    ("pattern", "codes"),
    [
        ("..x...x.", []),
        (".....xxx", ["repeat-offender"]),
        ("xx.......x", ["repeat-offender"]),
        ("x.x.x...", ["repeat-offender", "flapping"]),
        ("x" + "." * 12 + "x" + "." * 12 + "x", ["repeat-offender"]),
    ],
)
def test_repeat_offenders_and_flapping(history, pattern, codes):
    assert found(history(healthy(nights=3) + failing("bad", pattern))) == [(code, "bad", "GPU-bad-1") for code in codes]


def test_a_run_without_a_verdict_is_no_recovery(history):
    records = failing("a", "x.x.x")
    records[1]["verdict"] = records[3]["verdict"] = "inconclusive"
    assert found(history(records)) == [("repeat-offender", "a", "GPU-a-1")]


def test_a_host_answers_for_failures_that_are_spread_over_its_devices(history):
    records = [night("a", at, failing=[device]) for at, device in enumerate(["cuda:0", "cuda:1", None])]
    assert found(history(records)) == [("repeat-offender", "a", None)]


def test_an_unexplained_failure_counts_unless_most_hosts_had_it(history):
    everywhere = [each for host in "abc" for each in failing(host, "xxx", None, blame="unknown")]
    assert found(history(everywhere + failing("d", "...xxx", None, blame="unknown"))) == [
        ("repeat-offender", "d", None)
    ]


@pytest.mark.parametrize("peers", ["", "abc"])
@pytest.mark.parametrize("rate", [lambda at: 1 - at * 0.006, lambda at: 0.9 if at > 12 else 1], ids=["slope", "step"])
def test_a_declining_rate(history, peers, rate):
    result = history(healthy(peers) + [night("worn", at, rate=rate(at)) for at in range(20)])
    assert found(result) == [("declining", "worn", "GPU-worn-1")]
    assert "matmul-rate tflops fell by" in result["findings"][0]["message"]


def test_a_fleet_that_slows_as_a_whole_has_no_node_to_pull(history):
    result = history([night(host, at, speed=0.85 if at > 9 else 1) for host in "abc" for at in range(20)])
    assert (found(result), result["nodes"]) == ([("fleet-slowed", None, None)], [])


def test_a_counter_that_grows_is_found_across_a_reboot(history):
    result = history(healthy() + [night("worn", at, errors=5 * (at % 10)) for at in range(20)])
    assert found(result) == [("declining", "worn", "GPU-worn-1")]
    assert "rose by 90 in 18 steps" in result["findings"][0]["message"]


def test_a_counter_that_creeps_on_every_device_is_no_finding(history):
    records = healthy()
    for at, each in enumerate(records):
        for check in each["checks"][1::2]:
            check["metrics"][COUNTER] = 3 * at
    assert found(history(records)) == []


@pytest.mark.parametrize("name", ["uuid", "serial"])
@pytest.mark.parametrize("is_bad", [True, False])
def test_a_card_is_followed_to_another_host(history, name, is_bad):
    def cards(*names):
        return [{name: each} for each in names]

    records = failing("a", "xx.." if is_bad else "....", cards=cards("A", "card"))
    records += [night("b", at, cards=cards("B", "C")) for at in range(4)]
    records += [night("a", 5, cards=cards("A", "spare"))]
    records += [night("b", 5, cards=cards("card", "C"), failing=["cuda:0"] * is_bad)]
    result = history(records)
    assert [(each["code"], each["host"], each["device"], each[name]) for each in result["findings"]] == [
        (code, "b", "cuda:0", "card") for code in ("repeat-offender", "device-moved") if is_bad
    ]


def test_a_replaced_card_is_a_note_and_a_vanished_one_is_not(history):
    records = failing("a", "xxx") + failing("b", "xxx", "cuda:0")
    records += [night("a", 4, cards=[{"uuid": "GPU-a-0"}, {"uuid": "new"}]), night("b", 4, cards=[{"uuid": "GPU-b-1"}])]
    result = history(records)
    assert [(each["host"], each["severity"]) for each in result["findings"]] == [("b", "fail"), ("a", "note")]
    assert result["pull"] == "b"


@pytest.mark.parametrize("cards", [[{}, {}], [{"uuid": "0"}, {"uuid": "1"}], [{"serial": "N/A"}] * 2])
def test_devices_without_a_name_of_their_own_are_followed_by_their_slot(history, cards):
    result = history(failing("a", "xxx.", cards=cards) + failing("b", "x...", cards=cards))
    assert [(each["code"], each["host"], each["device"]) for each in result["findings"]] == [
        ("repeat-offender", "a", "cuda:1")
    ]


def test_the_worst_node_is_first_in_the_text_and_on_the_page(history, tmp_path, capsys):
    worn = [night("worn", at, rate=1 - at * 0.01) for at in range(20)]
    result = history(failing("a", "xxx") + failing("<b>\x1b[2J", "xxxxx") + worn + healthy("cd"))
    assert ([node["host"] for node in result["nodes"]], result["pull"]) == (["<b>\x1b[2J", "a", "worn"], "a,worn")
    assert main(["history", str(tmp_path / "results"), "--html", str(tmp_path / "page.html")]) == 1
    text, page = capsys.readouterr().out, (tmp_path / "page.html").read_text()
    assert "  2. a\n     FAIL repeat-offender cuda:1, GPU-a-1\n" in text
    assert text.replace("\n", "").isprintable()
    assert (page.count("<svg"), page.count("<polyline"), "1. &lt;b&gt;" in page) == (3, 1, True)


@pytest.mark.parametrize(("faulty", "clusters"), [((0, 1, 2, 3), [["n0", "n1", "n2", "n3"]]), ((0, 5, 10, 15), [])])
def test_faults_that_cluster_in_a_rack(history, tmp_path, faulty, clusters):
    rows = "".join(f"r{rack};n[{4 * rack}-{4 * rack + 3}]\r\n" for rack in range(6))
    (tmp_path / "racks.csv").write_text(f"Rack;Host\r\n{rows}", encoding="utf-8-sig")
    records = [night(f"n{number}", 0, failing=["cuda:0"] * (number in faulty)) for number in range(24)]
    assert [each["hosts"] for each in history(records, "--labels", tmp_path / "racks.csv")["findings"]] == clusters


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.sampled_from([*'a1-,;\t"[]# \n\0', "host", "rack"]), max_size=12).map("".join))
def test_any_table_of_labels_is_read_or_refused(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "labels.csv"
    path.write_text(f"host,rack\n{text}")
    try:
        labels = read_labels(path)
    except InputError:
        return
    assert all(host and value for host, value in labels["rack"].items())


def test_the_index_saves_reading_and_never_changes_the_result(history, tmp_path):
    first = history(failing("a", "xx"))
    assert (first["newly_read"], found(first)) == (2, [])
    second = history(failing("a", "xxx")[2:])
    assert (second["newly_read"], len(second["nodes"])) == (1, 1)
    assert history([], "--no-index") == {**second, "newly_read": 3}

    assert history(failing("a", "xx.")[2:])["nodes"] == []
    shutil.copytree(tmp_path / "results/2026-01", tmp_path / "results/copy")
    (tmp_path / "results/loop").symlink_to(tmp_path / "results")
    assert history([])["runs"] == 3
    shutil.rmtree(tmp_path / "results/copy")
    shutil.rmtree(tmp_path / "results/2026-01/01T0200")
    assert history([])["runs"] == 2


@pytest.mark.parametrize("kept_bytes", [0, 200])
def test_a_foreign_or_damaged_index_is_left_alone(history, tmp_path, kept_bytes):
    index = tmp_path / "index"
    history(failing("a", "xxx"), "--index", index)
    index.write_bytes(content := index.read_bytes()[:kept_bytes] + b"my notes")
    assert [code for code, *_ in found(history([], "--index", index))] == ["repeat-offender", "index-unusable"]
    assert index.read_bytes() == content


def test_odd_records_spoil_nothing(history, tmp_path):
    records = [night("a", at, rate=rate) for at, rate in enumerate([0, 0, 0, 1e300, -1, float("nan"), 1])]
    records += [{**night("b", at), "devices": []} for at in range(7)]
    store(tmp_path / "results", records)
    (tmp_path / "results/cut.json").write_text("{")
    (tmp_path / "results/bare.json").write_text('{"schema": 1, "host": "\\ud800", "verdict": "ready"}')
    result = history([], "--html", tmp_path / "page.html")
    assert (result["runs"], found(result)) == (15, [("unreadable-record", None, None)])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent"], "cannot read"),
        (["empty"], "no records in empty"),
        (["full", "--labels", "no-header.csv"], "line 1: the first line must be a header"),
        (["full", "--labels", "twice.csv"], "line 3: a already has the rack 1"),
        (["full", "--html", "full/a.json"], "looks like a record"),
    ],
)
def test_unusable_input_is_one_line_and_exit_4(capsys, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "empty")
    save(tmp_path / "full", record("a"))
    (tmp_path / "no-header.csv").write_text("a,1\n")
    (tmp_path / "twice.csv").write_text("host,rack\na,1\na,2\n")
    assert main(["history", *arguments, "--no-index"]) == 4
    assert cause in capsys.readouterr().err
