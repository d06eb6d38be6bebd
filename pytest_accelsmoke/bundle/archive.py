"""Puts a record, the node's recent records and this machine's evidence into one archive."""

import contextlib
import io
import json
import os
import tarfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_accelsmoke.bundle.evidence import collect_evidence
from pytest_accelsmoke.bundle.privacy import Redactor, shareable
from pytest_accelsmoke.bundle.ticket import faults_of, ticket_text
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import read_text
from pytest_accelsmoke.record_file import read_record, record_json, start_time
from pytest_accelsmoke.results import Finding, Record
from pytest_accelsmoke.schedulers.node_folder import MAX_LOG_BYTES, NodeFolder
from pytest_accelsmoke.schedulers.policy import MEMORY_DAYS

# Of the runs that failed, and of the others.
MAX_RECENT_RECORDS = 20
MAX_LOG_LINES = 1000
TOP_FOLDER = "accelsmoke-bundle"


@dataclass
class Bundle:
    # By name, with the ticket's text as ticket.txt.
    files: dict[str, str]
    # The record's faults, then what is wrong with the bundle itself.
    findings: list[Finding]


def recent_failure(folder: NodeFolder) -> Record | None:
    """Return the last failure that the hooks have kept, unless it is a drill or over a week old."""
    for record in reversed(_readable(folder.kept_records(failed=True)).values()):
        if not record.drill and time.time() - (start_time(record) or 0) < MEMORY_DAYS * 86400:
            return record
    return None


def make_bundle(record: Record, folder: NodeFolder) -> Bundle:
    paths = [path for failed in (True, False) for path in folder.kept_records(failed=failed)[-MAX_RECENT_RECORDS:]]
    others = {path: other for path, other in _readable(sorted(paths)).items() if other != record}
    evidence = collect_evidence(record.accel)
    redactor = Redactor([os.environ, *(each.variables for each in (record, *others.values()))])

    def as_json(data: object) -> str:
        return json.dumps(redactor.data(data), indent=1) + "\n"

    def record_text(each: Record) -> str:
        return as_json(json.loads(record_json(replace(each, variables=shareable(each.variables)))))

    doubts = _doubts(record, evidence.machine["hostname"])
    # Before the text is cut to length, which could leave half of a secret.
    record = replace(record, findings=[replace(each, message=redactor.text(each.message)) for each in record.findings])
    texts = {
        "ticket.txt": ticket_text(record, [*others.values()], evidence, [doubt.message for doubt in doubts]),
        "kernel.log": "".join(f"{line}\n" for line in evidence.kernel_lines),
        **evidence.outputs,
    }
    with contextlib.suppress(InputError):
        texts["hook.log"] = "".join(read_text(folder.log_file, 2 * MAX_LOG_BYTES).splitlines(True)[-MAX_LOG_LINES:])
    devices = [vars(device) for device in record.devices]
    files = {
        **{name: redactor.text(text) for name, text in texts.items()},
        "record.json": record_text(record),
        "node.json": as_json({**evidence.machine, "devices": devices, "variables": shareable(os.environ)}),
        **{f"recent/{path.name}": record_text(other) for path, other in others.items()},
    }
    fix = "Run this as root on the node, with the vendor's tools on PATH."
    gaps = [Finding("bundle-incomplete", "note", "environment", gap, fix, "retry") for gap in evidence.gaps]
    return Bundle(files, [*faults_of(record), *doubts, *gaps])


def write_archive(bundle: Bundle, path: Path) -> None:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, text in bundle.files.items():
            content, entry = text.encode(errors="backslashreplace"), tarfile.TarInfo(f"{TOP_FOLDER}/{name}")
            entry.size, entry.mtime = len(content), int(time.time())
            tar.addfile(entry, io.BytesIO(content))
    # An earlier bundle may be the only one from before a reboot, so a failed write must not cost it.
    draft = path if path.exists() and not path.is_file() else path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(archive.getvalue())
        if draft != path:
            draft.replace(path)
    except OSError as error:
        if draft != path:
            with contextlib.suppress(OSError):
                draft.unlink()
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _readable(paths: list[Path]) -> dict[Path, Record]:
    records = {}
    for path in paths:
        with contextlib.suppress(InputError):
            records[path] = read_record(path)
    return records


def _doubts(record: Record, hostname: str) -> list[Finding]:
    """Return the reasons not to send this bundle as it is."""
    doubts = []
    if record.drill:
        message = "this was a drill: the fault was planted on purpose, and is no fault of the node"
        doubts.append(Finding("bundle-of-drill", "warn", "data", message, "Name the record of a real run.", "none"))
    if record.host.lower().partition(".")[0] != hostname.lower().partition(".")[0]:
        message = f"the record is of {record.host}, but the vendor's output and the kernel log are of {hostname}"
        fix = "If these are different machines, run this again on the faulty one."
        doubts.append(Finding("bundle-of-other-host", "warn", "data", message, fix, "retry"))
    return doubts
