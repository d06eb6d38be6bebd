"""What a worker is told about the device that it is to check."""

from dataclasses import dataclass, field

from pytest_accelsmoke.analysis.trace import Scrutiny
from pytest_accelsmoke.backends.base import Backend, Rendezvous, Traits
from pytest_accelsmoke.checks.spec import UsersStep


@dataclass(frozen=True)
class Assignment:
    backend: Backend
    device: str
    index: int
    traits: Traits
    dtypes: tuple[str, ...]
    is_shared: bool = False
    # The cores of the device's own socket, where the host has several.
    local_cores: tuple[int, ...] = ()
    judges_speed: bool = True
    burn_seconds: float = 0.0
    faults: tuple[str, ...] = ()
    peers: tuple["Assignment", ...] = ()
    scrutiny: Scrutiny = field(default_factory=Scrutiny)
    users_step: UsersStep | None = None


@dataclass(frozen=True)
class Membership:
    """A rank's place in a group. `folder` is shared by the ranks of one node."""

    rendezvous: Rendezvous
    leads_node: bool
    folder: str
