"""Loads the catalogue of causes from `causes/` and `exceptions/`. docs/explain.md describes the fields."""

import configparser
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, cast, get_args

from pytest_accelsmoke.analysis.blame import blame_node
from pytest_accelsmoke.diagnosis import xids
from pytest_accelsmoke.results import DRAIN_BLAMES, Action, Blame, Finding, Severity

# From the most telling to the least: a root cause; an error that has several; what the other ranks see of a
# failure; a line that only says that something failed; a report that is no failure.
Role = Literal["root", "broad", "symptom", "wrapper", "note"]
ROLES: tuple[Role, ...] = get_args(Role)

# Of two entries in the same role that match one line, the earlier wins: specific areas come first.
AREAS = {
    "ascend": "Ascend",
    "hccl": "HCCL",
    "tpu": "TPU and XLA",
    "rocm": "ROCm",
    "xpu": "Intel GPUs",
    "vllm": "vLLM",
    "ray": "Ray",
    "nvshmem": "NVSHMEM and DeepEP",
    "compilers": "Triton and torch.compile",
    "containers": "Containers",
    "drivers": "NVIDIA drivers and GPU hardware",
    "fabric": "InfiniBand, RoCE and EFA",
    "nccl": "NCCL",
    "cuda": "CUDA and its libraries",
    "distributed": "torch.distributed, gloo and launchers",
    "schedulers": "Slurm, Kubernetes and Ray",
    "checkpoints": "Checkpoints",
    "installs": "Broken installs",
    "host": "Host memory, disks and limits",
}

# These only describe an error that was found without them, so they are loaded late and the readiness run has no use
# for them. Here too the earlier entry wins.
EXCEPTION_AREAS = {
    "vendors": "Errors of vendors' libraries",
    "serving": "Errors of inference servers",
    "training": "Errors of training libraries",
    "models": "Errors in loading models and data",
    "tensors": "Errors of tensors and autograd",
    "python": "Errors of Python and its packages",
}

_FOLDER = Path(__file__).parent
_ADVISORY = ("{warning|userwarning|runtimewarning|futurewarning|warn|info|debug}", "{falling back|fall back|skipping}")
_XID_ROLES: dict[xids.XidClass, Role] = {"hardware": "root", "application": "broad", "note": "note"}


@dataclass(frozen=True)
class Cause:
    code: str
    area: str
    role: Role
    blame: Blame
    action: Action
    title: str
    why: str
    fix: str
    source: str
    signatures: tuple[str, ...] = ()
    # A line that also has one of these does not count.
    unless: tuple[str, ...] = ()
    # If given, the signatures count only for an exception whose traceback has a frame with one of these.
    frames: tuple[str, ...] = ()
    # Whether a rank also gets this message when its peer has died.
    follows_peer: bool = False

    @property
    def blames_node(self) -> bool:
        return self.blame in DRAIN_BLAMES

    def finding(self, seen: str) -> Finding:
        """Return the finding for a line that shows this cause. Only a message with no other cause blames the node."""
        severity: Severity = "note" if self.role == "note" else "fail"
        message = f"{self.title}: {seen}"
        if self.blame == "hardware" or self.blame == "system":
            finding = Finding(self.code, severity, "unknown", message, self.fix, self.action)
            return blame_node(finding, self.blame, "reported")
        return Finding(self.code, severity, self.blame, message, self.fix, self.action)


@cache
def causes() -> dict[str, Cause]:
    """Every entry by its code, in the order of the files."""
    return {code: _cause(code, area, entry) for area in AREAS for code, entry in _entries(area).items()}


@cache
def exception_causes() -> dict[str, Cause]:
    """The entries in `exceptions/`, by their codes."""
    files = {area: _entries(area, "exceptions") for area in EXCEPTION_AREAS}
    return {code: _cause(code, area, entry) for area, entries in files.items() for code, entry in entries.items()}


@cache
def harmless_signatures() -> tuple[str, ...]:
    """Lines that healthy jobs print, though they look like errors."""
    return tuple(phrase for entry in _entries("harmless").values() for phrase in _lines(entry["signatures"]))


@cache
def xid_cause(number: int, rule: xids.XidRule) -> Cause:
    # Xid 45 follows any job that was killed, whatever for.
    role = "note" if number == 45 else _XID_ROLES[rule.kind]
    title = f"Xid {number}, {rule.meaning}"
    why = "The NVIDIA driver reported it in the kernel log."
    return Cause(f"xid-{number}", "drivers", role, rule.blame, rule.action, title, why, rule.fix, xids.SOURCE)


def _entries(name: str, folder: str = "causes") -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, delimiters="=", comment_prefixes=";")
    parser.read_string((_FOLDER / folder / f"{name}.ini").read_text(encoding="utf-8"))
    return {code: dict(parser.items(code)) for code in parser.sections()}


def _cause(code: str, area: str, entry: dict[str, str]) -> Cause:
    role, blame, action = entry["class"].split(", ")
    return Cause(
        code=code,
        area=area,
        role=cast(Role, role),
        blame=cast(Blame, blame),
        action=cast(Action, action),
        title=entry["title"],
        why=entry["why"].replace("\n", " "),
        fix=entry["fix"].replace("\n", " "),
        source=entry["source"],
        signatures=_lines(entry["signatures"]),
        unless=_lines(entry.get("unless", "")) + (_ADVISORY if entry.get("errors_only") == "yes" else ()),
        frames=_lines(entry.get("frames", "")),
        follows_peer=entry.get("follows_peer") == "yes",
    )


def _lines(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.splitlines()))
