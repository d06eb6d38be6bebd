"""The collectives of sharded, expert-parallel and pipelined training work, and so does FSDP2."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pytest_accelsmoke.checks import compare, perceptron
from pytest_accelsmoke.checks.exchange import Payloads, expect_delivered, is_refusal
from pytest_accelsmoke.checks.spec import check
from pytest_accelsmoke.checks.target import Rank
from pytest_accelsmoke.text import one_line

if TYPE_CHECKING:
    from torch import Tensor

POSITION = 45

_FSDP_STEPS = 2
_SAMPLES_A_RANK = 4


@check("reduce-scatter", level="standard", scope="group")
def test_reduce_scatter_gives_each_rank_the_sum_of_its_parts(rank: Rank) -> None:
    def exchange(payloads: Payloads) -> tuple[Tensor, Tensor]:
        sent = payloads.sent()
        arrived = sent.new_zeros(sent.shape[1:])
        _collective("reduce_scatter_single", "reduce_scatter_tensor")(arrived, sent.flatten(0, 1))
        return arrived, payloads.summed()

    with _unless_lacking(rank, "reduce-scatter"):
        expect_delivered(rank, "reduce-scatter", exchange)


@check("all-gather", level="standard", scope="group")
def test_all_gather_into_a_tensor_gives_each_rank_every_part(rank: Rank) -> None:
    def exchange(payloads: Payloads) -> tuple[Tensor, Tensor]:
        expected = payloads.meant_for(0)
        arrived = expected.new_zeros(expected.flatten(0, 1).shape)
        _collective("all_gather_single", "all_gather_into_tensor")(arrived, payloads.sent()[0])
        return arrived.view_as(expected), expected

    with _unless_lacking(rank, "all-gather"):
        expect_delivered(rank, "all-gather", exchange)


@check("all-to-all", level="standard", scope="group", connects_all_pairs=True)
def test_all_to_all_gives_each_rank_its_own_part_of_every_rank(rank: Rank) -> None:
    import torch
    import torch.distributed as dist

    def exchange(payloads: Payloads) -> tuple[Tensor, Tensor]:
        sent = payloads.sent()
        arrived = torch.zeros_like(sent)
        dist.all_to_all_single(arrived, sent)
        return arrived, payloads.meant_for(rank.number)

    with _unless_lacking(rank, "all-to-all"):
        expect_delivered(rank, "all-to-all", exchange)


@check("send-recv", level="standard", scope="group", connects_all_pairs=True)
def test_each_rank_can_send_to_every_other(rank: Rank) -> None:
    import torch
    import torch.distributed as dist

    def exchange(payloads: Payloads) -> tuple[Tensor, Tensor]:
        sent = [part.clone() for part in payloads.sent()]
        arrived = [part if peer == rank.number else torch.zeros_like(part) for peer, part in enumerate(sent)]
        # One distance at a time, as a batch: alone, each send would wait for a receive that waits behind another send.
        for distance in range(1, rank.world_size):
            after, before = ((rank.number + shift) % rank.world_size for shift in (distance, -distance))
            batch = [dist.P2POp(dist.isend, sent[after], after), dist.P2POp(dist.irecv, arrived[before], before)]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
        return torch.stack(arrived), payloads.meant_for(rank.number)

    with _unless_lacking(rank, "send-recv"):
        expect_delivered(rank, "send and receive", exchange)


@check("fsdp", level="standard", scope="group")
def test_fsdp2_trains_like_a_single_process(rank: Rank) -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed import fsdp

    device = rank.device
    weights = perceptron.initial_weights()
    inputs, targets = perceptron.samples(_FSDP_STEPS * rank.world_size * _SAMPLES_A_RANK)
    batches = list(zip(inputs.chunk(_FSDP_STEPS), targets.chunk(_FSDP_STEPS), strict=True))
    with _unless_lacking(rank, "fsdp"):
        if not hasattr(fsdp, "fully_shard"):
            raise NotImplementedError("FSDP2 needs torch 2.6")
        try:
            getattr(torch, device.torch.type).Stream()
        except (AttributeError, RuntimeError) as error:
            raise NotImplementedError(f"FSDP2 needs streams, which torch.{device.torch.type} lacks") from error
        device.step("sharding the model")
        model, world = perceptron.build(device, weights), dist.distributed_c10d._get_default_group()
        mesh = dist.device_mesh.DeviceMesh.from_group(world, device.torch.type)
        for module in (model[0], model):
            fsdp.fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), perceptron.LEARNING_RATE, momentum=perceptron.MOMENTUM)
        for number, batch in enumerate(batches, 1):
            device.step(f"step {number}")
            own_inputs, own_targets = (device.put(part.chunk(rank.world_size)[rank.number], "fp32") for part in batch)
            optimizer.zero_grad()
            perceptron.loss(model(own_inputs), own_targets).backward()
            optimizer.step()

    # A shard can be a single value, so all of this rank's are compared as one.
    shards: list[Any] = list(model.parameters())
    reached = torch.cat([device.fetch(shard.to_local()).flatten() for shard in shards])
    start, goal = (_own_rows(rank, whole) for whole in (weights, perceptron.trained(weights, batches)))
    if len(start):
        what, tolerance = "the change of this rank's shards", perceptron.tolerance(device)
        device.note_error(compare.expect_close(what, reached.double() - start, goal - start, tolerance))


def _own_rows(rank: Rank, weights: list[Tensor]) -> Tensor:
    import torch

    rows = (-(-len(weight) // rank.world_size) for weight in weights)
    return torch.cat([weight[n * rank.number :][:n].flatten() for weight, n in zip(weights, rows, strict=True)])


def _collective(*names: str) -> Any:
    """The first of these that torch has. It has renamed some, and warns of the old names."""
    import torch.distributed as dist

    return next(getattr(dist, name) for name in names if hasattr(dist, name))


@contextlib.contextmanager
def _unless_lacking(rank: Rank, check_id: str) -> Iterator[None]:
    """Skip what the back end says it lacks, or what its library refuses. That it does on every rank alike."""
    device = rank.device
    if rank.world_size == 1:
        device.skip("needs two devices")
    reason = device.traits.lacks.get(check_id)
    if reason is None:
        try:
            yield
            return
        except RuntimeError as error:
            if not is_refusal(error):
                raise
            reason = one_line(str(error), 200)
    device.seen.not_checked.append(f"{check_id}: {reason}")
    device.skip(reason)
