"""What a device is asked to put before the judges, and what it sends back. Neither needs torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

# The groups of operations that `operations/determinism.py` defines.
GROUPS = frozenset({"elementwise", "reductions", "products", "attention", "convolutions", "accumulations", "random"})


@dataclass(frozen=True)
class Kernels:
    """What is known of a device's kernels. The defaults claim only what holds on any hardware."""

    # The `GROUPS` that give the same bits from the same inputs, here and on a sibling.
    deterministic: frozenset[str] = frozenset({"elementwise"})
    # The dtype whose tolerance its float32 operations deserve. Some vendors approximate `gelu` or `exp`.
    accuracy: str = "float16"
    # Products beyond the plain dtypes: "tf32", "int8", "fp8" and "grouped".
    products: tuple[str, ...] = ()
    # Its 64-bit integer arithmetic is exact and fast, so that digests need not wait for a copy to the host.
    digests_on_device: bool = False


@dataclass(frozen=True)
class Scrutiny:
    """How closely one pass is looked at."""

    # (i, n): of every n operations the i-th is compared with float64, and siblings take the others. So (0, 1) is all.
    # None: only those whose bits do not count.
    reference_share: tuple[int, int] | None = (0, 1)
    # Something was suspicious. The host takes the digests, and a lazy back end also runs each operation alone.
    is_second_look: bool = False
    # An exception fails the check. Otherwise it ends only its part, and the trace is still sent.
    raises: bool = False


class Entry(NamedTuple):
    """One operation that a device ran; on a lazy back end, one result of the whole step."""

    operation: str
    dtype: str
    shape: tuple[int, ...]
    part: str
    # Digests of all that decides the result, and of the result. None where its bits do not count.
    inputs: int | None = None
    outputs: int | None = None
    # How often it was run again on the same inputs, and how often that gave other bits.
    repeats: int = 0
    odd_repeats: int = 0
    # Its error against float64, as a multiple of the tolerance. None if it was not compared.
    error: float | None = None
    tolerance: float = 0.0
    # That error in words, if it is over the tolerance.
    mismatch: str = ""
    # False where float64 may rightly give another answer, so that an error counts only beside a sibling without one.
    trusts_reference: bool = True
    # It is a plain copy or an integer product, so that nothing is rounded.
    is_exact: bool = False

    @property
    def is_wrong(self) -> bool:
        return self.error is not None and self.error > 1

    def __str__(self) -> str:
        return f"{self.operation} ({self.dtype}, {list(self.shape)}) in {self.part}"


@dataclass
class Trace:
    entries: list[Entry] = field(default_factory=list)
    # Operations, and parts of the workload, that could not be run on this device, each with the reason.
    lacking: dict[str, str] = field(default_factory=dict)
    # The reference was left out for some operations, for their size or for lack of time.
    is_sampled: bool = False
    # A fault in the device's arithmetic may have spoiled the digests themselves, or hidden an operation in a graph.
    is_indirect: bool = False
    # What ended the pass early, if an exception did.
    error: str | None = None
