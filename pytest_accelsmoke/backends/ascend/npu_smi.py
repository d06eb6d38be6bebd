"""Runs `npu-smi info` and reads its tables, whose columns vary by product and driver."""

import re
from dataclasses import dataclass, field

from pytest_accelsmoke.backends.ascend.tools import ToolError, run_tool
from pytest_accelsmoke.host.pci import normal_address
from pytest_accelsmoke.host.readings import Holder
from pytest_accelsmoke.text import one_line

_WORD = re.compile(r"[^\s/]+(?: ?/ ?[^\s/]+)?")
_HEADING = re.compile(r"Process(?: \w+)+|(?:NPU|Chip) (?:ID|Util)|[\w-]+")
# A whole 310P shows 21,000 MB or more. A slice that is made in software keeps the name, and shows its share.
_SMALLEST_310P_MIB = 20_000


@dataclass
class Chip:
    # Not torch's index: a card may hold two chips, and in a container its number is arbitrary.
    card: int
    # None on a 950, whose cards have no chip numbers.
    number: int | None
    name: str
    health: str
    pci: str | None
    physical_index: int | None
    power_w: float | None
    temperature_c: float | None
    # Used and total.
    memory_mib: tuple[int, int] | None
    holders: list[Holder] = field(default_factory=list)
    # A virtual NPU, or another share of a chip.
    is_slice: bool = False

    @property
    def arguments(self) -> tuple[str, ...]:
        """How npu-smi is told that this chip is meant."""
        return ("-i", str(self.card), *(() if self.number is None else ("-c", str(self.number))))


def read_chips() -> list[Chip]:
    output = run_tool("npu-smi", "info")
    if chips := parse_chips(output):
        return chips
    raise ToolError(f"npu-smi lists no chip ({one_line(output, 160) or 'no output'})")


def parse_chips(text: str) -> list[Chip]:
    """The chips, in the order of their logical ids."""
    rows = [" ".join(line.split()).split("|")[1:-1] for line in text.splitlines() if line.count("|") > 2]
    start = next((place for place, row in enumerate(rows) if "Health" in "".join(row)), len(rows))
    end = next((place for place, row in enumerate(rows) if "Process" in "".join(row)), len(rows))
    chips = []
    for place in range(start + 2, end - 1, 2):
        values = _by_heading(rows[start], rows[place]) | _by_heading(rows[start + 1], rows[place + 1])
        if chip := _chip(values):
            chips.append(chip)
    for row in rows[end + 1 :]:
        values = _by_heading(rows[end], row)
        pid = _integer(values.get("Process id"))
        for chip in chips:
            if pid and _address(values) in ((chip.card, chip.number), (chip.card, None)):
                chip.holders.append(Holder(pid, one_line(values.get("Process name", "")) or None))
    return _without_repeats(chips)


def _without_repeats(chips: list[Chip]) -> list[Chip]:
    """A container with a share of one of an A3's two dies is shown that die twice."""
    kept: dict[object, Chip] = {}
    for place, chip in enumerate(chips):
        first = kept.setdefault(place if chip.physical_index is None else (chip.card, chip.physical_index), chip)
        if first is not chip:
            first.is_slice, first.holders = True, list(dict.fromkeys(first.holders + chip.holders))
    return list(kept.values())


def _by_heading(headings: list[str], cells: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for heading, cell in zip(headings, cells, strict=False):
        names = _HEADING.findall(re.sub(r"\([^()]*\)", "", heading))
        words = cell.strip()
        values |= zip(names, [words] if len(names) == 1 else _WORD.findall(words), strict=False)
    return values


def _address(values: dict[str, str]) -> tuple[int | None, int | None]:
    return _integer(values.get("NPU") or values.get("NPU ID")), _integer(values.get("Chip") or values.get("Chip ID"))


def _chip(values: dict[str, str]) -> Chip | None:
    card, number = _address(values)
    if card is None or not values.get("Health"):
        return None
    usages = (re.fullmatch(r"(\d{1,9}) ?/ ?(\d{1,9})", values.get(name, "")) for name in ("HBM-Usage", "Memory-Usage"))
    memory = next(((int(usage[1]), int(usage[2])) for usage in usages if usage and int(usage[2])), None)
    name = one_line(values.get("Name", ""))
    return Chip(
        card,
        number,
        name=name,
        health=one_line(values["Health"]),
        pci=normal_address(values.get("Bus-Id")),
        physical_index=_integer(values.get("Phy-ID")),
        power_w=_real(values.get("Power")),
        temperature_c=_real(values.get("Temp")),
        memory_mib=memory,
        is_slice="vir" in name or (name.startswith("310P") and memory is not None and memory[1] < _SMALLEST_310P_MIB),
    )


def _integer(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,10}", text) else None


def _real(text: str | None) -> float | None:
    return float(text) if text and re.fullmatch(r"[0-9]+(?:\.[0-9]+)?", text) else None
