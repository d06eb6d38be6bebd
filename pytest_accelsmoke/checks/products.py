"""Large matrix products, too large to redo on the host, and the ways in which the host still verifies them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NoReturn

from pytest_accelsmoke.analysis.observations import Proof
from pytest_accelsmoke.checks import compare
from pytest_accelsmoke.checks.reference import integers, seeded
from pytest_accelsmoke.checks.spec import WrongValues
from pytest_accelsmoke.checks.target import Target, torch_dtype

if TYPE_CHECKING:
    from torch import Tensor

# Every whole number up to these is held exactly. 2048 would do for fp16, but one pair of operands then serves both.
_HALF_PRECISION_EXACT_UP_TO = 256
# 31 * 31 * 4096 terms stay well below fp32's 2**24.
_LARGEST_DENSE_FACTOR = 31
_SAMPLED_ELEMENTS = 64


def side(device: Target, dtype: str) -> int:
    """Large enough to put work on every unit. Most GPUs do fp64 at 1/64 of their fp32 rate."""
    if device.traits.is_host and _host_emulates(dtype):
        return 128
    return device.size(large=2048 if dtype == "fp64" else 4096, small=256)


def _host_emulates(dtype: str) -> bool:
    """Whether products in this dtype are many times slower than in fp32. For fp16, that holds on most processors."""
    import torch

    if dtype != "bf16":
        return dtype == "fp16"
    return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class ExactProduct:
    """Integer operands whose sums, partial ones too, cannot be rounded; with the checksums of their product."""

    def __init__(self, size: int, half_precision: bool) -> None:
        import torch

        # Drawing random numbers is the slowest step on the host, so one matrix serves as every operand.
        self.left = _random_integers(size).sign() if half_precision else _random_integers(size)
        self.right = self.left.flip(0)
        stride = size // _HALF_PRECISION_EXACT_UP_TO
        if half_precision and stride > 1:
            phase = (torch.arange(size) % stride).to(torch.int8)
            self.left *= phase[:, None] == phase
        weights = self.right.sum(1, dtype=torch.int32)
        self.row_sums = torch.cat([(rows * weights).sum(1) for rows in self.left.split(64)])
        weights = self.left.sum(0, dtype=torch.int32)
        blocks = zip(self.right.split(64), weights.split(64), strict=True)
        self.column_sums = torch.stack([(rows * part[:, None]).sum(0) for rows, part in blocks]).sum(0)

    def operands(self, device: Target, dtype: str) -> tuple[Tensor, Tensor]:
        return device.put(self.left).to(torch_dtype(dtype)), device.put(self.right).to(torch_dtype(dtype))

    def verify(self, what: str, result: Tensor) -> None:
        """A wrong element spoils the sum of its row, which is then recomputed whole to locate it."""
        import torch

        blocks = [(wide.sum(1), wide.sum(0)) for wide in (rows.double() for rows in result.split(64))]
        row_sums, column_sums = torch.cat([rows for rows, _ in blocks]), torch.stack([c for _, c in blocks]).sum(0)
        wrong_rows = (row_sums != self.row_sums).nonzero().flatten().tolist()
        wrong_columns = (column_sums != self.column_sums).nonzero().flatten().tolist()
        if not wrong_rows and not wrong_columns:
            return
        if wrong_rows:
            row = wrong_rows[0]
            exact = (self.left[row].long()[:, None] * self.right).sum(0)
            column = int((result[row].double() != exact).nonzero()[0])
            expected = int(exact[column])
        else:
            column = wrong_columns[0]
            exact = (self.left * self.right[:, column].long()).sum(1)
            row = int((result[:, column].double() != exact).nonzero()[0])
            expected = int(exact[row])
        raise WrongValues(
            f"{what} has wrong checksums in {len(wrong_rows)} rows and {len(wrong_columns)} columns; "
            f"at [{row}, {column}] it is {float(result[row, column]):.9g}, and the host computes {expected}",
            proof="exact",
        )


@functools.cache
def _random_integers(size: int) -> Tensor:
    import torch

    bounds = -_LARGEST_DENSE_FACTOR, _LARGEST_DENSE_FACTOR + 1
    return torch.randint(*bounds, (size, size), generator=seeded(30), dtype=torch.int8)


@functools.cache
def _exact_product(size: int, half_precision: bool) -> ExactProduct:
    return ExactProduct(size, half_precision)


def exact_product(device: Target, dtype: str) -> ExactProduct:
    # A TPU rounds fp32 inputs but sums in fp32. Chips that turn fp32 into fp16 round the result as well.
    return _exact_product(side(device, dtype), dtype == "bf16" or device.rounding(dtype) == "fp16")


@functools.cache
def _random_values(size: int) -> Tensor:
    import torch

    return torch.randn(size, size, generator=seeded(32))


class RandomProduct:
    """Operands that use every bit of the format, as a job's do. They also draw the most power."""

    def __init__(self, device: Target, dtype: str) -> None:
        self._values = _random_values(side(device, dtype))
        self._device, self._dtype = device, dtype
        if device.traits.is_lazy:
            # On the host, since a cast would be a graph of its own.
            self.left, self.right = device.put(self._values, dtype), device.put(self._values.flip(0), dtype)
        else:
            self.left = device.put(self._values).to(torch_dtype(dtype))
            self.right = self.left.flip(0)
        count = self._values.numel()
        self._places = integers(33, _SAMPLED_ELEMENTS, largest=count).abs() % count
        self._places_on_device = device.put(self._places)

    def verify_some(self, what: str, result: Tensor) -> None:
        """Recompute a sample of the elements of a result that is on the device."""
        self.verify_sample(what, self.sample(result))

    def sample(self, result: Tensor) -> Tensor:
        return result.flatten()[self._places_on_device]

    def verify_sample(self, what: str, sample: Tensor) -> None:
        self.verify_at(what, self._device.fetch(sample), self._places)

    def verify_at(self, what: str, values: Tensor, places: Tensor) -> None:
        """`values` are the result's elements at the flat positions `places`."""
        import torch

        size, dtype = len(self._values), torch_dtype(self._dtype)
        rows = self._values[places // size].to(dtype).double()
        columns = self._values[:, places % size].flip(0).t().to(dtype).double()
        expected = (rows * columns).sum(1)
        # A long sum gathers more rounding error than the 256 terms that the tolerances are set for.
        tolerance = self._device.tolerance(self._dtype) * (4 if self._device.rounding(self._dtype) == "fp32" else 1)
        try:
            self._device.note_error(compare.expect_close(what, values, expected, tolerance))
        except WrongValues:
            worst = int(torch.nan_to_num((values.double() - expected).abs(), nan=float("inf")).argmax())
            place = list(divmod(int(places[worst]), size))
            raise WrongValues(
                f"{what} at {place} is {float(values[worst]):.9g}, and the host computes {float(expected[worst]):.9g}"
            ) from None

    def verify_differences(self, what: str, first: Tensor, second: Tensor) -> None:
        """Two results, on the host, that need not have the same bits: recompute where they are furthest apart."""
        gaps = (first.double() - second.double()).abs().nan_to_num(nan=float("inf")).flatten()
        places = gaps.topk(_SAMPLED_ELEMENTS).indices
        for result in (first, second):
            self.verify_at(what, result.flatten()[places], places)


def differ(device: Target, first: Tensor, second: Tensor) -> bool:
    """Compared on the device. NaN differs from itself."""
    return bool(device.fetch((first != second).any()))


def expect_identical(device: Target, what: str, result: Tensor, verified: Tensor, proof: Proof | None) -> None:
    if differ(device, result, verified):
        raise_difference(device, what, result, verified, proof)


def raise_difference(device: Target, what: str, result: Tensor, verified: Tensor, proof: Proof | None) -> NoReturn:
    """The device says that these differ: have the host confirm and locate it."""
    compare.expect_equal(what, device.fetch(result), device.fetch(verified), proof=proof)
    raise WrongValues(f"the device's own comparison found {what} wrong, though the host finds it right")
