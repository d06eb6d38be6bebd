"""Everything that a run has learnt so far. The runner's threads write it; the main thread reads it."""

import queue
import threading
from collections.abc import Iterable
from dataclasses import replace

from pytest_accelsmoke.checks.suite import Job, Result
from pytest_accelsmoke.results import CheckResult, Finding, Inspection, Record


class Ledger:
    def __init__(self, record: Record, ignored_codes: frozenset[str]) -> None:
        self.record = record
        # Not a SimpleQueue, whose `get` can lose its timeout and block for ever on Python 3.10.
        self.arrivals: queue.Queue[Job] = queue.Queue()
        self.results: dict[Job, Result] = {}
        self._findings: list[Finding] = []
        self._ignored_codes = ignored_codes
        self._lock = threading.RLock()
        self._closed = False

    def add(self, job: Job, result: Result) -> None:
        with self._lock:
            if not self._closed and job not in self.results:
                self.results[job] = result
                self.arrivals.put(job)

    def revise(self, job: Job, result: Result) -> None:
        """For the record. pytest has already reported the job."""
        with self._lock:
            if not self._closed:
                self.results[job] = result

    def add_findings(self, findings: Iterable[Finding]) -> None:
        """Findings that belong to no one check."""
        with self._lock:
            if not self._closed:
                self._findings += findings

    def accept(self, findings: Iterable[Finding]) -> list[Finding]:
        """Apply --accel-ignore. The failure of a device's own check never comes through here."""
        return [
            replace(finding, severity="note") if finding.code in self._ignored_codes else finding
            for finding in findings
        ]

    def absorb(self, inspection: Inspection, seconds: float = 0.0) -> Result:
        """Keep an inspection's facts, and return the rest as the result of its check."""
        with self._lock:
            self.record.stack = {**inspection.stack, **self.record.stack}
            self.record.not_checked = list(dict.fromkeys([*self.record.not_checked, *inspection.not_checked]))
        return Result.of(Inspection(self.accept(inspection.findings), metrics=inspection.metrics), seconds)

    def findings(self) -> list[Finding]:
        with self._lock:
            return [*self._findings, *(finding for result in self.results.values() for finding in result.findings)]

    def has_failed(self, device: str) -> bool:
        return any(finding.device == device and finding.severity == "fail" for finding in self.findings())

    def close(self) -> None:
        """What arrives after this comes from workers that we are killing."""
        with self._lock:
            self._closed = True

    def add_after_closing(self, finding: Finding) -> None:
        self._findings.append(finding)

    def fill_record(self, jobs: Iterable[Job]) -> None:
        """List `jobs`, in order, and all findings."""
        with self._lock:
            results = [(job, self.results[job]) for job in jobs if job in self.results]
            self.record.checks = [
                CheckResult(job.id, job.device, result.outcome, round(result.seconds, 4), result.metrics, result.detail)
                for job, result in results
            ]
            listed = {job for job, _ in results}
            results += [(job, result) for job, result in self.results.items() if job not in listed]
            self.record.findings = _folded([*self._findings, *(f for _, result in results for f in result.findings)])


def _folded(findings: list[Finding]) -> list[Finding]:
    """One wrong product spoils every later check on its device. The first tells the story; the grid shows the rest."""
    kept: dict[tuple[str, str | None, str], Finding] = {}
    for finding in findings:
        spreads = finding.code in ("wrong-result", "cpu-fallback", "device-busy", "internal-error")
        kept.setdefault((finding.code, finding.device, "" if spreads else finding.message), finding)
    return list(kept.values())
