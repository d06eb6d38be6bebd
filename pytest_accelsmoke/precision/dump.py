"""The dump format (docs/precision-format.md): its records, their JSON form, and reading them back."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.precision.findings import Place, Site
from pytest_accelsmoke.precision.options import PHASES
from pytest_accelsmoke.text import size_text

FORMAT = "accelsmoke-precision"
VERSION = 1
OPERATIONS_FILE = "operations.jsonl"
TENSORS_FOLDER = "tensors"
MAX_LINE = 16 << 20
MAX_DIMENSIONS = 64

_TENSOR_FILE = re.compile(rf"{TENSORS_FOLDER}/[0-9]+\.safetensors")
_T = TypeVar("_T")


class Summary(NamedTuple):
    """The first four are taken over the finite elements, and are 0 if there is none."""

    min: float
    max: float
    mean: float
    norm: float
    nan: int = 0
    inf: int = 0

    @property
    def peak(self) -> float:
        return max(-self.min, self.max)


class Operand(NamedTuple):
    """A tensor that an operation read or gave."""

    shape: tuple[int, ...]
    dtype: str
    # None where the memory was not initialised, or could not be read.
    summary: Summary | None
    # The index of the recorded operation that last wrote this memory.
    producer: int | None = None
    file: str | None = None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(slots=True)
class Operation:
    place: Place
    kind: str
    inputs: list[Operand]
    outputs: list[Operand]
    scalars: str = ""
    random: bool = False
    # The dtype to which the device rounds the float32 inputs of this product.
    rounding: str | None = None
    stack: list[str] | None = None


# Writing is the hot path of recording, so a line is put together from pieces of JSON that the writer keeps.


def encode_line(index: int, step: int, names: str, inputs: list[str], outputs: list[str], extras: str) -> str:
    """Return an operation's line. The other `encode_` functions give its pieces."""
    return (
        f'{{"index":{index},"step":{step},{names},'
        f'"inputs":[{",".join(inputs)}],"outputs":[{",".join(outputs)}]{extras}}}'
    )


@lru_cache(maxsize=1 << 14)
def encode_names(phase: str, op: str, kind: str, site: Site, device: str) -> str:
    return _members({"phase": phase, "op": op, "kind": kind, **site._asdict(), "device": device})


@lru_cache(maxsize=1 << 10)
def encode_extras(scalars: str, random: bool, rounding: str | None, stack: tuple[str, ...] | None) -> str:
    extras = {"scalars": scalars, "random": random, "rounding": rounding, "stack": stack}
    members = _members({name: value for name, value in extras.items() if value})
    return members and f",{members}"


def encode_type(shape: tuple[int, ...], dtype: str) -> str:
    """Return the start of a tensor's object. Its summary follows, and `encode_end` closes it."""
    return f'{{"shape":[{",".join(map(str, shape))}],"dtype":"{dtype}"'


def encode_summary(summary: tuple[float, float, float, float, int, int] | None) -> str:
    if summary is None:
        return ""
    low, high, mean, norm, nan, inf = summary
    counts = f'"nan":{nan},"inf":{inf}' if nan or inf else '"nan":0,"inf":0'
    return f',"min":{low!r},"max":{high!r},"mean":{mean!r},"norm":{norm!r},{counts}'


def encode_end(producer: int | None, file: str | None) -> str:
    end = "}" if file is None else f',"file":"{file}"}}'
    return end if producer is None else f',"producer":{producer}{end}'


def _members(fields: dict[str, Any]) -> str:
    return json.dumps(fields, separators=(",", ":"), allow_nan=False)[1:-1]


def rank_folders(root: Path) -> dict[str, Path]:
    """The folders of a dump by name, in the order of their ranks. `root` may also be one such folder."""
    try:
        if (root / OPERATIONS_FILE).is_file():
            return {root.name: root}
        folders = [folder for folder in root.iterdir() if (folder / OPERATIONS_FILE).is_file()]
    except OSError as error:
        raise InputError(f"cannot read the dump {root}: {error.strerror}") from None
    return {folder.name: folder for folder in sorted(folders, key=lambda folder: (len(folder.name), folder.name))}


class RankReader:
    """Reads one rank's operations a step at a time. The attributes are known once all are read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / OPERATIONS_FILE
        match = re.match(r"rank([0-9]+)", folder.name)
        self.rank = int(match[1]) if match else 0
        self.complete = False
        self.capped = False
        self.compile_off = False
        # As the run was given them.
        self.options: dict[str, Any] = {}

    def steps(self) -> Iterator[tuple[int, list[Operation]]]:
        batch: list[Operation] = []
        for operation in self.operations():
            if batch and operation.place.step != batch[0].place.step:
                yield batch[0].place.step, batch
                batch = []
            batch.append(operation)
        if batch:
            yield batch[0].place.step, batch

    def operations(self) -> Iterator[Operation]:
        header_seen = False
        for number, line in self._lines():
            try:
                fields = _typed(json.loads(line), dict)
                if not header_seen:
                    self._check_header(fields)
                    self.options = _typed(fields.get("options", {}), dict)
                    header_seen = True
                elif "event" in fields:
                    self.complete = fields["event"] == "end"
                    self.capped |= fields["event"] == "size-cap"
                    self.compile_off |= fields["event"] == "compile-off"
                else:
                    self.complete = False
                    yield _decode(fields, self.rank)
            except (ValueError, KeyError, OverflowError, RecursionError) as error:
                if not line.endswith("\n"):
                    return  # The run was killed in the middle of its last line.
                cause = f"no field {error}" if isinstance(error, KeyError) else error
                raise InputError(f"{self.path}, line {number} is damaged: {cause}") from None

    def _lines(self) -> Iterator[tuple[int, str]]:
        try:
            with self.path.open("rb") as start:
                encoding = json.detect_encoding(start.read(4))
            with self.path.open(encoding=encoding, errors="replace") as file:
                for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
                    if len(line) == MAX_LINE:
                        raise InputError(f"{self.path}, line {number} is over the limit of {size_text(MAX_LINE)}")
                    if line.strip():
                        yield number, line
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None

    def _check_header(self, fields: dict[str, Any]) -> None:
        if fields.get("format") != FORMAT:
            raise InputError(f"{self.path} was not written by `accelsmoke precision run`")
        if fields.get("version") != VERSION:
            raise InputError(f"{self.path} has format version {fields.get('version')!r}; this release reads {VERSION}")


def _decode(fields: dict[str, Any], rank: int) -> Operation:
    def text(name: str) -> str:
        return _typed(fields.get(name, ""), str)

    if fields["phase"] not in PHASES:
        raise ValueError(f"the phase is none of {', '.join(PHASES)}")
    site = Site(text("module"), text("source"), text("within"))
    step, index = _count(fields["step"]), _count(fields["index"])
    return Operation(
        Place(_typed(fields["op"], str), text("phase"), site, step, rank, index, text("device")),
        text("kind"),
        [_decode_operand(_typed(operand, dict)) for operand in _typed(fields["inputs"], list)],
        [_decode_operand(_typed(operand, dict)) for operand in _typed(fields["outputs"], list)],
        text("scalars"),
        bool(fields.get("random")),
        text("rounding") or None,
        [_typed(frame, str) for frame in _typed(fields.get("stack", []), list)] or None,
    )


def _decode_operand(fields: dict[str, Any]) -> Operand:
    shape = tuple(map(_count, _typed(fields["shape"], list)))
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"a shape has more than {MAX_DIMENSIONS} dimensions")
    _count(math.prod(shape))
    summary = None
    if "norm" in fields:
        low, high, mean, norm = (_finite(fields[name]) for name in ("min", "max", "mean", "norm"))
        summary = Summary(low, high, mean, norm, _count(fields["nan"]), _count(fields["inf"]))
    file = fields.get("file")
    if file is not None and not _TENSOR_FILE.fullmatch(_typed(file, str)):
        raise ValueError(f"{file!r} is not a file of the dump")
    producer = _count(fields["producer"]) if "producer" in fields else None
    return Operand(shape, _typed(fields["dtype"], str), summary, producer, file)


def _typed(value: object, expected: type[_T]) -> _T:
    if not isinstance(value, expected):
        raise ValueError(f"expected {expected.__name__}, found {type(value).__name__}")
    return value


def _count(value: object) -> int:
    if not isinstance(value, int) or not 0 <= value < 1 << 63:
        raise ValueError("a count is not a whole number from 0 to 2^63")
    return value


def _finite(value: object) -> float:
    if not isinstance(value, (int, float)) or not math.isfinite(value):
        raise ValueError("a statistic is not a finite number")
    return float(value)
