"""Finds weights that were allocated and never written, and tells them from those that a model starts at zero."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pytest_accelsmoke.checkpoints.findings import finding
from pytest_accelsmoke.checkpoints.keys import HEAD, fold, layer_key, listed
from pytest_accelsmoke.checkpoints.streaming import Piece
from pytest_accelsmoke.checkpoints.tensors import Tensor
from pytest_accelsmoke.results import Finding

# One sector of a disk. No dense matrix has so many zeros in a row by chance.
MIN_HOLE_BYTES = 512
# More runs of zeros than this in one piece are a pattern, such as pruned blocks, and not a failed copy.
MAX_HOLES = 4
MIN_MATRIX_VALUES = 16

# What transformers, diffusers and peft start at zero, and buffers that hold zeros by nature.
_STARTS_AT_ZERO = re.compile(
    r"(?-i:(?<!embedding)_B\b|embedding_A)|lora[._]?(b|up)\b|adapter.*(up|out)|oft_|hada_|lokr_|shira|vera_"
    r"|zero|controlnet|ada_?ln|modulation|gate\.weight|router|bbox|reg_conf|refpoint|sampling_offsets|attention_weights"
    r"|(^|\.)(\w*(?<!lm_)heads?|classifier|score|final_\w+|proj_out|conv_out|(pre|post)process_conv|(before|after)_proj)\."
    r"|mm_input_projection|bias|mask|_tokens?$|pos_?embed_input|(^|[._])pos(?!.*weight$)|rope|rotary|cache|queue|running_|filter",
    re.IGNORECASE,
)
_LEARNED = re.compile(r"(weight|kernel|_proj|weight_[ih]h_l\d+|weight_packed|weight_v|embedding_B)$")
_NORM = re.compile(r"(norm\w*|(^|\.)ln_?\w*)\.weight$", re.IGNORECASE)
_EMBEDDING = re.compile(r"(embed_tokens|word_embeddings|tok_embeddings|wte)\.weight$")


@dataclass
class _Zeros:
    """The runs of zeros that were seen in one tensor, as ranges of elements."""

    runs: list[tuple[int, int, Path]] = field(default_factory=list)
    is_sparse: bool = False

    def joined(self) -> list[tuple[int, int, Path]]:
        joined: list[tuple[int, int, Path]] = []
        for start, stop, path in sorted(self.runs):
            if joined and joined[-1][1] == start:
                joined[-1] = (joined[-1][0], stop, joined[-1][2])
            else:
                joined.append((start, stop, path))
        return joined


class ZeroWatch:
    def __init__(self, weights: dict[str, Tensor]) -> None:
        weights = {name: tensor for name, tensor in weights.items() if tensor.blocks}
        matrices = {name: tensor for name, tensor in weights.items() if _is_matrix(name, tensor)}
        self._matrices = {name: tensor for name, tensor in matrices.items() if not _STARTS_AT_ZERO.search(name)}
        # A matrix that may be all zero still has no hole once it is trained.
        self._learned = {
            name: tensor
            for name, tensor in matrices.items()
            if (_LEARNED.search(name) if name in self._matrices else name.endswith(".weight"))
        }
        self._norms = {name: tensor for name, tensor in weights.items() if _is_norm(name, tensor)}
        self._zeros = {name: _Zeros() for name in self._matrices | self._learned | self._norms}

    def see(self, piece: Piece) -> None:
        if (zeros := self._zeros.get(piece.name)) is None:
            return
        bits, shortest = piece.bits, MIN_HOLE_BYTES // piece.bits.itemsize
        # A run that is long enough, or that may go on in the next piece, shows in this sample.
        if bits[-1] and bits[::shortest].all():
            return
        edges = np.flatnonzero(np.diff(bits == 0, prepend=False, append=False))
        starts, stops = edges[::2], edges[1::2]
        kept = (stops - starts >= shortest) | (starts == 0) | (stops == len(bits))
        in_runs, scattered = int((stops - starts)[kept].sum()), int((stops - starts)[~kept].sum())
        if kept.sum() > MAX_HOLES or 20 * scattered > len(bits) - in_runs:
            zeros.is_sparse = True
        else:
            runs = zip(starts[kept].tolist(), stops[kept].tolist(), strict=True)
            zeros.runs += [(piece.start + start, piece.start + stop, piece.path) for start, stop in runs]

    def findings(self, damaged: set[Path]) -> list[Finding]:
        """Judge what was seen. Files in `damaged` have a finding that explains their zeros already."""
        tensors = self._matrices | self._learned | self._norms
        empty: dict[str, Path] = {}
        holes: dict[str, tuple[int, Path]] = {}
        padded: list[str] = []
        for name, zeros in self._zeros.items():
            tensor, runs = tensors[name], zeros.joined()
            if runs and runs[0][:2] == (0, tensor.numel):
                empty[name] = runs[0][2]
            elif name in self._learned and not zeros.is_sparse and not _has_crc(tensor):
                for hole in _holes(tensor, runs)[:1]:
                    holes[name] = hole
                if runs and _is_tail_of_rows(tensor, runs[-1]):
                    padded.append(name)
        unwritten = self._unwritten(empty)
        by_file: dict[Path, list[str]] = defaultdict(list)
        for name, path in ({name: path for name, (_, path) in holes.items()} | unwritten).items():
            by_file[path].append(name)
        findings: list[Finding] = []
        for path in sorted(by_file.keys() - damaged):
            names = by_file[path]
            parts = [f"{holes[name][0]} zero bytes in a row in {name}" for name in names if name in holes][:2]
            if whole := [name for name in names if name in unwritten]:
                parts.insert(0, f"only zeros in {listed(sorted(whole) if len(whole) <= 3 else fold(whole), 4)}")
            findings.append(finding("unwritten-data", f"{path.name} has {', and '.join(parts)}", path, min(names)))
        meant = [name for name in empty if name in self._matrices or (name in self._learned and HEAD.search(name))]
        if meant and not unwritten and not damaged:
            findings.append(finding("zero-weights", listed(fold(meant)), tensor=min(meant)))
        if padded and not by_file and not damaged:
            findings.append(finding("zero-rows", listed(fold(padded)), tensor=min(padded)))
        return findings

    def _unwritten(self, empty: dict[str, Path]) -> dict[str, Path]:
        """Those of the all-zero tensors that no way of starting a model explains."""
        held: dict[Path, int] = defaultdict(int)
        lost: dict[Path, int] = defaultdict(int)
        roles: dict[tuple[str, str], list[bool]] = defaultdict(list)
        for name, tensor in (self._matrices | self._norms).items():
            if (key := layer_key(name)) and key.block:
                roles[key.stack, key.rest].append(name in empty)
            if name in self._matrices:
                path = empty.get(name, tensor.blocks[0].storage.path)
                held[path] += tensor.nbytes
                lost[path] += tensor.nbytes * (name in empty)
        # Gemma's norms hold the difference from one, and so start at zero.
        norms_are_set = 2 * sum(name in empty for name in self._norms) < len(self._norms)

        def is_unwritten(name: str) -> bool:
            if name not in self._matrices and name not in self._norms:
                return False
            key = layer_key(name)
            in_layers = roles.get((key.stack, key.rest), []) if key else []
            if name in self._norms:
                is_lone_zero = not all(in_layers) or (not key and len(self._norms) > 2)
                return norms_are_set and is_lone_zero and not _has_crc(self._norms[name])
            if 4 * lost[empty[name]] > 3 * held[empty[name]] or _EMBEDDING.search(name):
                return True
            if not _LEARNED.search(name):
                return False
            # A model that starts a matrix at zero does so in every layer. A CRC shows that the writer had zeros.
            return not all(in_layers) if len(in_layers) > 1 else not _has_crc(self._matrices[name])

        return {name: path for name, path in empty.items() if is_unwritten(name)}


def _is_matrix(name: str, tensor: Tensor) -> bool:
    holds_weights = "float" in tensor.dtype.name or name.endswith(("weight", "weight_packed"))
    is_large = sum(size > 1 for size in tensor.shape) > 1 or (tensor.dtype.name == "uint8" and len(tensor.shape) == 2)
    return holds_weights and is_large and tensor.numel >= MIN_MATRIX_VALUES


def _is_norm(name: str, tensor: Tensor) -> bool:
    return len(tensor.shape) == 1 and tensor.numel > 1 and bool(_NORM.search(name))


def _has_crc(tensor: Tensor) -> bool:
    return all(block.storage.crc is not None for block in tensor.blocks)


def _is_tail_of_rows(tensor: Tensor, run: tuple[int, int, Path]) -> bool:
    """Whether a run ends a matrix and is longer than the one row of a padding token."""
    length = run[1] - run[0]
    is_long = length * tensor.dtype.size >= MIN_HOLE_BYTES and length > tensor.numel // tensor.shape[0]
    return is_long and run[1] == tensor.numel


def _holes(tensor: Tensor, runs: list[tuple[int, int, Path]]) -> list[tuple[int, Path]]:
    """The long runs, in bytes, that a model would not have: padding and pruning clear whole rows, or columns."""
    row, size = tensor.numel // tensor.shape[0], tensor.dtype.size
    long = [run for run in runs if (run[1] - run[0]) * size >= MIN_HOLE_BYTES]
    width = tensor.shape[-1]
    if len(long) > 1 and all(stop - start <= row for start, stop, _ in long):
        return []
    # A table of sines starts with half a row of zeros.
    long = [run for run in long if run[:2] != (0, width // 2)]
    return [((stop - start) * size, path) for start, stop, path in long if start % width or stop % width]
