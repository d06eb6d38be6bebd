"""What the hooks keep on a node: a log, a bounded number of records, and the counts that the policy needs.

Trouble with this folder is reported, and never keeps a hook from its outcome.
"""

import contextlib
import fcntl
import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import write_atomically
from pytest_accelsmoke.record_file import record_json, timestamp_now
from pytest_accelsmoke.results import Record
from pytest_accelsmoke.text import one_line

STATE_VARIABLE, DEFAULT_STATE = "ACCELSMOKE_STATE", "/var/lib/accelsmoke"
DEFAULT_KEEP = 100
MAX_LOG_BYTES = 2**20

_FAILED = "-failed.json"
_DATE_LENGTH = len("20260102")


@dataclass
class Counts:
    # Passive and full checks see different things, so neither ends the other's streaks.
    streaks: dict[str, int] = field(default_factory=dict)
    passive_streaks: dict[str, int] = field(default_factory=dict)
    # When a hook returned the node to service.
    resumes: list[float] = field(default_factory=list)
    # When the last full check found a fault of the node, or 0 if one has passed since.
    fault_time: float = 0.0


class NodeFolder:
    def __init__(self, state: Path, host: str) -> None:
        # A folder for each host, so that the state may be on a shared file system.
        self.path = state / re.sub(r"^\.|[/\0]", "_", host)
        self.records = self.path / "records"
        self.log_file = self.path / "hook.log"

    def log(self, role: str, line: str) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self.log_file.open("a", encoding="utf-8") as file:
                file.write(f"{timestamp_now()} {role} {line if line.isprintable() else one_line(line)}\n")
                is_full = file.tell() > MAX_LOG_BYTES
            if is_full:
                self.log_file.replace(f"{self.log_file}.1")
        except OSError as error:
            warn(f"accelsmoke: cannot write {self.log_file}: {error.strerror}")

    def keep(self, role: str, record: Record, has_failed: bool, limit: int) -> None:
        """Add a record. Failures have a limit of their own, so that no number of passes can push one out."""
        stamp = datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%S.%fZ")
        try:
            write_atomically(self.records / f"{stamp}-{role}{_FAILED if has_failed else '.json'}", record_json(record))
            alike = self.kept_records(failed=has_failed)
            first_of_day = {path.name[:_DATE_LENGTH]: path for path in reversed(alike)}
            wanted = {*alike[-limit:], *sorted(first_of_day.values())[-limit:]}
            for path in set(alike) - wanted:
                path.unlink(missing_ok=True)
        except (InputError, OSError) as error:
            warn(f"accelsmoke: the record is not kept: {one_line(str(error))}")

    def kept_records(self, *, failed: bool) -> list[Path]:
        """Return the records of the runs that failed, or of the others, the oldest first."""
        return sorted(path for path in self.records.glob("[0-9]*Z-*.json") if path.name.endswith(_FAILED) == failed)

    def read_counts(self) -> Counts:
        try:
            saved = Counts(**json.loads((self.path / "counts").read_bytes()))
            streaks = [{key: int(n) for key, n in each.items()} for each in (saved.streaks, saved.passive_streaks)]
            return Counts(streaks[0], streaks[1], [*map(float, saved.resumes)], float(saved.fault_time))
        except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            return Counts()

    @contextlib.contextmanager
    def counts(self) -> Iterator[Counts]:
        """Lend the counts for a change. The lock makes the prologs of several jobs take turns."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self.path.mkdir(parents=True, exist_ok=True)
                # Private, or any user could hold the lock and stall the hooks.
                lock = os.open(self.path / ".lock", os.O_WRONLY | os.O_CREAT, 0o600)
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX)
            counts = self.read_counts()
            before = asdict(counts)
            yield counts
            try:
                if asdict(counts) != before:
                    write_atomically(self.path / "counts", json.dumps(asdict(counts)))
            except InputError as error:
                warn(f"accelsmoke: the policy's counts are not kept: {one_line(str(error))}")


def warn(text: str) -> None:
    print(text, file=sys.stderr)
