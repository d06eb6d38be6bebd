import errno
import os
from pathlib import Path

import pytest

from pytest_accelsmoke.host.resources import inspect_path
from tests.host.findings import brief, only
from tests.host.looking import inspect_resources

MIB, GIB = 2**20, 2**30


@pytest.fixture(autouse=True)
def set_room(monkeypatch):
    """Every file system is roomy, unless a test says otherwise."""
    statuses = {}

    def status(free=100 * GIB, inodes=1000, blocks=2**40, flags=0):
        return os.statvfs_result((1, 1, blocks, free, free, 5000, inodes, inodes, flags, 255))

    monkeypatch.setattr(os, "statvfs", lambda path: statuses.get(Path(path), status()))
    return lambda path, **sizes: statuses.update({path: status(**sizes)})


@pytest.fixture
def look(machine, tmp_path):
    return lambda kind: brief(inspect_resources(kind, tmp_path))


@pytest.mark.parametrize("kind", ["cpu", "cuda", "tpu", "npu", "other"])
def test_healthy_host(machine, tmp_path, kind):
    inspection = inspect_resources(kind, tmp_path)
    assert (inspection.findings, inspection.not_checked) == ([], [])
    assert inspection.metrics["memory_available_bytes"] == 256 * GIB


def test_host_without_proc_is_not_checked(machine, tmp_path):
    machine.remove("/proc/meminfo", "/proc/self/limits")
    inspection = inspect_resources("cuda", tmp_path)
    assert (inspection.findings, len(inspection.not_checked)) == ([], 2)


@pytest.mark.parametrize("kind", ["cpu", "other"])
def test_every_shortage_is_only_a_note_on_cpu(machine, tmp_path, set_room, look, kind):
    machine.add_gpus(2).set_memory(100 * MIB).set_limits(open_files=64, locked_memory=65536)
    machine.add_infiniband("mlx5_0").add_infiniband("mlx5_1", state="2: INIT")
    set_room(machine.path("/dev/shm"), free=64 * MIB)
    set_room(tmp_path, free=0)
    codes = ["shm-small", "open-files-low", "memlock-low", "memory-low", "temp-full", "ib-port-down"]
    assert [text.split()[:2] for text in look(kind)] == [[code, "note"] for code in codes]
    assert [text.split()[:2] for text in look("cuda")] == [[code, "warn"] for code in codes]


def test_one_gpu_needs_no_shared_memory(machine, set_room, look):
    set_room(machine.add_gpus(1).path("/dev/shm"), free=64 * MIB)
    assert look("cuda") == ["shm-small note environment"]


def test_locked_memory_matters_to_a_tpu_unless_the_process_is_exempt(machine, look):
    machine.add_tpus(1).set_limits(locked_memory=8 * MIB)
    assert (look("tpu"), look("cuda")) == (["memlock-low warn environment"], [])
    machine.write("/proc/self/status", "CapEff:\t000001ffffffffff")
    assert look("tpu") == []


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage"),
    [
        ("0::/job/step", "/sys/fs/cgroup/job", "memory.max", "memory.current"),
        ("4:memory:/docker/abc", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_cgroup_limit_counts_and_its_page_cache_is_free(machine, look, line, folder, limit, usage):
    machine.write("/proc/self/cgroup", line).write("/sys/fs/cgroup/job/step/memory.max", "max")
    machine.write(f"{folder}/{limit}", 8 * GIB).write(f"{folder}/{usage}", 8 * GIB - MIB)
    assert look("cuda") == ["memory-low warn environment"]
    machine.write(f"{folder}/memory.stat", f"anon 5\ninactive_file {2 * GIB}\nactive_file {GIB}")
    assert look("cuda") == []


def test_missing_temporary_folder(machine, tmp_path):
    assert brief(inspect_resources("npu", tmp_path / "absent")) == ["temp-unusable warn environment"]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({}, []),
        ({"free": 500 * MIB}, ["path-full warn environment"]),
        ({"free": 0}, ["path-full fail environment"]),
        ({"inodes": 0}, ["path-full fail environment"]),
        ({"free": 0, "flags": os.ST_RDONLY}, ["path-read-only note environment"]),
    ],
)
def test_room_in_a_needed_folder(tmp_path, set_room, sizes, expected):
    set_room(tmp_path, **sizes)
    assert brief(inspect_path(tmp_path)) == expected
    assert list(tmp_path.iterdir()) == []


def test_bucket_has_no_size(tmp_path, set_room):
    set_room(tmp_path, free=0, blocks=0)
    inspection = inspect_path(tmp_path)
    assert (inspection.findings, len(inspection.not_checked)) == ([], 1)


def test_needed_folder_is_missing_or_a_file(tmp_path):
    path = tmp_path / "my $data"
    assert only(inspect_path(path)).fix.endswith(f"mkdir -p '{path}'")
    path.touch()
    assert brief(inspect_path(path)) == ["path-missing fail environment"]


@pytest.mark.parametrize(
    ("number", "expected"), [(errno.ESTALE, "path-broken fail unknown"), (errno.EACCES, "path-denied fail environment")]
)
def test_needed_folder_gives_an_error(tmp_path, monkeypatch, number, expected):
    def refuse(path):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "statvfs", refuse)
    assert brief(inspect_path(tmp_path)) == [expected]
