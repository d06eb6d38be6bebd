"""Collects what this machine can add to a record: the vendor's queries, the kernel log, and its own identity."""

import os
import platform
import re
import shlex
import socket
import subprocess
import threading
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone

from pytest_accelsmoke.backends.base import Unusable
from pytest_accelsmoke.backends.registry import backend_for, parse_kind
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.kernel_log import KernelLogError, read_entries
from pytest_accelsmoke.text import decode

COMMAND_SECONDS = 60
MAX_OUTPUT_BYTES = 8 * 2**20
MAX_KERNEL_LINES = 5000

_RELEVANT = re.compile(
    r"NVRM|Xid|nvidia|nvswitch|nvlink|amdgpu|\bkfd\b|ascend|davinci|devdrv|drv_seclib|\bvfio|gasket|\baccel\d"
    r"|\bAER\b|pcieport|pciehp|PCIe Bus Error|DMAR|AMD-Vi|\bmce\b|EDAC|Hardware Error|mlx5|infiniband|temperature",
    re.IGNORECASE,
)
# These repeat what somebody typed.
_PRIVATE = re.compile(r"command line|\baudit\b", re.IGNORECASE)
_DMI = {"maker": "sys_vendor", "model": "product_name", "serial": "product_serial", "bios": "bios_version"}


@dataclass
class Evidence:
    machine: dict[str, str]
    # By the name of the file in the bundle.
    outputs: dict[str, str] = field(default_factory=dict)
    kernel_lines: list[str] = field(default_factory=list)
    # What could not be collected, and why.
    gaps: list[str] = field(default_factory=list)


def collect_evidence(kind: str) -> Evidence:
    identity = {name: system.read(f"/sys/class/dmi/id/{file}").strip() for name, file in _DMI.items()}
    machine = {"hostname": socket.gethostname(), "kernel": platform.release(), **identity}
    evidence = Evidence({name: value for name, value in machine.items() if value})
    try:
        evidence.kernel_lines = _kernel_lines()
    except KernelLogError as error:
        evidence.gaps.append(str(error))
    try:
        commands = backend_for(parse_kind(kind or "auto")).support_commands
    except (InputError, Unusable):
        evidence.gaps.append(f"the vendor's queries are unknown: there is no back end for {kind!r} here")
        commands = ()
    for command in commands:
        _query(command, evidence)
    return evidence


def _kernel_lines() -> list[str]:
    entries, now = read_entries(), datetime.now(timezone.utc)
    return [
        f"{now - timedelta(seconds=entry.age_seconds):%Y-%m-%dT%H:%M:%SZ} {entry.text}"
        for entry in entries
        if _RELEVANT.search(entry.text) and not _PRIVATE.search(entry.text)
    ][-MAX_KERNEL_LINES:]


def _query(command: tuple[str, ...], evidence: Evidence) -> None:
    """Keep what a command prints, even if it fails or hangs: on a broken node, that is evidence too."""
    line, output = shlex.join(command), bytearray()
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except OSError as error:
        evidence.gaps.append(f"`{line}` cannot be run: {error.strerror}")
        return

    def read() -> None:
        with process:
            while (
                process.stdout and len(output) < MAX_OUTPUT_BYTES and (chunk := os.read(process.stdout.fileno(), 65536))
            ):
                output.extend(chunk)

    # In a thread that may be left behind, since a process that is stuck in a driver cannot be killed.
    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    reader.join(COMMAND_SECONDS)
    if reader.is_alive():
        process.kill()
        evidence.gaps.append(f"`{line}` did not end within {COMMAND_SECONDS} s")
    elif process.returncode:
        evidence.gaps.append(f"`{line}` exited with status {process.returncode}")
    name = re.sub(r"[^A-Za-z0-9.]+", "-", " ".join(command)).strip("-")
    evidence.outputs[f"vendor/{name}.txt"] = f"$ {line}\n{decode(bytes(output))}"
