"""The findings for devices that go missing, in the same words for every vendor."""

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends.registry import present_kind, synonyms
from pytest_accelsmoke.host import pci
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted


def no_accelerator(kind: str, noun: str) -> Finding:
    seen = (
        "none on the PCI bus and no device node" if pci.is_readable() else "no device node, and no PCI bus to look at"
    )
    other = present_kind()
    if other and kind not in synonyms(other):
        fix = f"This machine has another kind: use --accel={other}."
    else:
        fix = "Run on a machine that has one (a container must be given it), or use --accel=cpu."
    return Finding("no-accelerator", "fail", "environment", f"no {noun} found: {seen}", fix, "configure")


def none_given(noun: str, on_bus: int, fix: str) -> Finding:
    message = f"the container was given no {noun}: {on_bus} on the bus, and no device node here"
    return Finding("container-without-devices", "fail", "environment", message, fix, "configure")


def all_denied(noun: str, nodes: list[str], fix: str) -> Finding:
    message = f"no access to any {noun}: this process may not open {', '.join(nodes)}"
    return Finding("devices-denied", "fail", "environment", message, fix, "configure")


def no_driver(noun: str, on_bus: int, fix: str) -> Finding:
    message = f"the {noun} driver is not loaded: {counted(on_bus, noun)} on the bus, and the driver has none"
    return reported("driver-not-loaded", "fail", "system", message, fix, "configure")


def lost(noun: str, on_bus: int, working: int, detail: str = "") -> Finding:
    message = f"{counted(on_bus, noun)} on the bus, the driver sees {working}: {detail or 'expected all of them'}"
    fix = "Read the kernel log (dmesg), then power-cycle the node. If the device stays away, reseat or replace it."
    return reported("device-lost", "fail", "hardware", message, fix, "reboot")


def withheld(noun: str, on_bus: int, given: int) -> Finding:
    message = f"some {noun}s are withheld: {on_bus} on the bus, and this container or job was given {given}"
    return Finding("devices-withheld", "note", "environment", message, "Ask for more if the job needs them.", "none")


def passed_through(noun: str, passed: list[pci.Function], on_bus: int) -> Finding:
    seen = f"{len(passed)} of {on_bus} bound to {passed[0].driver}"
    fix = "To use them, run inside the virtual machine, or bind them to their own driver."
    if len(passed) == on_bus:
        message = f"every {noun} is set aside for virtual machines: {seen}"
        return Finding("devices-passed-through", "fail", "environment", message, fix, "configure")
    message = f"some {noun}s are set aside for virtual machines: {seen}"
    return Finding("devices-passed-through", "note", "environment", message, fix, "none")


def torch_sees_fewer(noun: str, offered: int, torch_count: int | None) -> Finding | None:
    """The last layer. Its cause is in the runtime's own error, which is not known here."""
    if torch_count is None or torch_count >= offered:
        return None
    fix = "Read the runtime's own error, and compare the versions of torch, the vendor's libraries and the driver."
    seen = f"the driver offers {offered}, and torch counts {torch_count}"
    if torch_count == 0:
        return Finding("torch-sees-none", "fail", "unknown", f"torch sees no {noun}: {seen}", fix, "inspect")
    return Finding("torch-sees-fewer", "warn", "unknown", f"torch misses some {noun}s: {seen}", fix, "inspect")
