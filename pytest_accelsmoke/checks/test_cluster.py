"""With --accel-group: the same group tests, over the devices of all nodes."""

from pytest_accelsmoke.checks import test_groups, test_rates
from pytest_accelsmoke.checks.spec import check
from pytest_accelsmoke.checks.target import Rank

POSITION = 80
# The sizes of the timed all-reduce: on an accelerator, and on the host.
_KIBIBYTES = ((128 << 10, 256), (4 << 10, 64), (64, 16))


@check("cross-node-collectives", scope="nodes")
def test_collectives_work_across_nodes(rank: Rank) -> None:
    test_groups.test_collectives_deliver_every_ranks_values(rank)


@check("cross-node-ddp", scope="nodes")
def test_ddp_trains_across_nodes(rank: Rank) -> None:
    test_groups.test_ddp_trains_like_a_single_process(rank)


@check("cross-node-rate", level="standard", scope="nodes")
def test_all_reduce_rate_across_nodes(rank: Rank) -> None:
    """Small messages show a path's latency and its lost packets, which the largest hides."""
    device = rank.device
    largest, *smaller = (device.size(large, small) for large, small in _KIBIBYTES)
    rates = test_rates.all_reduce_rates(rank, [size << 10 for size in (largest, *smaller)])
    device.seen.metrics |= zip(["bus_gbps", *(f"bus_{size}kib_gbps" for size in smaller)], rates, strict=True)
