"""How two checkpoints differ, whatever their formats."""

import math
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from pytest_accelsmoke.checkpoints.causes import COMPUTED_BUFFER
from pytest_accelsmoke.checkpoints.findings import Damage, any_failure, finding
from pytest_accelsmoke.checkpoints.folders import has_variant
from pytest_accelsmoke.checkpoints.keys import align, fold, listed
from pytest_accelsmoke.checkpoints.locate import open_checkpoint
from pytest_accelsmoke.checkpoints.progress import Progress
from pytest_accelsmoke.checkpoints.report import Report, facts, faultless
from pytest_accelsmoke.checkpoints.same_model import compare_configs, with_legacy_renames, with_model_renames, with_ties
from pytest_accelsmoke.checkpoints.tensors import Checkpoint, Tensor
from pytest_accelsmoke.checkpoints.values import all_finite, read_bits, same_bits, to_numbers
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted

CHUNK_ELEMENTS = 1 << 17
ROWS_SHOWN = 20

_EMBEDDING = re.compile(r"embed|wte|shared")


@dataclass
class DiffOptions:
    atol: float = 0.0
    rtol: float = 0.0
    keys_only: bool = False
    subset: bool = False
    tag: str | None = None
    variant: str | None = None


@dataclass
class Difference:
    """Of one tensor. NaN or infinity against anything else counts as an infinite difference."""

    name: str
    mean_abs: float = 0.0
    max_abs: float = 0.0
    within_tolerance: bool = True
    finite: bool = True


def diff(path_a: Path, path_b: Path, options: DiffOptions) -> Report:
    a, b = _open_both([path_a, path_b], options)
    sides = (("A", a), ("B", b))
    findings = [
        replace(found, message=f"{found.message} (in {label})") for label, side in sides for found in side.findings
    ]
    details: dict[str, object] = {"a": facts(a), "b": facts(b)}
    if any_failure(findings):
        return Report(False, "NOT COMPARED: a checkpoint cannot be read", findings, details=details)
    not_checked = ["values: --keys-only reads no weights" if options.keys_only else "CRCs: `verify` checks them"]
    not_checked += [f"in {label}, {entry}" for label, side in sides for entry in side.left_out]
    try:
        findings += compare_configs(a, b)
        a, b = _under_the_same_names(a, b, options, findings, not_checked)
    except Damage as damage:
        return Report(False, "NOT COMPARED: a checkpoint cannot be read", [damage.finding], details=details)
    left, right = with_ties(a), with_ties(b)
    alignment = align(left, right)
    if prefixes := alignment.describe("A", "B"):
        findings.append(finding("prefix-aligned", prefixes))
    pairs = {name: (left[name], right[other]) for name, other in alignment.pairs.items()}
    comparable = (
        {} if options.keys_only else {name: both for name, both in pairs.items() if both[0].shape == both[1].shape}
    )
    try:
        only_a = _unpaired("A", a, set(alignment.pairs), findings, read_values=not options.keys_only)
        only_b = _unpaired("B", b, set(alignment.pairs.values()), findings, read_values=not options.keys_only)
        differences = _compare_all(comparable, options)
    except Damage as damage:
        return Report(False, "NOT COMPARED: a checkpoint cannot be read", [damage.finding], details=details)
    findings += _key_findings(only_a, only_b, alignment.pairs, options.subset)
    findings += _layout_findings(pairs) + _value_findings(differences)
    if opaque := a.opaque | b.opaque:
        findings.append(finding("unsupported-layout", f"{listed(fold(opaque))} are not dense tensors"))
    details |= {
        "prefix_a": alignment.left_prefix,
        "prefix_b": alignment.right_prefix,
        "only_in_a": only_a,
        "only_in_b": only_b,
        "common": len(pairs),
        "tensors": [_json_row(difference) for difference in differences],
    }
    equal = faultless(findings)
    counts = f"{counted(len(pairs), 'tensor')} in common, {len(only_a)} only in A, {len(only_b)} only in B"
    verdict = "DIFFERENT" if not equal else "SAME KEYS" if options.keys_only else "EQUAL"
    if differences:
        counts += f"; largest difference {differences[0].max_abs:.3g}"
    return Report(equal, f"{verdict}: {counts}", findings, not_checked, details, _table(differences))


def _open_both(paths: list[Path], options: DiffOptions) -> list[Checkpoint]:
    """A tag or a variant applies to whichever side has it."""
    tags = [options.tag if options.tag and (path / options.tag).is_dir() else None for path in paths]
    if options.tag and not any(tags):
        raise InputError(f"neither {paths[0]} nor {paths[1]} has the tag {options.tag}")
    variants = [options.variant if options.variant and has_variant(path, options.variant) else None for path in paths]
    if options.variant and not any(variants):
        raise InputError(f"neither {paths[0]} nor {paths[1]} has the variant {options.variant}")
    return [
        open_checkpoint(path, tag, with_blocks=not options.keys_only, variant=variant)
        for path, tag, variant in zip(paths, tags, variants, strict=True)
    ]


def _under_the_same_names(
    a: Checkpoint, b: Checkpoint, options: DiffOptions, findings: list[Finding], not_checked: list[str]
) -> tuple[Checkpoint, Checkpoint]:
    """Building a model takes torch and seconds, so it is done only if the keys would otherwise differ."""

    def differ_in_keys(a: Checkpoint, b: Checkpoint) -> bool:
        left, right = with_ties(a), with_ties(b)
        pairs = align(left, right).pairs
        return bool(
            any(left[name].shape != right[other].shape for name, other in pairs.items())
            or _unpaired("B", b, set(pairs.values()), [], not options.keys_only)
            or (not options.subset and _unpaired("A", a, set(pairs), [], not options.keys_only))
        )

    before = a, b
    a, b = with_legacy_renames(a, b) or (a, b)
    if differ_in_keys(a, b):
        try:
            a, b = with_model_renames(a, b, not options.keys_only) or (a, b)
        except InputError as error:
            not_checked.append(f"whether transformers renames some keys on load: {error}")
    for label, old, new in zip("AB", before, (a, b), strict=True):
        if gone := with_ties(old).keys() - with_ties(new).keys():
            findings.append(finding("renamed-keys", f"in {label}, {listed(fold(gone), 3)}"))
    return a, b


def _unpaired(
    label: str, checkpoint: Checkpoint, paired: set[str], findings: list[Finding], read_values: bool
) -> list[str]:
    """The names that the other side lacks. A second name for a tensor that it has is only noted."""
    common = {name: tensor for name, tensor in with_ties(checkpoint).items() if name in paired and tensor.blocks}
    shared = set(common.values())
    alone = {name: tensor for name, tensor in checkpoint.weights.items() if name not in paired}
    # A distributed checkpoint, or a save of cloned tensors, writes a tied embedding twice and records no tie.
    embeddings = [tensor for name, tensor in common.items() if len(tensor.shape) == 2 and _EMBEDDING.search(name)]
    tied = [
        name
        for name, tensor in alone.items()
        if tensor.numel
        and (tensor in shared or (read_values and any(same_bits(tensor, embedding) for embedding in embeddings)))
    ]
    if tied:
        findings.append(finding("tied-key", f"only {label} names {listed(tied)}"))
    # Releases of a model differ in which of these they save. GPT-2's causal mask is called `bias`.
    computed = {
        name
        for name, tensor in alone.items()
        if COMPUTED_BUFFER.search(name)
        or f".{name}".endswith(tuple(f".{each}" for each in checkpoint.computed))
        or (name.endswith((".attn.bias", ".attention.bias")) and len(tensor.shape) == 4)
    }
    if computed and paired:
        findings.append(finding("stale-buffers", f"only {label} has {listed(fold(computed), 3)}", fix=""))
    return sorted(alone.keys() - set(tied) - (computed if paired else set()))


def _key_findings(only_a: list[str], only_b: list[str], pairs: dict[str, str], subset: bool) -> list[Finding]:
    lists = [
        f"{listed(fold(names, common))} ({counted(len(names), 'key')})"
        for names, common in ((only_a, pairs.keys()), (only_b, pairs.values()))
    ]
    if only_a and pairs and not only_b:
        detail = f"it has {len(pairs)} of {len(pairs) + len(only_a)} keys; only in A are {lists[0]}"
        return [finding("subset", detail, severity="note", fix="") if subset else finding("subset", detail)]
    findings: list[Finding] = [finding("only-in-a", lists[0])] if only_a else []
    if only_b:
        fix = "A is a subset of B. To accept that, swap them and pass --subset." if pairs and not only_a else ""
        findings.append(finding("only-in-b", lists[1], fix=fix))
    return findings


def _layout_findings(pairs: dict[str, tuple[Tensor, Tensor]]) -> list[Finding]:
    """One finding for all tensors that differ in the same way."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for name, (a, b) in pairs.items():
        if a.shape != b.shape:
            groups.setdefault(("shape-mismatch", str(list(a.shape)), str(list(b.shape))), []).append(name)
        if a.dtype != b.dtype:
            groups.setdefault(("dtype-differs", a.dtype.name, b.dtype.name), []).append(name)
    findings: list[Finding] = []
    for (code, in_a, in_b), names in groups.items():
        which = listed(fold(names, pairs.keys() - set(names)))
        findings.append(finding(code, f"{in_a} in A and {in_b} in B, for {which}", tensor=names[0], fix=""))
    return findings


def _compare_all(pairs: dict[str, tuple[Tensor, Tensor]], options: DiffOptions) -> list[Difference]:
    with Progress("comparing", sum(a.nbytes for a, _ in pairs.values())) as progress:
        differences = [_compare(name, a, b, options, progress) for name, (a, b) in pairs.items()]
    return sorted(differences, key=lambda difference: (-difference.max_abs, -difference.mean_abs))


def _compare(name: str, a: Tensor, b: Tensor, options: DiffOptions, progress: Progress) -> Difference:
    result = Difference(name)
    for start in range(0, a.numel, CHUNK_ELEMENTS):
        stop = min(a.numel, start + CHUNK_ELEMENTS)
        bits_a, bits_b = read_bits(a, start, stop), read_bits(b, start, stop)
        progress.advance(bits_a.nbytes)
        finite = all_finite(bits_a, a.dtype) and all_finite(bits_b, b.dtype)
        result.finite &= finite
        if a.dtype == b.dtype and np.array_equal(bits_a, bits_b):
            continue
        x, y = to_numbers(bits_a, a.dtype), to_numbers(bits_b, b.dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = np.abs(np.subtract(x, y, dtype=np.result_type(x, y, np.float64)))
            if x.dtype.kind in "iu" and y.dtype.kind in "iu":
                gaps = np.maximum(gaps, x != y)  # Large integers may be one float64.
            if not finite:
                gaps[np.isnan(gaps)] = np.inf
                gaps[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
            allowed = options.atol + options.rtol * np.abs(y.astype(gaps.dtype)) if options.rtol else options.atol
            largest = float(gaps.max())
            result.within_tolerance &= math.isfinite(largest) and not (gaps > allowed).any()
            result.mean_abs += float(gaps.sum()) / a.numel
        result.max_abs = max(result.max_abs, largest)
    return result


def _value_findings(differences: list[Difference]) -> list[Finding]:
    findings: list[Finding] = []
    if beyond := [difference for difference in differences if not difference.within_tolerance]:
        worst = beyond[0]
        detail = f"{len(beyond)} of {counted(len(differences), 'tensor')}; the worst is {worst.name}"
        sizes = f"largest {worst.max_abs:.3g}, mean {worst.mean_abs:.3g}"
        findings.append(finding("values-differ", f"{detail} ({sizes})", tensor=worst.name))
    if names := [difference.name for difference in differences if not difference.finite]:
        findings.append(finding("non-finite", listed(names), tensor=names[0], severity="note", fix=""))
    return findings


def _json_row(difference: Difference) -> dict[str, object]:
    return {key: None if value == math.inf else value for key, value in asdict(difference).items()}


def _table(differences: list[Difference]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [
        (f"{each.max_abs:.3e}", f"{each.mean_abs:.3e}", each.name) for each in differences if each.max_abs
    ]
    if len(rows) > ROWS_SHOWN:
        rows[ROWS_SHOWN:] = [("", "", f"and {len(rows) - ROWS_SHOWN} more; --json lists all")]
    return [("largest", "mean", "tensor"), *rows] if rows else []
