"""Reads one rank's dump of the flight recorder, as a pickle or as JSON, and keeps only where that rank stands."""

import gc
import io
import json
import pickle
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from pytest_accelsmoke.errors import InputError

MOST_BYTES = 256 * 1024 * 1024
MOST_RANKS = 1_000_000
# How many of a group's last collectives are compared between ranks.
_COMPARED = 64
_JSON_KEYS = re.compile(rb'"(?:pg_config|pg_status|collective_seq_id|nccl_comm_state)"\s*:')
_PICKLE_KEYS = re.compile(rb"pg_config|pg_status|collective_seq_id|entries")
_PEER = re.compile(r"(send|recv) \d+(?:->|<-)(\d{1,7})")
_SAME_SIZE = ("all_reduce", "broadcast", "_all_gather_base", "_reduce_scatter_base")


class Transfer(NamedTuple):
    """A send or a receive that has not finished."""

    group: str
    kind: str
    # Within the group.
    peer: int


@dataclass(slots=True)
class Standing:
    """Where one rank stands in one group. The numbers count the group's collectives."""

    entered: int = 0
    # The first that has not finished, if the dump tells.
    unfinished: int | None = None
    # What the last ones were, the latest last.
    calls: tuple[str, ...] = ()


@dataclass
class Dump:
    rank: int
    file: str
    groups: dict[str, Standing] = field(default_factory=dict)
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    transfers: list[Transfer] = field(default_factory=list)
    # Gloo records no transfer, and counts a collective that timed out as finished.
    is_gloo: bool = False
    # Whether older entries are missing, so that a group may have no entry though the rank has used it.
    is_partial: bool = False
    # The last numbers entered in those groups that the dump has no name for.
    unnamed: frozenset[int] = frozenset()
    last_group: str | None = None


def looks_like_dump(start: bytes) -> bool:
    if start[:1] == b"\x80" and start[1:2] in b"\x02\x03\x04\x05":
        return _PICKLE_KEYS.search(start) is not None
    return start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and _JSON_KEYS.search(start) is not None


def read_dump(data: bytes, rank: int, name: str) -> Dump:
    # A dump's many small containers would set the collector off again and again.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _summary(_unpickle(data) if data[:1] == b"\x80" else json.loads(data), Dump(rank, name))
    except InputError as error:
        raise InputError(f"{name} {error}") from None
    except MemoryError:
        raise InputError(f"{name} needs more memory than there is") from None
    except Exception as error:  # A damaged pickle raises almost anything.
        raise InputError(f"{name} is cut short, or is no flight-recorder dump ({type(error).__name__})") from None
    finally:
        if was_collecting:
            gc.enable()


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(f"refers to {module}.{name}, and a flight-recorder dump holds plain values only")


def _unpickle(data: bytes) -> Any:
    # Without a buffer to peek into, pickle calls `read` for every opcode.
    return _InertUnpickler(io.BufferedReader(io.BytesIO(data), max(len(data), 1))).load()


def _summary(content: dict[str, Any], dump: Dump) -> Dump:
    for name, config in content.get("pg_config", {}).items():
        # Gloo keeps all groups under one empty name, whose ranks are the whole job's or none.
        dump.members[_text(name) or "0"] = _ranks(config["ranks"])
    entries = content.get("entries") or []
    names: dict[str, str] = {}
    calls: dict[str, list[str]] = {}
    compared: set[str] = set()
    for entry in reversed(entries):
        group = entry["process_group"][0] or "0"
        if group in compared and entry.get("retired"):
            continue
        standing = dump.groups.get(group)
        if standing is None:
            standing = dump.groups[_text(group)] = Standing()
            names[_text(entry.get("pg_id", ""))] = group
            calls[group] = []
        unfinished = not entry.get("retired") and entry.get("state") != "completed"
        if entry.get("is_p2p"):
            if unfinished and (peer := _PEER.search(entry["profiling_name"])):
                dump.transfers.append(Transfer(group, peer[1], int(peer[2])))
            continue
        number = int(entry["collective_seq_id"])
        standing.entered = max(standing.entered, number)
        if unfinished:
            standing.unfinished = number
        if len(calls[group]) == _COMPARED:
            compared.add(group)
        elif number == standing.entered - len(calls[group]):
            calls[group].append(_call(entry))
    for group, latest_first in calls.items():
        dump.groups[group].calls = _shared(tuple(reversed(latest_first)))
    if entries:
        dump.is_gloo = entries[-1]["profiling_name"].startswith("gloo")
        dump.last_group = entries[-1]["process_group"][0] or "0"
    dump.is_partial = not entries or entries[0].get("record_id", 1) > 0
    _add_quiet_groups(dump, content.get("pg_status", {}), names)
    return dump


def _add_quiet_groups(dump: Dump, statuses: dict[str, Any], names: dict[str, str]) -> None:
    """Note the counters of the groups that have no entry left. Their keys differ between ranks."""
    counters = {_text(key): int(status["last_enqueued_collective"]) for key, status in statuses.items()}
    dump.unnamed = frozenset(entered for key, entered in counters.items() if key not in names)
    # Only the first group is the same everywhere. NCCL's counter also counts transfers, so it serves only as a bound.
    if "0" not in dump.groups and "0" not in names and counters.get("0", 0) > 0:
        dump.groups["0"] = Standing(counters["0"])


def _call(entry: dict[str, Any]) -> str:
    operation = _text(entry["profiling_name"]).rpartition(":")[2]
    if operation not in _SAME_SIZE or not entry.get("input_sizes"):
        return operation
    elements = 1
    for length in entry["input_sizes"][0][:32]:
        elements *= int(length)
    types = entry.get("input_dtypes") or [""]
    return f"{operation} of {elements} {_text(types[0])}".rstrip()


def _text(value: object) -> str:
    if not isinstance(value, str | int):
        raise TypeError
    return str(value)[:200]


@lru_cache(maxsize=4096)
def _shared(calls: tuple[str, ...]) -> tuple[str, ...]:
    """The same tuple for equal ones, since most ranks make the same calls."""
    return calls


def _ranks(ranks: str | list[int]) -> tuple[int, ...]:
    return _parsed_ranks(ranks if isinstance(ranks, str) else ",".join(map(_text, ranks)))


@lru_cache(maxsize=8192)
def _parsed_ranks(text: str) -> tuple[int, ...]:
    ranks = tuple(map(int, re.findall(r"\d+", text)))
    if max(ranks, default=0) >= MOST_RANKS:
        raise InputError(f"names a rank beyond the limit of {MOST_RANKS}")
    return ranks
