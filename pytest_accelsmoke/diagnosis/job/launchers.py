"""Reads what launchers and libraries say about the job as a whole: which process failed, and where the ranks are."""

import re

from pytest_accelsmoke.diagnosis.job.model import Exit, Job, Log, Timeout
from pytest_accelsmoke.diagnosis.job.prefixes import Line, Origin

MOST_RANKS = 1_000_000
_MOST_EXITS = 20_000
_SUMMARY_FIELD = re.compile(r" *(host|rank|exitcode) +: (\S+)(?: \((?:local_rank|pid): (\d{1,9})\))?")
_TORCHRUN = re.compile(r"failed \(exitcode: (-?\d{1,4})\) local_rank: (\d{1,4}) \(pid: (\d{1,9})\)")
_SRUN = re.compile(r"srun: error: ([\w.-]+): tasks? ([\d,-]{1,200}): (?:Exited with exit code (\d{1,3}))?")
_DEEPSPEED = re.compile(r"exits with return code = (-?\d{1,4})")
_SPAWN = re.compile(r"[Pp]rocess (\d{1,4}) terminated with (?:the following error|signal|exit code)")
_MPIRUN = re.compile(r"noticed that process rank (\d{1,7}) with PID \d+ on node ([\w.-]+)")
_RAY = re.compile(r"Worker IP address: ([\d.]+) .{0,40}Worker PID: (\d{1,9})")
_WORLD = re.compile(r"(?i:world[_ ]size)\W{1,3}(\d{1,6})\b")
_NCCL_RANK = re.compile(r"NCCL INFO .*\brank (\d{1,6}) n[rR]anks (\d{1,6})")
_WORK = re.compile(r"\[Rank (\d{1,7})\].*Work[A-Z]+\(SeqNum=(\d{1,18}), OpType=(\w+)(?:, NumelIn=(\d{1,18}))?")


class LauncherReader:
    def __init__(self, job: Job, log: Log) -> None:
        self._job = job
        self._log = log
        # The entry of torchrun's summary that each launcher is printing.
        self._entries: dict[Origin, Origin] = {}
        self._largest_communicator = 0

    def read(self, number: int, line: Line, text: str) -> Origin | None:
        """Note what this line says. If it reports the end of a process, return that process."""
        self._read_placement(line, text)
        body, origin = line.body, line.origin
        if match := _SUMMARY_FIELD.match(body):
            return self._read_summary(number, origin, *match.groups())
        if body.lstrip().startswith("traceback :"):
            return self._entries.get(origin, origin)
        if match := _TORCHRUN.search(body):
            self._job.has_launcher = True
            return self._exit(number, origin._replace(local_rank=int(match[2]), pid=int(match[3])), int(match[1]))
        if match := _SRUN.search(body):
            tasks = _numbers(match[2])
            self._job.hosts_by_task.update(dict.fromkeys(tasks, match[1]))
            failed = Origin(host=match[1], task=tasks[0] if len(tasks) == 1 else None)
            return self._exit(number, failed, int(match[3]) if match[3] else None)
        if match := _DEEPSPEED.search(text):
            # The command that it prints is that of the last rank it started, whichever failed.
            self._job.has_launcher = True
            return self._exit(number, origin, int(match[1]))
        if match := _SPAWN.search(body):
            return self._exit(number, origin._replace(local_rank=int(match[1])), None)
        if match := _MPIRUN.search(body):
            return self._exit(number, Origin(int(match[1]), match[2]), None)
        if match := _RAY.search(body):
            return Origin(host=match[1], pid=int(match[2]))
        return None

    def _exit(self, number: int, origin: Origin, status: int | None) -> Origin:
        if len(self._log.exits) < _MOST_EXITS:
            self._log.exits.append(Exit(number, origin, status))
        return origin

    def _read_summary(self, number: int, launcher: Origin, name: str, value: str, extra: str | None) -> Origin:
        entry = self._entries.get(launcher, launcher)
        self._job.has_launcher = True
        if name == "host":
            entry = launcher._replace(host=value)
        elif not re.fullmatch(r"-?\d{1,6}", value) or extra is None:
            return entry
        elif name == "rank":
            entry = entry._replace(rank=int(value), local_rank=int(extra))
            if entry.host:
                # A node's ranks are numbered in a row.
                first = max(int(value) - int(extra), 0)
                self._job.hosts_by_rank.update(dict.fromkeys(range(first, int(value) + 1), entry.host))
                if launcher.task is not None:
                    self._job.hosts_by_task[launcher.task] = entry.host
        elif entry.rank is not None:
            for host in (entry.host, None):
                self._job.ranks_by_process[host, int(extra)] = entry.rank
            self._exit(number, entry, int(value))
        self._entries[launcher] = entry
        return entry

    def _read_placement(self, line: Line, text: str) -> None:
        job, origin = self._job, line.origin
        if origin.rank is not None and origin.rank < MOST_RANKS:
            job.ranks.add(origin.rank)
            if origin.host:
                job.hosts_by_rank[origin.rank] = origin.host
            if origin.task not in (None, origin.rank):
                job.has_launcher = True
        if match := _WORLD.search(text):
            job.world_size = max(job.world_size, int(match[1]))
        # Only in the largest communicator are NCCL's ranks those of the job.
        if origin.host and (match := _NCCL_RANK.match(line.body)) and int(match[2]) >= self._largest_communicator:
            self._largest_communicator = int(match[2])
            job.world_size = max(job.world_size, int(match[2]))
            job.hosts_by_rank[int(match[1])] = origin.host
            if origin.pid is not None:
                job.ranks_by_process[origin.host, origin.pid] = int(match[1])
        if "SeqNum=" in text and "timeout" in text and (match := _WORK.search(text)):
            known = [origin.rank, self._log.origin.rank, int(match[1])]
            rank = next(rank for rank in known if rank is not None)
            elements = int(match[4]) if match[4] else None
            job.timeouts.setdefault(rank, Timeout(int(match[2]), match[3], elements, rank == int(match[1])))


def _numbers(ranges: str) -> list[int]:
    """The numbers in "0-3,7"."""
    numbers: list[int] = []
    for first, last in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", ranges):
        numbers += range(int(first), min(int(last or first), int(first) + 1024) + 1)
    return numbers
