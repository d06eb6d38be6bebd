"""Drains and resumes a Slurm node, through sinfo and scontrol."""

import re
import subprocess
from collections import defaultdict
from collections.abc import Mapping

from pytest_accelsmoke.schedulers.base import Pool, Scheduler, SchedulerError
from pytest_accelsmoke.schedulers.reasons import SIGNATURE
from pytest_accelsmoke.text import one_line

_STATES_WITH_JOBS = ("allocated", "mixed", "completing", "draining", "failing")


class Slurm(Scheduler):
    def reason(self) -> str | None:
        reason = self._own_field("%E")
        return None if reason == "none" else reason

    def has_jobs(self) -> bool:
        return self._own_field("%T").startswith(_STATES_WITH_JOBS)

    def pools(self) -> list[Pool]:
        partitions: defaultdict[str, set[str]] = defaultdict(set)
        drained = set()
        for line in self._sinfo("--format=%N %R %E"):
            node, partition, reason = [*line.split(" ", 2), "", ""][:3]
            partitions[f"the partition {partition}"].add(node)
            partitions["the cluster"].add(node)
            # Also with an administrator's note added: the node is still out on this tool's word.
            if SIGNATURE in reason:
                drained.add(node)
        pools = [Pool(name, len(nodes), drained & nodes) for name, nodes in partitions.items() if self.node in nodes]
        if not pools:
            raise SchedulerError(f"sinfo does not list the node {self.node}")
        return pools

    def drain(self, reason: str) -> None:
        run_slurm(["scontrol", "update", f"nodename={self.node}", "state=drain", f"reason={reason}"], self.call_limit)

    def resume(self) -> None:
        run_slurm(["scontrol", "update", f"nodename={self.node}", "state=resume"], self.call_limit)

    def _own_field(self, field: str) -> str:
        lines = self._sinfo(f"--nodes={self.node}", f"--format={field}")
        if not lines:
            raise SchedulerError(f"sinfo does not list the node {self.node}")
        return lines[0].strip()

    def _sinfo(self, *options: str) -> list[str]:
        return run_slurm(["sinfo", "--noheader", "--all", "--Node", *options], self.call_limit).splitlines()


def job_succeeded(variables: Mapping[str, str], limit: float) -> bool:
    """Return True if an epilog's job, and each of its steps, is known to have ended well."""
    codes = [variables[name] for name in ("SLURM_JOB_EXIT_CODE", "SLURM_JOB_DERIVED_EC") if name in variables]
    # Older versions of Slurm do not tell an epilog.
    if not codes and (job := variables.get("SLURM_JOB_ID")):
        try:
            shown = run_slurm(["scontrol", "--details", "show", "job", job], limit)
        except SchedulerError:
            return False
        codes = re.findall(r"\b(?:Derived)?ExitCode=(\S+)", shown)
        codes += re.findall(r"\bReason=(TimeLimit)\b", shown)
    return bool(codes) and all(code in ("0", "0:0") for code in codes)


def run_slurm(command: list[str], limit: float) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=limit
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SchedulerError(f"cannot run {command[0]}: {error}") from None
    if done.returncode:
        raise SchedulerError(f"{command[0]} failed: {one_line(done.stderr, 300)}")
    return done.stdout
