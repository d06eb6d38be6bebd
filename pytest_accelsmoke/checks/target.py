"""What a bundled test is handed: the device under test, or its rank in a group."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from pytest_accelsmoke.analysis.observations import Proof, Result, Waits
from pytest_accelsmoke.analysis.trace import Scrutiny
from pytest_accelsmoke.backends.base import Backend, Traits
from pytest_accelsmoke.checks import compare
from pytest_accelsmoke.checks.spec import NotApplicable, RanOnHost, UsersStep
from pytest_accelsmoke.dtypes import SHORT_NAMES
from pytest_accelsmoke.process import server

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass
class Target:
    id: str
    torch: torch.device
    backend: Backend
    traits: Traits
    # The dtypes that it has and that were asked for.
    dtypes: tuple[str, ...]
    # Another process is using it, so tests keep their sizes small.
    is_shared: bool = False
    # Whether a change in its speed means anything.
    judges_speed: bool = True
    burn_seconds: float = 0.0
    peers: list[Target] = field(default_factory=list)
    waits: Waits = "device"
    scrutiny: Scrutiny = field(default_factory=Scrutiny)
    users_step: UsersStep | None = None
    # What the test sends back if it passes.
    seen: Result = field(default_factory=lambda: Result("passed"))

    def step(self, name: str, waits: Waits | None = None) -> None:
        """Say what comes next. A step that waits for a file or a compiler says "other": a hang there drains nothing."""
        server.step(name, waits or self.waits)

    def still_working(self, progress: str) -> None:
        server.step(progress, self.waits, restarts_clock=True)

    def skip(self, reason: str) -> NoReturn:
        raise NotApplicable(reason)

    def size(self, large: int, small: int) -> int:
        return small if self.traits.is_host or self.is_shared else large

    def rounding(self, dtype: str = "fp32") -> str:
        """The format in which a product of this dtype is really computed."""
        return self.traits.matmul_rounding if dtype == "fp32" else dtype

    def tolerance(self, dtype: str = "fp32") -> float:
        return compare.TOLERANCES[self.rounding(dtype)]

    def put(self, tensor: Tensor, dtype: str | None = None) -> Tensor:
        """A copy on the device. The cast is done on the host, since not every device has float64."""
        return (tensor.to(torch_dtype(dtype)) if dtype else tensor).to(self.torch, copy=True)

    def synchronize(self) -> None:
        self.backend.synchronize(self.torch)

    def compute(self, name: str, operation: Callable[[], Tensor]) -> Tensor:
        """Run one step. On a lazy back end, all steps before the next `fetch` become one graph, and so one step."""
        self.step("" if self.traits.is_lazy else name)
        result = operation()
        self.end_step()
        return result

    def end_step(self) -> None:
        """Wait for the step, so that a fault is named there; but not where that would cost a compilation."""
        if not self.traits.is_lazy:
            self.synchronize()

    def fetch(self, tensor: Tensor) -> Tensor:
        """The values of a result, on the host. On a lazy back end, nothing has run before this."""
        if not self.backend.holds(tensor, self.torch):
            raise RanOnHost(f"a result is on {tensor.device}, expected {self.torch}")
        self.synchronize()
        return tensor.detach().to("cpu", copy=True)

    def expect_equal(self, what: str, result: Tensor, expected: Tensor, proof: Proof | None = None) -> None:
        compare.expect_equal(what, self.fetch(result), expected, proof=proof)

    def expect_close(self, what: str, result: Tensor, expected: Tensor, tolerance: float) -> None:
        self.note_error(compare.expect_close(what, self.fetch(result), expected, tolerance))

    def note_error(self, found: compare.Closeness) -> None:
        self.seen.metrics["relative_error"] = max(found.relative_error, self.seen.metrics.get("relative_error", 0.0))
        self.seen.closest_call = max((found.share_used, found.tolerance), self.seen.closest_call or (0.0, 0.0))


@dataclass
class Rank:
    device: Target
    number: int
    world_size: int
    # It is the first rank of its node, and `folder` is shared by that node's ranks alone.
    leads_node: bool
    folder: Path


def torch_dtype(name: str) -> torch.dtype:
    import torch

    dtype: torch.dtype = getattr(torch, SHORT_NAMES[name])
    return dtype
