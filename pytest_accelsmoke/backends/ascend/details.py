"""Reads the `name : value` answers of `npu-smi info -t TOPIC` and of hccn_tool."""

import re
from dataclasses import dataclass

from pytest_accelsmoke.backends.ascend.tools import ToolError
from pytest_accelsmoke.text import one_line


@dataclass(frozen=True)
class Ecc:
    """The counts of HBM and DDR together. Those of errors start again when the chip does."""

    corrected: int
    uncorrected: int
    isolated_pages: int


@dataclass(frozen=True)
class Hccs:
    """The links to the other chips of the server."""

    is_ok: bool
    # Of each port. One that is not wired has 0.
    lanes: tuple[int, ...]
    errors: int
    retries: int


def parse_codes(text: str) -> list[str]:
    return re.findall(r"\b[0-9A-F]{4,8}\b", _required(text, "error code").upper())


def parse_board(text: str) -> tuple[str | None, str | None]:
    """Return the serial number and the version of the firmware."""
    serial, firmware = (_fields(text).get(name, "") for name in ("serial number", "firmware version"))
    return None if serial in ("", "NA") else serial, None if firmware in ("", "NA") else firmware


def parse_ecc(text: str, chip: int | None) -> Ecc:
    """The answer is for a card, and the lines of each of its chips end with that chip's id."""
    *parts, _ = re.split(r"(?im)^[ \t]*Chip ID[ \t]*:[ \t]*([0-9]+)", text)
    of_chip = dict(zip(parts[1::2], parts[::2], strict=True)).get(str(chip or 0), "") if parts else text
    fields = _fields(of_chip.replace("-bit", " bit"))  # The spelling of a 310 and a 310B.

    def counts(ending: str) -> list[int]:
        return [count for name, value in fields.items() if name.endswith(ending) for count in _numbers(value)]

    if not (uncorrected := counts("double bit error count")):
        raise _no_reading(text)
    return Ecc(sum(counts("single bit error count")), sum(uncorrected), sum(counts("bit isolated pages count")))


def parse_hccs(text: str) -> Hccs:
    status = _required(text, "hccs health status").upper()
    if status not in ("OK", "NOK"):
        raise _no_reading(text)
    lanes, errors, retries = (
        _numbers(_fields(text).get(f"hccs {name}", "")) for name in ("lane mode", "error count", "retry count")
    )
    return Hccs(status == "OK", tuple(lanes), sum(errors), sum(retries))


def parse_link(text: str) -> bool:
    """Return whether the chip's network port is up."""
    status = _required(text, "link status").upper()
    if status not in ("UP", "DOWN"):
        raise _no_reading(text)
    return status == "UP"


def parse_times_up(text: str) -> int:
    return sum(_numbers(_required(text, "link up count")))


def parse_net_health(text: str) -> str:
    return _required(text, "net health status")


def _fields(text: str) -> dict[str, str]:
    pairs = (re.sub(r"^\s*\[devid \d+\]", "", line).partition(":") for line in text.splitlines())
    return {one_line(name).lower(): one_line(value) for name, colon, value in pairs if colon}


def _required(text: str, name: str) -> str:
    if value := _fields(text).get(name):
        return value
    raise _no_reading(text)


def _numbers(value: str) -> list[int]:
    return [int(word) for word in re.findall(r"\b[0-9]{1,20}\b", value)]


def _no_reading(text: str) -> ToolError:
    return ToolError(f"no reading ({one_line(text, 120) or 'no output'})")
