"""--accel-group, with each node a process on loopback. tests/heavy/cluster has real launchers and real links."""

import socket

from tests.running import finish, start_check

WRONG_ACROSS_NODES = """
@wrap(dist, "all_reduce")
def fault(sound, tensor):
    sound(tensor + (dist.get_world_size() > 1))
"""


def run_nodes(tmp_path, count, *options, started=None, faults=None):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    nodes = {}
    for rank in range(count) if started is None else started:
        folder = tmp_path / str(rank)
        folder.mkdir()
        variables = {"RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
        variables |= {"ACCELSMOKE_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        arguments = ["--accel=cpu", "--accel-group", f"--accel-host=n{rank}", "--accel-level=quick", *options]
        nodes[folder] = start_check(folder, *arguments, variables=variables, fault=(faults or {}).get(rank))
    return [finish(process, folder) for folder, process in nodes.items()]


def test_healthy_nodes_train_together(tmp_path):
    runs = run_nodes(tmp_path, 2, "--accel-level=standard", "-k", "round-trip or cross-node")
    assert [(run.verdict, run.exit_code) for run in runs] == [("ready", 0)] * 2
    assert all(run.check("cross-node-ddp")["detail"] == "over 2 nodes" for run in runs)
    rates = runs[1].check("cross-node-rate")["metrics"]
    assert {name for name, rate in rates.items() if rate > 0} == {"bus_gbps", "bus_64kib_gbps", "bus_16kib_gbps"}
    assert ["accelsmoke group: READY  2/2 nodes" in run.output for run in runs] == [True, False]


def test_only_the_culprit_is_not_ready_but_all_share_the_exit_code(tmp_path):
    runs = run_nodes(tmp_path, 3, "--accel-devices=0", faults={0: WRONG_ACROSS_NODES})
    assert [(run.verdict, run.exit_code) for run in runs] == [("not_ready", 1), ("ready", 1), ("ready", 1)]
    assert runs[0].line.startswith("accelsmoke: NOT READY  n0 (node rank 0) fails with other nodes (system)")
    assert runs[1].check("cross-node-ddp")["outcome"] == "passed"


def test_node_that_never_arrives_is_named(tmp_path):
    (run,) = run_nodes(tmp_path, 2, "--accel-devices=0", "--accel-timeout=4", started=[0])
    assert (run.verdict, run.exit_code) == ("ready", 1)
    assert "accelsmoke group: NOT READY  node rank 1 never arrived" in run.output


def test_without_node_zero_the_others_are_not_drained(tmp_path):
    (run,) = run_nodes(tmp_path, 2, "--accel-devices=0", "--accel-timeout=4", started=[1])
    assert (run.verdict, run.blamed()) == ("inconclusive", {("coordinator-lost", None, "unknown")})
    assert "(node rank 0) never arrived" in run.line
