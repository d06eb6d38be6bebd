"""The host's own resources: shared memory, limits, memory, folders and InfiniBand."""

import errno
import os
import re
import shlex
from pathlib import Path

from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.limits import cgroup_headrooms
from pytest_accelsmoke.host.network.inspection import EarlierLook, inspect_ports
from pytest_accelsmoke.host.network.ports import carries_nccl, read_ports
from pytest_accelsmoke.host.readings import Needs
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Action, Blame, Finding, Inspection, Severity
from pytest_accelsmoke.text import one_line, size_text

_MIB, _GIB = 2**20, 2**30
_CAP_IPC_LOCK = 1 << 14


def inspect_resources(needs: Needs, temp_folder: Path, last_look: EarlierLook | None = None) -> Inspection:
    survey = Survey()
    ports = read_ports()
    _inspect_shared_memory(needs, survey)
    _inspect_limits(needs, survey, uses_rdma=needs.infiniband and carries_nccl(ports, os.environ))
    _inspect_memory(needs, survey)
    _inspect_temp_folder(needs, temp_folder, survey)
    return survey.include(inspect_ports(ports, needs, os.environ, last_look or EarlierLook()))


def inspect_path(path: Path) -> Inspection:
    """A folder that the job needs. Nothing is written to it, and a hung mount blocks this call."""
    name, quoted = one_line(str(path)), one_line(shlex.quote(str(path)))
    try:
        with os.scandir(path) as entries:
            next(entries, None)
        status = os.statvfs(path)
    except OSError as error:
        return Inspection([_unusable_path(name, quoted, error)])
    if status.f_flag & os.ST_RDONLY or not os.access(path, os.W_OK):
        message = f"a needed folder is read-only: {name} can be read, so its room was not judged"
        return Inspection(
            [Finding("path-read-only", "note", "environment", message, "Nothing, for input data.", "none")]
        )
    free = _free_bytes(status)
    if free is None:
        return Inspection(not_checked=[f"room in {name}: its file system tells no size"])
    survey = Survey(metrics={"free_bytes": free})
    if free < _GIB:
        severity: Severity = "fail" if free < 16 * _MIB else "warn"
        message = f"a needed folder is full: {name} has {_room(status)}, expected 1 GiB"
        # All nodes may share the folder, so neither this nor a broken mount is blamed on the node.
        survey.report(Finding("path-full", severity, "environment", message, f"Make room: df -h {quoted}", "inspect"))
    return survey


def _unusable_path(name: str, quoted: str, error: OSError) -> Finding:
    seen = f"{name} gives {error.strerror}"
    if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
        fix = f"Mount it, or create it: mkdir -p {quoted}" if error.errno == errno.ENOENT else "Name a folder."
        return Finding("path-missing", "fail", "environment", f"a needed folder is missing: {seen}", fix, "configure")
    if error.errno in (errno.EACCES, errno.EPERM):
        fix = f"Give this user access: namei -l {quoted}"
        return Finding("path-denied", "fail", "environment", f"a needed folder is closed: {seen}", fix, "configure")
    fix = f"Check its server, and mount it again: findmnt -T {quoted}"
    return Finding("path-broken", "fail", "unknown", f"a needed mount is broken: {seen}", fix, "inspect")


def _has_no_inodes(status: os.statvfs_result) -> bool:
    return status.f_files > 0 and status.f_favail == 0


def _free_bytes(status: os.statvfs_result) -> int | None:
    """None for the file systems that have no size, such as buckets."""
    if status.f_blocks == 0:
        return None
    return 0 if _has_no_inodes(status) else status.f_bavail * status.f_frsize


def _room(status: os.statvfs_result) -> str:
    return "no inode left" if _has_no_inodes(status) else f"{size_text(status.f_bavail * status.f_frsize)} free"


def _shortage(code: str, is_needed: bool, message: str, fix: str, blame: Blame = "environment") -> Finding:
    action: Action = "configure" if blame == "environment" else "inspect"
    return Finding(code, "warn" if is_needed else "note", blame, message, fix, action)


def _inspect_shared_memory(needs: Needs, survey: Survey) -> None:
    try:
        status = os.statvfs(system.locate("/dev/shm"))
    except OSError as error:
        survey.not_checked.append(f"/dev/shm: {error.strerror}")
        return
    free = _free_bytes(status)
    if free is None:
        return  # Mounted with no limit.
    survey.metrics["shm_free_bytes"] = free
    if free < 512 * _MIB:
        is_needed = needs.shared_memory and free < 256 * _MIB
        message = f"/dev/shm is small: {_room(status)}, and data loaders and NCCL expect 512 MiB or more"
        fix = "Start the container with --shm-size=8g or a memory emptyDir. On a host, clear /dev/shm."
        survey.report(_shortage("shm-small", is_needed, message, fix))


def _inspect_limits(needs: Needs, survey: Survey, uses_rdma: bool) -> None:
    limits = dict(
        re.findall(r"^Max (open files|locked memory) +(\d+|unlimited)", system.read("/proc/self/limits"), re.M)
    )
    if not limits:
        survey.not_checked.append("process limits: /proc/self/limits cannot be read")
    files, locked = limits.get("open files", ""), limits.get("locked memory", "")
    if files.isdecimal() and int(files) < 1024:
        message = f"the open-file limit is low: {files}, expected 1024 or more"
        is_needed = needs.basics and int(files) < 256
        survey.report(_shortage("open-files-low", is_needed, message, 'ulimit -n "$(ulimit -Hn)"'))

    capabilities = int(system.search("/proc/self/status", r"^CapEff:\s*([0-9a-f]+)") or "0", 16)
    is_needed = (uses_rdma or needs.locked_memory) and not capabilities & _CAP_IPC_LOCK
    if locked.isdecimal() and int(locked) < (_GIB if is_needed else 8 * _MIB):
        message = f"the locked-memory limit is low: {size_text(int(locked))}, expected unlimited"
        fix = "Set ulimit -l unlimited, LimitMEMLOCK=infinity for a service, or --ulimit memlock=-1 for Docker."
        survey.report(_shortage("memlock-low", is_needed, message, fix))


def _inspect_memory(needs: Needs, survey: Survey) -> None:
    kibibytes = system.search("/proc/meminfo", r"^MemAvailable:\s*(\d+)")
    if kibibytes is None:
        survey.not_checked.append("free memory: /proc/meminfo does not tell")
        return
    on_host = int(kibibytes) * 1024
    free = min([on_host, *cgroup_headrooms()])
    survey.metrics["memory_available_bytes"] = free
    if free >= 2 * _GIB:
        return
    is_needed = needs.basics and free < _GIB
    message = f"little memory is free: {size_text(free)}{' under the cgroup limit' * (free < on_host)}, expected 2 GiB"
    if free < on_host:
        survey.report(_shortage("memory-low", is_needed, message, "Raise the job's or the container's memory limit."))
    else:
        survey.report(_shortage("memory-low", is_needed, message, "See what takes it: ps aux --sort=-rss", "unknown"))


def _inspect_temp_folder(needs: Needs, folder: Path, survey: Survey) -> None:
    """Compilers, NCCL and the vendors' runtimes all write there."""
    name = one_line(str(folder))
    fix = "Clear it, or set TMPDIR to a writable folder with room."
    is_needed = needs.basics
    if not os.access(folder, os.W_OK | os.X_OK):
        survey.report(_shortage("temp-unusable", is_needed, f"the temporary folder cannot be written: {name}", fix))
        return
    status = os.statvfs(folder)
    free = _free_bytes(status)
    if free is None:
        survey.not_checked.append(f"room in {name}: its file system tells no size")
        return
    survey.metrics["temp_free_bytes"] = free
    if free < _GIB:
        message = f"the temporary folder is nearly full: {name} has {_room(status)}, expected 1 GiB"
        survey.report(_shortage("temp-full", is_needed and free < 64 * _MIB, message, fix))
