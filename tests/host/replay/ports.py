"""Turns `ibstat`, `ibstatus` or a listing of sysfs into the files of /sys/class/infiniband."""

import re

_ADAPTERS = "/sys/class/infiniband"
_STATES = {"Down": "1: DOWN", "Initializing": "2: INIT", "Armed": "3: ARMED", "Active": "4: ACTIVE"}
_STATUS_FILES = {"state": "state", "phys state": "phys_state", "rate": "rate", "link_layer": "link_layer"}


def parse(text):
    """Return each file's text, by path. ibstat has no board id, so the adapter's type stands in."""
    listed = re.findall(rf"^({_ADAPTERS}/\S+?): ?([^\r\n]*)", text, re.MULTILINE)
    files = {path: value for path, value in listed if ".." not in path}
    adapter = port = None
    for line in map(str.strip, text.splitlines()):
        name, _, value = (part.strip() for part in line.partition(":"))
        if match := re.match(r"(?:CA|Infiniband device) '([\w-]+)'(?: port (\d+))?", line):
            adapter = f"{_ADAPTERS}/{match[1]}"
            port = match[2] and f"{adapter}/ports/{match[2]}"
        elif match := re.search(r"ibpanic.*stat of IB device '([\w-]+)' failed: (?!No such file)", line):
            # It gives no readings, and is taken for a twin of the adapter before it.
            files[f"{_ADAPTERS}/{match[1]}/board_id"] = files.get(f"{adapter}/board_id", "")
            files[f"{_ADAPTERS}/{match[1]}/ports/1/link_layer"] = files.get(f"{port}/link_layer", "")
        elif adapter and name == "CA type":
            files[f"{adapter}/board_id"] = value
        elif adapter and (match := re.fullmatch(r"Port (\d+):", line)):
            port = f"{adapter}/ports/{match[1]}"
        elif port and name == "State" and value in _STATES:
            files[f"{port}/state"] = _STATES[value]
        elif port and name == "Physical state":
            files[f"{port}/phys_state"] = value
        elif port and name == "Rate":
            files[f"{port}/rate"] = f"{value.partition(' ')[0]} Gb/sec"
        elif port and name == "Link layer":
            files[f"{port}/link_layer"] = value
        elif port and name in _STATUS_FILES:
            files[f"{port}/{_STATUS_FILES[name]}"] = value
    return files
