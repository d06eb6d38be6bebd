"""What the policy needs from a scheduler."""

import time
from abc import ABC, abstractmethod
from enum import Enum
from typing import NamedTuple

# A hook sets this much of its time aside for all its calls to the scheduler.
SCHEDULER_SECONDS = 10

_LONGEST_CALL, _SHORTEST_CALL = 5.0, 1.0


class SchedulerError(Exception):
    """The scheduler could not be asked, or refused."""


class State(Enum):
    """How a run ended. The values are the reasons of a Kubernetes condition."""

    PASSED = "NoAcceleratorFault"
    FAULT = "AccelsmokeNotReady"
    REPORT_ONLY = "ReportOnly"
    CAP_REACHED = "CapReached"
    # A passive check saw nothing, but it cannot clear what the last full check found.
    EARLIER_FAULT = "EarlierFault"
    OTHER_FAILURE = "NodeNotToBlame"
    INCONCLUSIVE = "Inconclusive"


class Pool(NamedTuple):
    """A partition or a whole cluster, and the nodes in it that this tool has drained."""

    name: str
    size: int
    drained: set[str]


class Scheduler(ABC):
    """One node, as its scheduler sees it. Each method may raise SchedulerError."""

    def __init__(self, node: str, deadline: float) -> None:
        self.node, self._deadline = node, deadline

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def call_limit(self) -> float:
        return min(max(self.seconds_left, _SHORTEST_CALL), _LONGEST_CALL)

    @abstractmethod
    def reason(self) -> str | None:
        """Return why the node is out of service, or None if it is in service."""

    @abstractmethod
    def pools(self) -> list[Pool]:
        """Return the pools that the node belongs to."""

    @abstractmethod
    def drain(self, reason: str) -> None: ...

    @abstractmethod
    def resume(self) -> None: ...

    def has_jobs(self) -> bool:
        """Return True if the scheduler knows of a job on the node."""
        return False

    def publish(self, state: State, line: str) -> None:  # noqa: B027  Slurm has no place for it.
        """Show how a run ended, with its verdict line."""
