"""The site's policy: the hook in this process, with a Slurm that is a dictionary and a check that returns a record."""

import json
import tempfile
import time
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import pytest

from pytest_accelsmoke.record_file import parse_record
from pytest_accelsmoke.schedulers import enforcement, node_folder, slurm
from pytest_accelsmoke.schedulers.base import SchedulerError
from pytest_accelsmoke.schedulers.checking import Checker
from pytest_accelsmoke.schedulers.hook import Hook, Outcome
from tests.deploy.site import failure
from tests.fleet.records import finding, record
from tests.simulators.machine import Machine

READY = record("n1")
UNEXPLAINED = failure("unknown")
BUSY = record("n1", "inconclusive", findings=[finding("device-busy", "busy")])
NOTHING_CHECKED = finding("nothing-checked", "unknown", device=None)
IDLE = record("n1", "inconclusive", level="passive", findings=[NOTHING_CHECKED])
IN_USE = {**IDLE, "findings": [NOTHING_CHECKED, finding("device-shared", "busy", "note")]}


class Cluster:
    """Twenty nodes. n1 to n4 are in the partition `small` too."""

    def __init__(self, folder):
        self.folder, self.settings, self.options = folder, {}, []
        self.reasons = {f"n{number}": "none" for number in range(1, 21)}
        self.state, self.checks, self.results = "idle", [], {}
        self.after_drain = self.before_count = lambda: None

    def slurm(self, command, limit):
        words = dict(word.lstrip("-").split("=", 1) for word in command if "=" in word)
        if command[0] == "scontrol":
            self.reasons[words["nodename"]] = words.get("reason", "none")
            return self.after_drain() if "reason" in words else ""
        if "nodes" in words:
            return {"%E": self.reasons[words["nodes"]], "%T": self.state}[words["format"]]
        self.before_count()
        partitions = {"all": list(self.reasons), "small": list(self.reasons)[:4]}
        return "".join(f"{node} {name} {self.reasons[node]}\n" for name, nodes in partitions.items() for node in nodes)

    def check(self, subcommand, seconds):
        self.checks.append(subcommand)
        return parse_record(json.dumps(self.results[subcommand]), "it"), ""

    def run(self, result, role="health-check", node="n1", passive=IDLE):
        self.results = {"check": result, "health": passive}
        variables = {f"ACCELSMOKE_{name}": str(value) for name, value in self.settings.items()}
        variables |= {"SLURMD_NODENAME": node, "ACCELSMOKE_STATE": str(self.folder)}
        return Hook(role, 55, [f"--accel-host={node}", *self.options], variables).run()

    def drained_after(self, *results, **arguments):
        """For each run, whether n1 is drained after it."""
        return [(self.run(result, **arguments), self.reasons["n1"] != "none")[1] for result in results]

    @property
    def log(self):
        return (self.folder / "n1/hook.log").read_text()

    @property
    def kept(self):
        return [json.loads(path.read_text())["verdict"] for path in sorted(self.folder.glob("n1/records/*"))]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path)
    monkeypatch.setattr(slurm, "run_slurm", cluster.slurm)
    monkeypatch.setattr(Checker, "run", cluster.check)
    monkeypatch.setattr(enforcement, "_LONGEST_PAUSE", 0)
    return cluster


def test_report_only_logs_the_drain_that_it_withholds(cluster):
    cluster.settings = {"REPORT_ONLY": "yes"}
    assert (cluster.run(failure("hardware"), "prolog"), cluster.reasons["n1"]) == (Outcome.WITHHELD, "none")
    line, note = cluster.log.splitlines()
    assert line.endswith(f" prolog {failure('hardware')['summary']}")
    assert "report-only: would drain the node: wrong-result@cuda:3 accelsmoke: NOT READY" in note
    assert cluster.kept == ["not_ready"]


@pytest.mark.parametrize(
    ("evidence", "strict", "drains"), [("reported", True, True), (None, True, False), ("reported", False, False)]
)
def test_strict_drains_only_for_a_warning_with_evidence(cluster, evidence, strict, drains):
    cluster.options = ["--accel-strict"] * strict
    warning = {**finding("nvlink-down", "system", "warn"), "evidence": evidence}
    outcome = cluster.run(record("n1", "degraded", findings=[warning]))
    assert outcome == (Outcome.NODE_FAULT if drains else Outcome.OTHER_FAULT if strict else Outcome.PASSED)
    assert cluster.reasons["n1"].startswith("nvlink-down@cuda:3 accelsmoke: DEGRADED" if drains else "none")
    assert cluster.drained_after(READY) == [False]


def test_like_failures_in_a_row_drain(cluster):
    assert cluster.drained_after(*[UNEXPLAINED] * 4) == [False] * 4
    cluster.settings = {"DRAIN_AFTER": 3}
    other = record("n1", "not_ready", findings=[finding("crash", "unknown")])
    assert not any(cluster.drained_after(UNEXPLAINED, UNEXPLAINED, READY, UNEXPLAINED, UNEXPLAINED, other))
    assert cluster.drained_after(UNEXPLAINED, BUSY, UNEXPLAINED, UNEXPLAINED, READY) == [
        False,
        False,
        False,
        True,
        False,
    ]


def test_a_job_on_other_devices_ends_no_streak(cluster):
    cluster.settings = {"DRAIN_AFTER": 2}
    bad, good = ([{"id": "cuda:3", "uuid": uuid}] for uuid in ("GPU-bad", "GPU-good"))
    runs = [{**UNEXPLAINED, "devices": bad}, {**READY, "devices": good}, {**UNEXPLAINED, "devices": bad}]
    assert cluster.drained_after(*runs, role="prolog") == [False, False, True]


@pytest.mark.parametrize("code", ["no-result", "options-refused", "internal-error", "interrupted"])
def test_the_tools_own_trouble_never_adds_up_to_a_drain(cluster, code):
    cluster.settings = {"DRAIN_AFTER": 1}
    assert cluster.drained_after(record("n1", "inconclusive", findings=[finding(code, "unknown")])) == [False]


def test_a_job_that_fills_the_memory_never_adds_up_to_a_drain(cluster):
    cluster.settings, cluster.state = {"DRAIN_AFTER": 1}, "allocated"
    full = record("n1", "not_ready", level="passive", findings=[finding("memory-low", "environment")])
    assert cluster.drained_after(None, passive=full) == [False]


def test_a_node_that_keeps_coming_back_stays_out_until_a_person_resumes_it(cluster, monkeypatch):
    cluster.settings = {"MAX_RESUMES": 2}
    assert cluster.drained_after(*[failure("system", drill=True), READY] * 3) == [True, False] * 3
    assert cluster.drained_after(*[failure("system"), READY] * 3) == [True, False, True, False, True, True]
    assert cluster.reasons["n1"].endswith("(keeps coming back)")

    monkeypatch.setattr(enforcement, "time", SimpleNamespace(time=lambda: time.time() + 8 * 86400))
    assert cluster.drained_after(READY) == [True]
    cluster.reasons["n1"] = "none"
    assert cluster.drained_after(failure("system"), READY) == [True, False]


@pytest.mark.parametrize(
    ("cap", "nodes", "drained"),
    [("10%", [5, 6, 7], [5, 6]), ("10%", [1, 2, 5], [1, 5]), ("3", [1, 2, 5, 6], [1, 2, 5]), ("0", [1], [])],
)
def test_the_cap_holds_in_each_partition(cluster, cap, nodes, drained):
    cluster.settings = {"MAX_DRAINED": cap}
    cluster.reasons["n20"] = "PSU swap"
    outcomes = [cluster.run(failure("hardware"), "prolog", f"n{number}") for number in nodes]
    assert outcomes == [Outcome.NODE_FAULT if number in drained else Outcome.WITHHELD for number in nodes]
    assert [node for node, reason in cluster.reasons.items() if "accelsmoke" in reason] == [f"n{n}" for n in drained]


def test_a_node_steps_back_if_another_took_the_last_place_meanwhile(cluster):
    cluster.settings = {"MAX_DRAINED": 1}
    cluster.after_drain = lambda: cluster.reasons.update(n9=failure("system")["summary"])
    assert (cluster.run(failure("hardware")), cluster.reasons["n1"]) == (Outcome.WITHHELD, "none")
    assert "cap reached: 1 of the 20 nodes" in cluster.log


def test_a_cap_that_cannot_be_checked_withholds_the_drain(cluster):
    def refuse():
        raise SchedulerError("sinfo failed")

    cluster.settings, cluster.before_count = {"MAX_DRAINED": "50%"}, refuse
    assert (cluster.run(failure("hardware"), "prolog"), cluster.reasons["n1"]) == (Outcome.WITHHELD, "none")


@pytest.mark.parametrize("note", ["RMA {}", "rma 12 {}", "{} see ticket"])
def test_a_reason_with_a_note_is_the_administrators(cluster, note):
    cluster.run(failure("system"))
    cluster.reasons["n1"] = note.format(cluster.reasons["n1"])
    assert cluster.drained_after(READY) == [True]


@pytest.mark.parametrize(
    ("fault", "stays"),
    [(failure("system"), False), (failure("hardware", drill=True), False), (failure("hardware"), True)],
)
def test_a_reason_that_is_only_a_verdict_line_is_still_ours(cluster, fault, stays):
    cluster.reasons["n1"] = fault["summary"]
    assert cluster.drained_after(READY) == [stays]


@pytest.mark.parametrize(
    ("state", "passive", "settings", "checks"),
    [
        ("idle", IDLE, {}, ["health", "check"]),
        ("drained", IDLE, {}, ["health", "check"]),
        ("mixed", IDLE, {}, ["health"]),
        ("idle", IN_USE, {}, ["health"]),
        ("idle", IDLE, {"PASSIVE_ONLY": "yes"}, ["health"]),
    ],
)
def test_a_periodic_check_leaves_devices_in_use_alone(cluster, state, passive, settings, checks):
    cluster.state, cluster.settings = state, settings
    assert (cluster.run(READY, passive=passive), cluster.checks) == (Outcome.PASSED, checks)


@pytest.mark.parametrize(
    ("role", "kind", "setting", "checks"),
    [
        ("health-check", "auto", "", ["health"]),
        ("periodic", "TPU", "", ["health"]),
        ("periodic", "xla", "", ["health"]),
        ("periodic", "tpu", "no", ["health", "check"]),
        ("periodic", "cpu", "", ["health", "check"]),
        ("periodic", "tup", "", ["health", "check"]),
        ("prolog", "tpu", "", ["check"]),
        ("nightly", "tpu", "", ["check"]),
    ],
)
def test_a_periodic_check_takes_no_tpu_unless_the_site_opts_in(cluster, monkeypatch, role, kind, setting, checks):
    monkeypatch.setenv("ACCELSMOKE_HOST_ROOT", str(Machine(cluster.folder / "machine").add_tpus(4).root))
    monkeypatch.delenv("PJRT_DEVICE", raising=False)
    cluster.options, cluster.settings = [f"--accel={kind}"], {"PASSIVE_ONLY": setting}
    assert (cluster.run(READY, role), cluster.checks) == (Outcome.PASSED, checks)


def test_a_passive_check_lifts_only_what_a_passive_check_found(cluster, tmp_path):
    cluster.options = [f"--accel-prometheus={tmp_path}/node.prom"]
    cluster.state = "mixed"
    seen = {**failure("system"), "level": "passive"}
    assert cluster.drained_after(None, passive=seen) + cluster.drained_after(None) == [True, False]

    cluster.state = "idle"
    cluster.run(failure("system"))
    cluster.state = "draining"
    assert cluster.drained_after(None, passive=seen) + cluster.drained_after(None) == [True, True]
    assert "\naccelsmoke_node_fault 1\n" in (tmp_path / "node.prom").read_text()


def test_passes_never_push_out_a_failure_and_the_folder_is_bounded(cluster, monkeypatch):
    moments = (datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(hours=6 * step) for step in range(99))
    monkeypatch.setattr(node_folder, "datetime", SimpleNamespace(now=lambda zone: next(moments)))
    monkeypatch.setattr(node_folder, "MAX_LOG_BYTES", 500)
    cluster.settings = {"KEEP": 2}
    cluster.drained_after(failure("environment"), *[READY] * 19)
    assert cluster.kept == ["not_ready", *["ready"] * 4]
    assert sum(path.stat().st_size for path in cluster.folder.glob("n1/hook.log*")) < 1200


@pytest.mark.parametrize("counts", ["", "[]", '{"streaks": 3}', '{"resumes": ["x"]}', '{"other": 1}'])
def test_damaged_counts_start_afresh(cluster, counts):
    (cluster.folder / "n1").mkdir()
    (cluster.folder / "n1/counts").write_text(counts)
    cluster.settings = {"DRAIN_AFTER": 2}
    assert cluster.drained_after(UNEXPLAINED, UNEXPLAINED) == [False, True]


def test_a_wrong_setting_drains_nothing(cluster):
    cluster.settings = {"REPORT_ONLY": "perhaps"}
    assert (cluster.run(failure("hardware")), cluster.checks) == (Outcome.INCONCLUSIVE, [])


@pytest.mark.parametrize(("spare", "cause"), [("state", "--accel"), ("/dev/null/state", "could not be started")])
def test_without_a_temporary_folder_the_check_uses_the_state_folder(tmp_path, monkeypatch, spare, cause):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/null/tmp")
    result, _ = Checker("n1", ["--accel=%"], {}, tmp_path / spare).run("check", 120)
    assert (result.verdict, cause in result.summary) == ("inconclusive", True)
