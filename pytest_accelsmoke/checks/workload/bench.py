"""What a part of the workload is handed: its device, its size, and seeded inputs."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pytest_accelsmoke.operations.tensors import past_other_modes

Results = dict[str, Tensor]


@dataclass
class Bench:
    device: torch.device
    # Products are computed in this dtype, under autocast.
    dtype: torch.dtype = torch.float32
    # Large enough to put work on every multiprocessor of a GPU.
    is_large: bool = False
    # The whole part becomes one graph. It then reads no value, draws no random number, and keeps to few operations.
    is_one_graph: bool = False
    # Its fp32 products may pass through fp16, and so have that range.
    has_narrow_range: bool = False
    # The dtype of inputs and weights: float64 where the host repeats a whole part.
    storage: torch.dtype = torch.float32
    weights: Results = field(default_factory=dict)
    _generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def size(self, large: int, small: int) -> int:
        return large if self.is_large else small

    def normal(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> Tensor:
        """Made on the host and unseen by the judges, so that every device starts from the same values."""
        with past_other_modes():
            values = torch.empty(shape, dtype=torch.float32).normal_(mean, scale, generator=self._generator)
            return values.to(self.storage).to(self.device)

    def integers(self, *shape: int, low: int = 0, high: int, dtype: torch.dtype = torch.int64) -> Tensor:
        with past_other_modes():
            return torch.randint(low, high, shape, generator=self._generator, dtype=dtype).to(self.device)

    def ranks(self, rows: int, columns: int) -> Tensor:
        """Each row holds the numbers from 0 to `columns` - 1, in an order of its own."""
        with past_other_modes():
            return torch.rand(rows, columns, generator=self._generator).argsort(1).to(self.storage).to(self.device)

    def weight(self, name: str, *shape: int, mean: float = 0.0) -> Tensor:
        """A parameter, scaled so that a product with it keeps the size of its input."""
        scale = 1 / math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 0.2
        self.weights[name] = self.normal(*shape, scale=scale, mean=mean).requires_grad_()
        return self.weights[name]

    def gradients(self, loss: Tensor) -> Results:
        slopes = torch.autograd.grad(loss, list(self.weights.values()))
        return {f"the gradient of {name}": slope for name, slope in zip(self.weights, slopes, strict=True)}

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        is_mixed = self.dtype is not torch.float32 and self.storage is torch.float32
        with torch.autocast(self.device.type, self.dtype) if is_mixed else contextlib.nullcontext():
            yield
