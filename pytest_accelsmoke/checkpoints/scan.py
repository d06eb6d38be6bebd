"""The checks that need the values: NaN, infinity and zeros, and the agreement of ZeRO's two copies of a weight."""

import re
from pathlib import Path

import numpy as np

from pytest_accelsmoke.checkpoints.findings import CheckpointFinding, finding
from pytest_accelsmoke.checkpoints.keys import fold, listed
from pytest_accelsmoke.checkpoints.streaming import Piece, Receiver, StreamReader
from pytest_accelsmoke.checkpoints.tensors import Checkpoint
from pytest_accelsmoke.checkpoints.values import CASTABLE, all_finite, cast, read_bits, to_numbers
from pytest_accelsmoke.checkpoints.zeros import ZeroWatch
from pytest_accelsmoke.results import Finding

# Buffers that rightly hold infinity, for the formats that do not say which tensors are buffers.
_UNBOUNDED = re.compile(r"(mask|masked_bias|min_val|max_val)$")


def scan(
    checkpoint: Checkpoint,
    activity: str,
    receiver: Receiver | None = None,
    weights_only: bool = False,
    allow_zeros: bool = False,
) -> list[Finding]:
    """Read every byte and judge it. `receiver` is given each weight's values, tied ones under their first name."""
    judge = _Judge(checkpoint, compare_copies=not weights_only)

    ties = checkpoint.ties()
    zeros = ZeroWatch(
        {} if allow_zeros else {name: each for name, each in checkpoint.weights.items() if name not in ties}
    )
    if allow_zeros:
        checkpoint.could_not_check("weights that were never written: left out by --allow-zeros")

    def receive_weight(piece: Piece) -> None:
        judge.weight(piece)
        zeros.see(piece)
        if receiver:
            receiver(piece)

    reader = StreamReader([] if weights_only else checkpoint.storages)
    for name, tensor in checkpoint.weights.items():
        if name not in ties:
            reader.watch(name, tensor, receive_weight)
        if tensor.dtype.non_finite is None and tensor.dtype.name.startswith(("float", "complex")):
            checkpoint.could_not_check(f"NaN in {tensor.dtype.name} tensors: that dtype is not decoded")
    if weights_only:
        checkpoint.could_not_check("optimizer state, and shards of another run: left out by --weights-only")
    else:
        for name, tensor in checkpoint.moments:
            reader.watch(name, tensor, judge.finite)
    damage = reader.run(activity)
    # Changed bytes explain whatever else looks wrong in their file.
    damaged = {Path(found.file) for found in damage if isinstance(found, CheckpointFinding) and found.file}
    return damage + judge.findings(damaged) + zeros.findings(damaged)


class _Judge:
    def __init__(self, checkpoint: Checkpoint, compare_copies: bool) -> None:
        self._buffers = checkpoint.buffers
        self._copies = checkpoint.copies if compare_copies else {}
        # Per file and kind of trouble, the tensors that have it.
        self._non_finite: dict[tuple[Path, str], set[str]] = {}
        self._unlike_copy: dict[Path, set[str]] = {}

    def finite(self, piece: Piece) -> None:
        if not all_finite(piece.bits, piece.tensor.dtype):
            if np.isnan(to_numbers(piece.bits, piece.tensor.dtype)).any():
                kind = "NaN"
            else:
                kind = "unbounded" if piece.name in self._buffers or _UNBOUNDED.search(piece.name) else "infinity"
            self._non_finite.setdefault((piece.path, kind), set()).add(piece.name)

    def weight(self, piece: Piece) -> None:
        self.finite(piece)
        copy = self._copies.get(piece.name)
        if copy is None or copy.dtype.name not in CASTABLE or piece.tensor.dtype.name not in CASTABLE:
            return
        saved = read_bits(copy, piece.start, piece.start + len(piece.bits))
        expected = cast(piece.bits, piece.tensor.dtype, copy.dtype)
        # An optimizer with a kernel of its own may round the other way.
        if (
            not np.array_equal(saved, expected)
            and (np.maximum(saved, expected) - np.minimum(saved, expected)).max() > 1
        ):
            self._unlike_copy.setdefault(piece.path, set()).add(piece.name)

    def findings(self, damaged: set[Path]) -> list[Finding]:
        findings: list[Finding] = []
        for (path, kind), names in sorted(self._non_finite.items()):
            where = listed(sorted(names) if len(names) <= 6 else fold(names))
            if kind == "unbounded":
                findings.append(finding("infinite-buffer", f"{where} in {path.name}", path, min(names)))
            else:
                findings.append(finding("non-finite", f"{path.name} has {kind} in {where}", path, min(names)))
        explained = damaged | {path for path, kind in self._non_finite if kind != "unbounded"}
        for path, names in sorted(self._unlike_copy.items()):
            model_file = self._copies[min(names)].blocks[0].storage.path
            if not explained & {path, model_file}:
                detail = f"{path.name} and {model_file.name} disagree on {listed(fold(names), 3)}"
                findings.append(finding("foreign-shard", f"{detail}; one is of another run or step", path, min(names)))
        return findings
