"""`accelsmoke health`: the passive check, which needs no torch and opens no device."""

import re
import sys
from dataclasses import replace

from pytest_accelsmoke.cli.check import parse_options
from pytest_accelsmoke.engine import network
from pytest_accelsmoke.engine.passive import passive_check
from pytest_accelsmoke.engine.publishing import publish, publish_start
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.fleet.drain import PASSIVE_LEVEL, saw_no_fault
from pytest_accelsmoke.host.network.inspection import EarlierLook
from pytest_accelsmoke.options import OPTIONS
from pytest_accelsmoke.record_file import record_json, timestamp_now
from pytest_accelsmoke.reports.terminal import TerminalPainter, summary_lines
from pytest_accelsmoke.results import Record
from pytest_accelsmoke.settings import Settings
from pytest_accelsmoke.streams import protect_streams
from pytest_accelsmoke.text import counted
from pytest_accelsmoke.verdict import verdict_line

_USEFUL_OPTIONS = ("", "expect", "ignore", "escalate", "strict", "path", "json", "prometheus", "host", "timeout")


def main(arguments: list[str]) -> int:
    protect_streams()
    if "-h" in arguments or "--help" in arguments:
        print(_help())
        return 0
    settings, strays = parse_options([word for word in arguments if word != "--json"], "accelsmoke health")
    if strays:
        raise InputError(f"unrecognized arguments: {' '.join(strays)} (see `accelsmoke health --help`)")
    last_look = network.last_look(settings, None)
    publish_start(Record(settings.host, settings.kind, PASSIVE_LEVEL, timestamp_now()), settings)
    record = passive_record(settings, last_look)
    conclusion = publish(record, _exit_code(record, settings.strict), settings)
    for error in conclusion.errors:
        print(f"accelsmoke: error: {error}", file=sys.stderr)
    if "--json" in arguments:
        print(record_json(record), end="")
    else:
        shown = replace(record, findings=[finding for finding in record.findings if finding.code != "nothing-checked"])
        print(*summary_lines(shown, TerminalPainter()), sep="\n")
    return conclusion.exit_code


def passive_record(settings: Settings, last_look: EarlierLook | None = None) -> Record:
    """Run the passive check, and word its verdict for people. It writes no file."""
    record = passive_check(replace(settings, json=None, prometheus=None, baseline=None, checkpoints=()), last_look)
    record.level = PASSIVE_LEVEL
    leading = record.findings
    if saw_no_fault(record):
        message = "no fault seen: nothing was computed, so only `accelsmoke check` can tell that a job will run"
        record.findings = [
            replace(finding, message=message, fix="", action="none") if finding.code == "nothing-checked" else finding
            for finding in record.findings
        ]
        leading = [finding for finding in record.findings if finding.severity == "warn"] or record.findings
    line = verdict_line(replace(record, findings=leading), ["passive"]).replace("seen (unknown)", "seen")
    # No device is proven to work, so a count of the working ones would mislead.
    record.summary = re.sub(r" [0-9]+/[0-9]+ devices(?=  passive)", f" {counted(len(record.devices), 'device')}", line)
    return record


def _exit_code(record: Record, strict: bool) -> int:
    if saw_no_fault(record):
        return int(strict and any(finding.severity == "warn" for finding in record.findings))
    return 1 if record.verdict == "not_ready" else 2


def _help() -> str:
    useful = [option for option in OPTIONS if option.flag.removeprefix("--accel").lstrip("-") in _USEFUL_OPTIONS]
    flags = {f"{option.flag}={option.metavar}" if option.metavar else option.flag: option.help for option in useful}
    flags["--accel=KIND"] = "the kind of accelerator (default: auto)"
    return "\n".join(
        [
            "usage: accelsmoke health [--accel=KIND] [options]\n",
            "Reads the driver, the kernel log and the host. It opens no device, so it is safe beside a job.",
            "Exit 0: no fault is seen. 1: a fault is seen. 2: the look did not finish. 4: a wrong option.\n",
            *(f"  {flag:<29}{text}" for flag, text in flags.items()),
            f"  {'--json':<29}print the record instead of the summary",
            "\nThe other options of `accelsmoke check` are accepted, and those about computing have no effect.",
        ]
    )
