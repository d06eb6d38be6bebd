"""The folder that a failed job leaves. Where nodes share it, their wrappers also find each other's results in it.

Each wrapper has a subfolder with its ranks' files, `output.log`, `node.json`, and at last `check.json`.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.wrapper.output import Output
from pytest_accelsmoke.wrapper.ranks import Ranks
from pytest_accelsmoke.wrapper.waiting import wait_until

# Beyond this, every node reading every other's files would burden the file server.
MOST_SHARING_NODES = 64
_COLLECTION_SECONDS = 20
_CHECK_SECONDS = 120
_POLL_SECONDS = 0.25
# Allows for the clocks of the nodes and the file server.
_CLOCK_SECONDS = 2


@dataclass(frozen=True)
class Node:
    """One wrapper's part of the evidence."""

    folder: Path
    host: str
    ranks: list[int]
    world_size: int
    # Whether its job is over, so that it will check its node.
    has_ended: bool


class Evidence:
    def __init__(self, folder: Path | None, host: str, variables: Mapping[str, str]) -> None:
        self.host = host
        self._started = time.time()
        tasks = variables.get("SLURM_STEP_NUM_TASKS", "")
        self._tasks = int(tasks) if tasks.isdigit() else 1
        step = [variables.get(f"SLURM_{name}") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")]
        run = ".".join(filter(None, step)) if self._tasks > 1 else f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self.folder = (folder or Path(f"accelsmoke-{run}")).absolute()
        self.is_shared = self._tasks <= MOST_SHARING_NODES and (self._tasks > 1 or folder is not None)
        task = f"-task{variables.get('SLURM_PROCID', '')}" if self._tasks > 1 else ""
        self._name = re.sub(r"[^\w.-]", "_", self.host + task)

    @property
    def own(self) -> Path:
        return self.folder / self._name

    def is_wanted(self) -> bool:
        """Whether the job has failed on another node, which needs this node's dumps to tell why."""
        return self.is_shared and any(node.folder != self.own for node in self._nodes())

    def save(self, output: Output, ranks: Ranks, has_ended: bool) -> None:
        try:
            self._make_own_folder()
        except OSError:
            self.folder, self.is_shared = Path(tempfile.mkdtemp(prefix="accelsmoke-")), False
            self._make_own_folder()
        output.copy_to(self.own / "output.log")
        for name, path in ranks.files().items():
            shutil.copyfile(path, self.own / name)
        known = ranks.known()
        world_size = known[-1].world_size if known else 0
        numbers = sorted({rank.number for rank in known})
        self._publish("node.json", {"host": self.host, "ranks": numbers, "world_size": world_size, "ended": has_ended})

    def discard(self) -> None:
        """Remove this wrapper's part, and the folder if nothing else is in it."""
        shutil.rmtree(self.own, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def gather(self) -> list[Node]:
        """This node's part, and those of the others that arrive in time."""

        def is_complete(nodes: list[Node]) -> bool:
            ranks = {rank for node in nodes for rank in node.ranks}
            return len(nodes) >= self._tasks and len(ranks) >= max((node.world_size for node in nodes), default=0)

        if not self.is_shared:
            return [node for node in [_read_node(self.own)] if node]
        wait_until(lambda: is_complete(self._nodes()), _COLLECTION_SECONDS, _POLL_SECONDS)
        return self._nodes()

    def exchange_faults(self, faults: list[Finding], nodes: list[Node]) -> dict[str, list[Finding]]:
        """Publish what this node's check found, and return every node's faults by host."""
        self._publish("check.json", [asdict(fault) for fault in faults])
        others = [node for node in nodes if node.folder != self.own and node.has_ended]
        wait_until(lambda: all((node.folder / "check.json").exists() for node in others), _CHECK_SECONDS, _POLL_SECONDS)
        found = {self.host: faults}
        for node in others:
            with contextlib.suppress(OSError, ValueError, TypeError):
                theirs = [Finding(**fields) for fields in json.loads((node.folder / "check.json").read_bytes())]
                found[node.host] = found.get(node.host) or theirs
        return found

    def _make_own_folder(self) -> None:
        # Only the files that a wrapper wrote there in an earlier run.
        if (self.own / "node.json").exists():
            for pattern in ("node.json", "check.json", "trace_*", "*.stack", "*.error"):
                for path in self.own.glob(pattern):
                    path.unlink()
        self.own.mkdir(parents=True, exist_ok=True)

    def _nodes(self) -> list[Node]:
        nodes = []
        for path in sorted(self.folder.glob("*/node.json")):
            with contextlib.suppress(OSError):
                is_fresh = path.parent == self.own or path.stat().st_mtime > self._started - _CLOCK_SECONDS
                if is_fresh and (node := _read_node(path.parent)):
                    nodes.append(node)
        return nodes

    def _publish(self, name: str, content: Any) -> None:
        part = self.own / f".{name}"
        part.write_text(json.dumps(content))
        part.replace(self.own / name)


def _read_node(folder: Path) -> Node | None:
    try:
        fields = json.loads((folder / "node.json").read_bytes())
        return Node(folder, fields["host"], fields["ranks"], fields["world_size"], fields["ended"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
