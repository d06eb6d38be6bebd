"""What to record and what to look for. The command line, the context manager and the fixture all fill this in."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.operations.names import KINDS
from pytest_accelsmoke.units import parse_size

PHASES = ("forward", "backward", "optimizer")
STEP_SOURCES = ("auto", "optimizer", "loader", "manual")
DEFAULT_MAX_SIZE = 1 << 30
MAX_SEED = 2**32 - 1  # numpy's limit

Words = str | Iterable[str]
Numbers = int | str | Iterable[int]


@dataclass
class Options:
    """docs/precision.md explains each. An empty list selects everything."""

    out: str | None = None
    tensors: bool = False
    max_size: int = DEFAULT_MAX_SIZE
    stacks: bool = False
    # How many overflows to name; 0 does not look for them.
    overflow: int = 0
    reference: str | None = None
    ops: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    phases: list[str] = field(default_factory=list)
    skip: list[str] = field(default_factory=list)
    first: str | None = None
    last: str | None = None
    # Pairs of a lowest and a highest number.
    ranks: Sequence[Sequence[int]] = ()
    steps: Sequence[Sequence[int]] = ()
    step_by: str = "auto"
    seed: int | None = None
    compiled: bool = False

    def __post_init__(self) -> None:
        if not (self.out or self.overflow or self.reference or self.compiled):
            raise InputError("nothing to do: give --out DIR, --overflow, --reference or --compiled, before the script")
        if self.compiled and (self.out or self.overflow or self.reference):
            raise InputError("--compiled needs a run of its own: the other checks switch torch.compile off")
        if self.compiled and (self.names or self.kinds or self.phases or self.skip or self.step_by.lower() == "loader"):
            raise InputError("--compiled compares whole graphs: it takes only --ranks, and --steps by the optimizer")
        if self.tensors and not self.out:
            raise InputError("--tensors needs --out DIR")
        if self.overflow < 0:
            raise InputError(f"the number of overflows must be at least 1, not {self.overflow}")
        if self.seed is not None and not 0 <= self.seed <= MAX_SEED:
            raise InputError(f"the seed must be from 0 to {MAX_SEED}, not {self.seed}")
        self.kinds = [_choice("kind", kind, KINDS) for kind in self.kinds]
        self.phases = [_choice("phase", phase, PHASES) for phase in self.phases]
        self.step_by = _choice("source of steps", self.step_by, STEP_SOURCES)
        if self.reference is not None:
            self.reference = _choice("reference", self.reference, ("cpu",))

    @property
    def names(self) -> list[str]:
        """The operations and modules that the scope asks for."""
        return [*self.ops, *self.modules, *filter(None, (self.first, self.last))]

    @property
    def narrowed(self) -> bool:
        """Whether some operations of a recorded rank are left out."""
        return any((self.ops, self.modules, self.kinds, self.phases, self.skip, self.first, self.last, self.steps))


def words(value: Words) -> list[str]:
    items = [value] if isinstance(value, str) else value
    return [word.strip() for item in items for word in item.split(",") if word.strip()]


def spans(value: Numbers) -> list[tuple[int, int]]:
    """`0,2-3` as [(0, 0), (2, 3)]."""
    found = []
    for word in words(str(value) if isinstance(value, (int, str)) else map(str, value)):
        match = re.fullmatch(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?", word)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise InputError(f"{word!r} is neither a number nor a range such as 2-5")
        found.append((int(match[1]), int(match[2] or match[1])))
    return found


def chosen(number: int, selection: Sequence[Sequence[int]]) -> bool:
    return not selection or any(low <= number <= high for low, high in selection)


def size(value: int | str) -> int:
    """Bytes, from a number or from text such as `500M` or `1.5 GiB`."""
    return parse_size(str(value), kilo=1024)


def _choice(what: str, value: str, choices: Sequence[str]) -> str:
    if value.lower() not in choices:
        raise InputError(f"unknown {what} {value!r}; choose from {', '.join(choices)}")
    return value.lower()
