"""Gives each pair of operations its verdict, following errors along the flow of data."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_accelsmoke.operations.names import family_of
from pytest_accelsmoke.operations.tolerances import PEAK_FACTOR, tolerance_of, tolerance_of_result
from pytest_accelsmoke.precision.compare.align import align, module_of, pair_operands
from pytest_accelsmoke.precision.compare.conditioning import (
    MASK_SIZE,
    PERIODIC,
    cancellation,
    is_scaled,
    is_unstable,
    magnification,
    summary_margin,
)
from pytest_accelsmoke.precision.compare.coverage import RankCoverage, has_numbers
from pytest_accelsmoke.precision.compare.distance import Distance, Ruler
from pytest_accelsmoke.precision.compare.narrowing import (
    Narrowing,
    likeliest,
    narrowing_after,
    narrowing_of_input,
    narrowing_of_lone,
)
from pytest_accelsmoke.precision.compare.verdicts import Row
from pytest_accelsmoke.precision.compare.wording import (
    input_finding,
    narrowing_finding,
    operation_finding,
    unmatched_finding,
)
from pytest_accelsmoke.precision.dump import Operand, Operation
from pytest_accelsmoke.precision.findings import OperationFinding, Place

# How much a healthy operation may magnify the error of its inputs.
_GROWTH = 10
# An operation that magnifies it less than this has no excuse in its inputs.
_WELL_CONDITIONED = 3
# A forward result that a rounding has put this far off is as good as lost.
_FATAL_ERROR = 0.25


class _Lineage(NamedTuple):
    """What is known of a tensor from the operations that led to it."""

    # The error last measured on the way.
    error: float = 0.0
    # A reported difference lies upstream.
    tainted: bool = False
    # Its producer, if the other dump has no such operation.
    lone: Row | None = None
    # What the operations since the last measurement may add by healthy rounding.
    slack: float = 0.0
    # `error` cannot be seen in the tensor itself.
    masked: bool = False
    # Where one run rounded it to fewer bits than the other.
    narrowing: Narrowing | None = None


class _Inputs(NamedTuple):
    error: float
    identical: bool
    agree: bool
    tainted: bool
    narrowing: Narrowing | None


class _Result(NamedTuple):
    at_fault: bool
    distance: Distance
    dtype: str
    tolerance: float
    # Its error is a narrowing that it magnified.
    shows_loss: bool = False


class Judge:
    """Takes one rank's operations in order."""

    def __init__(self, folders: tuple[Path, Path]) -> None:
        self.rows: list[Row] = []
        self.findings: list[OperationFinding] = []
        self.coverage = RankCoverage()
        self._ruler = Ruler(*folders)
        self._lineages: tuple[dict[int, _Lineage], dict[int, _Lineage]] = {}, {}
        # The largest error so far, for tensors whose way through the run is not recorded.
        self._drift = 0.0
        # The dtypes whose rounding has parted the runs. All that follows carries it, whatever its own dtype.
        self._rounding: set[str | None] = set()
        # Each side's unmatched results that nothing has read, by index.
        self._loose_ends: tuple[dict[int | None, tuple[Operation, Row]], ...] = {}, {}

    def take_step(self, ours: list[Operation], theirs: list[Operation]) -> None:
        skipped = _is_skipped(ours) and _is_skipped(theirs)
        for a, b in align(ours, theirs):
            if skipped and a and b and (_overflows(a) or _overflows(b)):
                # Which sums overflow depends on their order, and both runs throw these gradients away.
                self.rows.append(Row(a.place, "unmeasured", dtype=_dtype(a)))
                self._remember(0, a, _Lineage(error=1.0))
            else:
                self._take(a, b)
        self._end_step()

    def _take(self, a: Operation | None, b: Operation | None) -> None:
        for loose_ends, operation in zip(self._loose_ends, (a, b), strict=True):
            for operand in operation.inputs if operation else ():
                loose_ends.pop(operand.producer, None)
        if a is not None and b is not None:
            self._take_pair(a, b)
        elif (lone := a or b) is not None:
            self._take_lone(lone, side=0 if a else 1)

    def _end_step(self) -> None:
        """Compares the results that a module reached by different operations, and that nothing went on to read."""
        ends: tuple[dict[object, tuple[Operation, Row]], ...] = tuple(
            {(module_of(op), op.outputs[0].shape): (op, row) for op, row in side.values()} for side in self._loose_ends
        )
        for key, (a, row) in ends[0].items():
            if key in ends[1]:
                self._judge_loose_ends(a, ends[1][key][0], row)
        self._loose_ends = {}, {}

    def _judge_loose_ends(self, a: Operation, b: Operation, row: Row) -> None:
        x, y = a.outputs[0], b.outputs[0]
        row.distance = self._ruler.distance(x, y)
        if row.distance is None:
            return
        for side, operation in enumerate((a, b)):
            self.coverage.note_compared(side, operation.place.number if has_numbers(x) else None)
        lineage = _merged([self._lineages[0][a.place.number], self._lineages[1][b.place.number]])
        row.only_in, row.dtype, row.tolerance = "", x.dtype, self._agreement(x, y)
        if row.distance.error <= row.tolerance:
            row.verdict = "pass"
        elif lineage.tainted or row.distance.error <= lineage.slack + _GROWTH * lineage.error:
            row.verdict = "inherited" if lineage.tainted else "drift"
        else:
            self._blame_lone(row, b.place, row.distance)

    def _take_lone(self, operation: Operation, side: int) -> None:
        row = Row(operation.place, "unmatched", only_in="AB"[side], dtype=_dtype(operation))
        self.rows.append(row)
        upstream = _merged([self._lineage(side, operand) for operand in operation.inputs])
        self._rounding.update([operation.rounding, *(output.dtype for output in operation.outputs)])
        slack = upstream.slack
        for output in operation.outputs:
            tolerance = tolerance_of([output.dtype, operation.rounding], output.elements)
            slack = max(slack, tolerance * cancellation(operation, output, inputs_identical=not upstream.error))
            if upstream.error and is_unstable(operation, output):
                slack = max(slack, 1.0)
        # A cast is seldom the culprit, so an unmatched operation before it keeps the blame.
        lone = upstream.lone if upstream.lone and operation.kind == "copy" else row
        narrowing = likeliest([upstream.narrowing, narrowing_of_lone(row, operation)])
        self._remember(side, operation, upstream._replace(lone=lone, slack=slack, narrowing=narrowing))
        self.coverage.add(side, operation, is_paired=False, is_compared=False)
        if operation.place.phase == "forward" and operation.outputs and operation.place.site.module:
            self._loose_ends[side][operation.place.number] = operation, row

    def _take_pair(self, a: Operation, b: Operation) -> None:
        row = Row(a.place, "unmeasured", dtype=_dtype(a))
        self.rows.append(row)
        inputs = self._judge_inputs(a, b, row)
        row.input_error = inputs.error
        results = [
            self._judge_output(a, b, x, y, apart, inputs)
            for x, y, apart in self._distances(a.outputs, b.outputs, a.place.op == b.place.op)
        ]
        tainted, error, masked = inputs.tainted, inputs.error, False
        if results:
            worst = max(results, key=lambda result: (result.at_fault, result.distance.error - result.tolerance))
            row.dtype, row.tolerance, row.distance = worst.dtype, worst.tolerance, worst.distance
            if worst.shows_loss and inputs.narrowing:
                tainted = worst.at_fault
                row.verdict = "inherited" if tainted else "drift"
                self._blame_narrowing(inputs.narrowing, a.place, worst)
            elif worst.at_fault:
                row.verdict, tainted = "differs", True
                self.findings.append(
                    operation_finding(a, b, worst.distance, worst.dtype, worst.tolerance, inputs.narrowing)
                )
            elif row.verdict != "differs":
                row.verdict = "pass" if worst.distance.error <= worst.tolerance else "inherited" if tainted else "drift"
            masked = any(output.summary and output.summary.min <= -MASK_SIZE for output in a.outputs)
            error = max(error if masked else 0.0, *(result.distance.error for result in results))
        self._drift = max(self._drift, error)
        self.coverage.add_pair(a, b, is_measured=bool(results))
        narrowing = narrowing_after(row, a, b, inputs.narrowing) if error or inputs.narrowing else None
        for side, operation in enumerate((a, b)):
            self._remember(side, operation, _Lineage(error, tainted, masked=masked, narrowing=narrowing))

    def _blame_narrowing(self, narrowing: Narrowing, shown_by: Place, result: _Result) -> None:
        if narrowing.row.verdict != "differs":
            self.findings.append(
                narrowing_finding(narrowing, shown_by, result.distance, "fail" if result.at_fault else "warn")
            )
        if result.at_fault:
            narrowing.row.verdict = "differs"

    def _distances(
        self, ours: list[Operand], theirs: list[Operand], in_order: bool
    ) -> Iterator[tuple[Operand, Operand, Distance]]:
        for x, y in pair_operands(ours, theirs, in_order=in_order):
            if (apart := self._ruler.distance(x, y)) is not None:
                yield x, y, apart

    def _judge_inputs(self, a: Operation, b: Operation, row: Row) -> _Inputs:
        upstream = _merged([self._lineage(side, x) for side, op in enumerate((a, b)) for x in op.inputs])
        tainted, agree, error = upstream.tainted, True, upstream.error if upstream.masked else 0.0
        for x, y, apart in self._distances(a.inputs, b.inputs, a.place.op == b.place.op):
            error = max(error, apart.error)
            if has_numbers(x):
                self.coverage.note_compared(0, x.producer)
                self.coverage.note_compared(1, y.producer)
            if apart.error > self._agreement(x, y):
                agree = False
                tainted = tainted or self._blame_input(row, x, y, apart)
        narrowing = upstream.narrowing or (narrowing_of_input(row, a, b) if error else None)
        # Summaries can hide an error that was seen a moment before.
        return _Inputs(error, not error and not upstream.error, agree, tainted, narrowing)

    def _judge_output(
        self, a: Operation, b: Operation, x: Operand, y: Operand, apart: Distance, inputs: _Inputs
    ) -> _Result:
        dtypes = {x.dtype, y.dtype, a.rounding, b.rounding, *(operand.dtype for operand in (*a.inputs, *b.inputs))}
        if not inputs.identical:
            dtypes |= self._rounding
        largest = max((operand.elements for operand in a.inputs), default=0)
        tolerance = tolerance_of_result(family_of(a.place.op), dtypes, x.shape, largest)
        if apart.error:
            self._rounding |= dtypes
        may_blame = inputs.agree and (inputs.identical or not inputs.tainted)
        at_fault = may_blame and apart.error > tolerance and self._is_at_fault(a, x, y, apart, tolerance, inputs)
        result = _Result(at_fault, apart, x.dtype, tolerance)
        if inputs.identical or inputs.tainted or a.place.phase != "forward" or math.isinf(apart.error):
            return result
        return _with_magnification(result, a, x, inputs)

    def _is_at_fault(
        self, operation: Operation, x: Operand, y: Operand, apart: Distance, tolerance: float, inputs: _Inputs
    ) -> bool:
        """Whether an output that is out of tolerance is further out than healthy noise can take it."""
        if not is_scaled(x, y):
            if not inputs.identical and is_unstable(operation, x):
                return False
            if self._drift and not apart.from_values:
                tolerance *= summary_margin(x)
        allowed = tolerance * cancellation(operation, x, inputs_identical=inputs.identical) + _GROWTH * inputs.error
        # Single elements of noisy inputs stray further than the whole.
        error = apart.error if inputs.identical else max(apart.overall, apart.peak / PEAK_FACTOR**2)
        return error > allowed or math.isinf(error)

    def _blame_input(self, row: Row, x: Operand, y: Operand, apart: Distance) -> bool:
        """Reports an input that differs by more than its history explains, and says whether it did."""
        if x.producer is None and y.producer is None and self.findings:
            return True  # It may well come from those, by a way that was not recorded.
        ours, theirs = self._lineage(0, x), self._lineage(1, y)
        lineage = _merged([theirs, ours])
        tolerance = self._agreement(x, y)
        if lineage.lone is not None:
            explained = lineage.slack + _GROWTH * lineage.error
        elif not tolerance or not (self._drift or lineage.error):
            explained = math.inf if lineage.error else 0.0
        else:
            # A part of a tensor can be further off than the whole, and a collective brings other ranks' drift.
            explained = _GROWTH * (lineage.error + tolerance) + min(_GROWTH * self._drift, 0.5)
        if apart.error <= explained or (lineage.error and math.isinf(apart.error)):
            return False
        if lineage.lone is not None:
            lineage.lone.dtype, lineage.lone.tolerance = x.dtype, tolerance
            self._blame_lone(lineage.lone, theirs.lone.place if ours.lone and theirs.lone else None, apart)
        else:
            row.verdict = "differs"
            self.findings.append(input_finding(row.place, x, apart))
        return True

    def _blame_lone(self, row: Row, counterpart: Place | None, apart: Distance) -> None:
        if row.verdict != "differs":
            row.verdict, row.distance = "differs", apart
            self.findings.append(unmatched_finding(row.place, row.only_in, counterpart, apart))

    def _agreement(self, x: Operand, y: Operand) -> float:
        own = tolerance_of([x.dtype, y.dtype], x.elements)
        return own and max(own, tolerance_of(self._rounding, x.elements))

    def _lineage(self, side: int, operand: Operand) -> _Lineage:
        return _Lineage() if operand.producer is None else self._lineages[side].get(operand.producer, _Lineage())

    def _remember(self, side: int, operation: Operation, lineage: _Lineage) -> None:
        # The parts of a `_foreach` operation share one index.
        known = self._lineages[side].get(operation.place.number)
        self._lineages[side][operation.place.number] = lineage if known is None else _merged([known, lineage])


def _merged(lineages: list[_Lineage]) -> _Lineage:
    return _Lineage(
        max((lineage.error for lineage in lineages), default=0.0),
        any(lineage.tainted for lineage in lineages),
        next((lineage.lone for lineage in reversed(lineages) if lineage.lone), None),
        max((lineage.slack for lineage in lineages), default=0.0),
        any(lineage.masked for lineage in lineages),
        likeliest(lineage.narrowing for lineage in lineages),
    )


def _with_magnification(result: _Result, operation: Operation, output: Operand, inputs: _Inputs) -> _Result:
    """Clear an operation that only magnifies the error of its inputs, and say whether it shows a narrowing."""
    apart, tolerance = result.distance, result.tolerance
    input_error = inputs.error
    if not apart.from_values:
        # Summaries hide most of a rounding, so its size is taken from the dtype where that is known.
        unseen = inputs.narrowing.spacing / 4 if inputs.narrowing else input_error * summary_margin(output)
        input_error = max(input_error, unseen)
    factor = magnification(operation, output)
    if factor <= _WELL_CONDITIONED or apart.error > tolerance + _WELL_CONDITIONED * factor * input_error:
        return result
    if inputs.narrowing is None:
        return result._replace(at_fault=False)
    is_periodic = family_of(operation.place.op) in PERIODIC
    # A wrong phase leaves the summary of a wave as it was.
    error = max(apart.error, factor * input_error if is_periodic and not apart.from_values else 0.0)
    is_fatal = result.at_fault or (error > _FATAL_ERROR and (is_periodic or inputs.agree))
    return result._replace(at_fault=is_fatal, shows_loss=is_fatal or (inputs.agree and error > _GROWTH * tolerance))


def _overflows(operation: Operation) -> bool:
    summaries = (operand.summary for operand in (*operation.inputs, *operation.outputs))
    in_model = operation.place.phase == "forward" and operation.place.site.module
    return not in_model and any(summary and (summary.nan or summary.inf) for summary in summaries)


def _is_skipped(step: list[Operation]) -> bool:
    """Whether a loss scaler found its gradients not finite."""
    return any("non_finite_check" in operation.place.op and _overflows(operation) for operation in step)


def _dtype(operation: Operation) -> str:
    return next((operand.dtype for operand in (*operation.outputs, *operation.inputs)), "")
