"""`accelsmoke fleet`: the readiness run on many hosts, over SSH."""

import argparse
import signal
from pathlib import Path

from pytest_accelsmoke.cli.check import parse_options
from pytest_accelsmoke.cli.common import Parser, duration, print_json
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.fleet.check_options import option_value
from pytest_accelsmoke.fleet.collect import Fleet, collect
from pytest_accelsmoke.fleet.fanout import check_hosts, has_passed, record_path
from pytest_accelsmoke.fleet.hosts import parse_hosts
from pytest_accelsmoke.fleet.remote import RemoteCheck
from pytest_accelsmoke.fleet.ssh import DEFAULT_FANOUT, require_ssh
from pytest_accelsmoke.fleet.summary import EXIT_STATUS, summarise, worst_verdict
from pytest_accelsmoke.reports.fleet_json import fleet_json
from pytest_accelsmoke.reports.fleet_text import fleet_text
from pytest_accelsmoke.settings import Settings

DEFAULT_TIMEOUT = 900
# For logging in, activating and sending the record, beyond the check's own deadline.
MARGIN_SECONDS = 30


def main(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, strays = _parser().parse_known_args(arguments[:split])
    if strays:
        raise InputError(f"unrecognized arguments: {' '.join(strays)} (the check's options go after `--`)")
    check = _remote_check(options, arguments[split + 1 :])
    if options.fanout < 1:
        raise InputError("--fanout must be at least 1")
    ssh_options = _ssh_options(options)
    hosts = parse_hosts(options.hosts, ports=True)
    require_ssh()

    due = [host for host in hosts if not (options.rerun and has_passed(options.out, host))]
    if due:
        usual_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            check_hosts(due, options.out, check, options.fanout, ssh_options)
        finally:
            signal.signal(signal.SIGTERM, usual_handler)

    fleet = collect(record_path(options.out, host) for host in hosts)
    _raise_if_all_refused(fleet)
    summary = summarise(fleet)
    if options.json:
        print_json(fleet_json(summary))
    else:
        print(fleet_text(summary))
    return EXIT_STATUS[worst_verdict(fleet.hosts + fleet.drills)]


def _remote_check(options: argparse.Namespace, check_options: list[str]) -> RemoteCheck:
    for name in ("--accel-json", "--accel-host"):
        if option_value(check_options, name) is not None:
            raise InputError(f"leave out {name}: `fleet` sets it for each host, and writes the records to --out")
    settings = _check_settings(check_options)
    if settings.deadline is not None:
        timeout = options.timeout or settings.deadline + MARGIN_SECONDS
    else:
        timeout = options.timeout or DEFAULT_TIMEOUT + (settings.duration if settings.level == "deep" else 0)
        # The check must end first, so that a hung device comes back as a verdict and not as silence.
        check_options = [*check_options, f"--accel-deadline={timeout - min(MARGIN_SECONDS, timeout / 5):g}"]
    return RemoteCheck(check_options, timeout, options.python, options.activate)


def _check_settings(options: list[str]) -> Settings:
    """Read here, so that a typo is refused before it reaches a thousand hosts. pytest's own options pass."""
    return parse_options(options, "accelsmoke check")[0]


def _ssh_options(options: argparse.Namespace) -> list[str]:
    words = [f"-o{option}" for option in options.ssh_option]
    if options.ssh_config is None:
        return words
    if not options.ssh_config.exists():
        raise InputError(f"--ssh-config: {options.ssh_config} does not exist")
    return [*words, "-F", str(options.ssh_config)]


def _raise_if_all_refused(fleet: Fleet) -> None:
    findings = [next(iter(result.record.findings), None) for result in fleet.hosts + fleet.drills]
    refusals = [finding for finding in findings if finding and finding.code == "options-refused"]
    if len(refusals) == len(findings):
        raise InputError(refusals[0].message)


def _parser() -> Parser:
    parser = Parser(
        prog="accelsmoke fleet",
        usage="%(prog)s HOSTS --out DIR [options] [-- check options]",
        description="Run `accelsmoke check` on many hosts over SSH, and keep one record for each.",
        epilog="Exits 0 if every host is READY or DEGRADED, 1 if any is NOT READY, else 2.",
    )
    add = parser.add_argument
    add("hosts", metavar="HOSTS", help="a node set such as 'tn[01-64]', a comma list, or a host file")
    add("--out", required=True, type=Path, metavar="DIR", help="the folder for the records, HOST.json")
    add("--rerun", action="store_true", help="check only the hosts that have no passing record in DIR")
    add("--fanout", type=int, default=DEFAULT_FANOUT, metavar="N", help="hosts at a time (default: %(default)s)")
    add(
        "--timeout",
        type=duration,
        metavar="S",
        help=f"limit for one host (default: {DEFAULT_TIMEOUT}, plus the burn at the deep level)",
    )
    add("--python", metavar="PATH", help="the hosts' Python (default: `accelsmoke` on their PATH, else python3)")
    add("--activate", metavar="COMMAND", help="a bash command to run first, such as 'source /opt/venv/bin/activate'")
    add("-F", "--ssh-config", type=Path, metavar="FILE", help="a configuration file for ssh")
    add("-o", "--ssh-option", action="append", default=[], metavar="NAME=VALUE", help="an option for ssh; repeatable")
    add("--json", action="store_true", help="print the summary as one JSON object")
    return parser
