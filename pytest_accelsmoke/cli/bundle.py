"""`accelsmoke bundle`: the evidence for a ticket, in one archive."""

import os
import socket
from pathlib import Path

from pytest_accelsmoke.bundle.archive import make_bundle, recent_failure, write_archive
from pytest_accelsmoke.cli.common import Parser, print_json
from pytest_accelsmoke.cli.health import passive_record
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.record_file import read_record
from pytest_accelsmoke.results import SEVERITY_ORDER
from pytest_accelsmoke.schedulers.node_folder import DEFAULT_STATE, STATE_VARIABLE, NodeFolder
from pytest_accelsmoke.settings import Settings
from pytest_accelsmoke.text import counted, one_line


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    if options.out.suffix.lower() == ".json":
        raise InputError(f"--out needs the archive's own path, and {options.out} looks like a record")
    if os.path.isdir(options.out):  # noqa: PTH112  It never raises.
        raise InputError(f"--out needs a file such as ticket.tar.gz, and {options.out} is a folder")
    if options.state and not os.path.isdir(options.state):  # noqa: PTH112
        raise InputError(f"--state: {options.state} is not a folder")
    state = options.state or Path(os.environ.get(STATE_VARIABLE) or DEFAULT_STATE)
    if options.record:
        record = read_record(options.record)
        place = options.record.resolve().parent
        if not options.state and (place.parent.name, place.name) == (record.host, "records"):
            state = place.parents[1]
    else:
        hostname = socket.gethostname()
        # A scheduler often knows a host by its short name.
        failures = (recent_failure(NodeFolder(state, name)) for name in (hostname, hostname.partition(".")[0]))
        record = next(filter(None, failures), None) or passive_record(Settings(host=hostname))

    bundle = make_bundle(record, NodeFolder(state, record.host))
    write_archive(bundle, options.out)
    if options.json:
        findings = [vars(each) for each in sorted(bundle.findings, key=lambda each: SEVERITY_ORDER[each.severity])]
        ticket = bundle.files["ticket.txt"]
        print_json({"findings": findings, "archive": str(options.out), "files": [*bundle.files], "ticket": ticket})
    else:
        print(bundle.files["ticket.txt"])
        print(f"accelsmoke: wrote {one_line(str(options.out))}, with {counted(len(bundle.files), 'file')}")
    return 0


def _parser() -> Parser:
    parser = Parser(
        prog="accelsmoke bundle",
        description="Write the evidence of a fault to one archive, and print a text for the vendor's ticket.",
        epilog="Run it as root on the faulty node, before a reboot clears the kernel log.",
    )
    add = parser.add_argument
    add(
        "record",
        nargs="?",
        type=Path,
        metavar="RECORD",
        help="the failed run (default: the last that the hooks kept this week, or else a passive check made now)",
    )
    add("--out", required=True, type=Path, metavar="FILE", help="the archive to write, such as ticket.tar.gz")
    add("--state", type=Path, metavar="DIR", help=f"the hooks' {STATE_VARIABLE} (default: {DEFAULT_STATE})")
    add("--json", action="store_true", help="print one JSON object instead of text")
    return parser
