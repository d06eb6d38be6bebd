"""A GPU's place in its NVSwitch fabric: whether it has joined, and what the fabric says of its routes."""

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends.nvidia.nvml import NOT_SUPPORTED, Fabric
from pytest_accelsmoke.results import Finding, Severity

_COMPLETED = 3
# Two bits of the health mask each, by their position. 0 is unsupported, 1 is bad and 2 is good.
_CONDITIONS = {
    0: "its bandwidth is degraded",
    2: "a route is being recovered",
    4: "a route is unhealthy",
    6: "it is recovering from an access timeout",
}
_ROUTE_UNHEALTHY = 4
# Bits 8 to 11, in which 0 is unsupported and 1 is good.
_WRONG_CONFIGURATIONS = {
    2: "the system's GUID is wrong",
    3: "the chassis serial number is wrong",
    4: "it is in no partition",
    5: "it has too few NVLinks",
    6: "its firmware does not fit",
    7: "its location is invalid",
    8: "its state is invalid",
}
_BAD_SUMMARIES = {2: "the driver calls it unhealthy", 3: "the driver says that its capacity is limited"}


def has_fabric(fabric: Fabric) -> bool:
    return fabric.state > 0 and fabric.status != NOT_SUPPORTED


def judge_registration(fabric: Fabric, has_peers: bool) -> Finding | None:
    has_failed = fabric.state == _COMPLETED and fabric.status not in (0, NOT_SUPPORTED)
    problem = {1: "has not started", 2: "is still in progress"}.get(fabric.state)
    if has_failed:
        problem = f"ended with status {fabric.status}, expected success"
    if problem is None:
        return None
    severity: Severity = "fail" if has_failed and has_peers else "warn"
    message = f"the NVLink fabric is not ready: registration {problem}"
    fix = "With the Fabric Manager of the driver's own version installed: sudo systemctl restart nvidia-fabricmanager"
    return reported("fabric-not-ready", severity, "system", message, fix, "configure")


def judge_health(fabric: Fabric) -> Finding | None:
    mask = fabric.health_mask if has_fabric(fabric) else 0
    bad = [position for position in _CONDITIONS if mask >> position & 0x3 == 1]
    problems = [_CONDITIONS[position] for position in bad]
    configuration = mask >> 8 & 0xF
    if configuration > 1:
        problems.append(_WRONG_CONFIGURATIONS.get(configuration, "its configuration is wrong"))
    # A B200 gives a summary even where the mask has nothing to say.
    if not problems and has_fabric(fabric) and fabric.summary in _BAD_SUMMARIES:
        problems.append(_BAD_SUMMARIES[fabric.summary])
    if not problems:
        return None
    severity: Severity = "fail" if _ROUTE_UNHEALTHY in bad or configuration > 1 else "warn"
    message = f"the NVLink fabric is unhealthy: {' and '.join(problems)} (health mask {mask:#x})"
    fix = "Read the section Fabric of nvidia-smi -q and the Fabric Manager's log, then reset the GPUs."
    return reported("fabric-unhealthy", severity, "system", message, fix, "inspect")
