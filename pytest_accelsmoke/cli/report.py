"""`accelsmoke report`: the summary of a fleet's records."""

import argparse
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_accelsmoke.cli.common import Parser, duration, print_json
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import write_atomically
from pytest_accelsmoke.fleet.collect import Fleet, collect
from pytest_accelsmoke.fleet.hosts import parse_hosts
from pytest_accelsmoke.fleet.summary import EXIT_STATUS, summarise
from pytest_accelsmoke.reports.fleet_html import fleet_html
from pytest_accelsmoke.reports.fleet_json import fleet_json
from pytest_accelsmoke.reports.fleet_text import fleet_text


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    with without_collector():
        return _report(options)


@contextmanager
def without_collector() -> Iterator[None]:
    """Reading a fleet makes millions of objects that all live to the end, so the collector would only cost time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def check_page_path(path: Path | None) -> None:
    if path and path.suffix.lower() == ".json":
        raise InputError(f"--html needs the page's own path, and {path} looks like a record")


def _report(options: argparse.Namespace) -> int:
    check_page_path(options.html)
    expected = [] if options.hosts is None else [host.node for host in parse_hosts(options.hosts, ports=True)]
    previous = options.previous and collect([options.previous])
    fleet = collect(options.results, expected, options.max_age)
    _require_records(fleet, options.results)
    if previous:
        _require_records(previous, [options.previous])
    summary = summarise(fleet, previous)
    if options.html:
        write_atomically(options.html, fleet_html(summary))
    if options.json:
        print_json(fleet_json(summary))
    else:
        print(fleet_text(summary))
    return EXIT_STATUS[summary.verdict]


def _require_records(fleet: Fleet, paths: list[Path]) -> None:
    if not fleet.hosts and not fleet.drills:
        raise InputError(f"no *.json records directly in {', '.join(map(str, paths))}")


def _parser() -> Parser:
    parser = Parser(
        prog="accelsmoke report",
        description="Summarise result records and find the devices that are slower than their peers.",
        epilog="Exits 0 if every host is READY or DEGRADED, 1 if any is NOT READY, else 2.",
    )
    add = parser.add_argument
    add("results", nargs="+", type=Path, metavar="RESULTS", help="result files, or folders of *.json files")
    add("--html", type=Path, metavar="PATH", help="also write the report as one self-contained page")
    add("--json", action="store_true", help="print one JSON object instead of text")
    add("--previous", type=Path, metavar="DIR", help="an earlier run's records, to show what changed")
    add("--hosts", metavar="HOSTS", help="the hosts that must have a record: a node set, a comma list or a file")
    add("--max-age", type=duration, metavar="S", help="older records are INCONCLUSIVE (seconds, or 15m, 26h, 2d)")
    return parser
