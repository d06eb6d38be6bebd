"""Runs parts of the workload, or the user's own step, before the judges."""

import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pytest_accelsmoke.analysis.trace import GROUPS, Entry, Scrutiny, Trace
from pytest_accelsmoke.checks.target import Target, torch_dtype
from pytest_accelsmoke.checks.workload.bench import Bench
from pytest_accelsmoke.checks.workload.parts import Part, quick_parts, thorough_parts
from pytest_accelsmoke.dtypes import SHORT_NAMES
from pytest_accelsmoke.operations.assessment import MARGIN
from pytest_accelsmoke.operations.calls import describe
from pytest_accelsmoke.operations.determinism import group_of
from pytest_accelsmoke.operations.digests import checksum
from pytest_accelsmoke.operations.judge import Judge, Repeats
from pytest_accelsmoke.operations.lacking import is_lack
from pytest_accelsmoke.operations.reference import Deviation, relative_error
from pytest_accelsmoke.operations.tensors import past_other_modes
from pytest_accelsmoke.operations.tolerances import tolerance_of
from pytest_accelsmoke.text import one_line

# Where each new operation is compiled first, no more are started after this time.
COMPILING_SECONDS = 120.0
# The errors of a whole graph's operations add up.
_WHOLE_GRAPH_FACTOR = 4


class Depth(NamedTuple):
    parts: Callable[[Sequence[str], Sequence[str], bool], list[Part]]
    repeats: Repeats
    # How often a lazy back end runs its graph.
    passes: int
    # Siblings share the reference out among them. Otherwise only a device without one gets it.
    always_references: bool


# Fifty calls meet a fault that strikes every fiftieth. Two hundred miss one that does so at random once in 57 runs.
QUICK = Depth(quick_parts, Repeats(operator=50, dtype=1, other=0, cheap_only=True), passes=2, always_references=False)
THOROUGH = Depth(thorough_parts, Repeats(operator=200, dtype=10, other=1), passes=50, always_references=True)
_ONCE = Repeats(operator=1, dtype=1, other=0)


class _OutOfTime(Exception):
    pass


def prepare() -> None:
    """Do once, before the workers are forked, what each would do first. It runs no tensor operation."""
    for operator in (torch.ops.aten.equal.default, torch.ops.aten.add_.Tensor):
        described = describe(operator)
        if described is not None:
            group_of(described.family, described.kind)


def run_workload(device: Target, depth: Depth) -> None:
    """Leave the trace of one pass in `device.seen`."""
    traits, scrutiny = device.traits, device.scrutiny
    if not (depth.always_references or scrutiny.reference_share == (0, 1)):
        scrutiny = replace(scrutiny, reference_share=None)
    parts = depth.parts(device.dtypes, traits.kernels.products, traits.is_lazy)
    if not traits.is_lazy:
        device.seen.trace = run_operations(device, scrutiny, parts, depth.repeats)
        return
    trace = _run_graph_of_possible_parts(device, scrutiny, parts, depth.passes)
    if scrutiny.is_second_look:
        each = run_operations(device, scrutiny, parts, _ONCE)
        trace = replace(each, entries=each.entries + trace.entries, lacking=each.lacking | trace.lacking)
    device.seen.trace = trace


def run_operations(device: Target, scrutiny: Scrutiny, parts: Sequence[Part], repeats: Repeats) -> Trace:
    """Judge each operation of each part."""
    began = time.monotonic()

    def before_each() -> bool:
        if device.traits.compiles_first:
            if time.monotonic() - began > COMPILING_SECONDS:
                raise _OutOfTime
            device.backend.dispatch(device.torch)
            device.still_working(judge.part)
        return True

    judge = Judge(device.torch, device.traits.kernels, scrutiny, repeats, before_each)
    error = None
    for part in parts:
        device.still_working(part.name)
        judge.part = part.name
        # Seeding every kind of device takes longer than a part does on the host.
        (torch.default_generator if device.torch.type == "cpu" else torch).manual_seed(0)
        try:
            with judge:
                part.function(_bench(device, part))
        except _OutOfTime:
            judge.lacking[part.name] = f"compiling its operations took over {COMPILING_SECONDS:g} s"
        except Exception as raised:
            if _is_refusal(part, raised):
                judge.lacking[part.name] = one_line(str(raised), 100)
            elif scrutiny.raises:
                raise
            else:
                # It may follow from a wrong value, such as an index, whose source the trace can still name.
                error = error or f"{part.name}: {type(raised).__name__}"
    device.synchronize()
    return replace(judge.trace(), error=error)


def _is_refusal(part: Part, error: Exception) -> bool:
    refusals = (RuntimeError, TypeError, ValueError, AttributeError) if part.is_optional else ()
    return is_lack(error) or (isinstance(error, refusals) and "out of memory" not in str(error))


def _run_graph_of_possible_parts(device: Target, scrutiny: Scrutiny, parts: Sequence[Part], passes: int) -> Trace:
    """Leave out each part with an operation that the back end lacks. If that is all of them, the error stands."""
    try:
        return run_graph(device, scrutiny, parts, passes)
    except RuntimeError as error:
        if not is_lack(error):
            raise
    lacking = {}
    for part in parts:
        try:
            _graph_results(device, [part])
        except RuntimeError as error:
            if not is_lack(error):
                raise
            lacking[part.name] = one_line(str(error), 100)
    possible = [part for part in parts if part.name not in lacking]
    return replace(run_graph(device, scrutiny, possible or parts, passes), lacking=lacking)


def run_graph(device: Target, scrutiny: Scrutiny, parts: Sequence[Part], passes: int) -> Trace:
    """Judge the results of all parts, computed as one graph. That is compiled once, and run `passes` times."""
    device.step(", ".join(part.title for part in parts))
    described, first = _graph_results(device, parts)
    odd = [0] * len(first)
    counts = device.traits.kernels.deterministic >= GROUPS - {"random"}
    for number in range(1, passes if counts else 0):
        device.still_working(f"pass {number + 1} of {passes}")
        for at, (once, again) in enumerate(zip(first, _graph_results(device, parts)[1], strict=True)):
            odd[at] += checksum(once) != checksum(again)
    entries = [
        entry._replace(
            inputs=zlib.crc32(str(entry).encode()), outputs=checksum(values), repeats=passes - 1, odd_repeats=n
        )
        if counts
        else entry
        for entry, values, n in zip(described, first, odd, strict=True)
    ]
    share = scrutiny.reference_share
    if not counts or (share is not None and share[0] == 0):
        device.step("the same on the host, in float64")
        entries = list(map(_compared, entries, first, *zip(*_references(device, parts), strict=True)))
    return Trace(entries, is_indirect=True)


def _graph_results(device: Target, parts: Sequence[Part]) -> tuple[list[Entry], list[Tensor]]:
    named = [(part, *result) for part in parts for result in part.function(_bench(device, part)).items()]
    # Joined, since reading a view would compile one more graph.
    joined = device.fetch(torch.cat([values.detach().float().flatten() for _, _, values in named]))
    entries = [Entry(name, SHORT_NAMES[part.dtype], tuple(values.shape), part.name) for part, name, values in named]
    return entries, list(joined.split([values.numel() for _, _, values in named]))


def _references(device: Target, parts: Sequence[Part]) -> list[tuple[Tensor, float]]:
    """Each result in float64, with its tolerance."""
    found = []
    with past_other_modes():
        for part in parts:
            bench = replace(
                _bench(device, part), device=torch.device("cpu"), dtype=torch.float64, storage=torch.float64
            )
            formats = SHORT_NAMES[part.dtype], device.traits.kernels.accuracy
            for values in part.function(bench).values():
                tolerance = _WHOLE_GRAPH_FACTOR * MARGIN * tolerance_of(formats, values.numel())
                found.append((values.detach().flatten(), tolerance))
    return found


def _compared(entry: Entry, values: Tensor, exact: Tensor, tolerance: float) -> Entry:
    with past_other_modes():
        deviation = Deviation(0, entry.dtype, relative_error(values, exact), tolerance)
    # It is only a reason to look at each operation: nobody can say how far the errors of a whole step may add up.
    mismatch = str(deviation) if deviation.ratio > 1 else ""
    return entry._replace(error=deviation.ratio, tolerance=tolerance, mismatch=mismatch, trusts_reference=False)


def _bench(device: Target, part: Part) -> Bench:
    traits = device.traits
    return Bench(
        device.torch,
        torch_dtype(part.dtype),
        # Elsewhere each result must come to the host, or be compiled for.
        is_large=traits.kernels.digests_on_device and bool(device.size(large=True, small=False)),
        is_one_graph=traits.is_lazy,
        has_narrow_range=traits.matmul_rounding == "fp16",
    )
