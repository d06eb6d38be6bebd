"""One `torch.save` for each FSDP rank, such as `model_world_size_8_rank_3.pt`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from pytest_accelsmoke.checkpoints.findings import Damage, any_failure, finding
from pytest_accelsmoke.checkpoints.formats.file_names import RankFamily, rank_name
from pytest_accelsmoke.checkpoints.formats.opening import reading
from pytest_accelsmoke.checkpoints.formats.rank_checks import odd_steps
from pytest_accelsmoke.checkpoints.formats.sharded_tensors import RankPart, rank_part
from pytest_accelsmoke.checkpoints.formats.state_dicts import add_moments, pick_weights, recorded_step, tensor_entries
from pytest_accelsmoke.checkpoints.formats.torch_file import TorchFile, first_bytes, has_varied_values, read_torch_file
from pytest_accelsmoke.checkpoints.keys import fold, listed, number_ranges
from pytest_accelsmoke.checkpoints.tensors import Block, Checkpoint, Shape, Tensor, lies_within
from pytest_accelsmoke.results import Finding

Families = dict[RankFamily, dict[int, Path]]
# A plain tensor, a part of a distributed one, or None for a kind that is not read.
_Held = Tensor | RankPart | None


def rank_families(paths: Iterable[Path]) -> Families:
    families: Families = defaultdict(dict)
    for path in paths:
        if parsed := rank_name(path.name):
            families[parsed[0]][parsed[1]] = path
    return {family: dict(sorted(files.items())) for family, files in families.items()}


def check_ranks(family: RankFamily, files: dict[int, Path], at_least: int = 0) -> Iterator[Finding]:
    """Find the ranks that have no file, and the files of ranks that cannot exist."""
    ranks = family.ranks or max(at_least, max(files) + 1)
    if missing := [rank for rank in range(ranks) if rank not in files]:
        names = [family.name_of(rank) for rank in missing]
        which = f"rank{'s' * (len(missing) > 1)} {number_ranges(missing)} of {ranks}"
        yield finding("missing-file", f"{listed(names, 3)} ({which})", files[min(files)].with_name(names[0]))
    for rank, path in files.items():
        if rank >= ranks:
            yield finding("foreign-shard", f"{path.name} is of rank {rank}, in a save of {ranks} ranks", path)


def saved_rank(file: TorchFile) -> int | None:
    """Return the rank in the name that a file was saved under."""
    parsed = rank_name(f"{file.saved_as}.pt")
    return parsed[1] if parsed else None


def misplaced_ranks(saved_by: dict[Path, int | None]) -> Iterator[Finding]:
    """Find the files that were saved by another rank than their name says."""
    for path, true_rank in saved_by.items():
        if (parsed := rank_name(path.name)) and true_rank not in (None, parsed[1]):
            code = "duplicated-shard" if list(saved_by.values()).count(true_rank) > 1 else "swapped-shard"
            yield finding(code, f"{path.name} was saved by rank {true_rank}", path)


def read_rank_files(family: RankFamily, files: dict[int, Path], checkpoint: Checkpoint) -> None:
    checkpoint.format = "FSDP rank files"
    held: dict[Path, dict[str, _Held]] = {}
    saved_by: dict[Path, int | None] = {}
    steps: dict[Path, int | None] = {}
    ranks = 0
    for rank, path in files.items():
        with checkpoint.noting_damage(), reading(path):
            file = read_torch_file(path, checkpoint)
            held[path] = _read_weights(file, rank, checkpoint)
            parts = [part for part in held[path].values() if isinstance(part, RankPart)]
            ranks = max([ranks, *(part.ranks for part in parts)])
            saved_by[path] = saved_rank(file)
            if saved_by[path] is None and parts:
                saved_by[path] = parts[0].saved_by
            steps[path] = checkpoint.step = recorded_step(file)
    checkpoint.findings += [*check_ranks(family, files, ranks), *misplaced_ranks(saved_by), *odd_steps(steps)]
    checkpoint.has_optimizer = bool(checkpoint.moments)
    if None in steps.values() and len(files) > 1:
        checkpoint.could_not_check("a rank's weights of another step or run: these files record neither")
    if any_failure(checkpoint.findings):
        return
    if ranks or _same_everywhere(held):
        _join_all(held, checkpoint)
        return
    checkpoint.merge_obstacle = "plain tensors that differ by rank, since nothing records how they were cut"
    checkpoint.weights = {
        f"rank{rank}.{name}": tensor
        for rank, path in files.items()
        for name, tensor in held[path].items()
        if isinstance(tensor, Tensor) and tensor.numel
    }


def _read_weights(file: TorchFile, rank: int, checkpoint: Checkpoint) -> dict[str, _Held]:
    entries = tensor_entries(file.root)
    add_moments(file, file.root, checkpoint)
    return {
        name: rank_part(file, entries[key], name, rank) or file.tensor(entries[key], name)
        for key, name in pick_weights(list(entries), checkpoint).items()
    }


def _same_everywhere(held: dict[Path, dict[str, _Held]]) -> bool:
    """Whether each rank saved the same whole parameters, as under DDP. A batch norm's statistics are its own."""
    contents = {
        tuple(
            (name, tensor.shape, tensor.blocks[0].storage.crc, first_bytes(tensor.blocks[0]))
            for name, tensor in tensors.items()
            if isinstance(tensor, Tensor) and ".running_" not in f".{name}"
        )
        for tensors in held.values()
    }
    return len(contents) == 1


def _join_all(held: dict[Path, dict[str, _Held]], checkpoint: Checkpoint) -> None:
    first, *others = held
    for path in others:
        if odd := held[path].keys() ^ held[first].keys():
            raise Damage("foreign-shard", path, f"and {first.name} differ in their keys, {listed(fold(odd), 3)}")
    for name, own in held[first].items():
        parts = {path: part for path, tensors in held.items() if isinstance(part := tensors[name], RankPart)}
        if parts:
            with reading(first):
                checkpoint.weights[name] = _join(name, _with_true_shape(parts))
        elif isinstance(own, Tensor):
            checkpoint.weights[name] = own  # A buffer, which FSDP too takes from rank 0.
        else:
            checkpoint.opaque.add(name)


def _with_true_shape(parts: dict[Path, RankPart]) -> dict[Path, RankPart]:
    """DTensor.from_local takes all ranks' parts to be as large as its own, so with uneven ones each guesses wrong."""
    if len({part.shape for part in parts.values()}) == 1:
        return parts
    guesses = [part.shape for part in parts.values()]
    axis = next((axis for axis, sizes in enumerate(zip(*guesses, strict=True)) if len(set(sizes)) > 1), 0)
    lengths = [sum(piece.shape[axis] for piece in part.pieces.values()) for part in parts.values()]
    if [guess[axis] for guess in guesses] != [length * len(parts) for length in lengths]:
        return parts

    def along(shape: Shape, value: int) -> Shape:
        return (*shape[:axis], value, *shape[axis + 1 :])

    return {
        path: replace(
            part,
            shape=along(part.shape, sum(lengths)),
            pieces={along(origin, sum(lengths[:index])): piece for origin, piece in part.pieces.items()},
        )
        for index, (path, part) in enumerate(parts.items())
    }


def _join(name: str, parts: dict[Path, RankPart]) -> Tensor:
    first = next(iter(parts))
    shape = parts[first].shape
    blocks: dict[Shape, Block] = {}
    for path, part in parts.items():
        for origin, piece in part.pieces.items():
            if not piece.numel:
                continue
            block = piece.blocks[0]
            usual = next(iter(blocks.values()), block).dtype
            if part.shape != shape or block.dtype != usual or not lies_within(origin, block.shape, shape):
                raise Damage("foreign-shard", path, f"has {name} in another shape or dtype than {first.name}", name)
            twin = blocks.setdefault(origin, block)
            if twin is not block and has_varied_values(block) and first_bytes(twin) != first_bytes(block):
                raise Damage("foreign-shard", path, f"and {twin.storage.path.name} disagree on {name}", name)
    if not blocks:
        raise Damage("no-weights", first, f"and the other ranks' files have no values for {name}", name)
    whole = Tensor.of_chunks(next(iter(blocks.values())).dtype, shape, blocks)
    if (covered := sum(block.numel for block in blocks.values())) != whole.numel:
        detail = f"and the other ranks' files hold {covered} of the {whole.numel} values of {name}"
        raise Damage("missing-file" if covered < whole.numel else "foreign-shard", first, detail, name)
    return whole
