"""Explains a job from its logs and flight-recorder dumps: the findings, each with its ranks and hosts."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from pytest_accelsmoke.diagnosis import inputs
from pytest_accelsmoke.diagnosis.blocks import DamagedLogError, read_blocks
from pytest_accelsmoke.diagnosis.catalogue import causes
from pytest_accelsmoke.diagnosis.entries import Entry, entries_of, hang_entry
from pytest_accelsmoke.diagnosis.hangs.dumps import MOST_BYTES, Dump, looks_like_dump, read_dump
from pytest_accelsmoke.diagnosis.hangs.waits import find_hang
from pytest_accelsmoke.diagnosis.job.model import Job, Log
from pytest_accelsmoke.diagnosis.job.prefixes import Origin
from pytest_accelsmoke.diagnosis.job.reading import LogReader
from pytest_accelsmoke.diagnosis.job.skimming import Skimmer
from pytest_accelsmoke.errors import InputError

_LOAD_ERROR_CODES = ("state-dict-load-failed", "state-dict-keys-differ", "checkpoint-shape-mismatch")
_LOAD_ERROR_MARKS = (
    b"in loading state_dict",
    b"key(s) in state_dict",
    b"size mismatch for",
    b"in checkpoint state_dict",
)
_LOAD_ERROR_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True)
class Explanation:
    # The most important first.
    entries: list[Entry]
    # Errors that the job went on from.
    survived: list[Entry] = field(default_factory=list)
    # Files, or ends of files, that could not be read, and why.
    not_read: list[str] = field(default_factory=list)


class Explainer:
    """Takes the logs and dumps of one job, then explains them together."""

    def __init__(self) -> None:
        self.job = Job()
        self.dumps: dict[int, Dump] = {}
        self._skimmer = Skimmer()
        self._not_read: list[str] = []
        self._load_error = bytearray()

    def add_path(self, path: Path) -> None:
        """Read a log, a dump, or all of both under a folder."""
        if not path.is_dir():
            self._add_file(path, is_named=True)
            return
        before = len(self.job.logs) + len(self.dumps) + len(self._not_read)
        for file in inputs.files_under(path):
            try:
                self._add_file(file, is_named=False)
            except InputError as error:
                self._not_read.append(str(error))
        if len(self.job.logs) + len(self.dumps) + len(self._not_read) == before:
            raise InputError(f"{path} holds no log and no flight-recorder dump")

    def add_log(self, stream: IO[bytes], name: str, origin: Origin | None = None) -> None:
        log = Log(name, len(self.job.logs), inputs.writer_of(name) if origin is None else origin)
        reader = LogReader(self.job, log)
        for line in self._skimmer.skim(self._blocks(stream, name)):
            reader.read(line)
        reader.finish()
        self.job.logs.append(log)

    def explain(self) -> Explanation:
        hang = find_hang(self.dumps.values(), self.job.world_size) if self.dumps else None
        from_dumps = None
        if hang:
            witness = next((self.dumps[rank] for rank in hang.ranks if rank in self.dumps), None)
            from_dumps = hang_entry(self.job, hang, (witness or next(iter(self.dumps.values()))).file, line=0)
        entries, survived = entries_of(self.job, self._skimmer.counts, from_dumps)
        return Explanation(self._with_load_causes(entries), survived, self._not_read)

    def _add_file(self, path: Path, is_named: bool) -> None:
        try:
            with path.open("rb") as stream:
                start = stream.peek(inputs.START_BYTES)[: inputs.START_BYTES]
                if looks_like_dump(start):
                    self._add_dump(path, stream)
                elif is_named and start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
                    raise InputError(f"{path} is a pickle, and no flight-recorder dump")
                elif is_named or (start[:1] != b"\x80" and inputs.looks_like_log(start)):
                    self.add_log(stream, str(path))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None

    def _add_dump(self, path: Path, stream: IO[bytes]) -> None:
        rank, size = inputs.rank_of_dump(path), path.stat().st_size
        if size > MOST_BYTES:
            raise InputError(f"{path} is larger than the limit for a dump, {MOST_BYTES >> 20} MiB")
        if rank in self.dumps:
            self._not_read.append(f"{path} is a second dump of rank {rank}, after {self.dumps[rank].file}")
            return
        try:
            self.dumps[rank] = read_dump(stream.read(), rank, str(path))
        except InputError as error:
            # A rank that dies while it dumps leaves half a file, and the other dumps still tell.
            self._not_read.append(str(error))

    def _blocks(self, stream: IO[bytes], name: str) -> Iterator[bytes]:
        counts = self._skimmer.counts
        load_errors = [(code, causes()[code].role) for code in _LOAD_ERROR_CODES]
        is_keeping = False
        try:
            for block in read_blocks(stream, name):
                yield block
                if is_keeping:
                    self._load_error += block[: max(0, _LOAD_ERROR_BYTES - len(self._load_error))]
                elif not self._load_error and any(key in counts for key in load_errors):
                    start = min((at for mark in _LOAD_ERROR_MARKS if (at := block.find(mark)) >= 0), default=0)
                    self._load_error += block[block.rfind(b"\n", 0, start) + 1 :]
                    is_keeping = True
        except DamagedLogError as error:
            self._not_read.append(str(error))

    def _with_load_causes(self, entries: list[Entry]) -> list[Entry]:
        """Put what the listed keys reveal in place of the general entries for a failed `load_state_dict`."""
        general = [entry for entry in entries if entry.finding.code in _LOAD_ERROR_CODES]
        if not general:
            return entries
        from pytest_accelsmoke.checkpoints.load_errors import explain_load_error

        findings = explain_load_error(self._load_error.decode(errors="replace"))
        if not findings:
            return entries
        first, place = general[0], entries.index(general[0])
        closer = [replace(first, finding=finding, why="", details=()) for finding in findings]
        return entries[:place] + closer + [entry for entry in entries[place:] if entry not in general]
