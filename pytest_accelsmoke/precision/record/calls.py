"""A call as the recorder sees it."""

from typing import Any

from pytest_accelsmoke.operations.calls import Call, Operator
from pytest_accelsmoke.precision.findings import Place


class RecordedCall(Call):
    """A call with its place in the run."""

    __slots__ = ("moves_garbage", "node", "place")

    place: Place

    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], node: int | None) -> None:
        Call.__init__(self, operator, args, kwargs)
        # The number of the autograd node that runs it, in the backward pass.
        self.node = node
        # It copies memory that was never written, so its outputs mean nothing.
        self.moves_garbage = False
