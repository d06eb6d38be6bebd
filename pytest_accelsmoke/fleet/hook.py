"""What `deploy/accelsmoke-hook` runs: the check, set up for one scheduler's hook, and what follows from its verdict.

    python -m pytest_accelsmoke.fleet.hook ROLE SECONDS [check options]

It ends within SECONDS, prints the verdict line alone on stdout, and exits with an `Outcome`.
"""

import os
import socket
import subprocess
import sys
import tempfile
from enum import IntEnum
from pathlib import Path

from pytest_accelsmoke.errors import USAGE_EXIT, InputError
from pytest_accelsmoke.files import write_atomically
from pytest_accelsmoke.fleet import slurm
from pytest_accelsmoke.fleet.check_options import option_value, without
from pytest_accelsmoke.fleet.drain import drain_causes
from pytest_accelsmoke.fleet.placeholder import placeholder_record
from pytest_accelsmoke.record_file import read_record, record_json
from pytest_accelsmoke.results import Record
from pytest_accelsmoke.text import decode, one_line

_PERIODIC_ROLES = ("health-check", "periodic")
_SLURM_ROLES = ("prolog", "health-check")
_SECONDS_TO_EXIT = 3


class Outcome(IntEnum):
    """None of these is 1 or 2: a Python that cannot even start must not look like a faulty node."""

    PASSED = 0
    NODE_FAULT = 10
    OTHER_FAULT = 11
    INCONCLUSIVE = 12


def main(role: str, seconds: float, options: list[str]) -> Outcome:
    node = os.environ.get("SLURMD_NODENAME") if role in _SLURM_ROLES else None
    host = option_value(options, "--accel-host") or node or socket.gethostname()
    environment = dict(os.environ)
    if role == "prolog":
        options = _for_one_job(options, environment)
    if role in _PERIODIC_ROLES:
        # A job may start beside this check, so it must be short and take little memory.
        options = [*without(options, "--accel-level"), "--accel-level=quick"]
    if node:
        seconds -= 2 * slurm.COMMAND_SECONDS

    record = _check(host, options, environment, seconds)
    print(record.summary, flush=True)
    outcome = _outcome(record)
    try:
        if node and outcome is Outcome.NODE_FAULT:
            slurm.drain(node, record)
        elif node and role == "health-check":
            slurm.resume_if_healed(node, record)
    except slurm.SlurmError as error:
        print(f"accelsmoke: {error}", file=sys.stderr)
    _keep(record, option_value(options, "--accel-json"))
    return outcome


def _for_one_job(options: list[str], environment: dict[str, str]) -> list[str]:
    """Confine the check to the job's devices. What the site says of the whole node does not apply to a part of it."""
    options = without(options, "--accel-json", "--accel-prometheus")
    indexes = environment.get("SLURM_JOB_GPUS", "")
    # For MIG slices these are UUIDs.
    cuda_devices = environment.get("ACCELSMOKE_JOB_CUDA_DEVICES") or indexes
    if not cuda_devices:
        return options
    options = [*without(options, "--accel-expect", "--accel-devices"), f"--accel-expect={cuda_devices.count(',') + 1}"]
    if (option_value(options, "--accel") or "auto").lower() not in ("auto", "cuda", "npu"):
        return [*options, f"--accel-devices={indexes or cuda_devices}"]
    environment["CUDA_VISIBLE_DEVICES"] = cuda_devices
    environment["ASCEND_RT_VISIBLE_DEVICES"] = indexes or cuda_devices
    # Slurm numbers GPUs by their bus address. CUDA, unless told, puts the fastest first.
    environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return options


def _check(host: str, options: list[str], environment: dict[str, str], seconds: float) -> Record:
    """The check runs apart from this process, so that there is a record whatever becomes of it."""
    seconds = max(seconds, _SECONDS_TO_EXIT + 1)
    with tempfile.TemporaryDirectory(prefix="accelsmoke-") as scratch:
        path, log = Path(scratch, "record.json"), Path(scratch, "output")
        ours = [f"--accel-host={host}", f"--accel-json={path}", f"--accel-deadline={seconds - _SECONDS_TO_EXIT:g}"]
        command = [sys.executable, "-m", "pytest_accelsmoke", "check", *options, *ours]
        # Slurm waits for whoever holds its pipes, and a process stuck in a driver cannot be killed.
        with log.open("wb") as output:
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.kill()
        said = decode(log.read_bytes()).strip()
        print(said, file=sys.stderr)
        if process.returncode is None:
            return placeholder_record(host, "no-answer", f"timed out: the check did not end within {seconds:.0f} s")
        try:
            return read_record(path)
        except InputError:
            code = "options-refused" if process.returncode == USAGE_EXIT else "no-result"
            last_line = said.rpartition("\n")[2].removeprefix("accelsmoke: error: ")
            return placeholder_record(host, code, f"no result: {last_line or f'exit status {process.returncode}'}")


def _outcome(record: Record) -> Outcome:
    if drain_causes(record):
        return Outcome.NODE_FAULT
    return {"not_ready": Outcome.OTHER_FAULT, "inconclusive": Outcome.INCONCLUSIVE}.get(record.verdict, Outcome.PASSED)


def _keep(record: Record, path: str | None) -> None:
    try:
        if path:
            write_atomically(Path(path.replace("{host}", record.host)), record_json(record))
    except InputError as error:
        print(f"accelsmoke: {one_line(str(error))}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], float(sys.argv[2]), sys.argv[3:]))
