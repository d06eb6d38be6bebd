"""A simulated libtpu, under both simulated runtimes. It needs no torch, and must never be on the real ones' path.

It follows what is known of the real one:

- It takes the host's one lock file if the bounds are unset or 2,2,1, unless ALLOW_MULTIPLE_LIBTPU_LOAD is set
  (openxla/xla, tpu_initialize_util.cc). Each chip has one owner.
- It wants an address for each process of its bounds, and waits until all of those processes have started.
- Once one of them has ended, the others abort.
- With the launch barrier on, a program that only one chip of a slice runs never ends.
- It logs as glog does, in TPU_LOG_DIR.

SIMULATED_LOCKS         The folder through which processes see each other. Its file `starts` has a line for each start.
SIMULATED_START_FAULT   CHIPS:TIMES:ERROR. The first TIMES starts of each of these chips raise ERROR, or `hang`.
SIMULATED_START_LOG     What such a start logs.
"""

import fcntl
import math
import os
import threading
import time
from pathlib import Path

slice_size = 1


def size(bounds):
    return math.prod(map(int, bounds.split(",")))


def start(chips, watches_peers=False):
    global slice_size
    folder = Path(os.environ["SIMULATED_LOCKS"]) if os.environ.get("SIMULATED_LOCKS") else None
    _log(f"Starting on chips {chips}")
    slice_size = size(os.environ.get("TPU_PROCESS_BOUNDS") or os.environ.get("TPU_HOST_BOUNDS") or "1")
    addresses = os.environ.get("TPU_PROCESS_ADDRESSES", "localhost").split(",")
    if len(addresses) != slice_size:
        raise RuntimeError(f"TPU initialization failed: Expected {slice_size} worker addresses, got {len(addresses)}")
    if folder is None:
        return
    if _wants_lock_file() and not _take(folder / "libtpu_lockfile"):
        raise RuntimeError("The TPU is already in use by process with pid 1. Not attempting to load libtpu.so")
    for chip in chips:
        with (folder / "starts").open("a") as starts:
            starts.write(f"{chip}\n")
        _planted_fault(chip, (folder / "starts").read_text().split().count(str(chip)))
        if not _take(folder / str(chip)):
            raise RuntimeError(f"open(/dev/vfio/{chip}): Device or resource busy")
    if watches_peers and slice_size > 1:
        _join_slice(folder, [address.rpartition(":")[2] for address in addresses])


def run_program():
    barrier_is_off = "--xla_tpu_use_enhanced_launch_barrier=false" in os.environ.get("LIBTPU_INIT_ARGS", "")
    if slice_size > 1 and not barrier_is_off:
        time.sleep(3600)


def _wants_lock_file():
    bounds = os.environ.get("TPU_CHIPS_PER_PROCESS_BOUNDS") or os.environ.get("TPU_CHIPS_PER_HOST_BOUNDS", "")
    return bounds in ("", "2,2,1") and os.environ.get("ALLOW_MULTIPLE_LIBTPU_LOAD") not in ("1", "true")


def _take(path):
    """Lock a file for as long as this process lives."""
    try:
        fcntl.flock(os.open(path, os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_held(path):
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _join_slice(folder, ports):
    own = os.environ["TPU_PROCESS_PORT"]
    if _is_held(folder / f"port-{own}"):
        raise RuntimeError(f"TPU initialization failed: port {own} is in use")
    fcntl.flock(os.open(folder / f"port-{own}", os.O_CREAT), fcntl.LOCK_EX)
    peers = [folder / f"port-{port}" for port in ports if port != own]
    while not all(map(_is_held, peers)):
        time.sleep(0.05)

    def watch():
        while all(map(_is_held, peers)):
            time.sleep(0.2)
        # As long as a few missed heartbeats take, in proportion.
        time.sleep(1)
        os.abort()

    threading.Thread(target=watch, daemon=True).start()


def _planted_fault(chip, starts):
    chips, times, error = os.environ.get("SIMULATED_START_FAULT", ":0:").split(":", 2)
    if str(chip) in chips.split(",") and starts <= int(times):
        _log(os.environ.get("SIMULATED_START_LOG", "Giving up"))
        time.sleep(3600 if error == "hang" else 0)
        raise RuntimeError(error)


def _log(line):
    if folder := os.environ.get("TPU_LOG_DIR"):
        Path(folder).mkdir(exist_ok=True)
        with Path(folder, f"tpu_driver.host.user.log.INFO.20260101-000000.{os.getpid()}").open("a") as log:
            log.write(f"I0101 00:00:00.000000 {os.getpid()} driver.cc:1] {line}\n")
