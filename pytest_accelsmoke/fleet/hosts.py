"""HOSTS: a node set, a comma list, or a host file as people keep them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import read_text
from pytest_accelsmoke.fleet.host_table import HOST_COLUMN, is_blank_or_comment, read_header
from pytest_accelsmoke.nodeset import MAX_HOSTS, expand
from pytest_accelsmoke.text import one_line

MAX_FILE_BYTES = 16 * 2**20
MAX_LINE_LENGTH = 2**20

_SETTINGS = ("accel", "expect", "activate", "port")
# They tell MPI and DeepSpeed how many processes to start, which need not be the number of devices.
_LAUNCHER_SETTINGS = ("slots", "max_slots", "max-slots", "count", "cpu", "cpus", "ifhn", "binding")

# The name goes to ssh as an argument and becomes a file's name: no leading dash or dot, no slash.
_NAME = re.compile(r"(?:\w[\w.-]{0,63}@)?(?:\w[\w.-]{0,179}|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]{1,40})", re.ASCII)
_MPICH_COUNT = re.compile(r"(?<=[^:]):[0-9]+$")
_IPV4 = re.compile(r"(?:[0-9]{1,3}\.){3}[0-9]{1,3},?")
_KEY = re.compile(r"([A-Za-z_-]+)\s*=\s*")
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\[[^\[\]]*\]|[^\s"'#])(?:"[^"]*"|'[^']*'|\[[^\[\]]*\]|[^\s"'])*""")
_FILE_SUFFIXES = (".txt", ".hosts", ".lst", ".list", ".csv", ".conf", "hostfile", "machinefile")


@dataclass(frozen=True)
class Host:
    """A host's name, perhaps with `user@`, and what its line in a file set."""

    name: str
    accel: str | None = None
    expect: int | None = None
    activate: str | None = None
    port: int | None = None

    @property
    def destination(self) -> str:
        """The name with its port, in a form that ssh takes."""
        return f"ssh://{self.name}:{self.port}" if self.port else self.name

    @property
    def node(self) -> str:
        """The name without a `user@`."""
        return self.name.rpartition("@")[2]


@dataclass
class _Line:
    names: list[str]
    settings: dict[str, str]
    excluded: list[str]


def parse_hosts(hosts: str, *, ports: bool = False) -> list[Host]:
    """Return the hosts that HOSTS names, in the order written, each once.

    `ports` says that the caller honours `Host.port`. Otherwise a `port=` is refused, so that it is never ignored.
    """
    names_a_file = "/" in re.sub(r"\[[^\[\]]*\]", "", hosts) or hosts.endswith(_FILE_SUFFIXES)
    # Path.is_file would raise on a list longer than a file name may be.
    if names_a_file or os.path.isfile(hosts):  # noqa: PTH113
        return parse_host_lines(read_text(Path(hosts), MAX_FILE_BYTES), hosts, ports=ports)
    return parse_host_lines(hosts, "HOSTS", ports=ports)


def parse_host_lines(text: str, source: str, *, ports: bool = False) -> list[Host]:
    found: dict[str, tuple[str, dict[str, str]]] = {}
    excluded: set[str] = set()
    is_file = "\n" in text
    header = None
    for number, written in enumerate(text.split("\n"), 1):
        try:
            if len(written) > MAX_LINE_LENGTH:
                raise InputError(f"the line is longer than the limit of {MAX_LINE_LENGTH:,} characters")
            if is_blank_or_comment(written, header):
                continue
            if is_file and (new_header := read_header(written)):
                if found and not header:
                    raise InputError("this looks like a table's header; put # before the lines above it")
                header = new_header
                continue
            line = _parse_row(header.cells(written)) if header else _parse_line(written, is_file)
            _check_port(line, ports)
            excluded.update(Host(name).node.lower() for name in line.excluded)
            for name in line.names:
                _, known = found.setdefault(Host(name).node.lower(), (name, {}))
                for key, value in line.settings.items():
                    if known.setdefault(key, value) != value:
                        raise InputError(f"{name} already has {key}={known[key]}")
            if len(found) + len(excluded) > MAX_HOSTS:
                raise InputError(f"this goes past the limit of {MAX_HOSTS:,} hosts")
        except InputError as error:
            raise InputError(f"{source}, line {number}: {error}" if is_file else f"{source}: {error}") from None
    hosts = [_host(*entry) for node, entry in found.items() if node not in excluded]
    if not hosts:
        raise InputError(f"{source} names no host")
    return hosts


def is_host_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def _host(name: str, settings: dict[str, str]) -> Host:
    expect, port = (int(settings[key]) if key in settings else None for key in ("expect", "port"))
    return Host(name, settings.get("accel"), expect, settings.get("activate"), port)


def _check_port(line: _Line, ports: bool) -> None:
    # ClusterShell would take the brackets around an IPv6 address for a range.
    if "port" in line.settings and (not ports or any(":" in name for name in line.names)):
        raise InputError("port= cannot be used here; give the host a Port in your ssh configuration")


def _parse_row(cells: dict[str, str]) -> _Line:
    if not cells.get(HOST_COLUMN):
        raise InputError("the host's column is empty")
    if cells[HOST_COLUMN].lower() in ("total", "sum"):
        return _Line([], {}, [])
    line = _parse_line(cells[HOST_COLUMN], is_file=False)
    line.settings.update({key: _setting(key, [cells[key]]) for key in _SETTINGS if cells.get(key)})
    return line


def _parse_line(line: str, is_file: bool) -> _Line:
    patterns: list[str] = []
    words_by_key: dict[str, list[str]] = {}
    key = None
    position = _after_spaces(line, 0)
    while position < len(line) and line[position] != "#":
        if is_file and line[position] == ";" and key != "activate":
            break
        match = _KEY.match(line, position)
        # An unquoted activate= runs on to the next setting, and may itself hold NAME=value.
        if match and (key != "activate" or match[1].lower() in _SETTINGS + _LAUNCHER_SETTINGS):
            key = match[1].lower()
            words_by_key[key] = []
        elif match := _WORD.match(line, position):
            (words_by_key[key] if key else patterns).append(match[0])
        else:
            raise InputError("a quote is not closed")
        position = _after_spaces(line, match.end())
    if words_by_key and not patterns:
        raise InputError("settings must follow a host's name")
    settings = {key: _setting(key, words) for key, words in words_by_key.items() if key not in _LAUNCHER_SETTINGS}
    if is_file:
        patterns = _host_columns(patterns)
    node_sets = re.sub(r"(^| )! ", r"\1!", " ".join(map(_without_extras, patterns))).split(" ")
    names = expand(",".join(node_set for node_set in node_sets if not node_set.startswith("!")))
    excluded = expand(",".join(node_set[1:] for node_set in node_sets if node_set.startswith("!")))
    # A bare number after a name is a launcher's count of processes.
    names = names[:1] + [name for name in names[1:] if not name.isdigit()]
    return _Line([*map(_checked_name, names)], settings, [*map(_checked_name, excluded)])


def _host_columns(words: list[str]) -> list[str]:
    """Return the words of a file's line that name hosts. Raises InputError where that cannot be told."""
    if len(words) == 4 and words[1].isdigit() and words[2].endswith(f"@{words[0]}"):
        return words[:1]  # Grid Engine's host, slots, queue and binding.
    if len({bool(_IPV4.fullmatch(word)) for word in words if not word.isdigit()}) > 1:
        raise InputError("an address beside a name may be one host or two; keep one, or give each its own line")
    after_semicolon = " ".join(words).partition("#")[0].partition(";")[2]
    if any(word.isalpha() for word in after_semicolon.split()):
        raise InputError("`;` may start a comment or part two hosts; write # for a comment, or a comma")
    return words


def _after_spaces(line: str, position: int) -> int:
    while position < len(line) and line[position].isspace():
        position += 1
    return position


def _without_extras(pattern: str) -> str:
    return pattern.partition("#")[0].replace('"', "").replace("'", "").replace(";", ",")


def _checked_name(name: str) -> str:
    if name.count(":") == 1:
        name = _MPICH_COUNT.sub("", name)
    if name.isdigit() or not is_host_name(name):
        raise InputError(f"{one_line(name, 60)!r} is not a host name")
    return name


def _setting(key: str, words: list[str]) -> str:
    if key not in _SETTINGS:
        raise InputError(f"unknown setting {one_line(key, 30)}=; a line may set accel=, expect=, activate= and port=")
    if not words:
        raise InputError(f"{key}= needs a value")
    if key == "activate":
        quoted = len(words) == 1 and words[0][0] == words[0][-1] and words[0][0] in "\"'"
        return words[0][1:-1] if quoted else " ".join(words)
    value = " ".join(words).partition("#")[0].strip("\"',;").lower()
    if key == "expect" and not re.fullmatch(r"0*[1-9][0-9]{0,5}", value):
        raise InputError(f"expect= needs a number of devices, not {one_line(value, 30)!r}")
    if key == "port" and not (re.fullmatch(r"[0-9]{1,5}", value) and 0 < int(value) < 2**16):
        raise InputError(f"port= needs a number from 1 to 65535, not {one_line(value, 30)!r}")
    if key == "accel" and not re.fullmatch(r"[a-z][a-z0-9_-]*", value):
        raise InputError(f"accel= needs a kind such as cuda, not {one_line(value, 30)!r}")
    return value
