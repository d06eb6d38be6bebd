"""Where a checkpoint's tensors lie in its files. Every format is read into these records."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pytest_accelsmoke.checkpoints.findings import Damage, in_folder
from pytest_accelsmoke.dtypes import DType
from pytest_accelsmoke.results import Finding

Shape = tuple[int, ...]


class Storage(NamedTuple):
    """A range of bytes in a file, with its checksum where the format has one."""

    path: Path
    offset: int
    size: int
    crc: int | None = None


class Block(NamedTuple):
    """A view into a storage. `start` and `strides` count elements; without strides it is row-major."""

    storage: Storage
    dtype: DType
    start: int
    shape: Shape
    strides: Shape | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def file_offset(self) -> int:
        return self.storage.offset + self.start * self.dtype.size


@dataclass(frozen=True)
class Tensor:
    """Its blocks follow each other in row-major order, unless `origins` places each one in a grid.

    Two tensors are equal if they are the same bytes of the same files, which is what makes weights tied.
    """

    dtype: DType
    shape: Shape
    blocks: tuple[Block, ...]
    origins: tuple[Shape, ...] | None = None

    @classmethod
    def whole(cls, block: Block) -> "Tensor":
        return cls(block.dtype, block.shape, (block,))

    @classmethod
    def of_chunks(cls, dtype: DType, shape: Shape, chunks: dict[Shape, Block]) -> "Tensor":
        """Put together the chunks that cover a tensor, each given by where it begins."""
        origins = sorted(chunks)
        by_rows = all(block.shape[1:] == shape[1:] for block in chunks.values())
        return cls(dtype, shape, tuple(chunks[origin] for origin in origins), None if by_rows else tuple(origins))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.size

    @property
    def is_sequential(self) -> bool:
        return self.origins is None and all(block.strides is None for block in self.blocks)


@dataclass
class Checkpoint:
    """All that the indexes tell. A reader adds what it can, and a finding for each file that it cannot read."""

    path: Path
    format: str = "unknown"
    files: list[Path] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)
    # Which of the weights are not parameters, where the format says so.
    buffers: set[str] = field(default_factory=set)
    # Names whose values the model computes itself and leaves out of its own saves, once it has been asked.
    computed: set[str] = field(default_factory=set)
    # Weights of a kind that is not read: sparse, torch's own quantized ones, or one rank's part.
    opaque: set[str] = field(default_factory=set)
    # Names that a single file has as a DTensor or ShardedTensor. Those that are only a part are opaque too.
    distributed: set[str] = field(default_factory=set)
    # Running averages of the optimizer, with their names.
    moments: list[tuple[str, Tensor]] = field(default_factory=list)
    # ZeRO stages 1 and 2 save each trained weight a second time, in the dtype of training.
    copies: dict[str, Tensor] = field(default_factory=dict)
    # Names that a safetensors header says were left out, each with the name that it is tied to.
    dropped_ties: dict[str, str] = field(default_factory=dict)
    # The entry of a larger dict that the weights were found under.
    wrapper: str = ""
    # The single file or the index that the weights were read from, and the keys of that file's outermost dict.
    source: Path | None = None
    entries: set[str] = field(default_factory=set)
    # The training step, where the files record it.
    step: int | None = None
    # Whether an optimizer's state is among the entries of these files.
    has_optimizer: bool = False
    # DeepSpeed saves a scheduler only if it made it. The Trainer then needs one of its own.
    lacks_scheduler: bool = False
    # Files of weights beside those that were taken, by the entry of `not_checked` that names them.
    unread: dict[str, list[Path]] = field(default_factory=dict)
    # The models of a folder that has several, such as a diffusers pipeline. `weights` has theirs, under these names.
    components: dict[str, "Checkpoint"] = field(default_factory=dict)
    # Why these files, which can be verified and compared, cannot be merged.
    merge_obstacle: str | None = None
    findings: list[Finding] = field(default_factory=list)
    # What would stop the files' own loader, though they can be read here. Only `verify` and `fit` report it.
    loader_faults: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    # Those of `not_checked` that are about tensors which are there, but not among the weights.
    left_out: list[str] = field(default_factory=list)

    @contextmanager
    def noting_damage(self) -> Iterator[None]:
        """Make a finding of a damaged file and go on, so that one run names them all."""
        try:
            yield
        except Damage as damage:
            self.findings.append(damage.finding)

    def could_not_check(self, what_and_why: str) -> None:
        if what_and_why not in self.not_checked:
            self.not_checked.append(what_and_why)

    def leave_out(self, what_and_why: str) -> None:
        if what_and_why not in self.left_out:
            self.left_out.append(what_and_why)
        self.could_not_check(what_and_why)

    def include(self, other: "Checkpoint", prefix: str) -> None:
        """Take in the files, tensors and findings of another, with `prefix` before each name."""
        self.files += other.files
        self.storages += other.storages
        self.weights |= {prefix + name: tensor for name, tensor in other.weights.items()}
        self.copies |= {prefix + name: tensor for name, tensor in other.copies.items()}
        self.dropped_ties |= {prefix + alias: prefix + name for alias, name in other.dropped_ties.items()}
        self.buffers |= {prefix + name for name in other.buffers}
        self.opaque |= {prefix + name for name in other.opaque}
        self.moments += other.moments
        self.has_optimizer |= other.has_optimizer
        folder = prefix.rstrip(".")
        self.findings += [in_folder(folder, found) for found in other.findings]
        self.loader_faults += [in_folder(folder, found) for found in other.loader_faults]
        for entry in other.not_checked:
            (self.leave_out if entry in other.left_out else self.could_not_check)(entry)

    def ties(self) -> dict[str, str]:
        return tied_names(self.weights)


def lies_within(origin: Shape, part: Shape, whole: Shape) -> bool:
    if not math.prod(part):
        return True
    return len(origin) == len(part) == len(whole) and all(
        o + p <= w for o, p, w in zip(origin, part, whole, strict=True)
    )


def tied_names(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Each name whose bytes are those of an earlier name, with that name."""
    first: dict[Tensor, str] = {}
    return {
        name: source
        for name, tensor in tensors.items()
        if tensor.numel and tensor.blocks and (source := first.setdefault(tensor, name)) != name
    }
