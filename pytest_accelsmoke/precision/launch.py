"""Runs the user's script with recording switched on, and gathers what its processes found."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.precision.coverage import gaps, missing_ranks, require_evidence
from pytest_accelsmoke.precision.findings import OperationFinding, remark
from pytest_accelsmoke.precision.folders import name_lone_process, prepare_dump_folder
from pytest_accelsmoke.precision.options import Options, chosen
from pytest_accelsmoke.precision.progress import Progress, read_progress, stop_requested
from pytest_accelsmoke.process.table import descendants
from pytest_accelsmoke.results import SEVERITY_ORDER

# How long the ranks get to end by themselves after one has stopped at an overflow.
_GRACE_SECONDS = 10.0
_POLL_SECONDS = 0.2


@dataclass
class Outcome:
    findings: list[OperationFinding]
    operations: int
    repeated: int
    steps: int
    ranks: list[int]
    # The script's own exit status; None if it was interrupted, or stopped at an overflow.
    status: int | None
    interrupted: bool = False
    # Calls of compiled graphs that were compared.
    graphs: int = 0


def command_for(script: str, arguments: list[str]) -> list[str]:
    """`script` is a Python file, or a launcher such as torchrun."""
    if Path(script).is_file() and not (script.endswith(".sh") or _is_binary(Path(script))):
        return [sys.executable, script, *arguments]
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    program = shutil.which(script, path=search_path)
    if program is None:
        raise InputError(f"cannot run {script}: it is neither a Python file nor a program")
    return [program, *arguments]


def _is_binary(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def run(command: list[str], options: Options, *, stdout_to_stderr: bool = False) -> Outcome:
    # Under torchrun each rank has a command of its own.
    rank = int(os.environ["RANK"]) if os.environ.get("RANK", "").isdecimal() else None
    if options.out:
        prepare_dump_folder(Path(options.out), rank)
    with tempfile.TemporaryDirectory(prefix="accelsmoke-precision-", ignore_cleanup_errors=True) as scratch:
        mailbox = Path(scratch)
        try:
            status = _supervise(command, _environment(options, mailbox), mailbox, stdout_to_stderr)
        finally:
            if options.out and rank is None and Path(options.out).is_dir():
                name_lone_process(Path(options.out))
        reports = read_progress(mailbox)
        outcome = _gather(reports, options, None if stop_requested(mailbox) else status)
    outcome.interrupted = status is None
    if error := next((report.error for report in reports if report.error), None):
        raise InputError(error)
    if outcome.status == 0 and (rank is None or chosen(rank, options.ranks)):
        processes = [report.coverage for report in reports]
        require_evidence(processes, options, outcome.findings)
        outcome.findings += [*gaps(processes, options), *(missing_ranks(processes, options) if rank is None else ())]
        outcome.findings.sort(key=lambda finding: SEVERITY_ORDER[finding.severity])
    return outcome


def _environment(options: Options, mailbox: Path) -> dict[str, str]:
    startup = str(Path(__file__).with_name("startup"))
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")])),
        "ACCELSMOKE_PRECISION": json.dumps({"options": asdict(options), "mailbox": str(mailbox)}),
    }
    if options.seed is not None:
        environment.setdefault("PYTHONHASHSEED", str(options.seed))
    return environment


def _supervise(command: list[str], environment: dict[str, str], mailbox: Path, stdout_to_stderr: bool) -> int | None:
    """The script's exit status, or None after Ctrl-C or SIGTERM. What was found until then is still reported."""
    try:
        process = subprocess.Popen(command, env=environment, stdout=2 if stdout_to_stderr else None)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None

    def interrupt(*_: object) -> None:
        process.terminate()
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        while process.poll() is None and not stop_requested(mailbox):
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
    except KeyboardInterrupt:
        return None
    finally:
        signal.signal(signal.SIGTERM, previous)
        _end(process)
    return process.returncode


def _end(process: "subprocess.Popen[bytes]") -> None:
    """The other ranks may wait for ever in a collective for the one that stopped."""
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    finally:
        if process.poll() is None:
            for pid in [process.pid, *descendants(process.pid)]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.wait()


def _gather(reports: list[Progress], options: Options, status: int | None) -> Outcome:
    unique: dict[object, OperationFinding] = {}
    for finding in sorted((f for report in reports for f in report.findings), key=lambda finding: finding.order):
        # Every rank meets these at the same line.
        is_shared = finding.code in ("not-deterministic", "underflow", "compiled-differs") and finding.op
        unique.setdefault((finding.code, finding.op, finding.source) if is_shared else finding.message, finding)
    findings = list(unique.values())
    overflows = [f for f in findings if f.code in ("overflow", "nan", "saturation")]
    if overflows:
        # One rank's overflow reaches the others through a collective, as values that they did not make.
        findings = [
            f for f in findings if f.code not in ("nan-input", "inf-input") and f not in overflows[options.overflow :]
        ]
    if status:
        findings.insert(sum(finding.severity == "fail" for finding in findings), _script_failure(status))
    processes = [report.coverage for report in reports]
    return Outcome(
        findings,
        operations=sum(process.recorded for process in processes),
        repeated=sum(process.repeated for process in processes),
        steps=max((report.steps for report in reports), default=0),
        ranks=sorted({process.rank for process in processes if process.recorded or process.graphs}),
        status=status,
        graphs=sum(process.graphs for process in processes),
    )


def _script_failure(status: int) -> OperationFinding:
    how = (
        f"exited with status {status}"
        if status > 0
        else f"was killed by signal {-status} ({signal.strsignal(-status)})"
    )
    return remark("script-failed", "fail", f"the script failed by itself: it {how}", "See its own output above.")
