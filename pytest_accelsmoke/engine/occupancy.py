"""Signs of other processes on a device: one that keeps us out makes it busy, and one that lets us in, shared."""

from collections.abc import Mapping

from pytest_accelsmoke.analysis.failures import busy
from pytest_accelsmoke.analysis.observations import Result
from pytest_accelsmoke.host.readings import DeviceFacts
from pytest_accelsmoke.results import Device, Finding
from pytest_accelsmoke.text import size_text

# More in use than this, before we have allocated anything, belongs to a process that the driver did not list.
_IDLE_MEMORY_BYTES, _IDLE_MEMORY_SHARE = 2 << 30, 0.25
_MOST_NAMES = 4


def judge_holders(device: Device, facts: DeviceFacts) -> Finding | None:
    names = ", ".join(f"{one.name or 'a process'} (PID {one.pid})" for one in facts.holders[:_MOST_NAMES])
    if facts.holders and facts.exclusive:
        return busy(f"the device is busy: it takes one process at a time, and {names} holds it", device.id)
    sign = f"{names} is using it" if facts.holders else facts.unlisted_use
    return shared(device, sign) if sign else None


def in_use(facts: Mapping[str, DeviceFacts]) -> list[Finding]:
    """Return a note for each device on which the driver lists a process, or shows the sign of an unlisted one."""
    message = "the device is in use: the driver shows a process on it"
    return [
        Finding("device-shared", "note", "busy", message, "", "none", device)
        for device, known in facts.items()
        if known.holders or known.unlisted_use
    ]


def judge_memory_in_use(device: Device, result: Result) -> Finding | None:
    if "free_memory_bytes" in result.metrics and device.memory_bytes:
        used = device.memory_bytes - result.metrics["free_memory_bytes"]
        if used > max(_IDLE_MEMORY_BYTES, _IDLE_MEMORY_SHARE * device.memory_bytes):
            return shared(device, f"{size_text(used)} of its memory was already in use")
    return None


def shared(device: Device, sign: str) -> Finding:
    fix = "For the memory sweep and the rates, run again while it is idle."
    return Finding(
        "device-shared",
        "note",
        "busy",
        f"the device is shared, and was checked lightly: {sign}",
        fix,
        "none",
        device.id,
    )
