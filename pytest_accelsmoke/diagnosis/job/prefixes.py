"""Splits a line into what launchers and loggers put before it (who wrote it, when, how grave) and the message."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

Level = Literal["info", "warning", "error"]
# Month, day and seconds of the day. Most loggers leave out the year.
Time = tuple[int, int, float]

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_DATE = rf"\d{{4}}[-/]\d\d[-/]\d\d[T _-]{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?"
_LEVEL = "DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL"
_HOST = r"[A-Za-z][A-Za-z0-9.-]*"
# Programs and devices that sign a line just as pdsh does for a host.
_NO_HOST = r"(?:python|collect|cc1|mlx|nvme|nvidia|rank|cuda|gloo|ext4|sd[a-z]|eth\d|ib\d|md\d|lib|i\d)[\w.-]*\d:"
_FIRST_ONLY = re.compile(
    r" {0,4}(?P<task>\d{1,5}):(?: |$)"  # srun --label
    r"|\[(?P<rank>\d{1,5})\] "  # mpirun -l
    rf"|(?!{_NO_HOST}|kernel:|\S+\.(?:(?:py|sh|so)\b|[A-Z]\w*[a-z]\w*:|error:))"  # pdsh, clush
    r"(?P<host>(?:[a-z]|[A-Z]+-)(?=[\w.-]*\d)[A-Za-z0-9.-]*|[a-z][a-z.-]*(?=: (?:\[ *\d+\.\d+\]|NVRM)))(?::$|: )"
    r"|(?P<address>\d{1,3}(?:\.\d{1,3}){3}): "
    r'|\{.{0,200}?"(?:log|message|msg)": ?"'
    r"|[\w.-]+ +\| "  # docker compose
)
_PREFIXES = re.compile(
    "|".join(
        [
            r"\[rank ?(?P<rank>\d{1,7})\]:? ?",
            r"\[Rank (?P<group_rank>\d{1,7})\]:? ?",
            r"\[\d+,(?:mpirank:)?(?P<mpi_rank>\d{1,7})(?:,(?P<mpi_host>[\w.-]+))?\]<std\w+>: ?",
            r"[\w-]+/\d+ \[(?P<torchx_rank>\d{1,3})\]:",
            rf"\[{_DATE} TP(?P<sglang_rank>\d{{1,4}})(?: [A-Z]+\d+)?\] ?",
            r"\[[a-z_]+(?P<local_rank>\d{1,3})\]:",  # torchrun --tee
            r"\((?P<worker>[^()]{0,80}?)pid=(?P<pid>\d{1,9})(?:, ip=(?P<address>[\w.:-]+))?\) ?",  # Ray, vLLM
            r"\[pod/(?P<pod>[^/\]]+)/[^\]]*\] ?",
            rf"(?P<nccl_host>{_HOST}):(?P<nccl_pid>\d{{1,9}}):\d+ \[\d+\] ",
            rf"(?:[A-Z][a-z]{{2}} +\d+ {_CLOCK}|{_DATE}) (?P<host>{_HOST}) "  # syslog
            r"(?=[a-z][\w.-]*\[\d+\]: |kernel: )",
            r"(?P<kernel>kernel: |\[ *\+?\d+\.\d+\] ?|\[[A-Z][a-z]{2} [A-Z][a-z]{2} [^\]]{10,20}\] )",
            r"[a-z][\w.-]*\[\d+\]: ",
            rf"\[?(?P<letter>[IWEF])(?:\d{{3,4}} {_CLOCK}|(?= \w+\.c))[^\]]{{0,200}}\] ?",  # glog, c10
            rf"\[?{_DATE}(?: (?P<ray_letter>[IWEC]) \d+ \d+|[ \w]{{0,20}}(?=\]))?\]?"
            r"(?:: (?P<tf_letter>[IWEF])(?= ))?(?: [-|])?\s?",
            rf"\d\d-\d\d {_CLOCK} ?",
            rf"\[?(?P<level>{_LEVEL})(?:\|[^\]]*)?(?:\]|\b):?(?: +[-|])? ?",
            r"\[?[\w./-]+\.(?:py|cc|cpp):\d+(?::[\w<>]+)?(?:\]| --) ?",
            r"std(?:out|err) [FP] ",  # container runtimes
            rf"\[?{_CLOCK}\]? +|[A-Z]{{3,4}} \| |\[(?:Stage-\d+|titan)\] ",
        ]
    )
)
_LATE_RANK = re.compile(r"\[rank\d{1,7}\]:")
_WORKER_RANK = re.compile(r"(?:rank=|Worker(?:_TP| TP))(\d{1,7}) $")
_NPU_RANK = re.compile(r"RankID:(\d{1,7})")
_TIME = re.compile(r"(?:\d{4}[-/])?(\d\d?)[-/]?(\d\d)[T _-](\d\d):(\d\d):(\d\d(?:[.,]\d+)?)")
_PYTHON_WARNING = re.compile(r"\b(?:[A-Z]\w*)?Warning(?::| \[)")
_KERNEL_WORDS = re.compile(r"\bNVRM\b|\bS?Xid\b|\bXID\b")
_LEVELS: dict[str, Level] = {"D": "info", "I": "info", "W": "warning", "E": "error", "C": "error", "F": "error"}
_MOST_PREFIXES = 12


class Origin(NamedTuple):
    """The process that wrote a line, as far as the line tells."""

    rank: int | None = None
    host: str | None = None
    # The number of the srun task, which is a rank or a whole node.
    task: int | None = None
    local_rank: int | None = None
    pid: int | None = None


@dataclass(slots=True)
class Line:
    origin: Origin
    body: str
    level: Level | None
    time: Time | None
    # From the kernel's log, whose place in a job's log says nothing about when it was written.
    from_kernel: bool
    # The rank that a library's message gives, which counts within its own process group.
    group_rank: int | None


def parse_line(text: str) -> Line:
    fields: dict[str, str] = {}
    position = 0
    if match := _FIRST_ONLY.match(text):
        position = _take(match, fields)
    # A progress bar leaves its line open.
    if late := _LATE_RANK.search(text, position, position + 400):
        position = late.start() if "%|" in text[position : late.start()] else position
        fields["rank"] = late[0][5:-2]
    for _ in range(_MOST_PREFIXES):
        match = _PREFIXES.match(text, position)
        if match is None:
            break
        position = _take(match, fields)
    body = text[position:]
    rank = fields.get("rank") or fields.get("mpi_rank") or fields.get("sglang_rank")
    if rank is None and (named := _WORKER_RANK.search(fields.get("worker", "")) or _NPU_RANK.search(body, 0, 100)):
        rank = named[1]
    origin = Origin(
        _number(rank),
        next((fields[name] for name in ("host", "nccl_host", "mpi_host", "address", "pod") if name in fields), None),
        _number(fields.get("task")),
        _number(fields.get("local_rank") or fields.get("torchx_rank")),
        _number(fields.get("pid") or fields.get("nccl_pid")),
    )
    from_kernel = "kernel" in fields or _KERNEL_WORDS.search(body) is not None
    return Line(
        origin, body, _level(fields, body), _time(text[:position]), from_kernel, _number(fields.get("group_rank"))
    )


def _take(match: re.Match[str], fields: dict[str, str]) -> int:
    if match.lastgroup:
        fields.update((name, value) for name, value in match.groupdict().items() if value is not None)
    return match.end()


def _number(text: str | None) -> int | None:
    return None if text is None else int(text)


def _level(fields: dict[str, str], body: str) -> Level | None:
    if word := fields.get("level") or fields.get("letter") or fields.get("ray_letter") or fields.get("tf_letter"):
        return _LEVELS[word[0]]
    if body.startswith("NCCL INFO"):
        return "info"
    # NCCL has no graver level than WARN, so that word does not count.
    return "warning" if "Warning" in body and _PYTHON_WARNING.search(body, 0, 300) else None


def _time(prefix: str) -> Time | None:
    match = _TIME.search(prefix)
    # Before its logger is set up, glog gives the time as zeros.
    if match is None or not int(match[1]):
        return None
    return int(match[1]), int(match[2]), int(match[3]) * 3600 + int(match[4]) * 60 + float(match[5].replace(",", "."))
