"""What Ascend's fault codes mean for a job. The word beside them, such as `Alarm`, is only a rough guide."""

import configparser
import functools
from pathlib import Path
from typing import NamedTuple

from pytest_accelsmoke.results import Action, Severity


class Level(NamedTuple):
    severity: Severity
    meaning: str
    action: Action
    # A job's own kernels can raise it, so it says nothing against the chip.
    may_be_the_job: bool = False


# By the vendor's names, the worst first.
LEVELS = {
    "SeparateNPU": Level("fail", "the NPU is beyond recovery", "inspect"),
    "RestartNPU": Level("fail", "the NPU needs a reset", "reset"),
    "FreeRestartNPU": Level("fail", "the NPU needs a reset once it is idle", "reset"),
    "PreSeparateNPU": Level("fail", "the NPU should take no new job", "inspect"),
    "SubHealthFault": Level("warn", "the NPU is impaired", "inspect"),
    "RestartBusiness": Level("warn", "work on the NPU has failed", "retry", may_be_the_job=True),
    "RestartRequest": Level("warn", "work on the NPU has failed", "retry", may_be_the_job=True),
    "NotHandleFault": Level("note", "the NPU has a harmless fault", "none"),
}


def level_of(code: str) -> Level | None:
    """Return the worst level under which the vendor lists a code."""
    return next((level for name, level in LEVELS.items() if code.upper() in _codes()[name]), None)


@functools.cache
def _codes() -> dict[str, set[str]]:
    table = configparser.ConfigParser()
    table.read_string(Path(__file__).with_suffix(".ini").read_text(encoding="utf-8"))
    return {name: set(table["levels"][name].split()) for name in LEVELS}
