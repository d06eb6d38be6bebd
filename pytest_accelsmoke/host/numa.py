"""Which cores are on a device's own socket. Copies from the other socket's memory can run at a third of the rate."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from pytest_accelsmoke.host import pci, system
from pytest_accelsmoke.host.readings import DeviceFacts


def has_several_sockets() -> bool:
    return len(_numbers(system.read("/sys/devices/system/node/has_cpu"))) > 1


def local_cores(address: str) -> tuple[int, ...]:
    """Return the cores beside the PCI device that this process may use: none if the firmware does not tell."""
    folder = f"{pci.DEVICES}/{address}"
    if system.read_number(f"{folder}/numa_node") in (None, -1):
        return ()
    return tuple(sorted(_numbers(system.read(f"{folder}/local_cpulist")) & os.sched_getaffinity(0)))


def with_socket(facts: DeviceFacts) -> DeviceFacts:
    """Return the facts with the cores of the device's own socket, on a host that has several."""
    if not has_several_sockets():
        return facts
    cores = local_cores(facts.pci) if facts.pci else ()
    return replace(facts, local_cores=cores, may_be_far=not cores)


@contextlib.contextmanager
def bound_to(cores: Collection[int]) -> Iterator[None]:
    """Keep this thread on `cores`, if there are any, so that the memory it allocates is on their socket."""
    if not cores:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _numbers(text: str) -> set[int]:
    """Read a list such as 0-3,8."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {number for first, last in ranges for number in range(int(first), int(last or first) + 1)}
