"""What nodes tell each other."""

from typing import Any, TypedDict


class Report(TypedDict):
    """A node's own result, before any check across nodes."""

    host: str
    verdict: str
    exit_code: int
    cause: str
    devices: int
    # What should be the same on all nodes.
    traits: dict[str, str]
    judges_speed: bool
    # Another process is using one of its devices.
    is_shared: bool


class Trial(TypedDict):
    """An order from node 0: each of these groups of nodes runs a check. Equal generations reuse the process groups."""

    check: str
    groups: list[list[int]]
    generation: int
    devices: dict[str, int]
    is_whole: bool


class Answer(TypedDict):
    # None if the check passed.
    failure: str | None
    # One of this node's own workers died.
    crashed: bool
    # The fix, if its own error says that this node is misconfigured.
    own_fix: str | None
    # The bus bandwidth at each size, by the name of its metric. Empty for a check that times nothing.
    rates: dict[str, float]


class Ruling(TypedDict):
    """The last order."""

    exit_code: int
    # By node rank, as the fields of `Finding`; under "all", those for every node.
    findings: dict[str, list[dict[str, Any]]]
    # The check that failed, if one did.
    failed_check: str | None
    summary: str
