"""`accelsmoke history`: what the records of many runs show about each device."""

import argparse
from pathlib import Path

from pytest_accelsmoke.cli.common import Parser, print_json
from pytest_accelsmoke.cli.report import check_page_path, without_collector
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import write_atomically
from pytest_accelsmoke.fleet.history.index import default_index, load_archive
from pytest_accelsmoke.fleet.history.labels import read_labels
from pytest_accelsmoke.fleet.history.summary import summarise_history
from pytest_accelsmoke.reports.history_html import history_html
from pytest_accelsmoke.reports.history_json import history_json
from pytest_accelsmoke.reports.history_text import history_text


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    with without_collector():
        return _history(options)


def _history(options: argparse.Namespace) -> int:
    check_page_path(options.html)
    labels = options.labels and read_labels(options.labels)
    archive = load_archive(options.results, None if options.no_index else options.index or default_index())
    if not archive.runs:
        cause = f": {archive.unreadable[0]}" if archive.unreadable else ": drills do not count" * bool(archive.drills)
        raise InputError(f"no records in {', '.join(map(str, options.results))}{cause}")
    history = summarise_history(archive, labels)
    if options.html:
        write_atomically(options.html, history_html(history))
    if options.json:
        print_json(history_json(history))
    else:
        print(history_text(history))
    return int(bool(history.to_pull))


def _parser() -> Parser:
    parser = Parser(
        prog="accelsmoke history",
        description="Follow each device over many runs, and rank the nodes to pull.",
        epilog="Exits 1 if there is a node to pull, else 0.",
    )
    add = parser.add_argument
    add("results", nargs="+", type=Path, metavar="RESULTS", help="records, or folders that hold them at any depth")
    add("--labels", type=Path, metavar="FILE", help="a table such as host,rack, to find faults that cluster")
    add("--html", type=Path, metavar="PATH", help="also write the history as one page with plots")
    add("--json", action="store_true", help="print one JSON object instead of text")
    index = parser.add_mutually_exclusive_group()
    index.add_argument("--index", type=Path, metavar="FILE", help="where to keep the index (default: in ~/.cache)")
    index.add_argument("--no-index", action="store_true", help="read every record, and keep no index")
    return parser
