"""The devices work together, through the public torch.distributed functions.

Each test finishes all its collectives before it compares anything: a rank that left early would hang its peers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_accelsmoke.checks import compare, perceptron, reference
from pytest_accelsmoke.checks.spec import check
from pytest_accelsmoke.checks.target import Rank

if TYPE_CHECKING:
    from torch import Tensor, nn

POSITION = 40
_VALUES_OVER_ALL_RANKS = 1 << 16
_SAMPLES_OVER_ALL_RANKS = 32
_DDP_STEPS = 3


@check("collectives", scope="group")
def test_collectives_deliver_every_ranks_values(rank: Rank) -> None:
    everyone = reference.integers(20, rank.world_size, _values_per_rank(rank), largest=100).float()
    summed, gathered, received = _exchange(rank, everyone[rank.number])

    senders = (gathered != everyone).any(1).nonzero().flatten().tolist()
    compare.expect_equal("all-gather", gathered, everyone, senders[0] if len(senders) == 1 else None, "exact")
    compare.expect_equal("all-reduce", summed, everyone.double().sum(0), proof="exact")
    if received is None:
        rank.device.seen.not_checked.append(f"broadcast: {rank.device.traits.lacks['broadcast']}")
    else:
        compare.expect_equal("broadcast", received, everyone[-1], proof="exact")


def _values_per_rank(rank: Rank) -> int:
    return max(16, _VALUES_OVER_ALL_RANKS // rank.world_size)


def _exchange(rank: Rank, own: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return, on the host, the sum of all ranks' values, all of them stacked, and those of the last rank."""
    import torch
    import torch.distributed as dist

    device = rank.device
    device.step("all-reduce")
    summed = device.put(own)
    dist.all_reduce(summed)
    device.end_step()

    device.step("all-gather")
    parts = [device.put(torch.zeros_like(own)) for _ in range(rank.world_size)]
    dist.all_gather(parts, device.put(own))
    gathered = torch.stack(parts)
    device.end_step()

    if "broadcast" in device.traits.lacks:
        return device.fetch(summed), device.fetch(gathered), None
    device.step("broadcast")
    received = device.put(own)
    dist.broadcast(received, rank.world_size - 1)
    return device.fetch(summed), device.fetch(gathered), device.fetch(received)


@check("ddp", scope="group")
def test_ddp_trains_like_a_single_process(rank: Rank) -> None:
    import torch
    import torch.distributed as dist

    device = rank.device
    if reason := device.traits.lacks.get("ddp"):
        device.seen.not_checked.append(f"ddp: {reason}")
        device.skip(reason)
    steps = 1 if device.backend.ddp_takes_one_step() else _DDP_STEPS
    batch_size = max(1, _SAMPLES_OVER_ALL_RANKS // rank.world_size)
    inputs, targets = perceptron.samples(steps * batch_size * rank.world_size)
    weights = perceptron.initial_weights()
    # The other ranks start from other weights, which DDP must replace.
    own_weights = weights if rank.number == 0 or steps == 1 else perceptron.initial_weights(seed=50)
    model = perceptron.build(device, own_weights)
    _train(rank, model, inputs.float(), targets.float(), batch_size)
    reached = {name: device.fetch(weight) for name, weight in model.state_dict().items()}

    device.step("saving a checkpoint", "other")
    checkpoint = rank.folder / "checkpoint.pt"
    if rank.leads_node:
        torch.save(reached, checkpoint)
    device.step("comparing the ranks' weights")
    flat = torch.cat([weight.flatten() for weight in reached.values()])
    # Every rank contributes to an all-reduce, so none gets past it before the file is whole.
    share = flat if rank.number == 0 else torch.zeros_like(flat)
    if device.traits.is_lazy:
        # In the shape whose graph `collectives` has already compiled.
        padding = torch.zeros(max(0, _values_per_rank(rank) - len(flat)))
        of_rank_zero = _exchange(rank, torch.cat([share, padding]))[0][: len(flat)]
    else:
        dist.all_reduce(share := device.put(share))
        of_rank_zero = device.fetch(share)

    batches = zip(inputs.chunk(steps), targets.chunk(steps), strict=True)
    perceptron.expect_moved(device, weights, list(reached.values()), perceptron.trained(weights, batches))
    compare.expect_equal("this rank's copy of the trained weights, beside rank 0's,", flat, of_rank_zero)

    device.step("loading the checkpoint", "other")
    restored = perceptron.build(device, weights)
    restored.load_state_dict(torch.load(checkpoint, weights_only=True))
    for name, weight in restored.state_dict().items():
        device.expect_equal(f"{name} from the checkpoint", weight, reached[name])
    if steps == 1:
        device.seen.detail = "one step from equal weights, which is all that this runtime can do"


def _train(rank: Rank, model: nn.Module, inputs: Tensor, targets: Tensor, batch_size: int) -> None:
    import torch
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    device = rank.device
    device.step("starting DistributedDataParallel")
    device.synchronize()
    replica = DistributedDataParallel(model, **device.backend.ddp_options(device.torch))
    optimizer = torch.optim.SGD(replica.parameters(), perceptron.LEARNING_RATE, momentum=perceptron.MOMENTUM)
    dataset = TensorDataset(inputs, targets)
    sampler: DistributedSampler[int] = DistributedSampler(dataset, shuffle=False)
    loader = DataLoader(dataset, batch_size, sampler=sampler, pin_memory=device.traits.pins_memory)
    for number, batch in enumerate(loader, 1):
        device.step(f"step {number}")
        own_inputs, own_targets = (part.to(device.torch, non_blocking=True) for part in batch)
        optimizer.zero_grad()
        perceptron.loss(replica(own_inputs), own_targets).backward()
        optimizer.step()
        device.synchronize()
