"""How recorded processes tell the command what they found: a file each, in a scratch folder called the mailbox.

A file is replaced whenever there is news, so it is up to date however its process ends.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from pytest_accelsmoke.files import write_atomically
from pytest_accelsmoke.precision.coverage import Coverage
from pytest_accelsmoke.precision.findings import OperationFinding


@dataclass
class Progress:
    coverage: Coverage
    steps: int
    findings: list[OperationFinding]
    error: str | None


def write_progress(mailbox: Path, name: str, progress: Progress) -> None:
    if mailbox.is_dir():  # A daemon that the script started may outlive the command.
        write_atomically(mailbox / f"{name}.json", json.dumps(asdict(progress)))


def read_progress(mailbox: Path) -> list[Progress]:
    reports = (json.loads(path.read_text(encoding="utf-8")) for path in sorted(mailbox.glob("*.json")))
    return [
        Progress(
            Coverage(**fields["coverage"]),
            fields["steps"],
            [OperationFinding(**finding) for finding in fields["findings"]],
            fields["error"],
        )
        for fields in reports
    ]


def request_stop(mailbox: Path, name: str) -> bool:
    """Says that enough was found. False if `name` has said so before."""
    try:
        (mailbox / f"{name}.stop").touch(exist_ok=False)
    except (FileExistsError, FileNotFoundError):
        return False
    return True


def stop_requested(mailbox: Path) -> bool:
    return any(mailbox.glob("*.stop"))
