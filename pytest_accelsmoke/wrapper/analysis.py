"""Explains a failed job from the evidence that its wrappers kept."""

import io
import linecache
import re
import signal
from dataclasses import replace
from pathlib import Path

from pytest_accelsmoke.diagnosis.catalogue import causes
from pytest_accelsmoke.diagnosis.entries import Entry
from pytest_accelsmoke.diagnosis.explanation import Explainer
from pytest_accelsmoke.diagnosis.hangs import findings as hangs
from pytest_accelsmoke.diagnosis.job.model import Frame, own_frame
from pytest_accelsmoke.diagnosis.job.prefixes import Origin
from pytest_accelsmoke.diagnosis.job.tracebacks import parse_frame
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.wrapper.evidence import Node
from pytest_accelsmoke.wrapper.job import Ending

_STALL_FIX = (
    "Start at that line of the job; the `.stack` files have every thread. If it was only slow, raise `--stall`."
)
_EXIT_FIX = "Read the job's output, which names no error that is known here."
_THREAD = re.compile(r"(?m)^(?:Current thread|Thread|Stack) .*most recent call first\):$")


def explain_failure(nodes: list[Node], ending: Ending) -> list[Entry]:
    """Return the findings, the most important first. There is at least one."""
    entries = _explain(nodes, ending, with_errors=False)
    if not entries or not _is_cause(entries[0]) or not entries[0].ranks or entries[0].finding.code in hangs.CODES:
        # A launcher may have sent the ranks' output elsewhere, or printed it without their numbers.
        entries = _explain(nodes, ending, with_errors=True)
    stacks = {path.stem: _main_stack(path) for node in nodes for path in sorted(node.folder.glob("*.stack"))}
    if entries and _is_cause(entries[0]) and entries[0].finding.code not in hangs.CODES:
        # Once a rank has failed, the others wait for it as a matter of course.
        entries = [entry for entry in entries if entry.finding.code not in hangs.CODES]
    if ending.stalled_for is not None and not (entries and _is_cause(entries[0])):
        entries.insert(0, _stall(ending.stalled_for, stacks))
    if ending.memory_kills > 0:
        entries = _with_memory_kill(entries, ending.memory_kills)
    entries = entries or [_exit(ending.status)]
    hosts = {rank: node.host for node in nodes for rank in node.ranks}
    return [_placed(entry, hosts, nodes, stacks) for entry in entries]


def _is_cause(entry: Entry) -> bool:
    return entry.role in ("root", "broad")


def _explain(nodes: list[Node], ending: Ending, with_errors: bool) -> list[Entry]:
    explainer = Explainer()
    for node in nodes:
        explainer.job.world_size = max(explainer.job.world_size, node.world_size)
        for path in [*node.folder.glob("trace_*"), *(sorted(node.folder.glob("*.error")) if with_errors else ())]:
            explainer.add_path(path)
    for node in nodes:
        only_rank = node.ranks[0] if len(node.ranks) == 1 else None
        with (node.folder / "output.log").open("rb") as log:
            explainer.add_log(log, log.name, Origin(only_rank))
    if ending.status < 0 and ending.stalled_for is None:
        # No launcher reports the end of the outermost process.
        line = f"the job ended on Signal {-ending.status} ({_signal_name(-ending.status)})"
        explainer.add_log(io.BytesIO(line.encode()), "the job's exit status", Origin())
    explainer.job.has_failed = True
    entries = explainer.explain().entries
    collected = {rank for node in nodes for rank in node.ranks}
    return [seen for entry in entries if (seen := _among(entry, collected, nodes))]


def _among(entry: Entry, collected: set[int], nodes: list[Node]) -> Entry | None:
    """Clear the ranks of whose nodes nothing arrived: they left no dump and no timeout here, whatever they did."""
    if entry.finding.code != "rank-stalled" or not collected or collected.issuperset(entry.ranks):
        return entry
    started = {int(path.stem.partition("_")[2]) for node in nodes for path in node.folder.glob("rank_*.*")}
    ranks = tuple(rank for rank in entry.ranks if rank in collected | started)
    return replace(entry, ranks=ranks) if ranks else None


def _main_stack(path: Path) -> list[Frame]:
    """The main thread's frames in the last of the stacks in a file, the outermost first."""
    last_thread = _THREAD.split(path.read_text(errors="replace"))[-1]
    return [frame for line in reversed(last_thread.splitlines()) if (frame := parse_frame(line))]


def _stall(limit: float, stacks: dict[str, list[Frame]]) -> Entry:
    """Name the ranks that stand outside torch.distributed, where the dumps name none."""
    ranks = {int(name.partition("_")[2]): stack for name, stack in stacks.items() if name.startswith("rank_")}
    outside = sorted(rank for rank, stack in ranks.items() if stack and not _is_waiting(stack))
    others = [own_frame(stack) for name, stack in stacks.items() if name.startswith("process_")]
    frame = None if ranks else next((frame for frame in reversed(others) if frame and not frame.in_library), None)
    waits = ranks and not outside
    seen = "; every rank here waits in a collective, so see the other nodes' lines" if waits else ""
    message = f"the job made no progress for {limit:g} s: it printed nothing and began no collective{seen}"
    finding = Finding("job-stalled", "fail", "unknown", message, _STALL_FIX, "inspect")
    return Entry(finding, "symptom" if waits else "broad", "", 0, ranks=tuple(outside), frame=frame)


def _is_waiting(stack: list[Frame]) -> bool:
    return any(part in stack[-1].file for part in ("torch/distributed/", "torch/autograd/", "torch/nn/parallel/"))


def _with_memory_kill(entries: list[Entry], count: int) -> list[Entry]:
    """The kernel's own count turns a SIGKILL into a kill for memory."""
    cause = causes()["job-memory-limit"]
    finding = cause.finding(f"the kernel counts {count} oom_kill in the job's control group")
    return [
        replace(entry, finding=finding, role="root", why=cause.why, source=cause.source)
        if entry.finding.code == "process-killed"
        else entry
        for entry in entries
    ]


def _exit(status: int) -> Entry:
    how = f"exited with status {status}" if status >= 0 else f"ended on {_signal_name(-status)}"
    return Entry(Finding("job-failed", "fail", "unknown", f"the job {how}", _EXIT_FIX, "inspect"), "wrapper", "", 0)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _placed(entry: Entry, hosts: dict[int, str], nodes: list[Node], stacks: dict[str, list[Frame]]) -> Entry:
    if placed := {hosts[rank] for rank in entry.ranks if rank in hosts}:
        entry = replace(entry, hosts=tuple(sorted(placed)))
    elif not entry.hosts and _is_cause(entry) and entry.finding.code != "node-failure":
        writers = [node for node in nodes if len(nodes) == 1 or Path(entry.file).parent == node.folder]
        entry = replace(entry, hosts=tuple(node.host for node in writers))
    frame = entry.frame
    if entry.ranks and (frame is None or entry.finding.code in hangs.CODES):
        rank = entry.ranks[0]
        frame = _raised_at(rank, nodes) or own_frame(stacks.get(f"rank_{rank}", [])) or frame
    return replace(entry, frame=frame and _with_code(frame))


def _raised_at(rank: int, nodes: list[Node]) -> Frame | None:
    for node in nodes:
        if (path := node.folder / f"rank_{rank}.error").exists():
            return own_frame(
                [frame for line in path.read_text(errors="replace").splitlines() if (frame := parse_frame(line))]
            )
    return None


def _with_code(frame: Frame) -> Frame:

    return frame if frame.code else frame._replace(code=linecache.getline(frame.file, frame.line).strip())
