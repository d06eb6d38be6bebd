"""Turns a capture from an AMD node into a made-up machine, and looks at that as the product would.

It takes the text or JSON of `amd-smi metric`, the table of `amd-smi xgmi`, the JSON of `rocm-smi`, or a kernel log.
"""

import json
import re

from pytest_accelsmoke.host.survey import Survey
from tests.host.looking import inspect_layers, open_monitor
from tests.simulators import amdgpu
from tests.simulators.machine import TORCH_FOLDER, gpu_address

ADDRESS = r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.0"


def recognises(text):
    marks = rf'LINK METRIC TABLE|^GPU: \d|"card0"|"gpu": \d|amdgpu {ADDRESS}'
    return "NVRM" not in text and re.search(marks, text, re.MULTILINE)


def replay(machine, text):
    """Return what was found on the node, and for each device its facts and what was found on it."""
    machine.write(f"{TORCH_FOLDER}/version.py", "__version__ = '2.9.0+rocm6.4'\nhip = '6.4'")
    start_load = _load(machine, text.strip())
    monitor = open_monitor("rocm")
    devices = monitor.devices()
    facts, surveys = [monitor.facts(one) for one in devices], [monitor.health(one) for one in devices]
    samples = [monitor.sample(one) for one in devices]
    if start_load:
        start_load()
    for device, survey, sample in zip(devices, surveys, samples, strict=True):
        survey.include(monitor.health_under_load(device, [sample] * 2))
    whole = Survey().include(inspect_layers("rocm", {}, None))
    for survey in surveys:
        whole.include(survey)
    return whole, list(zip(facts, surveys, strict=True))


def _load(machine, text):
    if "LINK METRIC TABLE" in text:
        return _load_links(machine, text)
    if first := re.search(r"^GPU: \d", text, re.MULTILINE):
        return _load_metrics(machine, _nested(text[first.start() :]))
    if addresses := sorted(set(re.findall(rf"amdgpu ({ADDRESS})", text))):
        return _load_log(machine, text, addresses)
    data = json.loads(text)
    if "card0" in data:
        return _load_rocm_smi(machine, [card for name, card in data.items() if name.startswith("card")])
    return _load_metrics(machine, data["gpu_data"] if isinstance(data, dict) else data)


def _nested(text):
    """amd-smi's text, as the same command's JSON would be."""
    gpus, parents = [], []
    for indent, name, value in re.findall(r"^( *)(\w+): *(.*?)[ \r]*$", text.expandtabs(4), re.MULTILINE):
        value = int(value) if value.isdecimal() else value or {}
        if indent:
            parents = [(depth, section) for depth, section in parents if depth < len(indent)]
            parents[-1][1][name.lower()] = value
            parents += [(len(indent), value)] if value == {} else []
        elif name == "GPU":
            gpus.append({"gpu": value})
            parents = [(0, gpus[-1])]
    return gpus


def _section(entry, name):
    return entry[name] if isinstance(entry.get(name), dict) else {}


def _number(value):
    match = re.match(r"[0-9.]+", str(value["value"] if isinstance(value, dict) else value))
    return match and float(match[0])


def _load_metrics(machine, entries):
    gpus = [amdgpu.add_gpu(machine, f"0000:{0x10 + index:02x}:00.0") for index in range(len(entries))]
    entries = [entry | {"gpu": index} for index, entry in enumerate(entries)]
    for gpu, entry in zip(gpus, entries, strict=True):
        totals = {name.removeprefix("total_"): count for name, count in _section(entry, "ecc").items()}
        for block, counts in (_section(entry, "ecc_blocks") or {"umc": totals}).items():
            found = [counts.get(f"{kind}_count") for kind in ("uncorrectable", "correctable", "deferred")]
            if isinstance(found[0], int):
                gpu.set_errors(block.lower(), *(count if isinstance(count, int) else 0 for count in found))
        if isinstance(replays := _section(entry, "pcie").get("replay_count"), int):
            gpu.write(pcie_replay_count=replays)
        if watts := _number(_section(entry, "power").get("socket_power")):
            gpu.set_sensors(power1_input=int(watts * 1e6))
        if degrees := _number(_section(entry, "temperature").get("hotspot")):
            gpu.set_sensors(temp2_input=int(degrees * 1e3))
    amdgpu.set_amd_smi(machine, gpus, entries)

    def start_load():
        """A second passes, in which whatever the capture shows as active stays so."""
        for throttle in (_section(entry, "throttle") for entry in entries):
            for name, count in throttle.items():
                status = throttle.get(name.replace("accumulated", "violation_status"))
                if isinstance(count, int) and (name == "accumulation_counter" or status == "ACTIVE"):
                    throttle[name] += 1000
        amdgpu.set_amd_smi(machine, gpus, entries)

    return start_load


def _load_links(machine, text):
    for address, reads in re.findall(rf"^GPU\d+ +({ADDRESS}).*\n *Read +(.*)", text, re.MULTILINE):
        amdgpu.add_gpu(machine, address).set_links([int(cell != "N/A") for cell in re.findall(r"N/A|\d \w?B", reads)])


def _load_rocm_smi(machine, cards):
    known = ({name.lower(): value for name, value in card.items() if not value.startswith("N/A")} for card in cards)
    for index, card in enumerate(known):
        # Before ROCm 6 the model is the "GPU ID". Each flag of rocm-smi adds its own keys, so any may be absent.
        chip = card.get("device id") or card.get("gpu id") or "0x74a1"
        model = int(chip, 16), 0x120000 if chip.startswith(("0x74a", "0x74b", "0x75")) else 0x038000
        address = card.get("pci bus", gpu_address(index)).lower()
        gpu = amdgpu.add_gpu(machine, address, model, unique_id=int(card.get("unique id", "0"), 16))
        files = {
            "vbios_version": "vbios version",
            "serial_number": "serial number",
            "product_name": "card series",
            "pcie_replay_count": "pcie replay count",
        }
        gpu.write(**{file: card[name] for file, name in files.items() if name in card})
        sensors = {
            "temp1_input": ("temperature (sensor edge) (c)", 1e3),
            "temp2_input": ("temperature (sensor junction) (c)", 1e3),
            "power1_average": ("average graphics package power (w)", 1e6),
        }
        gpu.set_sensors(**{file: int(float(card[key]) * unit) for file, (key, unit) in sensors.items() if key in card})


def _load_log(machine, text, addresses):
    for address in addresses:
        amdgpu.add_gpu(machine, address)
    for line in text.splitlines():
        machine.log(line, age=60)
