"""What node 0 has found wrong with the group, and what it tells each node."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict

from pytest_accelsmoke.analysis.blame import blame_node
from pytest_accelsmoke.engine.cluster.messages import Report, Ruling
from pytest_accelsmoke.engine.cluster.pairs import Conclusion
from pytest_accelsmoke.engine.cluster.placement import Placement
from pytest_accelsmoke.results import Blame, Finding, Severity
from pytest_accelsmoke.text import counted

_MOST_NAMES = 8
_FIX_THE_NETWORK = "Check its network: link state and rate (ibstat), cable, switch port, firewall and MTU."
_FIX_THE_IMAGE = "Give all nodes of a job the same image, driver and devices."
# Ranks that differ in one of these cannot be expected to work together.
_MUST_AGREE = ("torch", "nccl", "torch_npu", "cann", "torch_xla", "torch_tpu", "libtpu")


class Judgement:
    def __init__(self, placement: Placement, reports: Mapping[int, Report]) -> None:
        self._placement, self._reports = placement, reports
        self._findings: dict[int, list[Finding]] = {}
        # One phrase for each thing that is wrong with the group.
        self._faults: list[str] = []
        self._doubts: list[str] = []
        # The fix for each node whose own software explains a failure, and which is then no reason to drain it.
        self.misconfigured: dict[int, str] = {}

    def roll_call(self) -> list[int]:
        """The nodes that passed alone."""
        members = []
        for rank in range(self._placement.count):
            report = self._reports.get(rank)
            if report is None:
                self._faults.append(f"{self._name(rank)} never arrived, or stopped answering")
            elif report["verdict"] in ("ready", "degraded"):
                members.append(rank)
            else:
                found = self._faults if report["verdict"] == "not_ready" else self._doubts
                found.append(f"{self._name(rank)} did not pass alone, {report['cause']}")
        return members

    def compare(self, members: list[int]) -> None:
        traits = {rank: self._reports[rank]["traits"] for rank in members}
        for name in sorted({name for own in traits.values() for name in own}):
            values = {rank: own[name] for rank, own in traits.items() if name in own}
            usual, count = Counter(values.values()).most_common(1)[0]
            for rank in (rank for rank, value in values.items() if value != usual):
                message = f"{name} differs between nodes: {values[rank]} here, {usual} on {counted(count, 'other')}"
                self._add(rank, Finding("node-differs", "warn", "environment", message, _FIX_THE_IMAGE, "configure"))
                self._doubts.append(f"{self._name(rank)} has {name} {values[rank]}, not {usual}")
                if name in _MUST_AGREE:
                    self.misconfigured[rank] = _FIX_THE_IMAGE

    def announce(self, found: Conclusion, severity: Severity, seen: Callable[[int], str]) -> None:
        """As failing, or with severity `warn` as slow."""
        verb, suffix = ("fails", "fails") if severity == "fail" else ("is slow", "slow")

        def tell(ranks: list[int], subject: str, blame: Blame, headline: str, fix: str) -> None:
            (self._faults if severity == "fail" else self._doubts).append(headline)
            for rank in ranks:
                message = f"{headline}: {seen(rank)}"
                finding = Finding(f"{subject}-{suffix}", severity, blame, message, fix, "inspect")
                is_proven = rank in found.nodes and rank not in self.misconfigured
                self._add(rank, blame_node(finding, "system", "contrast") if is_proven else finding)

        for rank in (*found.nodes, *found.crashed):
            headline = f"{self._name(rank)} {verb} with other nodes"
            blame: Blame = "environment" if rank in self.misconfigured else "unknown"
            tell([rank], "node", blame, headline, self.misconfigured.get(rank, _FIX_THE_NETWORK))
        # Draining both ends would take out a healthy node, so these are nobody's fault yet.
        for link in found.links:
            headline = f"the link between {self._name(link[0])} and {self._name(link[1])} {verb}"
            tell(list(link), "link", "unknown", headline, "Each works with others. Check the route and the switches.")
        if len(found.undecided) > 1:
            headline = f"the group {verb}, and {self._names(found.undecided)} cannot be told apart"
            fix = "Run each beside two known-good nodes. If all fail, check the interface variables and the firewall."
            tell(found.undecided, "group", "unknown", headline, fix)
        elif found.undecided:
            fix = "Start the check on all hosts of the slice together, and read each one's verdict."
            tell(found.undecided, "group", "unknown", f"the group {verb}, and its hosts cannot be told apart", fix)

    def ruling(self, members_left: int, failed_check: str | None, strict: bool) -> Ruling:
        verdicts = {report["verdict"] for report in self._reports.values()}
        own_codes = [report["exit_code"] for report in self._reports.values() if report["exit_code"]]
        is_degraded = bool(self._doubts) or "degraded" in verdicts
        exit_code = 1 if self._faults else min(own_codes, default=int(is_degraded and strict))
        words = [("NOT READY", self._faults), ("INCONCLUSIVE", "inconclusive" in verdicts), ("DEGRADED", is_degraded)]
        word = next((word for word, applies in words if applies), "READY")

        phrases = [*self._faults, *self._doubts]
        told = "; ".join(phrases[:_MOST_NAMES]) + ("; and more" if len(phrases) > _MOST_NAMES else "")
        findings = {str(rank): [asdict(finding) for finding in own] for rank, own in self._findings.items()}
        if exit_code and phrases:
            fix = "Start the job without the nodes that are named."
            note = Finding("group-not-whole", "note", "unknown", f"in the group: {told}", fix, "none")
            findings["all"] = [asdict(note)]
        summary = "  ".join(filter(None, [word, told, f"{members_left}/{self._placement.count} nodes"]))
        return Ruling(exit_code=exit_code, findings=findings, failed_check=failed_check, summary=summary)

    def _add(self, rank: int, finding: Finding) -> None:
        self._findings.setdefault(rank, []).append(finding)

    def _name(self, rank: int) -> str:
        return self._placement.name(rank, self._reports[rank]["host"] if rank in self._reports else None)

    def _names(self, ranks: list[int]) -> str:
        if len(ranks) > _MOST_NAMES:
            return f"{len(ranks)} nodes"
        return ", ".join(map(self._name, ranks[:-1])) + f" and {self._name(ranks[-1])}"
