"""What the amdgpu driver shows of one GPU in sysfs. `xgmi_error` is never read, since reading it clears it."""

import re
from collections import Counter
from dataclasses import dataclass

from pytest_accelsmoke.host import pci, system
from pytest_accelsmoke.host.readings import Sample
from pytest_accelsmoke.text import one_line

_LINK_BLOCK = "xgmi_wafl"
# Newer drivers call the files of an MI300 `aca_BLOCK`.
_COUNT_FILE = re.compile(r"(\w+)_err_count|aca_(\w+)")


@dataclass(frozen=True)
class Errors:
    """The RAS counters since the driver loaded, by the block of the chip."""

    uncorrected: Counter[str]
    corrected: Counter[str]
    # Uncorrectable, in memory that nothing has read since.
    deferred: Counter[str]

    @property
    def on_links(self) -> int | None:
        return self.uncorrected[_LINK_BLOCK] + self.corrected[_LINK_BLOCK] if _LINK_BLOCK in self.corrected else None


@dataclass(frozen=True)
class Counters:
    """None stands for what this GPU or its driver does not show."""

    errors: Errors | None
    # How many pages have each flag: R for retired, P for pending, F for one that cannot be retired.
    bad_pages: Counter[str] | None
    pcie_replays: int | None

    def metrics(self) -> dict[str, float]:
        values = {
            "retired_pages": None if self.bad_pages is None else self.bad_pages.total(),
            "pcie_replays": self.pcie_replays,
        }
        if errors := self.errors:
            values |= {
                "ecc_uncorrected_errors": errors.uncorrected.total(),
                "ecc_corrected_errors": errors.corrected.total(),
                "ecc_deferred_errors": errors.deferred.total(),
                "xgmi_errors": errors.on_links,
            }
        return {name: value for name, value in values.items() if value is not None}


def read_counters(gpu: pci.Function) -> Counters:
    return Counters(_errors(gpu), _bad_pages(gpu), system.read_number(f"{gpu.folder}/pcie_replay_count"))


def _errors(gpu: pci.Function) -> Errors | None:
    counts: dict[str, Counter[str]] = {"ue": Counter(), "ce": Counter(), "de": Counter()}
    for name in system.entries(f"{gpu.folder}/ras"):
        if file := _COUNT_FILE.fullmatch(name):
            for kind, count in re.findall(r"\b([ucd]e): ([0-9]{1,20})", system.read(f"{gpu.folder}/ras/{name}")):
                counts[kind][file[1] or file[2]] = int(count)
    return Errors(counts["ue"], counts["ce"], counts["de"]) if counts["ue"] else None


def _bad_pages(gpu: pci.Function) -> Counter[str] | None:
    path = f"{gpu.folder}/ras/gpu_vram_bad_pages"
    try:
        return Counter(re.findall(r" : ([RPF])\b", system.locate(path).read_text(errors="replace")))
    except OSError:
        return None


def text_of(gpu: pci.Function, name: str) -> str | None:
    """Return a file's text, unless it is one of the driver's ways to say that it does not know."""
    text = one_line(system.read(f"{gpu.folder}/{name}"))
    return None if text in ("", "0", "N/A") else text


def hive_of(gpu: pci.Function) -> str | None:
    """Return the id of the set of GPUs that XGMI joins it to."""
    return text_of(gpu, "xgmi_hive_info/xgmi_hive_id")


def linked_peers(gpu: pci.Function) -> int | None:
    """Count the GPUs to which it has a direct link. The file has the number of links to each GPU of the hive."""
    words = system.read(f"{gpu.folder}/xgmi_num_links").split()
    return sum(word.strip("0") != "" for word in words) if words else None


def read_sample(gpu: pci.Function) -> Sample:
    def scaled(divisor: float, *names: str) -> float | None:
        values = (system.read_number(f"{_sensors(gpu)}/{name}") for name in names)
        return next((value / divisor for value in values if value is not None), None)

    # The second sensor is at the hottest spot. An MI300 has no first, which is at the edge.
    return Sample(
        temperature_c=scaled(1e3, "temp2_input", "temp1_input"),
        clock_mhz=scaled(1e6, "freq1_input"),
        power_w=scaled(1e6, "power1_average", "power1_input"),
    )


def critical_temperature(gpu: pci.Function) -> float | None:
    """Return the temperature at which the GPU cuts its clocks, for the sensor that `read_sample` reads."""
    sensor = "temp2" if system.exists(f"{_sensors(gpu)}/temp2_input") else "temp1"
    return (system.read_number(f"{_sensors(gpu)}/{sensor}_crit") or 0) / 1e3 or None


def _sensors(gpu: pci.Function) -> str:
    return f"{gpu.folder}/hwmon/{min(system.entries(f'{gpu.folder}/hwmon'), default='hwmon0')}"
