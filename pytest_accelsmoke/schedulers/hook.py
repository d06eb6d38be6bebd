"""What `deploy/accelsmoke-hook` runs: the check for one scheduler's hook, and what the site's policy makes of it.

    python -m pytest_accelsmoke.schedulers.hook ROLE SECONDS [check options]

It ends within SECONDS, prints the verdict line alone on stdout, and exits with an `Outcome`. The site's settings
come as environment variables.
"""

import os
import socket
import sys
import time
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import NoReturn

from pytest_accelsmoke.backends.base import Unusable
from pytest_accelsmoke.backends.registry import backend_for, parse_kind
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import write_atomically
from pytest_accelsmoke.fleet.check_options import option_value, without
from pytest_accelsmoke.fleet.placeholder import placeholder_record
from pytest_accelsmoke.record_file import LAST_RECORD_VARIABLE, record_json
from pytest_accelsmoke.reports.prometheus import prometheus_text
from pytest_accelsmoke.results import Record
from pytest_accelsmoke.schedulers.base import SCHEDULER_SECONDS, Scheduler, SchedulerError, State
from pytest_accelsmoke.schedulers.checking import Checker
from pytest_accelsmoke.schedulers.enforcement import Enforcer
from pytest_accelsmoke.schedulers.kubernetes import Kubernetes
from pytest_accelsmoke.schedulers.node_folder import (
    DEFAULT_KEEP,
    DEFAULT_STATE,
    STATE_VARIABLE,
    NodeFolder,
    warn,
)
from pytest_accelsmoke.schedulers.policy import read_count, read_policy, read_switch
from pytest_accelsmoke.schedulers.slurm import Slurm, job_succeeded
from pytest_accelsmoke.streams import protect_streams
from pytest_accelsmoke.text import one_line

_JOB_ROLES = ("prolog", "epilog")
_ONE_JOB_ROLES = (*_JOB_ROLES, "init-container")
_SLURM_ROLES = (*_JOB_ROLES, "health-check")
_PERIODIC_ROLES = ("health-check", "periodic")
_PASSIVE_SECONDS = 15
_RENDERERS: dict[str, Callable[[Record], str]] = {"--accel-json": record_json, "--accel-prometheus": prometheus_text}


class Outcome(IntEnum):
    """None of these is 1 or 2: a Python that cannot even start must not look like a faulty node."""

    PASSED = 0
    NODE_FAULT = 10
    OTHER_FAULT = 11
    INCONCLUSIVE = 12
    # A fault of the node, for which the policy does not drain.
    WITHHELD = 13


_OUTCOMES = {
    State.PASSED: Outcome.PASSED,
    State.FAULT: Outcome.NODE_FAULT,
    State.REPORT_ONLY: Outcome.WITHHELD,
    State.CAP_REACHED: Outcome.WITHHELD,
    State.EARLIER_FAULT: Outcome.INCONCLUSIVE,
    State.OTHER_FAILURE: Outcome.OTHER_FAULT,
    State.INCONCLUSIVE: Outcome.INCONCLUSIVE,
}


class Hook:
    def __init__(self, role: str, seconds: float, options: list[str], variables: dict[str, str]) -> None:
        self._role, self._variables, self._deadline = role, variables, time.monotonic() + seconds
        self._node = variables.get("SLURMD_NODENAME" if role in _SLURM_ROLES else "ACCELSMOKE_KUBERNETES_NODE")
        host = option_value(options, "--accel-host") or self._node or socket.gethostname()
        self._folder = NodeFolder(Path(variables.get(STATE_VARIABLE) or DEFAULT_STATE), host)
        self._checker = Checker(host, options, dict(variables), self._folder.path)
        latest = [str(path) for failed in (False, True) for path in self._folder.kept_records(failed=failed)[-1:]]
        self._checker.environment[LAST_RECORD_VARIABLE] = os.pathsep.join(latest)
        if role in _JOB_ROLES:
            self._checker.confine_to_job()
        if role in _PERIODIC_ROLES:
            # A job may start beside this check, so it must be short and take little memory.
            self._checker.options = [*without(options, "--accel-level"), "--accel-level=quick"]
        self._outputs = {name: option_value(self._checker.options, name) for name in _RENDERERS}
        self._checker.options = without(self._checker.options, "--accel-prometheus")

    def run(self) -> Outcome:
        for warning in self._variables.get("ACCELSMOKE_SITE_WARNINGS", "").splitlines():
            self._folder.log(self._role, warning)
        try:
            policy = read_policy(self._variables, self._checker.options)
            keep = read_count(self._variables, "ACCELSMOKE_KEEP") or DEFAULT_KEEP
            only_passive = self._is_only_passive()
            scheduler = self._scheduler()
        except InputError as error:
            self._announce(placeholder_record(self._checker.host, "options-refused", str(error)))
            return Outcome.INCONCLUSIVE
        if self._role == "epilog" and scheduler and job_succeeded(self._variables, scheduler.call_limit):
            return Outcome.PASSED

        record, is_passive = self._check(scheduler, only_passive)
        self._announce(record)
        with self._folder.counts() as counts:
            enforcer = Enforcer(policy, counts, scheduler, self._note, sees_whole_node=self._role not in _ONE_JOB_ROLES)
            state = enforcer.enforce(record, is_passive)
        outcome = _OUTCOMES[state]
        is_fault = outcome in (Outcome.NODE_FAULT, Outcome.WITHHELD)
        self._folder.keep(self._role, record, is_fault or record.verdict == "not_ready", keep)
        if state is not State.EARLIER_FAULT:
            self._write_outputs(record)
        return outcome

    def _is_only_passive(self) -> bool:
        """Return the site's choice. Without one, a periodic check takes no device that a job cannot share."""
        name = "ACCELSMOKE_PASSIVE_ONLY"
        if self._variables.get(name, "").strip() or self._role not in _PERIODIC_ROLES:
            return read_switch(self._variables, name)
        try:
            return backend_for(parse_kind(option_value(self._checker.options, "--accel") or "auto")).locks_jobs_out()
        except (InputError, Unusable):
            return False  # The check says what is wrong, and opens no device.

    def _scheduler(self) -> Scheduler | None:
        if not self._node or self._role == "init-container":
            return None
        if self._role in _SLURM_ROLES:
            return Slurm(self._node, self._deadline)
        return Kubernetes(self._node, self._deadline, self._variables)

    def _check(self, scheduler: Scheduler | None, only_passive: bool) -> tuple[Record, bool]:
        """Return the record, and whether it is a passive one: a periodic check leaves devices in use alone."""
        deadline = self._deadline - (SCHEDULER_SECONDS if scheduler else 0)
        if self._role in _PERIODIC_ROLES:
            must_be_passive = only_passive or self._has_jobs(scheduler)
            seconds = deadline - time.monotonic()
            record, said = self._checker.run("health", seconds if must_be_passive else min(seconds, _PASSIVE_SECONDS))
            if must_be_passive or any(finding.blame == "busy" for finding in record.findings):
                warn(said)
                return record, True
        record, said = self._checker.run("check", deadline - time.monotonic())
        warn(said)
        return record, False

    def _has_jobs(self, scheduler: Scheduler | None) -> bool:
        try:
            return scheduler is not None and scheduler.has_jobs()
        except SchedulerError as error:
            self._note(str(error))
            return False

    def _announce(self, record: Record) -> None:
        print(record.summary, flush=True)
        self._folder.log(self._role, record.summary)

    def _note(self, text: str) -> None:
        warn(f"accelsmoke: {one_line(text)}")
        self._folder.log(self._role, f"accelsmoke: {text}")

    def _write_outputs(self, record: Record) -> None:
        for option, path in self._outputs.items():
            try:
                if path:
                    path = os.path.expanduser(path.replace("{host}", record.host.replace("/", "_")))  # noqa: PTH111
                    write_atomically(Path(path), _RENDERERS[option](record))
            except InputError as error:
                self._note(str(error))


def main(role: str, seconds: float, options: list[str]) -> Outcome:
    return Hook(role, seconds, options, dict(os.environ)).run()


def run() -> NoReturn:
    protect_streams()
    role, seconds, *options = sys.argv[1:]
    sys.exit(main(role, float(seconds), options))


if __name__ == "__main__":
    run()
