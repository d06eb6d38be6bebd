"""Asks this node's ranks for their progress, dumps and stacks. `startup/sitecustomize.py` is the other end.

They talk through a private folder:

    RANK-WORLD-PID.requests   a rank's FIFO: `p` asks for its progress, `d` for its dump and stack
    rank_N.progress           the recorder's counters
    trace_N, timeout_N        the recorder's dump, on request or at exit; and as NCCL writes it on a timeout
    rank_N.stack, stacks      a rank's stacks; and those of any other process
    rank_N.error              the exception that ended a rank
    PID.failing, wake         a rank that has raised, and waits for the others to be asked; the FIFO that announces it
"""

import contextlib
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pytest_accelsmoke.process.table import descendants
from pytest_accelsmoke.wrapper.startup import sitecustomize
from pytest_accelsmoke.wrapper.waiting import wait_until

_ENTRIES = "2000"
_ANSWER_SECONDS = 3
_STACK_SECONDS = 1
_MOST_OTHERS = 8
_KEPT = ("trace_*", "rank_*.stack", "rank_*.error", "process_*.stack")


class Rank(NamedTuple):
    number: int
    world_size: int
    pid: int
    requests: Path


class Ranks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._dump_prefix = str(folder / "timeout_")
        self._started = time.time()
        os.mkfifo(folder / "wake", 0o600)
        self.wakeups = os.open(folder / "wake", os.O_RDWR | os.O_NONBLOCK)

    def variables(self, given: Mapping[str, str]) -> dict[str, str]:
        """The job's environment, with the recorder switched on. The user's own settings for it stand."""
        size = given.get("TORCH_NCCL_TRACE_BUFFER_SIZE", _ENTRIES)
        prefix = given.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE", self._dump_prefix)
        variables = {"TORCH_FR_BUFFER_SIZE": size, "TORCH_FR_DUMP_TEMP_FILE": prefix, **given}
        self._dump_prefix = variables["TORCH_FR_DUMP_TEMP_FILE"]
        path = [str(Path(sitecustomize.__file__).parent), *filter(None, [given.get("PYTHONPATH")])]
        return {**variables, "PYTHONPATH": os.pathsep.join(path), sitecustomize.FOLDER_VARIABLE: str(self._folder)}

    def known(self) -> list[Rank]:
        """Every process that has been a rank, the earliest first."""
        paths = sorted(self._folder.glob("*.requests"), key=lambda path: path.stat().st_ctime_ns)
        fields = ((path, [int(number) for number in path.stem.split("-")]) for path in paths)
        return [Rank(number, world_size, pid, path) for path, (number, world_size, pid) in fields]

    def progress(self) -> list[bytes]:
        """The counters of the ranks' collectives, as they last gave them, and a request for fresh ones."""
        for rank in self.known():
            _send(rank, b"p")
        return [path.read_bytes() for path in sorted(self._folder.glob("rank_*.progress"))]

    def serve_failing_ranks(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.wakeups, 4096)
        if failing := list(self._folder.glob("*.failing")):
            self.collect()
            for marker in {*failing, *self._folder.glob("*.failing")}:
                marker.unlink()

    def collect(self) -> None:
        """Have each living rank write its dump and its stack."""
        before = {rank: self._dump_version(rank) for rank in self.known()}
        asked = [rank for rank in before if _send(rank, b"d")]
        wait_until(lambda: all(self._dump_version(rank) != before[rank] for rank in asked), _ANSWER_SECONDS)
        for rank in asked:
            # A rank that holds the GIL cannot answer, but a signal still gets its stack.
            if self._dump_version(rank) == before[rank]:
                _signal_for_stack(rank.pid, self._folder / f"rank_{rank.number}.stack")

    def collect_others(self, job: int) -> None:
        """Get the stacks of the job's Python processes that have not become ranks."""
        ranks = {rank.pid for rank in self.known()}
        helpers = {pid for rank in ranks for pid in descendants(rank)}
        others = [pid for pid in (job, *descendants(job)) if pid not in ranks | helpers]
        for index, pid in enumerate(others[: _MOST_OTHERS + len(ranks)]):
            if stack := _signal_for_stack(pid, self._folder / "stacks"):
                rank = _variable(pid, "RANK")
                name = f"rank_{rank}" if rank.isdigit() else f"process_{index}"
                with (self._folder / f"{name}.stack").open("ab") as file:
                    file.write(stack)

    def files(self) -> dict[str, Path]:
        """What has been collected, by the name under which to keep it."""
        files = {path.name: path for pattern in _KEPT for path in self._folder.glob(pattern) if path.stat().st_size}
        for rank in self.known():
            path = Path(f"{self._dump_prefix}{rank.number}")
            if path.is_file() and path.stat().st_mtime >= self._started:
                files[f"trace_{rank.number}"] = path
        return files

    def close(self) -> None:
        os.close(self.wakeups)

    def _dump_version(self, rank: Rank) -> tuple[int, int] | None:
        with contextlib.suppress(FileNotFoundError):
            status = (self._folder / f"trace_{rank.number}").stat()
            return status.st_ino, status.st_mtime_ns
        return None


def _send(rank: Rank, request: bytes) -> bool:
    """Whether the rank is alive to be asked."""
    try:
        os.kill(rank.pid, 0)
        requests = os.open(rank.requests, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    with contextlib.suppress(OSError):
        os.write(requests, request)
    os.close(requests)
    return True


def _signal_for_stack(pid: int, file: Path) -> bytes:
    """Have a process append its stacks to `file`, and return them. One that never opened the file is left alone."""
    try:
        caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(errors="replace"))
        if caught and not int(caught[1], 16) >> (sitecustomize.STACK_SIGNAL - 1) & 1:
            return b""
        if file.resolve() not in {link.resolve() for link in Path(f"/proc/{pid}/fd").iterdir()}:
            return b""
        start = file.stat().st_size
        os.kill(pid, sitecustomize.STACK_SIGNAL)
        wait_until(lambda: file.stat().st_size > start, _STACK_SECONDS)
        time.sleep(0.1)
        return file.read_bytes()[start:]
    except OSError:
        return b""


def _variable(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        for item in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            if item.startswith(f"{name}=".encode()):
                return os.fsdecode(item.partition(b"=")[2])
    return ""
