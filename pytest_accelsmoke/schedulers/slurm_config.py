"""Judges Slurm's running configuration: which of its settings would break the hooks, and which lines are missing."""

import re
from collections.abc import Iterator
from pathlib import Path

from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.schedulers.slurm import run_slurm

# accelsmoke-hook gives a health check this long, and needs a few seconds more to end one that hangs.
_HEALTH_CHECK_SECONDS, _MARGIN_SECONDS = 55, 5
_CALL_SECONDS = 15
_PROGRAMS = {"Prolog": "prolog", "Epilog": "epilog", "HealthCheckProgram": "health-check"}


class SlurmConfig:
    """The output of `scontrol show config`. An empty text stands for a configuration that could not be read."""

    def __init__(self, text: str) -> None:
        self._values: dict[str, list[str]] = {}
        # Since 24.05 there may be several of a script, shown as Prolog[0] and so on.
        for name, value in re.findall(r"^(\w+)(?:\[\d+\])?[ \t]*=[ \t]*(.*?)[ \t]*$", text, re.MULTILINE):
            if value not in ("", "(null)"):
                self._values.setdefault(name.lower(), []).append(value)

    @classmethod
    def read(cls) -> "SlurmConfig":
        return cls(run_slurm(["scontrol", "show", "config"], _CALL_SECONDS))

    def values(self, name: str) -> list[str]:
        return self._values.get(name.lower(), [])

    def has_flag(self, name: str, flag: str) -> bool:
        return flag.lower() in ",".join(self.values(name)).lower().split(",")

    def with_flag(self, name: str, flag: str) -> str:
        return f"{name}={','.join([*self.values(name), flag])}"

    def seconds(self, name: str) -> int | None:
        match = re.match("[0-9]+", "".join(self.values(name)))
        return int(match[0]) if match else None


def lines_to_add(config: SlurmConfig, scripts: Path) -> list[str]:
    lines = [f"{name}={scripts / script}" for name, script in _PROGRAMS.items() if not config.values(name)]
    if not config.has_flag("PrologFlags", "Alloc"):
        lines.append(config.with_flag("PrologFlags", "Alloc"))
    if not config.seconds("HealthCheckInterval"):
        lines.append("HealthCheckInterval=300")
    if not config.has_flag("SchedulerParameters", "nohold_on_prolog_fail"):
        lines.append(config.with_flag("SchedulerParameters", "nohold_on_prolog_fail"))
    return lines


def config_findings(config: SlurmConfig, scripts: Path, seconds: int, whole_node: bool) -> Iterator[Finding]:
    """`seconds` and `whole_node` are the site file's ACCELSMOKE_SECONDS and ACCELSMOKE_WHOLE_NODE."""
    needed = seconds + _MARGIN_SECONDS
    if not config.has_flag("PrologFlags", "Alloc") and (config.seconds("BatchStartTimeout") or 10) < needed:
        yield _finding(
            "PrologFlags lacks Alloc, and BatchStartTimeout is short: a check of more than about 20 s kills an srun",
            f"Set {config.with_flag('PrologFlags', 'Alloc')}.",
        )
    if config.has_flag("PrologFlags", "RunInJob"):
        yield _finding(
            "PrologFlags has RunInJob: inside a job's cgroup, the devices have other numbers than the prolog is told",
            "Remove RunInJob, or use the health check alone.",
        )
    for name in ("PrologEpilogTimeout", "PrologTimeout", "EpilogTimeout"):
        if (limit := config.seconds(name)) and limit < needed:
            yield _finding(
                f"{name} is {limit} s and the hook may take {seconds} s: Slurm would drain a node for a slow check",
                f"Raise {name} to {needed}, or lower ACCELSMOKE_SECONDS.",
            )
    if (limit := config.seconds("HealthCheckTimeout")) and limit < _HEALTH_CHECK_SECONDS + _MARGIN_SECONDS:
        yield _finding(
            f"HealthCheckTimeout is {limit} s: Slurm would kill the health check before it can call a hang a hang",
            f"Raise HealthCheckTimeout to {_HEALTH_CHECK_SECONDS + _MARGIN_SECONDS}.",
        )
    for name, script in _PROGRAMS.items():
        if config.values(name) and str(scripts / script) not in config.values(name):
            yield _finding(
                f"{name} is already {config.values(name)[0]}: a line for the hook would replace it",
                f"Call {scripts / script} from that program, and pass its exit status on.",
            )
    if config.seconds("HealthCheckInterval") == 0:
        yield _finding("HealthCheckInterval is 0: no health check runs", "Set HealthCheckInterval=300.")
    states = sorted(set(",".join(config.values("HealthCheckNodeState")).upper().split(",")) - {"", "CYCLE"})
    if states and "ANY" not in states and "IDLE" not in states:
        yield _finding(
            f"HealthCheckNodeState is {','.join(states)}: a drained node is never checked, so it never comes back",
            "Set HealthCheckNodeState=ANY. The hook reads passively while a node has jobs.",
        )
    if not config.has_flag("SchedulerParameters", "nohold_on_prolog_fail"):
        yield _finding(
            "SchedulerParameters lacks nohold_on_prolog_fail: a batch job that meets a faulty node is held",
            f"Set {config.with_flag('SchedulerParameters', 'nohold_on_prolog_fail')}.",
        )
    if not config.has_flag("GresTypes", "gpu") and not whole_node:
        yield _finding(
            "GresTypes has no gpu: no job is given a GPU, so the prolog and the epilog would skip every job",
            "If each node runs one job at a time, set ACCELSMOKE_WHOLE_NODE=yes in the site file.",
        )


def _finding(message: str, fix: str) -> Finding:
    return Finding("slurm-setting", "warn", "environment", message, fix, "configure")
