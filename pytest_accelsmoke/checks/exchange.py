"""Payloads that say which rank sent them to which, and what the ranks conclude from those that arrive wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from pytest_accelsmoke.checks import compare, reference
from pytest_accelsmoke.checks.spec import WrongValues
from pytest_accelsmoke.checks.target import Rank
from pytest_accelsmoke.text import one_line

if TYPE_CHECKING:
    from torch import Tensor

# Every whole number up to this is exact in bf16, so that no order of a sum over the ranks can round.
_LARGEST_SUM = 256
_COLUMNS = 512


class Payloads:
    """What each rank sends to each. It is built on the device, as the sum of a column and a row from the host."""

    def __init__(self, rank: Rank, dtype: str, rows: int, columns: int) -> None:
        self._device, self._dtype, self.own = rank.device, dtype, rank.number
        count, largest = rank.world_size, max(1, _LARGEST_SUM // (2 * rank.world_size))
        self._down = reference.integers(21, count, count, rows, 1, largest=largest)
        self._across = reference.integers(22, count, count, 1, columns, largest=largest)

    def sent(self) -> Tensor:
        """This rank's part for each rank."""
        return self._built(self._down[self.own], self._across[self.own])

    def meant_for(self, receiver: int) -> Tensor:
        """Each rank's part for `receiver`."""
        return self._built(self._down[:, receiver], self._across[:, receiver])

    def summed(self) -> Tensor:
        return self._built(self._down[:, self.own].sum(0), self._across[:, self.own].sum(0))

    def _built(self, down: Tensor, across: Tensor) -> Tensor:
        return self._device.put(down, self._dtype) + self._device.put(across, self._dtype)


def expect_delivered(rank: Rank, name: str, exchange: Callable[[Payloads], tuple[Tensor, Tensor]]) -> None:
    """Run `exchange` in fp32 and bf16, small and large. It returns what arrived and what should have.

    Both have a part for each sender, or are a sum that has none. On a lazy back end all of it is one graph, which
    must be the same on every rank: a rank's number may show in its data, but not in an index.
    """
    import torch
    import torch.distributed as dist

    device, count = rank.device, rank.world_size
    many_rows = max(2, device.size(large=1 << 14, small=1 << 6) // count)
    outcomes = {}
    for dtype in [dtype for dtype in ("fp32", "bf16") if dtype in device.dtypes] or ["fp32"]:
        try:
            for rows, columns in ((1, 8), (many_rows, _COLUMNS)):
                what = f"{name} of {rows * columns} {dtype} values a rank"
                device.step(what)
                outcomes[what] = exchange(Payloads(rank, dtype, rows, columns))
        except RuntimeError as error:
            if not (outcomes and is_refusal(error)):
                raise
            device.seen.not_checked.append(f"{name} in {dtype}: {one_line(str(error), 200)}")

    # A wrong part may be its sender's fault or its receiver's. The pattern over all ranks tells which.
    device.step("comparing")
    own_row = device.put(torch.eye(count)[rank.number])
    senders = [
        (arrived != expected).flatten(1).any(1).float() if arrived.dim() == 3 else own_row * (arrived != expected).any()
        for arrived, expected in outcomes.values()
    ]
    own_view = torch.stack(senders).amax(0)
    everyone = own_row[:, None] * own_view
    dist.all_reduce(everyone)
    wrong = device.fetch(torch.cat([everyone.flatten(), own_view])).split(count * count)
    pairs = {(receiver, sender) for receiver, sender in wrong[0].view(count, count).nonzero().tolist()}
    pairs |= {(rank.number, sender) for (sender,) in wrong[1].nonzero().tolist()}
    if not pairs or culprit_of(pairs) not in (None, rank.number):
        return
    for what, (arrived, expected) in outcomes.items():
        compare.expect_equal(f"the {what}", device.fetch(arrived), device.fetch(expected))
    seen = "; ".join(f"rank {receiver} from rank {sender}" for receiver, sender in sorted(pairs))
    raise WrongValues(f"{name} delivered wrong values to {seen}")


def is_refusal(error: RuntimeError) -> bool:
    """Whether the library has no such collective. It says so on every rank alike, before anything is sent."""
    from pytest_accelsmoke.operations.lacking import is_lack

    # A driver's "operation not supported" is a fault of the node's set-up, in whichever collective it comes.
    return is_lack(error) and type(error).__name__ not in ("DistBackendError", "AcceleratorError")


def culprit_of(pairs: set[tuple[int, int]]) -> int | None:
    """Return the one rank that has a part in every wrong (receiver, sender), if only one has."""
    common = set.intersection(*map(set, pairs))
    return common.pop() if len(common) == 1 else None
