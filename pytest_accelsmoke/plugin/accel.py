"""The object behind the `accel` fixture."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pytest_accelsmoke.checks import compare
from pytest_accelsmoke.dtypes import SHORT_NAMES
from pytest_accelsmoke.plugin.hardware import Hardware

if TYPE_CHECKING:
    import torch


class Accel:
    def __init__(self, hardware: Hardware, on_use: Callable[[], object]) -> None:
        self._on_use = on_use
        self.kind = hardware.kind
        self._backend = hardware.loaded_backend()
        self._traits = hardware.inventory.traits[hardware.devices[0].id]
        self._devices = [self._backend.device(device.index) for device in hardware.devices]

    def __repr__(self) -> str:
        return f"<accel {self.kind}, {len(self._devices)} devices>"

    @property
    def devices(self) -> list[torch.device]:
        self._on_use()
        return self._devices

    @property
    def dtypes(self) -> list[torch.dtype]:
        """The floating-point types that the devices compute in."""
        import torch

        return [getattr(torch, SHORT_NAMES[name]) for name in self._traits.dtypes]

    def synchronize(self, device: torch.device | None = None) -> None:
        """Run what is queued on one device, or on all, and wait for it."""
        for each in self.devices if device is None else [device]:
            self._backend.synchronize(each)

    def assert_close(self, actual: Any, expected: Any, *, tolerance: float | None = None) -> None:
        """Compare on the host, within what the coarser dtype and this hardware's rounding allow.

        Both the norm of the error and each element's are bounded. NaN never passes; integers must be equal.
        Lists, tuples and dicts of tensors are compared item by item.
        """
        __tracebackhide__ = True
        self._on_use()
        for what, seen, meant in _pairs("the result", actual, expected):
            self._assert_one_close(what, seen, meant, tolerance)

    def _assert_one_close(self, what: str, actual: Any, expected: Any, tolerance: float | None) -> None:
        __tracebackhide__ = True
        import torch

        seen = torch.as_tensor(actual).detach().cpu()
        # Python's own numbers are float64, and must not be rounded to torch's default.
        is_plain = not hasattr(expected, "dtype") and seen.is_floating_point()
        meant = torch.as_tensor(expected, dtype=torch.float64 if is_plain else None).detach().cpu()
        if seen.is_complex():
            seen, meant = (torch.view_as_real(part if part.is_complex() else part + 0j) for part in (seen, meant))
        try:
            if tolerance is None and not seen.is_floating_point():
                compare.expect_equal(what, seen, meant)
            else:
                allowed = max(map(self._tolerance, (seen, meant))) if tolerance is None else tolerance
                compare.expect_close(what, seen, meant, allowed)
        except AssertionError as error:
            raise AssertionError(str(error)) from None

    def _tolerance(self, tensor: torch.Tensor) -> float:
        import torch

        if not tensor.is_floating_point():
            return 0.0
        if tensor.dtype == torch.float32:
            # Nothing tells which operations made the tensor, so the coarsest counts.
            roundings = (self._traits.matmul_rounding, self._traits.convolution_rounding)
            return max(compare.TOLERANCES[rounding] for rounding in roundings)
        name = next((short for short, long in SHORT_NAMES.items() if tensor.dtype == getattr(torch, long)), None)
        return compare.TOLERANCES[name] if name else torch.finfo(tensor.dtype).eps


def _pairs(what: str, actual: Any, expected: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield what is to be compared, each with its place. A list of plain numbers stays whole, as one tensor."""
    __tracebackhide__ = True
    if isinstance(actual, Mapping) or isinstance(expected, Mapping):
        keys = [list(side) if isinstance(side, Mapping) else None for side in (actual, expected)]
        if None in keys or set(actual) != set(expected):
            raise AssertionError(f"{what} has the keys {keys[0]}, expected {keys[1]}")
        for key in expected:
            yield from _pairs(f"{what}[{key!r}]", actual[key], expected[key])
    elif _has_parts(actual) or _has_parts(expected):
        lengths = [_length(actual), _length(expected)]
        if lengths[0] != lengths[1]:
            raise AssertionError(f"{what} has the length {lengths[0]}, expected {lengths[1]}")
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            yield from _pairs(f"{what}[{position}]", *pair)
    elif actual is None or expected is None:
        if actual is not expected:
            raise AssertionError(f"{what} is {type(actual).__name__}, expected {type(expected).__name__}")
    else:
        yield what, actual, expected


def _has_parts(value: Any) -> bool:
    """Whether it is a list that holds, at any depth, more than plain numbers."""
    if not isinstance(value, Sequence) or isinstance(value, str):
        return False
    return any(
        _has_parts(part) if isinstance(part, Sequence) else not isinstance(part, int | float | complex)
        for part in value
    )


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except TypeError:
        return None
