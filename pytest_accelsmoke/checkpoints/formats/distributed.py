"""`torch.distributed.checkpoint`: a pickled `.metadata`, and per rank a file of small torch archives."""

import io
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from pytest_accelsmoke.checkpoints.findings import Damage, finding
from pytest_accelsmoke.checkpoints.formats import pickles
from pytest_accelsmoke.checkpoints.formats.opening import as_sizes, check_header_size, file_beside, file_kind, reading
from pytest_accelsmoke.checkpoints.formats.rank_checks import odd_steps
from pytest_accelsmoke.checkpoints.formats.state_dicts import Key, is_moment, names_optimizer, pick_weights
from pytest_accelsmoke.checkpoints.formats.torch_file import first_bytes, has_varied_values, read_zip
from pytest_accelsmoke.checkpoints.tensors import Block, Checkpoint, Shape, Tensor, lies_within
from pytest_accelsmoke.dtypes import DTYPES
from pytest_accelsmoke.results import Finding

METADATA = ".metadata"


class _Chunk(NamedTuple):
    offset: int
    length: int
    name: str
    origin: Shape

    @property
    def end(self) -> int:
        return self.offset + self.length


class _Window:
    """A part of a file, as zipfile wants to see a whole one."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._length)[whence] + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._length - self._position)
        self._file.seek(self._start + self._position)
        data = self._file.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data


def read_distributed(folder: Path, checkpoint: Checkpoint, with_blocks: bool) -> None:
    """Each chunk has an index of its own, and there may be a million. Only `with_blocks` are they opened."""
    checkpoint.format = "torch.distributed.checkpoint"
    index = folder / METADATA
    file_kind(index)
    with reading(index):
        check_header_size(index, index.stat().st_size)
        metadata = pickles.load(io.BytesIO(index.read_bytes())).state
        declared = _declared_tensors(metadata, checkpoint)
        files = _chunks_by_file(index, metadata)
        checkpoint.has_optimizer = any(map(names_optimizer, metadata["state_dict_metadata"]))
        paths = metadata.get("planner_data") or {}
        keys: dict[Key, str] = {_key(paths.get(name, [name])): name for name in declared}
    checkpoint.files.append(index)
    reader = _ChunkReader(checkpoint, declared)
    for path, chunks in files.items():
        with checkpoint.noting_damage(), reading(path):
            _check_size(path, files)
            checkpoint.files.append(path)
            if with_blocks:
                reader.read_file(path, chunks)
    if not with_blocks:
        checkpoint.could_not_check("copied, swapped or mixed-step shards of equal size: only a full verify opens them")
    elif not checkpoint.findings:
        checkpoint.findings += [*reader.copied_files(), *reader.files_of_other_steps()]
        checkpoint.could_not_check("swapped shards of equal layout, or one of another run: the files record neither")
        with reading(index):
            declared = {name: reader.assemble(name) for name in declared}
    names = pick_weights(list(keys), checkpoint)
    checkpoint.weights = {name: declared[keys[key]] for key, name in names.items()}
    checkpoint.moments = [(name, declared[name]) for key, name in keys.items() if is_moment(key)]


def _key(parts: Any) -> Key:
    return tuple(str(part) for part in parts if isinstance(part, (str, int)))


def _declared_tensors(metadata: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Tensor]:
    tensors = {}
    for name, entry in metadata["state_dict_metadata"].items():
        if entry.name == "TensorStorageMetadata":
            properties = entry.state["properties"].state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            if dtype.name in DTYPES:
                tensors[name.strip()] = Tensor(DTYPES[dtype.name], as_sizes(entry.state["size"]), ())
            else:
                checkpoint.opaque.add(name.strip())
    return tensors


def _chunks_by_file(index: Path, metadata: dict[str, Any]) -> dict[Path, list[_Chunk]]:
    files = defaultdict(list)
    for which, where in metadata["storage_data"].items():
        if where.state.get("transform_descriptors"):
            raise Damage("unsupported-layout", index, "lists compressed or otherwise transformed chunks")
        offset, length = as_sizes([where.state["offset"], where.state["length"]])
        chunk = _Chunk(offset, length, which.state["fqn"].strip(), as_sizes(which.state.get("offset") or ()))
        files[where.state["relative_path"].strip()].append(chunk)
    return {file_beside(index, name): sorted(chunks) for name, chunks in sorted(files.items())}


def _check_size(path: Path, files: dict[Path, list[_Chunk]]) -> None:
    if file_kind(path) == "safetensors":
        raise Damage("unsupported-layout", path, "holds a distributed checkpoint's chunks as safetensors")
    chunks = files[path]
    size, expected = path.stat().st_size, chunks[-1].end
    if size != expected and (owner := next((other for other in files if files[other][-1].end == size), None)):
        raise Damage("foreign-shard", path, f"has the size that {METADATA} expects of {owner.name}, not its own")
    if size < expected:
        name = next(chunk.name for chunk in chunks if chunk.end > size)
        raise Damage("cut-off-file", path, f"has {size} bytes of {expected} and ends in {name}", name)
    if size > expected:
        raise Damage("index-mismatch", path, f"has {size} bytes where {METADATA} expects {expected}")


class _ChunkReader:
    def __init__(self, checkpoint: Checkpoint, declared: dict[str, Tensor]) -> None:
        self._checkpoint, self._declared = checkpoint, declared
        self._blocks: dict[str, dict[Shape, Block]] = defaultdict(dict)
        self._steps: dict[Path, set[int]] = defaultdict(set)
        self._contents: dict[Path, dict[str, Block]] = defaultdict(dict)

    def read_file(self, path: Path, chunks: list[_Chunk]) -> None:
        with path.open("rb") as stream:
            for chunk in chunks:
                file = read_zip(path, cast(IO[bytes], _Window(stream, chunk.offset, chunk.length)), chunk.offset)
                self._checkpoint.storages += file.storages.values()
                if chunk.name.endswith(".step") and (step := file.number(file.root)) is not None:
                    self._steps[path].add(step)
                if (whole := self._declared.get(chunk.name)) is None:
                    continue
                part = file.tensor(file.root, chunk.name)
                if part is None or part.dtype != whole.dtype or not lies_within(chunk.origin, part.shape, whole.shape):
                    raise Damage("index-mismatch", path, f"holds another tensor in place of {chunk.name}", chunk.name)
                if part.numel:
                    self._blocks[chunk.name][chunk.origin] = part.blocks[0]
                    self._contents[path][chunk.name] = part.blocks[0]

    def copied_files(self) -> Iterator[Finding]:
        """Equal data under other names is a tie. Under the same names, it is one rank's part in two places."""
        first_with: dict[object, Path] = {}
        for path, blocks in self._contents.items():
            content = tuple((name, block.storage.crc or first_bytes(block)) for name, block in blocks.items())
            twin = first_with.setdefault(content, path)
            if twin != path and any(map(has_varied_values, blocks.values())):
                yield finding("duplicated-shard", f"{path.name} and {twin.name} hold the same data", path)

    def files_of_other_steps(self) -> Iterator[Finding]:
        """Parameters may have had different numbers of updates. That shows within a file, and ends the comparison."""
        comparable = all(len(steps) == 1 for steps in self._steps.values())
        if not comparable or self._contents.keys() - self._steps.keys():
            self._checkpoint.could_not_check("a shard of another step: not every file has one step count in it")
        if comparable:
            yield from odd_steps({path: max(steps) for path, steps in self._steps.items()})

    def assemble(self, name: str) -> Tensor:
        whole, blocks = self._declared[name], self._blocks[name]
        if (covered := sum(block.numel for block in blocks.values())) != whole.numel:
            index = self._checkpoint.files[0]
            raise Damage("index-mismatch", index, f"has chunks for {covered} of {whole.numel} values of {name}", name)
        return Tensor.of_chunks(whole.dtype, whole.shape, blocks)
