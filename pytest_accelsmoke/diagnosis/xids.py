"""NVIDIA's Xid reports in the kernel log: how to read one, and what it means for the node."""

import re
from dataclasses import dataclass
from typing import Literal

from pytest_accelsmoke.analysis.blame import blame_node
from pytest_accelsmoke.results import Action, Blame, Finding

# NVIDIA's catalogue of Xids and their actions, as gpud carries it.
SOURCE = "https://github.com/leptonai/gpud/blob/main/components/accelerator/nvidia/xid/catalog_generated.go"

XidClass = Literal["hardware", "application", "note"]

_RESET = "Drain the node and run `nvidia-smi --gpu-reset`, or reboot; replace the GPU if it returns."
_REBOOT = "Drain the node, save `nvidia-bug-report.sh`, and power cycle it; replace the GPU if it returns."
_RESEAT = "Drain the node, save `nvidia-bug-report.sh`, and power cycle it; then check the GPU's power and seating."
_LINK = "Drain the node, read `nvidia-smi nvlink -e`, and reset the GPUs; have the links inspected if it returns."
_DEBUG = "Debug the job with `compute-sanitizer python SCRIPT`; suspect the GPU only if other jobs fail on it too."
_RESTART = "Restart the job; if it returns on the same GPU, run `accelsmoke check --accel-level=deep`."
_WATCH = "Nothing, if it stands alone; if it returns, run `accelsmoke check --accel-level=deep`."
_REMAP = "Read `nvidia-smi -q -d ROW_REMAPPER`; if a remap is pending, reset the GPU when it is idle."


@dataclass(frozen=True)
class XidRule:
    kind: XidClass
    meaning: str
    action: Action
    fix: str

    @property
    def blame(self) -> Blame:
        return "hardware" if self.kind == "hardware" else "unknown"

    def blamed(self, finding: Finding) -> Finding:
        """Return `finding` with the node at fault if this Xid has no other cause, and else as it is."""
        return blame_node(finding, "hardware", "reported") if self.kind == "hardware" else finding


RULES: dict[int, XidRule] = {
    8: XidRule("application", "GPU stopped processing", "retry", _RESTART),
    13: XidRule("application", "exception in a kernel", "none", _DEBUG),
    31: XidRule("application", "GPU page fault", "none", _DEBUG),
    32: XidRule("application", "invalid command stream", "retry", _RESTART),
    43: XidRule("application", "job stopped after its own fault", "none", _DEBUG),
    45: XidRule("application", "clean-up after a job was ended", "none", _WATCH),
    46: XidRule("hardware", "GPU stopped answering", "reset", _RESET),
    48: XidRule("hardware", "double-bit ECC error", "reset", _RESET),
    54: XidRule("hardware", "GPU power cable not connected", "inspect", _RESEAT),
    62: XidRule("hardware", "GPU microcontroller halted", "reset", _RESET),
    63: XidRule("note", "memory row marked for remapping", "none", _REMAP),
    64: XidRule("hardware", "memory row remapping failed", "inspect", _REBOOT),
    68: XidRule("application", "video decoder exception", "retry", _RESTART),
    69: XidRule("application", "graphics engine class error", "retry", _RESTART),
    74: XidRule("hardware", "NVLink error", "reset", _LINK),
    79: XidRule("hardware", "GPU has fallen off the bus", "reboot", _RESEAT),
    92: XidRule("note", "many corrected ECC errors", "none", _WATCH),
    94: XidRule("application", "contained ECC error", "retry", _RESTART),
    95: XidRule("hardware", "uncontained ECC error", "reset", _RESET),
    # The catalogue says to reset, but applications cause it at will.
    109: XidRule("note", "context switch timed out", "none", _WATCH),
    110: XidRule("hardware", "GPU security fault", "reboot", _REBOOT),
    119: XidRule("hardware", "GSP firmware timed out", "reset", _RESET),
    120: XidRule("hardware", "GSP firmware error", "reset", _RESET),
    121: XidRule("note", "corrected error on the CPU link", "none", _WATCH),
    136: XidRule("hardware", "link training failed", "reset", _LINK),
    137: XidRule("application", "illegal access over NVLink", "none", _DEBUG),
    140: XidRule("hardware", "unrecovered ECC error", "reset", _RESET),
    143: XidRule("hardware", "GPU failed to initialise", "reset", _RESET),
    151: XidRule("hardware", "key rotation failed", "reboot", _REBOOT),
    155: XidRule("hardware", "NVLink went down", "reset", _LINK),
    156: XidRule("hardware", "part of the GPU was retired", "reset", _RESET),
    158: XidRule("hardware", "fatal GPU timeout", "reset", _RESET),
    # The catalogue gives no action for these, so their class rests on their names in the driver's source.
    167: XidRule("hardware", "fatal PCIe timeout", "reboot", _RESEAT),
    169: XidRule("hardware", "GPU security processor halted", "reset", _RESET),
    173: XidRule("hardware", "the link to the CPU failed", "reboot", _REBOOT),
}
UNLISTED = XidRule("note", "GPU driver report", "none", _WATCH)

# These Xids say in their own text how grave they are.
NVLINK5_XIDS = range(144, 151)
NVLINK5_FATAL = XidRule("hardware", "fatal NVLink error", "reset", _LINK)
NVLINK5_NONFATAL = XidRule("note", "non-fatal NVLink error", "none", _WATCH)
RECOVERY_XID = 154
RECOVERY_REBOOT = XidRule("hardware", "the driver asks for a reboot", "reboot", _REBOOT)
RECOVERY_RESET = XidRule("hardware", "the driver asks for a GPU reset", "reset", _RESET)
RECOVERY_NONE = XidRule("note", "the driver asks for no recovery", "none", _WATCH)

_KERNEL_FORM = re.compile(
    r"\bXid \((?:PCI:)?(?P<pci>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?[^)\n]{0,40}\): (?P<number>\d{1,4})\b",
    re.IGNORECASE,
)
# As monitors repeat it: "Xid=79", "XID error: 79", "Xid 79, ...". Not a mere mention, as in "looking for Xid 79 in".
_MONITOR_FORM = re.compile(
    r"\b(?:Xid|XID)(?: [Ee]rror)?(?:=|: ?| (?=\d+(?:[,:]| \(| on | detected| occurred|\s*$)))"
    r"(?P<number>1\d\d|[1-9]\d?)\b"
)
_FATAL = re.compile(r"(?<!non-)\bfatal\b", re.IGNORECASE)


@dataclass(frozen=True)
class Xid:
    number: int
    # Domain, bus and device in lower case, with no function: "0000:3b:00". None if the line has no address.
    pci: str | None
    text: str

    @property
    def code(self) -> str:
        return f"xid-{self.number}"

    @property
    def rule(self) -> XidRule:
        if self.number in NVLINK5_XIDS:
            return NVLINK5_FATAL if _FATAL.search(self.text) else NVLINK5_NONFATAL
        if self.number == RECOVERY_XID:
            # "... changed from 0x0 (None) to 0x2 (Node Reboot Required)"
            wanted = self.text.lower().rpartition(" to ")[2]
            if "reboot" in wanted:
                return RECOVERY_REBOOT
            return RECOVERY_RESET if "reset" in wanted or "drain" in wanted else RECOVERY_NONE
        return RULES.get(self.number, UNLISTED)


def parse_xid(line: str) -> Xid | None:
    """The Xid that this line reports, if it reports one."""
    if match := _KERNEL_FORM.search(line):
        pci = match["pci"].lower()[-len("0000:00:00") :]
    elif match := _MONITOR_FORM.search(line):
        pci = None
    else:
        return None
    return Xid(int(match["number"]), pci, line[match.end() :].strip(", \r\n"))
