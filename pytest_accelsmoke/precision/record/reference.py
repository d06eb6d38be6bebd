"""Judges each operation against its repetition on the host in float64."""

from collections import Counter

from pytest_accelsmoke.operations.reference import first_mismatch, has_one_answer
from pytest_accelsmoke.operations.replay import CannotReplay, Replay
from pytest_accelsmoke.precision.coverage import Coverage
from pytest_accelsmoke.precision.findings import OperationFinding, finding_at, remark
from pytest_accelsmoke.precision.record.calls import RecordedCall
from pytest_accelsmoke.precision.record.scaling import LossScaling
from pytest_accelsmoke.text import counted

MAX_FINDINGS = 100


class ReferenceCheck:
    def __init__(self, scaling: LossScaling, coverage: Coverage) -> None:
        self._coverage = coverage
        self._scaling = scaling
        # One for each operation and line, however many steps repeat it.
        self._found: dict[object, OperationFinding] = {}
        self._unchecked: Counter[str] = Counter()

    @property
    def findings(self) -> list[OperationFinding]:
        if not self._unchecked:
            return [*self._found.values()]
        message = (
            f"{counted(self._unchecked.total(), 'operation')} not repeated: they are random, collective, not unique or "
            f"without a float64 kernel on the host ({', '.join(sorted(self._unchecked))})"
        )
        return [*self._found.values(), remark("not-repeated", "note", message)]

    @property
    def revision(self) -> int:
        """Grows when `findings` has something new."""
        return len(self._found) + len(self._unchecked) + bool(self._coverage.repeated)

    def prepare(self, call: RecordedCall) -> Replay | None:
        operator = call.operator
        if operator.family in ("tensor", "item") or call.moves_garbage:
            return None
        try:
            if not has_one_answer(call):
                raise CannotReplay
            return Replay(call)
        except CannotReplay:
            self._unchecked[operator.family] += 1
            return None

    def judge(self, call: RecordedCall, replay: Replay) -> None:
        try:
            # Where the loss scale is too large, what overflows depends on the order of the sums.
            mismatch = first_mismatch(call, replay, finite_only=self._scaling.excuses(call))
        except CannotReplay:
            self._unchecked[call.operator.family] += 1
            return
        self._coverage.repeated += 1
        key = call.operator.name, call.place.phase, call.place.site
        if mismatch is None or key in self._found or len(self._found) >= MAX_FINDINGS:
            return
        fix = "Run this operation in float32 or on the host, and report it to whoever supplies its kernel."
        self._found[key] = finding_at(call.place, "out-of-tolerance", "out of tolerance", str(mismatch), fix)
