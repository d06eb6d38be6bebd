"""Copies the shards of many hosts into one folder, with rsync over SSH."""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_accelsmoke.checkpoints.findings import CheckpointFinding, any_failure, finding
from pytest_accelsmoke.checkpoints.inventory import RemoteFile, list_on_hosts, take_inventory
from pytest_accelsmoke.checkpoints.keys import listed
from pytest_accelsmoke.checkpoints.output_folder import check_room
from pytest_accelsmoke.checkpoints.progress import Progress
from pytest_accelsmoke.checkpoints.report import Report
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.fleet.hosts import parse_hosts
from pytest_accelsmoke.fleet.ssh import CONNECT_TIMEOUT
from pytest_accelsmoke.results import Finding

PARALLEL_HOSTS = 16
STALL_SECONDS = 300
# rsync keeps an unfinished file here, never under its own name, and goes on from it the next time.
PARTIAL = ".partial"


@dataclass
class GatherOptions:
    hosts: str
    staging: Path
    # A staging folder that the user did not name is removed after a success.
    keep_staging: bool
    tag: str | None = None
    shards_per_host: int | None = None
    lenient: bool = False
    ssh_options: Sequence[str] = ()


def with_gathered(
    path: Path,
    options: GatherOptions,
    show_table: Callable[[list[tuple[str, ...]]], None],
    command: Callable[[Path], Report],
) -> Report:
    """Gather `path` from the hosts, and run `command` on the copy."""
    names = [host.name for host in parse_hosts(options.hosts)]
    if shutil.which("rsync") is None:
        raise InputError("--hosts needs the `rsync` command, here and on each host")
    found = take_inventory(
        list_on_hosts(names, path.absolute(), options.ssh_options),
        options.tag,
        options.shards_per_host,
        options.lenient,
    )
    show_table(found.table())
    folder, sources = options.staging / found.tag, found.sources()
    details = {"hosts": found.records(), "staging": str(options.staging)}
    if not any_failure(found.findings):
        _prepare(folder, sources, path)
        found.findings += _copy_all(folder, sources, options.ssh_options)
    if any_failure(found.findings):
        return Report(False, f"NOT GATHERED {path}", found.findings, details=details)
    report = command(folder)
    report.findings = found.findings + [_with_host(each, sources) for each in report.findings]
    report.details |= details
    report.not_checked.append("files on the hosts other than the ranks' shards and the configs: they are not gathered")
    if report.ok and not options.keep_staging:
        shutil.rmtree(folder)
        with suppress(OSError):  # It may hold another tag.
            options.staging.rmdir()
    else:
        report.summary += f"; the gathered files stay in {folder}"
    return report


def _prepare(folder: Path, sources: dict[str, RemoteFile], path: Path) -> None:
    # This machine may be one of the hosts.
    if folder.resolve() in (path.resolve(), path.resolve() / folder.name):
        raise InputError(f"--staging would write into the source, {path}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if strangers := sorted({entry.name for entry in folder.iterdir() if entry.name[0] != "."} - sources.keys()):
            raise InputError(f"{folder} holds {listed(strangers)}, which no host has; use another --staging")
        check_room(folder, sum(file.size for file in sources.values()) - _bytes_in(folder))
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from None


def _bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # rsync renames its files as they finish.
            total += path.stat().st_size
    return total


class _Transfer:
    """One host's rsync."""

    def __init__(self, host: str, files: list[RemoteFile], folder: Path, ssh_options: Sequence[str]) -> None:
        self.host = host
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the process.
        ssh = shlex.join(["ssh", *ssh_options, "-oBatchMode=yes", f"-oConnectTimeout={CONNECT_TIMEOUT}"])
        user, at, node = host.rpartition("@")
        remote = f"{user}{at}[{node}]" if ":" in node else host
        command = ["rsync", "--times", "--copy-links", "--no-relative", "--from0", "--files-from=-", f"--rsh={ssh}"]
        # A folder for each host, since rsync removes it when it is done.
        command += [
            f"--partial-dir={PARTIAL}-{node}",
            f"--timeout={STALL_SECONDS}",
            f"{remote}:/",
            f"{folder.absolute()}/",
        ]
        with tempfile.TemporaryFile() as names:
            names.write(b"".join(os.fsencode(file.path) + b"\0" for file in files))
            names.seek(0)
            self.process = subprocess.Popen(command, stdin=names, stdout=subprocess.DEVNULL, stderr=self._errors)

    def finish(self) -> list[Finding]:
        status = self.process.wait()
        with self._errors:
            self._errors.seek(0)
            errors = self._errors.read(4096).decode(errors="replace")
        return [finding("gather-failed", f"rsync from {self.host} exited {status}; {errors}")] if status else []


def _copy_all(folder: Path, sources: dict[str, RemoteFile], ssh_options: Sequence[str]) -> list[Finding]:
    waiting = defaultdict(list)
    for file in sources.values():
        waiting[file.host].append(file)
    running: list[_Transfer] = []
    findings: list[Finding] = []
    copied = 0
    with Progress("gathering", sum(file.size for file in sources.values())) as progress:
        try:
            while waiting or running:
                while waiting and len(running) < PARALLEL_HOSTS:
                    running.append(_Transfer(*waiting.popitem(), folder, ssh_options))
                time.sleep(0.2)
                for transfer in [each for each in running if each.process.poll() is not None]:
                    running.remove(transfer)
                    findings += transfer.finish()
                before, copied = copied, _bytes_in(folder)
                progress.advance(copied - before)
        finally:
            for transfer in running:
                transfer.process.terminate()
            for transfer in running:
                transfer.finish()
    return findings


def _with_host(found: Finding, sources: dict[str, RemoteFile]) -> Finding:
    source = sources.get(Path(found.file).name) if isinstance(found, CheckpointFinding) and found.file else None
    return replace(found, message=f"{found.message} (from {source.host})") if source else found
