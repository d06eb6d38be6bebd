"""Which host holds which ranks of a checkpoint that each host wrote to its own disk."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from pytest_accelsmoke.checkpoints.config_files import is_config_file
from pytest_accelsmoke.checkpoints.findings import finding
from pytest_accelsmoke.checkpoints.formats.deepspeed_names import is_deepspeed_name, name_of, role_of
from pytest_accelsmoke.checkpoints.formats.distributed import METADATA
from pytest_accelsmoke.checkpoints.formats.file_names import LIGHTNING_META, rank_name
from pytest_accelsmoke.checkpoints.keys import listed, number_ranges
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.fleet.ssh import Reply, run_on_hosts
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted

LISTING_TIMEOUT = 120

# Lines are marked, since a login script may print too. Only the shell, find and stat are needed there.
_LISTING = (
    'cd "$1" || exit; echo "@folder $(pwd -P)"; [ -f latest ] && echo "@latest $(head -c 300 latest)"; '
    'list() { find -L "$1" -maxdepth "$2" -type f -exec stat -L -c "@file %s %n" {} +; }; list . 2; list .. 1; exit 0'
)
_CHUNK_FILE = re.compile(r"__(\d{1,6})_\d+\.distcp")


@dataclass(frozen=True)
class RemoteFile:
    host: str
    path: str
    size: int


@dataclass
class HostView:
    name: str
    reachable: bool
    folder: str = ""
    latest: str | None = None
    # Sizes, by path relative to the folder.
    listing: dict[PurePosixPath, int] = field(default_factory=dict)
    # What belongs to the chosen tag, by file name.
    files: dict[str, RemoteFile] = field(default_factory=dict)
    missing: list[int] = field(default_factory=list)
    problem: str | None = None

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for name in self.files if (rank := _rank_of(name)) is not None})


@dataclass
class Inventory:
    tag: str
    hosts: list[HostView]
    findings: list[Finding]

    def table(self) -> list[tuple[str, ...]]:
        rows = [
            (
                host.name,
                "yes" if host.reachable else "no",
                number_ranges(host.ranks) or "-",
                number_ranges(host.missing) or "-",
                host.problem or "",
            )
            for host in self.hosts
        ]
        return [("host", "reachable", "ranks held", "ranks missing", ""), *rows]

    def records(self) -> list[dict[str, Any]]:
        return [
            {"host": h.name, "reachable": h.reachable, "ranks": h.ranks, "missing": h.missing, "problem": h.problem}
            for h in self.hosts
        ]

    def sources(self) -> dict[str, RemoteFile]:
        """Where to take each file from. Rank 0's host goes first: only its model file records the ties."""
        order = sorted(self.hosts, key=lambda host: (0 not in host.ranks, host.problem is not None))
        chosen: dict[str, RemoteFile] = {}
        for host in order:
            for name, file in host.files.items():
                if name not in chosen or (_rank_of(name) is not None and file.size > chosen[name].size):
                    chosen[name] = file
        return chosen


def listing_command(path: Path) -> str:
    return shlex.join(["sh", "-c", _LISTING, "sh", str(path)])


def list_on_hosts(hosts: Sequence[str], path: Path, ssh_options: Sequence[str]) -> list[Reply]:
    command = listing_command(path)
    replies = run_on_hosts(dict.fromkeys(hosts, command), timeout=LISTING_TIMEOUT, ssh_options=ssh_options)
    return [replies[host] for host in hosts]


def take_inventory(replies: list[Reply], tag: str | None, shards_per_host: int | None, lenient: bool) -> Inventory:
    hosts = [_view(reply) for reply in replies]
    inside = _choose_folder(hosts, tag)
    for host in hosts:
        _select_files(host, inside, follows_latest=tag is None)
    _judge_ranks(hosts, shards_per_host)
    findings: list[Finding] = [
        finding("odd-host", f"{host.name} {host.problem}", severity="note", fix="")
        if lenient
        else finding("odd-host", f"{host.name} {host.problem}")
        for host in hosts
        if host.problem
    ]
    findings += _gaps(hosts)
    if ".." in inside.parts:
        raise InputError(f"the tag {inside} leads out of PATH")
    own_name = next((PurePosixPath(host.folder).name for host in hosts if host.folder), "")
    return Inventory(inside.name or own_name or "checkpoint", hosts, findings)


def _view(reply: Reply) -> HostView:
    host = HostView(reply.host, reachable=reply.status is not None and not reply.unreachable)
    if reply.status != 0:
        host.problem = f"{'cannot list the folder' if host.reachable else 'is unreachable'} ({reply.reason})"
        return host
    for line in reply.stdout.splitlines():
        if match := re.fullmatch(r"@file (\d+) (.+)", line):
            host.listing[PurePosixPath(match[2])] = int(match[1])
        elif match := re.search(r"@folder (/.*)", line):
            host.folder = match[1]
        elif line.startswith("@latest "):
            host.latest = line.removeprefix("@latest ").strip("\ufeff\ufffd \t") or None
    return host


def _is_shard(name: str) -> bool:
    return is_deepspeed_name(name) or name in (METADATA, LIGHTNING_META) or _rank_of(name) is not None


def _rank_of(name: str) -> int | None:
    """The rank whose weights are in this file. Model files do not count: the weights are with the optimizer."""
    if match := _CHUNK_FILE.fullmatch(name):
        return int(match[1])
    if ranked := rank_name(name):
        return ranked[1]
    role = role_of(name)
    return role.rank if role and role.kind == "optimizer" else None


def _choose_folder(hosts: list[HostView], tag: str | None) -> PurePosixPath:
    """The tag folder, relative to the PATH that was given."""
    tags = sorted({str(path.parent) for host in hosts for path in host.listing if _is_shard(path.name)} - {".."})
    if tag is not None:
        return PurePosixPath("." if "." in tags and any(host.folder.endswith(f"/{tag}") for host in hosts) else tag)
    if "." in tags:
        return PurePosixPath(".")
    if latest := next((host.latest for host in hosts if host.latest), None):
        return PurePosixPath(latest)
    if len(tags) > 1:
        raise InputError(f"no host has a `latest` file; choose with --tag from {listed(tags)}")
    return PurePosixPath(tags[0] if tags else ".")


def _select_files(host: HostView, inside: PurePosixPath, follows_latest: bool) -> None:
    above = inside.parent if inside.name else PurePosixPath("..")
    for folder in (above, inside):
        for path, size in host.listing.items():
            if path.parent == folder and (is_config_file(path.name) or (folder == inside and _is_shard(path.name))):
                host.files[path.name] = RemoteFile(host.name, os.path.normpath(f"{host.folder}/{path}"), size)
    if follows_latest and inside.name and host.latest not in (None, str(inside)):
        host.problem = f"has `latest` at {host.latest}, not {inside}"


def _judge_ranks(hosts: list[HostView], shards_per_host: int | None) -> None:
    held = {rank for host in hosts for rank in host.ranks}
    largest: dict[str, int] = {}
    for host in hosts:
        for name, file in host.files.items():
            largest[name] = max(file.size, largest.get(name, 0))
    for position, host in enumerate(hosts):
        ranks = host.ranks
        if shards_per_host:
            # Launchers number the ranks host by host, but not always in the order of HOSTS.
            first = (ranks[0] // shards_per_host if ranks else position) * shards_per_host
            expected = range(first, first + shards_per_host)
            host.missing = [rank for rank in expected if rank not in held] if len(ranks) < shards_per_host else []
        elif ranks:
            host.missing = [rank for rank in range(ranks[0], ranks[-1]) if rank not in held]
        short = [name for name, file in host.files.items() if _rank_of(name) is not None and file.size < largest[name]]
        if host.problem:
            continue
        if shards_per_host and len(ranks) != shards_per_host:
            host.problem = f"holds {counted(len(ranks), 'rank')}, not {shards_per_host}"
        elif not ranks and (held or not any(map(_is_shard, host.files))):
            host.problem = "holds no rank"
        elif short:
            host.problem = f"has a shorter {short[0]} than another host"


def _gaps(hosts: list[HostView]) -> list[Finding]:
    """Ranks below the highest that no host has. Whether there are higher ones, only the files can tell."""
    names = sorted({name for host in hosts for name in host.files if _is_shard(name)})
    held = {rank for host in hosts for rank in host.ranks}
    if not names:
        return [finding("missing-file", "no host has a shard in that folder", fix="Check PATH, --tag and HOSTS.")]
    if not (gaps := [rank for rank in range(max(held, default=0)) if rank not in held]):
        return []
    sample = next(name for name in names if _rank_of(name) is not None)
    role = role_of(sample)
    first = name_of(role._replace(rank=gaps[0]), sample.startswith("bf16_")) if role else f"__{gaps[0]}_0.distcp"
    if ranked := rank_name(sample):
        first = ranked[0].name_of(gaps[0])
    detail = f"no host has rank {number_ranges(gaps)}, beginning with {first}"
    return [finding("missing-file", detail, Path(first), fix="Add the host that wrote it to HOSTS, or bring it back.")]
