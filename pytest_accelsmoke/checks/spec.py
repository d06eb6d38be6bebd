"""How a bundled test declares itself, and how it ends other than by passing."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pytest_accelsmoke.analysis.observations import Proof, Waits

LEVELS = ("quick", "standard", "deep")

# node: in a worker without torch. health: in the vendor's monitor. device: in the device's own worker.
# peers: in one worker that holds all devices. group: in every rank. nodes: in every rank of every node.
# site: in a second pytest.
Scope = Literal["node", "health", "device", "peers", "group", "nodes", "site"]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Check:
    id: str
    level: str = "quick"
    scope: Scope = "device"
    # It runs once for each of these, as `ID-DTYPE`.
    dtypes: tuple[str, ...] = ()
    # It fills or times the device, so it runs only where no other process is seen.
    takes_whole_device: bool = False
    # Devices share what it measures, so they run it one after another.
    takes_turns: bool = False
    # Every rank talks to every other, which most jobs never do.
    connects_all_pairs: bool = False
    # Its limit, in multiples of --accel-timeout.
    patience: float = 1.0
    # What its steps wait for, unless they say otherwise. By default the device, or in a group the other ranks.
    waits: Waits | None = None
    # It takes so many readings of its rate, over so long, that a doubtful one is not measured again.
    is_sustained: bool = False
    # Planted faults break it in ways that no device does.
    runs_under_drill: bool = True
    # For scope `node`: it runs once for each path in this field of the settings, as `ID:PATH`.
    each: str | None = None
    # It sends back a trace, which is judged together with those of the device's siblings.
    is_judged: bool = False
    # It runs only with --accel-replay, and last, in workers that nothing uses after it.
    runs_users_code: bool = False


@dataclass(frozen=True)
class UsersStep:
    """The function that --accel-replay names, and the folder that the user was in."""

    path: Path
    function: str
    folder: Path | None = None


def check(id: str, **properties: Any) -> Callable[[F], F]:
    """Used in place of a pytest mark, so that workers need not import pytest."""

    def declare(function: F) -> F:
        function.__dict__["check"] = Check(id, **properties)
        return function

    return declare


class WrongValues(AssertionError):
    """A result differs from its reference. In a group, `sender` is the rank that the wrong part came from.

    Only with a `proof` can it drain a device that has no sibling to be compared with.
    """

    def __init__(self, seen: str, sender: int | None = None, proof: Proof | None = None) -> None:
        super().__init__(seen)
        self.sender, self.proof = sender, proof


class RanOnHost(AssertionError):
    """An operation that was meant for the device did not run there."""


class NotApplicable(Exception):
    """The check has no meaning on this device."""
