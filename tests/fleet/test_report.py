import json
import re
import subprocess
import sys
from unittest.mock import Mock

import pytest

from pytest_accelsmoke.cli.main import main
from pytest_accelsmoke.fleet import measurements, placeholder
from tests.fleet.records import finding, record, save, troubled_fleet


@pytest.fixture
def report(capsys):
    def report(*arguments):
        status = main(["report", *map(str, arguments), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return report


def verdicts(result):
    return {host["host"]: host["verdict"] for host in result["hosts"]}


def causes(result):
    return {cause["code"]: cause["node_set"] for cause in result["findings"]}


def test_a_troubled_fleet(report, tmp_path):
    status, result = report(troubled_fleet(tmp_path), "--hosts", "tn[01-65]")
    assert status == 1
    assert result["counts"] == {"not_ready": 3, "inconclusive": 2, "busy": 1, "partial": 1, "degraded": 1, "ready": 57}
    assert result["findings"][0]["code"] == "wrong-result"
    assert causes(result) == {
        "wrong-result": "tn[01-02]",
        "torch-broken": "tn03",
        "throttled": "tn04",
        "busy": "tn05",
        "slow-outlier": "tn07",
        "fewer-devices": "tn08",
        "version-drift": "tn09",
        "unreadable-record": "tn10",
        "missing-record": "tn65",
    }
    assert (result["drain"], result["exclude"]) == ("tn[01-02]", "tn[01-03,05,10,65]")
    assert {(each["host"], each["device"], each["check"], each["metric"]) for each in result["outliers"]} == {
        ("tn07", "cuda:2", "matmul-speed", "tflops"),
        ("tn07", "cuda:2", "memory-speed", "copy_gbps"),
    }


def test_a_node_to_drain_comes_with_its_card_and_a_command(report, tmp_path):
    card = {"id": "cuda:3", "uuid": "GPU-1"}
    save(tmp_path, {**record("a", "not_ready", findings=[finding("x; $(id)")]), "devices": [card]})
    save(tmp_path, record("b;id", "not_ready", findings=[finding()]), record("c"))
    a, b = report(tmp_path)[1]["to_drain"]
    assert a["causes"][0]["uuid"] == "GPU-1"
    assert a["commands"]["slurm"] == "scontrol update nodename=a state=drain reason=x____id_@cuda:3"
    assert b["commands"] is None


def test_several_processes_and_the_full_reader_give_the_same_report(report, tmp_path, monkeypatch):
    monkeypatch.setattr(placeholder, "timestamp_now", lambda: "2026-01-02T03:04:05Z")
    usual = report(troubled_fleet(tmp_path))
    monkeypatch.setattr(measurements, "FILES_PER_TASK", 10)
    assert report(tmp_path) == usual
    monkeypatch.setattr(measurements, "ProcessPoolExecutor", Mock(side_effect=BlockingIOError))
    monkeypatch.setattr(measurements, "_read_usual", Mock(side_effect=ValueError))
    assert report(tmp_path) == usual


def test_the_text_says_the_same(capsys, tmp_path):
    assert main(["report", str(troubled_fleet(tmp_path))]) == 1
    text = capsys.readouterr().out
    assert "FAIL wrong-result (hardware) on 2 hosts: tn[01-02]" in text
    assert "tn07  cuda:2 15% slower than its peers" in text
    assert re.search(r"torch +2.10.0\+cu128 +tn09", text)
    assert text.splitlines()[-1].startswith("accelsmoke: fleet of 64 hosts  3 NOT READY, 1 INCONCLUSIVE, 1 busy")


@pytest.mark.parametrize(("verdict", "status"), [("ready", 0), ("degraded", 0), ("not_ready", 1), ("inconclusive", 2)])
def test_the_worst_host_decides_the_exit_status(report, tmp_path, verdict, status):
    assert report(save(tmp_path, record("a", slow={0: 0.5}), record("b", verdict)))[0] == status


def test_a_foreign_file_is_counted_but_not_offered_to_the_scheduler(report, tmp_path):
    save(tmp_path, record("a"))
    (tmp_path / "package.JSON").write_text('{"name": "x"}')
    (tmp_path / "report.html").touch()
    (tmp_path / ".a.json.1234.tmp").touch()
    status, result = report(tmp_path)
    assert (status, verdicts(result), result["exclude"]) == (2, {"a": "ready", "package": "inconclusive"}, "")
    assert result["skipped"] == [str(tmp_path / "report.html")]


def test_a_good_record_does_not_hide_a_cut_off_file_of_the_same_name(report, tmp_path):
    cut_off = save(tmp_path / "late") / "a.json"
    cut_off.write_text("{")
    assert verdicts(report(save(tmp_path / "early", record("a")), cut_off)[1]) == {
        "a": "ready",
        str(cut_off): "inconclusive",
    }


@pytest.mark.parametrize("fields", [{"age": 2 * 86400}, {"age": -2 * 86400}, {"started": "unknown"}])
def test_a_record_of_doubtful_age_is_inconclusive_and_its_rates_do_not_count(report, tmp_path, fields):
    save(tmp_path, record("a", age=3600), record("old", slow={0: 0.5}, **fields))
    assert report(tmp_path)[0] == 0
    status, result = report(tmp_path, "--max-age", "26h")
    assert (status, causes(result)) == (2, {"stale-record": "old"})


def test_the_newest_record_of_a_host_counts_and_the_other_is_named(report, tmp_path):
    old, new = save(tmp_path / "z", record("a", "not_ready", age=60)), save(tmp_path / "b", record("a"))
    status, result = report(old, new, new / "a.json")
    assert (status, verdicts(result)) == (0, {"a": "ready"})
    assert [found["message"].split(": ")[1] for found in result["hosts"][0]["findings"]] == [
        f"{old}/a.json said not_ready"
    ]


def test_of_two_records_of_one_moment_the_worse_counts(report, tmp_path):
    good = record("a")
    assert report(save(tmp_path / "1", good), save(tmp_path / "2", {**good, "verdict": "not_ready"}))[0] == 1


def test_a_drill_is_kept_apart_and_proves_nothing_about_its_host(report, tmp_path):
    save(tmp_path, record("a"), record("b", "not_ready", drill=True, findings=[finding()]))
    status, result = report(tmp_path)
    assert (status, verdicts(result), result["drain"], result["drills"][0]["host"]) == (0, {"a": "ready"}, "", "b")
    assert verdicts(report(tmp_path, "--hosts", "a,b")[1])["b"] == "inconclusive"
    assert report(tmp_path / "b.json")[0] == 2


def test_an_expected_host_matches_with_or_without_its_domain(report, tmp_path):
    save(tmp_path, record("a.east"), record("b"), record("c.east"), record("10.0.0.1"))
    result = report(tmp_path, "--hosts", "ops@A,b.east,c.west,10.0.0.2")[1]
    assert causes(result) == {"missing-record": "10.0.0.2,c.west"}


def test_one_record_without_a_domain_does_not_stand_for_two_expected_hosts(report, tmp_path):
    status, result = report(save(tmp_path, record("a")), "--hosts", "a.east,a.west")
    assert (status, causes(result)) == (2, {"missing-record": "a.east,a.west"})


def test_hosts_of_other_kinds_and_models_are_not_peers(report, tmp_path):
    tpu = record("t", accel="tpu", model="TPU v5e", devices=4, stack={"torch": "2.9.0"})
    assert not report(save(tmp_path, record("a"), record("b"), record("c", model="L4", devices=1), tpu))[1]["findings"]


def test_a_failure_with_no_finding_still_has_a_cause(report, tmp_path):
    assert causes(report(save(tmp_path, record("a", "not_ready")))[1]) == {"no-cause": "a"}


def test_an_unknown_metric_is_shown(capsys, tmp_path):
    metrics = {"fan_rpm": 9000, "disk_gbps": 7}
    save(tmp_path, record("a", checks=[{"id": "site", "device": "cuda:0", "outcome": "passed", "metrics": metrics}]))
    main(["report", str(tmp_path)])
    text = capsys.readouterr().out
    assert re.search(r"fan_rpm +9000 to 9000 +site", text)
    assert re.search(r"site disk_gbps .* 7 +GB/s +not judged", text)


def test_what_changed_since_the_previous_night(report, tmp_path):
    broken = {"verdict": "not_ready", "findings": [finding()]}
    before = save(tmp_path / "1", record("a"), record("b", **broken), record("c"), record("gone"))
    now = [record("a", **broken), record("b"), record("c", devices=7, stack={"torch": "3"}), record("new")]
    result = report(save(tmp_path / "2", *now), "--previous", before)[1]
    assert {(each["subject"], each["before"], each["after"], each["node_set"]) for each in result["changes"]} == {
        ("verdict", "READY", "NOT READY", "a"),
        ("verdict", "NOT READY", "READY", "b"),
        ("wrong-result", "absent", "found", "a"),
        ("wrong-result", "found", "absent", "b"),
        ("devices", "8", "7", "c"),
        ("fewer-devices", "absent", "found", "c"),
        ("torch", "2.11.0+cu130", "3", "c"),
        ("version-drift", "absent", "found", "c"),
        ("host", "READY", "absent", "gone"),
        ("host", "absent", "READY", "new"),
    }
    assert report(before, "--previous", before)[1]["changes"] == []


def test_a_fleet_that_slowed_as_a_whole_shows_among_the_changes(report, tmp_path):
    before, now = save(tmp_path / "1", record("a")), save(tmp_path / "2", record("a", speed=0.8))
    changes = report(now, "--previous", before)[1]["changes"]
    assert [(change["before"], change["after"]) for change in changes] == [("650", "520"), ("4100", "3280")]


def test_text_from_a_record_reaches_no_terminal_shell_or_page_as_code(capsys, tmp_path):
    text = "</script><img src=x>\x1b]0;title\x07\x9b$(id)\n\ud800"
    save(tmp_path, record(text, "not_ready", findings=[finding(message=text)]))
    main(["report", str(tmp_path), "--html", str(tmp_path / "page.html")])
    printed = capsys.readouterr().out
    assert printed.replace("\n", "").isprintable()
    assert "For the scheduler" not in printed
    assert "<img" not in (tmp_path / "page.html").read_text()


def test_extreme_values_still_give_a_report(report, tmp_path):
    def host(name, *values):
        metrics = [{"tflops": value, "a_gbps": -value, "b_gbps": 0} for value in values]
        checks = [{"id": "x", "device": f"cuda:{n}", "outcome": "passed", "metrics": m} for n, m in enumerate(metrics)]
        return record(name, checks=checks)

    save(tmp_path, host("a", 1.7e308, 1.7e308, 1.7e308, -1.7e308, 5e-324))
    assert len(report(tmp_path, "--html", tmp_path / "page.html")[1]["outliers"]) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent"], "cannot read absent"),
        (["empty"], "no *.json records"),
        (["full", "--previous", "absent"], "cannot read absent"),
        (["full", "--max-age", "soon"], "not a time above zero"),
        (["full", "--html", "empty"], "cannot write empty"),
        (["full", "--html", "full/a.json"], "looks like a record"),
        (["full", "--hosts", "tn[1-"], "unmatched bracket"),
    ],
)
def test_unusable_input_is_one_line_and_exit_4(capsys, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "empty")
    save(tmp_path / "full", record("a"))
    assert main(["report", *arguments]) == 4
    assert cause in capsys.readouterr().err


def test_it_needs_neither_torch_nor_the_fleet_extra(tmp_path):
    absent = "import sys; sys.modules.update(torch=None, ClusterShell=None, numpy=None, orjson=None)"
    program = f"{absent}; from pytest_accelsmoke.cli.main import main; sys.exit(main())"
    arguments = ["report", save(tmp_path, record("tn1")), "--hosts", "tn[1]", "--html", tmp_path / "page.html"]
    assert subprocess.run([sys.executable, "-c", program, *arguments]).returncode == 0
