"""Environment variables that silently change a job's arithmetic, slow it down or break it."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from pytest_accelsmoke.host import system
from pytest_accelsmoke.results import Finding, Inspection, Severity
from pytest_accelsmoke.text import one_line


def is_on(value: str) -> bool:
    return re.fullmatch(r"0*[1-9]\d*|true|on|yes|y", value.strip().lower()) is not None


@dataclass(frozen=True)
class Switch:
    """A variable that has an effect on the job while `acts` holds for its value."""

    name: str
    code: str
    effect: str
    severity: Severity = "warn"
    acts: Callable[[str], bool] = is_on


ARITHMETIC, SLOW, INVALID = "variable-arithmetic", "variable-slow", "variable-invalid"
WAITS = "makes the host wait for every kernel"
_HEADLINES = {ARITHMETIC: "changes arithmetic", SLOW: "slows the job", INVALID: "breaks the job"}


def acting(switches: Iterable[Switch], environ: Mapping[str, str]) -> list[Switch]:
    return [switch for switch in switches if switch.acts(environ.get(switch.name, ""))]


def matches_list(name: str, patterns: str) -> bool:
    """NCCL's and HCCL's lists: prefixes, or whole names after `=`, and all others after `^`."""
    is_inverted = patterns.startswith("^")
    is_exact = patterns.removeprefix("^").startswith("=")
    entries = [entry.lstrip("^=").partition(":")[0] for entry in patterns.split(",")]
    return any(name == entry if is_exact else name.startswith(entry) for entry in entries if entry) != is_inverted


def variable_finding(
    code: str, name: str, environ: Mapping[str, str], effect: str, severity: Severity = "warn"
) -> Finding:
    message = f"{name} {_HEADLINES[code]}: {name}={one_line(environ[name], 80)} {effect}"
    return Finding(code, severity, "environment", message, f"unset {name}", "configure")


def inspect_interfaces(name: str, environ: Mapping[str, str]) -> Inspection:
    """Check that a collective library's list of network interfaces, if it is set, names one that exists."""
    if not environ.get(name):
        return Inspection()
    interfaces = re.findall(r"^\s*([^\s:|]+):", system.read("/proc/net/dev"), re.MULTILINE)
    if not interfaces:
        return Inspection(not_checked=[f"{name}: /proc/net/dev cannot be read"])
    if name.startswith("GLOO"):
        is_usable = {entry.partition(":")[0] for entry in environ[name].split(",") if entry} <= set(interfaces)
    else:
        is_usable = any(matches_list(interface, environ[name]) for interface in interfaces)
    effect = f"names no interface here; there are {one_line(', '.join(interfaces), 120)}"
    return Inspection([] if is_usable else [variable_finding(INVALID, name, environ, effect)])
