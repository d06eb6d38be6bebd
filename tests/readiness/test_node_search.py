"""The search for the node or link at fault, against a model of a cluster."""

import contextlib
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_accelsmoke.engine.cluster.coordinator import Coordinator
from pytest_accelsmoke.engine.cluster.placement import Placement, find_placement
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.results import CheckResult, Record
from pytest_accelsmoke.settings import Settings

CHECKS = ["cross-node-collectives", "cross-node-ddp", "cross-node-rate"]


def rule(
    count,
    works=lambda group: True,
    rate=lambda group: 100.0,
    small_rate=lambda group: 2.0,
    baseline=None,
    change=lambda reports: None,
    can_split=True,
):
    """Returns the ruling, and each node's findings as (code, blame)."""
    reports = {
        rank: {
            "host": f"n{rank}",
            "verdict": "ready",
            "exit_code": 0,
            "cause": "",
            "devices": 8,
            "traits": {"torch": "2.9"},
            "judges_speed": True,
            "is_shared": False,
        }
        for rank in range(count)
    }
    change(reports)

    def order(trial):
        ranks = [rank for group in trial["groups"] for rank in group]
        assert len(ranks) == len(set(ranks)), "a node is in one group at a time"
        return {
            rank: {
                "failure": None if works(set(group)) else "it hung",
                "crashed": False,
                "own_fix": None,
                "rates": {"bus_gbps": large, "bus_64kib_gbps": small_rate(set(group))}
                if (large := rate(set(group)))
                else {},
            }
            for group in trial["groups"]
            for rank in group
        }

    good = baseline and Record(
        "good", "cuda", "standard", "", checks=[CheckResult(CHECKS[2], None, "passed", metrics={"bus_gbps": baseline})]
    )
    ruling = Coordinator(Placement(0, count), Settings(), good, reports, order).rule(CHECKS, can_split)
    own = {int(rank): found for rank, found in ruling["findings"].items() if rank != "all"}
    return ruling, {rank: [(finding["code"], finding["blame"]) for finding in found] for rank, found in own.items()}


def test_healthy_group_is_ready():
    ruling, findings = rule(5)
    assert (ruling["exit_code"], ruling["summary"], findings) == (0, "READY  5/5 nodes", {})


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.data(), st.integers(3, 70))
def test_bad_nodes_are_named_and_no_healthy_one(data, count):
    bad = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=min(4, count - 2)))
    ruling, findings = rule(count, works=lambda group: not group & bad)
    assert findings == {rank: [("node-fails", "system")] for rank in bad}
    assert ruling["exit_code"] == 1
    assert ruling["summary"].endswith(f"{count - len(bad)}/{count} nodes")


@pytest.mark.parametrize("count", [3, 4, 5, 8, 13])
def test_any_one_bad_link_is_named_and_drains_neither_end(count):
    for link in itertools.combinations(range(count), 2):
        ruling, findings = rule(count, works=lambda group, link=link: not group >= set(link))
        assert findings == {end: [("link-fails", "unknown")] for end in link}
        assert f"the link between n{link[0]} (node rank {link[0]}) and n{link[1]} " in ruling["summary"]


@pytest.mark.parametrize(("count", "can_split"), [(2, True), (6, True), (4, False)])
def test_nodes_that_cannot_be_told_apart_are_not_drained(count, can_split):
    ruling, findings = rule(count, works=lambda group: False, can_split=can_split)
    assert findings == {rank: [("group-fails", "unknown")] for rank in range(count)}
    assert "cannot be told apart" in ruling["summary"]


@pytest.mark.parametrize("baseline", [None, 100.0])
def test_slow_node_is_named(baseline):
    ruling, findings = rule(6, rate=lambda group: 20.0 if 4 in group else 100.0, baseline=baseline)
    assert (findings, ruling["exit_code"]) == ({4: [("node-slow", "system")]}, 0)
    assert ruling["summary"].startswith("DEGRADED  n4 (node rank 4) is slow")


@pytest.mark.parametrize(("small", "expected"), [(0.2, {4: [("node-slow", "system")]}), (0.8, {})])
def test_node_that_is_slow_only_with_small_messages_is_named_unless_it_is_just_further_away(small, expected):
    ruling, findings = rule(6, small_rate=lambda group: small if 4 in group else 2.0)
    assert findings == expected
    assert not expected or "all-reduce of 64 KiB ran at 0.2 GB/s" in ruling["findings"]["4"][0]["message"]


@pytest.mark.parametrize("baseline", [None, 100.0])
@pytest.mark.parametrize("count", [4, 5, 8])
def test_any_one_slow_link_that_holds_the_group_back_is_named(count, baseline):
    for link in itertools.combinations(range(count), 2):
        _, findings = rule(
            count, rate=lambda group, link=link: 10.0 if group >= set(link) else 100.0, baseline=baseline
        )
        assert findings == {end: [("link-slow", "unknown")] for end in link}


def test_large_group_that_is_slower_than_its_pairs_is_not_slow():
    ruling, findings = rule(8, rate=lambda group: 100.0 if len(group) == 2 else 15.0)
    assert (findings, ruling["summary"]) == ({}, "READY  8/8 nodes")


def test_one_slow_reading_names_nobody():
    readings = itertools.count()
    _, findings = rule(6, rate=lambda group: 20.0 if group == {0, 1} and next(readings) < 2 else 100.0)
    assert findings == {}


def test_failure_in_a_trial_of_speed_counts():
    ruling, findings = rule(4, works=lambda group: len(group) > 2 or 3 not in group)
    assert (ruling["exit_code"], findings) == (1, {3: [("node-fails", "system")]})


def test_speed_is_not_tried_beside_another_process():
    def rate(group):
        asked.append(group)
        return None

    asked = []
    ruling, _ = rule(4, rate=rate, change=lambda reports: reports[2].update(is_shared=True))
    assert (ruling["exit_code"], len(asked)) == (0, 2 * 4), "two checks on four nodes, and no third"


def test_node_that_fails_because_of_its_image_is_not_drained():
    _, findings = rule(
        4, works=lambda group: 1 not in group, change=lambda reports: reports[1].update(traits={"torch": "2.8"})
    )
    assert findings == {1: [("node-differs", "environment"), ("node-fails", "environment")]}


def test_node_that_differs_or_is_absent_or_failed_alone():
    def change(reports):
        reports[1]["traits"] = {"torch": "2.8"}
        reports[3] |= {"verdict": "not_ready", "exit_code": 1, "cause": "cuda:3 matmul gave wrong values"}
        del reports[4]

    ruling, findings = rule(5, change=change)
    assert findings == {1: [("node-differs", "environment")]}
    for phrase in (
        "n1 (node rank 1) has torch 2.8",
        "n3 (node rank 3) did not pass alone",
        "node rank 4 never arrived",
    ):
        assert phrase in ruling["summary"]


TORCHRUN = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "n0", "MASTER_PORT": "29500"}
SRUN = {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "tn[09-10],b", "SLURM_NODEID": "2", "SLURM_NTASKS": "3"}


def test_placement_never_takes_the_jobs_port():
    assert find_placement({**TORCHRUN, "TORCHELASTIC_USE_AGENT_STORE": "True"}) == Placement(1, 4, ("n0", 29500), True)
    assert 20000 <= find_placement(TORCHRUN).address[1] <= 29000
    assert find_placement({**SRUN, "ACCELSMOKE_PORT": "7"}) == Placement(2, 3, ("tn09", 7), hosts=("tn09", "tn10", "b"))
    assert find_placement({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}) is None


@pytest.mark.parametrize("variables", [{**TORCHRUN, "LOCAL_WORLD_SIZE": "8"}, {**SRUN, "SLURM_NTASKS": "24"}])
def test_several_copies_on_a_node_are_refused(variables):
    with pytest.raises(InputError, match="once for each node"):
        find_placement(variables)


def expand_node_list(text):
    variables = {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": text, "SLURM_NODEID": "0"}
    return list(find_placement(variables).hosts)


def test_node_list_with_several_ranges():
    assert expand_node_list("r[1-2]n[8,10],x") == ["r1n8", "r1n10", "r2n8", "r2n10", "x"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("n019[],- ", max_size=30))
def test_any_text_is_a_node_list_or_a_clear_error(text):
    with contextlib.suppress(InputError):
        assert all(host and not set(host) & set("[],") for host in expand_node_list(text))
