"""With --accel-group: the same group tests, over the devices of all nodes."""

from pytest_accelsmoke.checks import test_groups, test_rates
from pytest_accelsmoke.checks.spec import check
from pytest_accelsmoke.checks.target import Rank

POSITION = 80


@check("cross-node-collectives", scope="nodes")
def test_collectives_work_across_nodes(rank: Rank) -> None:
    test_groups.test_collectives_deliver_every_ranks_values(rank)


@check("cross-node-ddp", scope="nodes")
def test_ddp_trains_across_nodes(rank: Rank) -> None:
    test_groups.test_ddp_trains_like_a_single_process(rank)


@check("cross-node-rate", level="standard", scope="nodes")
def test_all_reduce_rate_across_nodes(rank: Rank) -> None:
    test_rates.test_all_reduce_rate(rank)
