"""The drivers' lines of a kernel log, whatever dmesg, journalctl or syslog has put before them."""

import re

_DRIVER_LINE = re.compile(r"(?:NVRM: |nvidia-nvswitch\d*: |nvidia[-_](?:uvm|modeset|peermem|nvlink)\b|mlx5_core ).*")
_GPU_ADDRESS = re.compile(r"^NVRM: .*?\b([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})\b", re.IGNORECASE)


def parse(text):
    lines = []
    for line in _DRIVER_LINE.findall(text):
        # dmesg prints the driver's message for a lost GPU as three lines, which /dev/kmsg has as one.
        if lines and re.match(r"NVRM: (\(PCI ID|fallen off the bus)", line):
            lines[-1] += r"\x0a" + line.rstrip()
        else:
            lines.append(line.rstrip())
    return lines


def gpu_addresses(lines):
    return sorted({f"{match[1].lower()}.0" for line in lines if (match := _GPU_ADDRESS.match(line))})


def adapter_addresses(lines):
    return sorted({match[1] for line in lines if (match := re.match(r"mlx5_core (\w{4}:\w\w:\w\w\.\d):", line))})
