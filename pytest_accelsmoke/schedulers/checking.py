"""Runs a check in a process of its own, so that a hook has a record whatever becomes of the check."""

import contextlib
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pytest_accelsmoke.errors import USAGE_EXIT, InputError
from pytest_accelsmoke.fleet.check_options import only_ours, option_value, without
from pytest_accelsmoke.fleet.placeholder import placeholder_record
from pytest_accelsmoke.record_file import read_record
from pytest_accelsmoke.results import Record
from pytest_accelsmoke.text import decode

_SECONDS_TO_EXIT = 3


@dataclass
class Checker:
    host: str
    options: list[str]
    environment: dict[str, str]
    # For the check's record and output, where the node has no usable temporary folder.
    spare_folder: Path

    def confine_to_job(self) -> None:
        """Check only a Slurm job's devices. What the site says of the whole node does not apply to a part of it."""
        self.options = without(self.options, "--accel-json", "--accel-prometheus")
        indexes = self.environment.get("SLURM_JOB_GPUS", "")
        # For MIG slices these are UUIDs.
        cuda_devices = self.environment.get("ACCELSMOKE_JOB_CUDA_DEVICES") or indexes
        if not cuda_devices:
            return
        self.options = without(self.options, "--accel-expect", "--accel-devices")
        self.options.append(f"--accel-expect={cuda_devices.count(',') + 1}")
        if (option_value(self.options, "--accel") or "auto").lower() not in ("auto", "cuda", "rocm", "npu"):
            self.options.append(f"--accel-devices={indexes or cuda_devices}")
            return
        self.environment["CUDA_VISIBLE_DEVICES"] = cuda_devices
        self.environment["ASCEND_RT_VISIBLE_DEVICES"] = indexes or cuda_devices
        # Without a mask of its own, HIP would count CUDA's within what ROCr's leaves, and find other GPUs or none.
        self.environment["ROCR_VISIBLE_DEVICES"] = indexes or cuda_devices
        self.environment["HIP_VISIBLE_DEVICES"] = ",".join(map(str, range(cuda_devices.count(",") + 1)))
        # Slurm numbers GPUs by their bus address. CUDA, unless told, puts the fastest first.
        self.environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"

    def run(self, subcommand: str, seconds: float) -> tuple[Record, str]:
        """Run `accelsmoke check` or `accelsmoke health`, and return its record and its output."""
        try:
            with self._scratch() as scratch:
                return self._run(subcommand, max(seconds, _SECONDS_TO_EXIT + 1), Path(scratch))
        except OSError as error:
            return placeholder_record(self.host, "no-result", f"the check could not be started: {error}"), ""

    def _scratch(self) -> "tempfile.TemporaryDirectory[str]":
        with contextlib.suppress(OSError):
            return tempfile.TemporaryDirectory(prefix="accelsmoke-", ignore_cleanup_errors=True)
        self.spare_folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".", dir=self.spare_folder, ignore_cleanup_errors=True)
        self.environment["TMPDIR"] = scratch.name
        return scratch

    def _run(self, subcommand: str, seconds: float, scratch: Path) -> tuple[Record, str]:
        path, log = scratch / "record.json", scratch / "output"
        ours = [f"--accel-host={self.host}", f"--accel-json={path}", f"--accel-deadline={seconds - _SECONDS_TO_EXIT:g}"]
        options = only_ours(self.options) if subcommand == "health" else self.options
        command = [sys.executable, "-m", "pytest_accelsmoke", subcommand, *options, *ours]
        # Slurm waits for whoever holds its pipes, and a process stuck in a driver cannot be killed.
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, env=self.environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.kill()
        said = decode(log.read_bytes()).strip()
        if process.returncode is None:
            message = f"timed out: the check did not end within {seconds:.0f} s"
            return placeholder_record(self.host, "no-answer", message), said
        try:
            return read_record(path), said
        except InputError:
            code = "options-refused" if process.returncode == USAGE_EXIT else "no-result"
            last_line = said.rpartition("\n")[2].removeprefix("accelsmoke: error: ")
            message = f"no result: {last_line or f'exit status {process.returncode}'}"
            return placeholder_record(self.host, code, message), said
