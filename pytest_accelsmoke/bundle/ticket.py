"""The short text that goes into a ticket."""

import shlex
from collections.abc import Iterator, Mapping

from pytest_accelsmoke import __version__
from pytest_accelsmoke.bundle.evidence import Evidence
from pytest_accelsmoke.fleet.drain import PASSIVE_LEVEL, device_of, saw_no_fault
from pytest_accelsmoke.results import DRAIN_BLAMES, SEVERITY_ORDER, VERDICT_WORDS, Device, Finding, Record
from pytest_accelsmoke.text import counted, one_line

MAX_FINDINGS, MAX_KERNEL_LINES = 5, 5


def ticket_text(record: Record, others: list[Record], evidence: Evidence, remarks: list[str]) -> str:
    """`others` are the node's other recent records. `remarks` are what the reader must know of the bundle itself."""
    faults = faults_of(record)
    devices = {device.id: device for finding in faults if (device := device_of(record, finding))}
    subject = f"{faults[0].device or ''} {faults[0].headline}" if faults else "no fault was found"
    sections = {
        f"Subject: {record.host}: {subject}": remarks,
        f"What happened at {record.started or 'an unknown time'} ({VERDICT_WORDS[record.verdict]})": [
            *(_finding_line(finding) for finding in faults[:MAX_FINDINGS]),
            *[f"and {len(faults) - MAX_FINDINGS} more, which are in record.json"] * (len(faults) > MAX_FINDINGS),
            *_recurrence(faults, others),
        ],
        "The device" + "s" * (len(devices) > 1): [_device_line(device) for device in devices.values()],
        "The machine": [_listed(evidence.machine), *filter(None, [_listed(record.stack)])],
        "The last lines of the kernel log that concern devices": evidence.kernel_lines[-MAX_KERNEL_LINES:],
        f"To reproduce it, with pytest-accelsmoke {__version__} beside the same torch": [reproducing_command(record)],
        "Missing from the archive": evidence.gaps,
    }
    blocks = [
        "\n".join([one_line(title), *(f"  {one_line(line, 500)}" for line in lines)])
        for number, (title, lines) in enumerate(sections.items())
        if lines or not number
    ]
    return "\n\n".join(blocks) + "\n"


def faults_of(record: Record) -> list[Finding]:
    """Return the failures and warnings, the node's own failures first."""
    wanted = ("warn",) if saw_no_fault(record) else ("fail", "warn")
    faults = [finding for finding in record.findings if finding.severity in wanted]
    return sorted(faults, key=lambda finding: (SEVERITY_ORDER[finding.severity], finding.blame not in DRAIN_BLAMES))


def reproducing_command(record: Record) -> str:
    """It names no single device or check, since the faulty device is found by comparing it with its siblings."""
    words = ["accelsmoke", "health" if record.level == PASSIVE_LEVEL else "check", f"--accel={record.accel or 'auto'}"]
    if record.level not in ("", PASSIVE_LEVEL):
        words.append(f"--accel-level={record.level}")
    codes = {finding.code for finding in record.findings}
    if "too-few-devices" in codes:
        words.append(f"--accel-expect={len(record.devices) + 1}")
    return shlex.join(words)


def _finding_line(finding: Finding) -> str:
    evidence = f", evidence {finding.evidence}" if finding.evidence else ""
    basis = f"[{finding.code}, blame {finding.blame}{evidence}]"
    return f"{finding.severity.upper()} {finding.device or ''} {finding.message} {basis}"


def _device_line(device: Device) -> str:
    facts = {"index": device.physical_index, "serial": device.serial, "UUID": device.uuid, "PCI": device.pci}
    return f"{device.id}: {device.name}, {_listed({**facts, 'firmware': device.firmware})}".rstrip(", ")


def _recurrence(faults: list[Finding], others: list[Record]) -> Iterator[str]:
    real = [record for record in others if not record.drill]
    if faults and real:
        alike = [record for record in real if any(each.code == faults[0].code for each in faults_of(record))]
        since = f", the first at {min(record.started for record in alike)}" if alike else ""
        yield f"{faults[0].code} is also in {len(alike)} of the {counted(len(real), 'other record')} attached{since}"


def _listed(facts: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)
