"""The settings of a run, parsed from flags, from a settings file or from keywords."""

import os
import re
import socket
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from pytest_accelsmoke.backends.base import Unusable
from pytest_accelsmoke.backends.registry import backend_for, built_in_kinds, parse_kind
from pytest_accelsmoke.checks.spec import LEVELS, UsersStep
from pytest_accelsmoke.codes import CODES, code_of
from pytest_accelsmoke.dtypes import SHORT_NAMES, short_name
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import working_folder
from pytest_accelsmoke.text import suggestion
from pytest_accelsmoke.units import parse_duration

T = TypeVar("T")

FAULTS = ("wrong-value", "bit-flip", "nan", "hang", "crash", "slow", "collective")
MOST_DEVICES = 128
_TIMEOUT, _TIMEOUT_WHERE_KERNELS_COMPILE = 60.0, 300.0
_TIMEOUTS_PER_DEADLINE = 8
# Pairs of nodes are tested in rounds, and a round with a hang in it takes a whole timeout.
_EXTRA_TIMEOUTS_ACROSS_NODES = 10
# Libraries such as NCCL connect and load their kernels at a group's first collective, which can take minutes.
_TIMEOUTS_FOR_A_FIRST_COLLECTIVE, _SECONDS_FOR_A_FIRST_COLLECTIVE = 4, 120.0


@dataclass(frozen=True)
class Drill:
    fault: str
    device: str


@dataclass(frozen=True)
class Settings:
    kind: str = "auto"
    level: str = "standard"
    devices: tuple[int, ...] | None = None
    dtypes: tuple[str, ...] = tuple(SHORT_NAMES)
    expect: int | None = None
    timeout: float | None = None
    deadline: float | None = None
    duration: float = 60.0
    json: Path | None = None
    prometheus: Path | None = None
    log: Path | None = None
    host: str = ""
    strict: bool = False
    ignore: frozenset[str] = frozenset()
    escalate: frozenset[str] = frozenset()
    baseline: Path | None = None
    paths: tuple[Path, ...] = ()
    checkpoints: tuple[Path, ...] = ()
    checks: Path | None = None
    group: bool = False
    drills: tuple[Drill, ...] = ()
    replay: UsersStep | None = None

    def check_limit(self, compiles_first: bool) -> float:
        if self.timeout is not None:
            return self.timeout
        usual = _TIMEOUT_WHERE_KERNELS_COMPILE if compiles_first else _TIMEOUT
        # Under a short deadline, a hang must still be called a hang before time runs out.
        return usual if self.deadline is None else min(usual, max(self.deadline / 2, 10.0))

    def cuts_limit_short(self, compiles_first: bool) -> bool:
        """Whether the deadline has made the limit shorter than the usual one, or than the one that was typed."""
        return self.check_limit(compiles_first) < Settings(timeout=self.timeout).check_limit(compiles_first)

    def first_collective_limit(self, compiles_first: bool) -> float:
        """Never cut short: under a deadline that is too near for it, the run is out of time instead."""
        limit = _TIMEOUTS_FOR_A_FIRST_COLLECTIVE * self.check_limit(compiles_first)
        return limit if self.timeout is not None else max(limit, _SECONDS_FOR_A_FIRST_COLLECTIVE)

    def run_limit(self, compiles_first: bool) -> float:
        if self.deadline is not None:
            return self.deadline
        timeout = max(_TIMEOUT, self.check_limit(compiles_first))
        timeouts = _TIMEOUTS_PER_DEADLINE + (_EXTRA_TIMEOUTS_ACROSS_NODES if self.group else 0)
        return timeouts * timeout + (self.duration + 5 * timeout if self.level == "deep" else 0)


class Given(NamedTuple):
    """An option's value as the user gave it: text, a number, or a list of them."""

    value: object
    # What errors call it.
    label: str
    # What its paths are relative to, if not to the working folder.
    base: Path | None = None


def settings_from_flags(flags: Mapping[str, object]) -> Settings:
    """Parse values that are keyed by `Option.setting`. None stands for an option that was not given."""
    return parse_settings({name: Given(value, "--" + name.replace("_", "-")) for name, value in flags.items()})


def parse_settings(given: Mapping[str, Given]) -> Settings:
    source = _Source(given)
    kind = source.one("accel", parse_kind) or "auto"
    host = source.one("accel_host", _name) or socket.gethostname()

    def output(name: str) -> Path | None:
        paths = source.paths(name, lambda text: text.replace("{host}", host.replace("/", "_")))
        return paths[-1] if paths else None

    settings = Settings(
        kind=kind,
        level=source.one("accel_level", lambda text: _choice(text, LEVELS)) or Settings.level,
        devices=source.one("accel_devices", parse_devices),
        dtypes=source.one("accel_dtypes", _dtypes) or Settings.dtypes,
        expect=source.one("accel_expect", _count),
        timeout=source.one("accel_timeout", _seconds),
        deadline=source.one("accel_deadline", _seconds),
        duration=source.one("accel_duration", _seconds) or Settings.duration,
        json=output("accel_json"),
        prometheus=output("accel_prometheus"),
        log=output("accel_log"),
        host=host,
        strict=bool(source.one("accel_strict", _switch)),
        ignore=frozenset(source.each("accel_ignore", lambda text: _ignorable(_code(text, kind)))),
        escalate=frozenset(source.each("accel_escalate", lambda text: _escalatable(_code(text, kind)))),
        baseline=output("accel_baseline"),
        paths=source.paths("accel_path"),
        checkpoints=source.paths("accel_checkpoint"),
        checks=next(iter(source.paths("accel_checks")), None),
        group=bool(source.one("accel_group", _switch)),
        drills=tuple(source.each("accel_inject", _drill)),
        replay=source.one("accel_replay", lambda text: _users_step(text, given["accel_replay"].base)),
    )
    if both := settings.ignore & settings.escalate:
        raise InputError(f"{min(both)} is both ignored and escalated")
    return settings


class _Source:
    def __init__(self, given: Mapping[str, Given]) -> None:
        self._given = given

    def one(self, name: str, parse: Callable[[str], T]) -> T | None:
        texts = self._texts(name)
        return self._parsed(name, parse, ",".join(texts)) if texts else None

    def each(self, name: str, parse: Callable[[str], T]) -> list[T]:
        return [self._parsed(name, parse, word) for text in self._texts(name) for word in _words(text)]

    def paths(self, name: str, expand: Callable[[str], str] = str) -> tuple[Path, ...]:
        """Nothing here touches the path, which may be a hung mount."""
        found = (
            self._parsed(name, lambda text: _path(text, self._given[name].base), expand(text))
            for text in self._texts(name)
        )
        return tuple(dict.fromkeys(found))

    def _texts(self, name: str) -> list[str]:
        value = self._given[name].value if name in self._given else None
        parts = value if isinstance(value, list | tuple | set | frozenset | range) else [value]
        return [str(part) for part in parts if part is not None]

    def _parsed(self, name: str, parse: Callable[[str], T], text: str) -> T:
        try:
            return parse(text)
        except InputError as error:
            raise InputError(f"{self._given[name].label}: {error}") from None


def parse_devices(text: str) -> tuple[int, ...]:
    indexes: set[int] = set()
    for word in _words(re.sub(r"\s*-\s*", "-", text)) or [""]:
        match = re.fullmatch(r"(?:[A-Za-z]+:)?([0-9]{1,6})(?:-([0-9]{1,6}))?", word)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"{text!r} is not a list of devices; give numbers and ranges, as in 0,2-3")
        if int(match[2] or match[1]) >= MOST_DEVICES:
            raise InputError(f"{word!r} is out of range; devices are numbered from 0 to {MOST_DEVICES - 1}")
        indexes.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return tuple(sorted(indexes))


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _choice(text: str, choices: Iterable[str]) -> str:
    word = text.strip().lower()
    if word not in choices:
        raise InputError(f"unknown value {text!r}; choose from {', '.join(choices)}")
    return word


def _dtypes(text: str) -> tuple[str, ...]:
    return tuple(_choice(short_name(word), SHORT_NAMES) for word in _words(text) or [""])


def _count(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,6}\s*", text) or int(text) == 0:
        raise InputError(f"{text!r} is not a number of devices; give a whole number from 1 up")
    return int(text)


def _seconds(text: str) -> float:
    # Longer waits overflow the system's timers.
    return min(parse_duration(text), 1e7)


def _switch(text: str) -> bool:
    return _choice(text, ("true", "yes", "on", "1", "false", "no", "off", "0")) in ("true", "yes", "on", "1")


def _name(text: str) -> str:
    if not text.strip():
        raise InputError("the name is empty")
    return text.strip()


def _path(text: str, base: Path | None) -> Path:
    if not text or "\0" in text:
        raise InputError(f"{text!r} is not a path")
    path = (base or working_folder() or Path()) / os.path.expanduser(text)  # noqa: PTH111
    if not path.is_absolute():
        raise InputError(f"{text!r} is relative to the working folder, which has been deleted")
    return path


def _code(text: str, kind: str) -> str:
    code = text.lower()
    if code in CODES or re.fullmatch(r"s?xid-[0-9]{1,5}", code):
        return code
    from pytest_accelsmoke.checkpoints.findings import CHECKPOINT_CODES
    from pytest_accelsmoke.diagnosis.catalogue import causes

    known = [*CODES, *causes(), *CHECKPOINT_CODES, *_codes_of_added_backend(kind, unless_listed=code)]
    if code not in known:
        raise InputError(f"no finding has the code {text!r}{suggestion(code, known)}")
    return code


def _codes_of_added_backend(kind: str, unless_listed: str) -> tuple[str, ...]:
    """A back end from outside that does not list its codes may have any."""
    try:
        codes = () if kind in (*built_in_kinds(), "auto") else backend_for(kind).finding_codes
    except Unusable:
        codes = None
    return (unless_listed,) if codes is None else codes


def _ignorable(code: str) -> str:
    if not code_of(code).can_be_ignored:
        protected = sorted(name for name, entry in CODES.items() if not entry.can_be_ignored)
        raise InputError(f"{code} cannot be ignored; nor can any of {', '.join(protected)}")
    return code


def _escalatable(code: str) -> str:
    if code_of(code).inconclusive_exit:
        raise InputError(f"{code} cannot be escalated: it says nothing about the node")
    return code


def _drill(text: str) -> Drill:
    fault, _, device = text.lower().partition("@")
    if not re.fullmatch(r"[a-z][\w-]*:[0-9]{1,6}", device):
        raise InputError(
            f"{text!r} is not FAULT@DEVICE, as in wrong-value@cpu:1; the faults are {', '.join(FAULTS)}, op:NAME"
        )
    if re.fullmatch(r"op:\w[\w.:]{0,199}", fault):
        return Drill(fault, device)
    if fault.partition(":")[0] == "op":
        raise InputError(f"{text!r} names no operation; give one as in op:softmax@{device}")
    return Drill(_choice(fault, (*FAULTS, "op:NAME")), device)


def _users_step(text: str, base: Path | None) -> UsersStep:
    path, _, function = text.strip().rpartition(":")
    path = path.removesuffix(":")  # As pytest names a test.
    if not path or not function.isidentifier():
        raise InputError(f"{text!r} is not FILE.py:FUNCTION, as in train.py:step")
    return UsersStep(_path(path, base), function, working_folder())
