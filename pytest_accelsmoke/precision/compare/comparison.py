"""Compares two dumps, rank by rank and step by step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.precision.compare.coverage import RankCoverage, only_made_weights, remarks_on, shortfall
from pytest_accelsmoke.precision.compare.judge import Judge
from pytest_accelsmoke.precision.compare.verdicts import MEANINGS, Row, Verdict
from pytest_accelsmoke.precision.dump import OPERATIONS_FILE, Operation, RankReader, rank_folders
from pytest_accelsmoke.precision.findings import OperationFinding, compile_off, remark
from pytest_accelsmoke.text import counted

MAX_FINDINGS = 100
# With less than this share of the smaller dump lined up, the two are not of one model.
_LEAST_OVERLAP = 0.25
_SCOPE_OPTIONS = ("ops", "modules", "kinds", "phases", "skip", "first", "last")


@dataclass
class Comparison:
    first: Path
    second: Path
    # By the name of the rank's folder.
    rows: dict[str, list[Row]] = field(default_factory=dict)
    findings: list[OperationFinding] = field(default_factory=list)

    @property
    def differs(self) -> bool:
        return any(finding.severity == "fail" for finding in self.findings)

    @property
    def counts(self) -> dict[Verdict, int]:
        tally = Counter(row.verdict for row in self.all_rows())
        return {verdict: tally[verdict] for verdict in MEANINGS}

    @property
    def summary(self) -> str:
        tally = ", ".join(f"{count} {verdict}" for verdict, count in self.counts.items() if count)
        return f"{'DIFFERENT' if self.differs else 'PASS'}  {tally}"

    def all_rows(self) -> Iterator[Row]:
        return (row for rows in self.rows.values() for row in rows)


def compare(first: Path, second: Path) -> Comparison:
    comparison = Comparison(first, second)
    faults: list[OperationFinding] = []
    remarks: list[OperationFinding] = []
    ranks: list[RankCoverage] = []
    same_scope, is_narrowed = True, False
    for name, folders in _pair_ranks(first, second, remarks).items():
        readers = RankReader(folders[0]), RankReader(folders[1])
        judge = _compare_rank(name, readers, remarks)
        comparison.rows[name] = judge.rows
        faults += judge.findings
        ranks.append(judge.coverage)
        same_scope &= _have_one_scope(readers)
        is_narrowed |= any(reader.options.get(option) for reader in readers for option in _SCOPE_OPTIONS)
    _require_overlap(comparison)
    passed = not any(fault.severity == "fail" for fault in faults)
    if passed and (why := shortfall(ranks, same_scope=same_scope)):
        raise InputError(f"too little could be compared: {why}; record the same model, batch and steps in both runs")
    if passed and not is_narrowed and only_made_weights(ranks):
        raise InputError("too little could be compared: both runs only initialised weights, and no model ran")
    remarks = list({finding.message: finding for finding in remarks}.values())
    findings = [
        *_first_causes(faults),
        *remarks,
        *(remarks_on(ranks) if passed else ()),
        *_limits(comparison, passed=passed),
    ]
    comparison.findings = sorted(findings, key=lambda finding: finding.order)
    return comparison


def _pair_ranks(first: Path, second: Path, remarks: list[OperationFinding]) -> dict[str, tuple[Path, Path]]:
    ours, theirs = rank_folders(first), rank_folders(second)
    for root, folders in ((first, ours), (second, theirs)):
        if not folders:
            raise InputError(f"{root} is not a dump: it has no rank folder with {OPERATIONS_FILE}")
    if len(ours) == len(theirs) == 1:
        return dict(zip(ours, zip(ours.values(), theirs.values(), strict=True), strict=True))
    if not ours.keys() & theirs.keys():
        raise InputError(f"the dumps have nothing in common: {', '.join(ours)} against {', '.join(theirs)}")
    if lone := sorted(ours.keys() ^ theirs.keys()):
        remarks.append(remark("not-compared", "warn", f"not compared: only one dump has {', '.join(lone)}"))
    return {name: (folder, theirs[name]) for name, folder in ours.items() if name in theirs}


def _compare_rank(name: str, readers: tuple[RankReader, RankReader], remarks: list[OperationFinding]) -> Judge:
    judge = Judge((readers[0].folder, readers[1].folder))
    lone_steps = []
    for step, ours, theirs in _pair_steps(*readers):
        judge.coverage.count_step(bool(ours), bool(theirs))
        if not (ours and theirs):
            lone_steps.append(step)
            continue
        judge.take_step(ours, theirs)
    if lone_steps:
        message = f"not compared: {counted(len(lone_steps), 'step')} of {name} in one dump only, from {lone_steps[0]}"
        remarks.append(remark("not-compared", "warn", message))
    if not _have_one_scope(readers):
        message = f"not compared: what only one dump of {name} has, since the two were recorded with different scopes"
        remarks.append(remark("not-compared", "warn", message, "Give both runs the same scope options."))
    for letter, reader in zip("AB", readers, strict=True):
        if reader.compile_off:
            remarks.append(compile_off(f" for dump {letter}"))
        if not reader.complete:
            judge.coverage.is_cut_off = True
            message = f"incomplete dump: the run of {reader.folder} failed or was cut off, and is compared up to there"
            remarks.append(remark("incomplete-dump", "warn", message))
        if reader.capped:
            message = f"size cap reached: the later operations of {reader.folder} have only summaries"
            remarks.append(remark("size-cap", "note", message))
    return judge


def _have_one_scope(readers: tuple[RankReader, RankReader]) -> bool:
    return all(readers[0].options.get(option) == readers[1].options.get(option) for option in _SCOPE_OPTIONS)


def _pair_steps(first: RankReader, second: RankReader) -> Iterator[tuple[int, list[Operation], list[Operation]]]:
    streams = first.steps(), second.steps()
    heads = [next(stream, None) for stream in streams]
    while any(heads):
        step = min(head[0] for head in heads if head)
        ours, theirs = (head[1] if head and head[0] == step else [] for head in heads)
        yield step, ours, theirs
        heads = [
            next(stream, None) if due else head
            for stream, head, due in zip(streams, heads, (ours, theirs), strict=True)
        ]


def _require_overlap(comparison: Comparison) -> None:
    sides = Counter(row.only_in for row in comparison.all_rows())
    measured = any(row.distance and not row.only_in for row in comparison.all_rows())
    smaller = sides[""] + min(sides["A"], sides["B"])
    if not measured or sides[""] < _LEAST_OVERLAP * smaller:
        overlap = f"only {sides['']} of {smaller} operations line up" if measured else "no operation lines up"
        raise InputError(
            f"the dumps have nothing in common: {overlap}; record the same model, steps and scope in both runs"
        )


def _first_causes(faults: list[OperationFinding]) -> list[OperationFinding]:
    """One finding for each line, in the order of the run."""
    starts = {
        fault.rank: fault.step or 0
        for fault in reversed(faults)
        if fault.code != "inputs-differ" and fault.severity == "fail"
    }
    firsts: dict[object, OperationFinding] = {}
    for fault in sorted(faults, key=lambda finding: finding.order):
        # A difference on one rank reaches the others through a collective, as inputs that nothing of theirs explains.
        after_other_rank = any(rank != fault.rank and step <= (fault.step or 0) for rank, step in starts.items())
        if fault.code == "inputs-differ" and after_other_rank:
            continue
        if len(firsts) < MAX_FINDINGS:
            line = () if fault.code == "random-differs" else (fault.op, fault.phase, fault.module, fault.source)
            firsts.setdefault((fault.code, *line), fault)
    return list(firsts.values())


def _limits(comparison: Comparison, *, passed: bool) -> Iterator[OperationFinding]:
    """What the verdict does not say."""
    counts = comparison.counts
    if passed and any(row.distance and not row.distance.from_values for row in comparison.all_rows()):
        message = (
            "compared by summaries: they cannot show elements that changed places, errors that cancel, "
            "or a small error in a few elements"
        )
        yield remark("summaries-only", "note", message, "Record both runs with --tensors to compare the values.")
    if passed and counts["drift"]:
        first = next(row for row in comparison.all_rows() if row.verdict == "drift")
        message = (
            f"rounding has grown past the tolerance in {counted(counts['drift'], 'operation')}, where a small fault "
            f"could hide: first in {first.place}"
        )
        yield remark("drift", "note", message, "--reference=cpu checks each operation from its own inputs.")
    if counts["unmatched"]:
        message = f"{counted(counts['unmatched'], 'operation')} in one dump only: checked where their results are used"
        yield remark("unmatched", "note", message)
