"""Checks many hosts and keeps one record for each in a folder."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import write_atomically
from pytest_accelsmoke.fleet.collect import PASSING
from pytest_accelsmoke.fleet.hosts import Host
from pytest_accelsmoke.fleet.placeholder import placeholder_record
from pytest_accelsmoke.fleet.remote import RemoteCheck, read_reply
from pytest_accelsmoke.fleet.ssh import Reply, run_on_hosts
from pytest_accelsmoke.nodeset import fold
from pytest_accelsmoke.record_file import read_record, record_json
from pytest_accelsmoke.results import VERDICT_WORDS, Record
from pytest_accelsmoke.text import counted, one_line

_FEW_ENOUGH_TO_NAME = 5


def record_path(folder: Path, host: Host) -> Path:
    return folder / f"{host.node}.json"


def has_passed(folder: Path, host: Host) -> bool:
    try:
        record = read_record(record_path(folder, host))
    except InputError:
        return False
    return record.verdict in PASSING and not record.drill


def check_hosts(
    hosts: Sequence[Host], folder: Path, check: RemoteCheck, fanout: int, ssh_options: Sequence[str]
) -> None:
    """Write each host's record as it arrives, and show the progress on stderr."""
    _make_writable(folder)
    waiting = {host.destination: host for host in hosts}

    def mark_unfinished(host: Host) -> None:
        record = placeholder_record(
            host.node, "unfinished", "not checked: the fleet run ended before this host answered"
        )
        write_atomically(record_path(folder, host), record_json(record))

    def save(reply: Reply) -> None:
        host = waiting[reply.host]
        record, text = read_reply(host.node, reply)
        write_atomically(record_path(folder, host), text)
        del waiting[reply.host]
        _show_progress(record, len(hosts), waiting)

    print(f"checking {counted(len(hosts), 'host')}, up to {check.timeout:.0f} s each", file=sys.stderr)
    # Even if this run is killed, an earlier run's READY must not pass for its result.
    for host in hosts:
        if has_passed(folder, host):
            mark_unfinished(host)
    commands = {host.destination: check.command(host) for host in hosts}
    try:
        run_on_hosts(commands, timeout=check.timeout, fanout=fanout, ssh_options=ssh_options, on_reply=save)
    finally:
        for host in waiting.values():
            mark_unfinished(host)


def _make_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use {folder} as the folder for records: {error.strerror}") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write in {folder}")


def _show_progress(record: Record, total: int, waiting: dict[str, Host]) -> None:
    verdict = record.summary.removeprefix("accelsmoke: ") or VERDICT_WORDS[record.verdict]
    line = f"[{total - len(waiting):>{len(str(total))}}/{total}] {record.host}: {one_line(verdict, 200)}"
    if 0 < len(waiting) <= _FEW_ENOUGH_TO_NAME < total:
        line += f"  (waiting for {fold(host.node for host in waiting.values())})"
    print(line, file=sys.stderr, flush=True)
