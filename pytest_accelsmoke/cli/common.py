"""What all subcommands share: the parser, and the two ways to print findings."""

import argparse
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import one_line, suggestion
from pytest_accelsmoke.units import parse_duration


class Parser(argparse.ArgumentParser):
    """Reports a wrong option as one line and exit 4, like pytest."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, strays = self.parse_known_args(args, namespace)
        if strays:
            near = suggestion(strays[0].partition("=")[0], _flags(self)) if strays[0].startswith("-") else ""
            self.error(f"unrecognized arguments: {' '.join(strays)}{near}")
        return options

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def _flags(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        yield from action.option_strings
        for subparser in action.choices.values() if isinstance(action, argparse._SubParsersAction) else ():
            yield from _flags(subparser)


def duration(text: str) -> float:
    """Parse an option's time, so that a wrong one is reported with the option's name."""
    try:
        return parse_duration(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def print_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        print(f"{finding.severity.upper()} {one_line(finding.message)} [{finding.code}, {finding.blame}]")
        if finding.fix:
            print(f"     fix: {one_line(finding.fix)}")
