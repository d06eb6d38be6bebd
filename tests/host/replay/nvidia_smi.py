"""Turns `nvidia-smi -q`, as text or XML, and `nvidia-smi nvlink -s` into states of the fake NVML.

The text is first made into a tree like the XML's. Each reading then has a path for either form and every driver.
"""

import re
from xml.etree import ElementTree

from pytest_accelsmoke.host.pci import normal_address
from tests.simulators.machine import gpu_address, gpu_uuid

_WORDS = {
    **dict.fromkeys(("no", "none", "disabled", "not active", "default", "success", "false", "full"), 0),
    **dict.fromkeys(("yes", "enabled", "active", "true", "degraded", "pass-through", "not started", "reset"), 1),
    **dict.fromkeys(("prohibited", "vgpu", "in progress", "reboot", "node reboot"), 2),
    **dict.fromkeys(("exclusive_process", "host vgpu", "completed", "drain p2p"), 3),
    "gpu reset": 1,
    "drain and reset": 4,
    "recover imex domain": 5,
}
_LINK = "pci/pci_gpu_link_info|pci/gpu_link_info"
_POWER = "gpu_power_readings|power_readings"
# A space parts the steps of a path, and a bar the names that a step may have.
_NUMBERS = {
    "virtualization": "gpu_virtualization_mode virtualization_mode",
    "recovery_action": "gpu_recovery_action",
    "reset_required": "gpu_reset_status reset_required",
    "drain_and_reset": "gpu_reset_status drain_and_reset_recommended",
    "unrepairable": "ecc_errors unrepairable_memory",
    "sram_threshold_exceeded": "ecc_errors aggregate sram_threshold_exceeded",
    "retirement_pending": "retired_pages pending_retirement|pending_blacklist|pending_page_blacklist|pending",
    "temperature": "temperature gpu_temp|gpu_current_temp",
    "clock_mhz": "clocks sm_clock|sm",
    "max_clock_mhz": "max_clocks sm_clock|sm",
    "default_clock_mhz": "default_applications_clocks graphics_clock|graphics",
    "memory_clock_mhz": "max_clocks mem_clock|memory",
    "link_generation": f"{_LINK} pcie_gen|pcie_generation current_link_gen|current",
    "max_link_generation": f"{_LINK} pcie_gen|pcie_generation max_link_gen|max",
    "link_width": f"{_LINK} link_widths|link_width current_link_width|current",
    "max_link_width": f"{_LINK} link_widths|link_width max_link_width|max",
    "replays": "pci replay_counter|replays_since_reset",
    "chip_to_chip": "c2c_mode|gpu_c2c_mode",
    "compute_mode": "compute_mode",
    "used_mib": "fb_memory_usage used",
    "reserved_mib": "fb_memory_usage reserved",
    "utilization": "utilization gpu_util|gpu",
}
_WATTS = {
    "power_limit_mw": f"{_POWER} current_power_limit|power_limit",
    "default_power_limit_mw": f"{_POWER} default_power_limit",
    "power_mw": f"{_POWER} power_draw|instant_power_draw|instantaneous_power_draw",
}
_LISTS = {
    "mig_mode": ("mig_mode", "current_mig|current", "pending_mig|pending"),
    "ecc_mode": ("ecc_mode", "current_ecc|current", "pending_ecc|pending"),
    "repair_pending": ("ecc_errors", "channel_repair_pending", "tpc_repair_pending"),
    "remapped_rows": (
        "remapped_rows",
        "remapped_row_corr|correctable_error",
        "remapped_row_unc|uncorrectable_error",
        "remapped_row_pending|pending",
        "remapped_row_failure|remapping_failure_occurred",
    ),
}
# In the order of their bits.
_EVENTS = "idle applications_clocks_setting sw_power_cap hw_slowdown sync_boost sw_thermal_slowdown"
_EVENTS += " hw_thermal_slowdown hw_power_brake_slowdown"
_FABRIC_HEALTH = ("bandwidth", "route_recovery_in_progress", "route_unhealthy", "access_timeout_recovery")
_FABRIC_SUMMARIES = {"Healthy": 1, "Unhealthy": 2, "Limited Capacity": 3}
# What is printed in place of a reading, and the calls that then fail.
_REFUSALS = {
    "GPU is lost": {"*": "GPU_IS_LOST"},
    "GPU requires reset": {"nvmlDeviceGetRemappedRows": "RESET_REQUIRED"},
}
_CORRUPT_INFOROM = {"nvmlDeviceGetInforomConfigurationChecksum": "CORRUPTED_INFOROM"}
_ADDRESS = r"[\da-fA-F]+:\w\w:\w\w\.\d"
# nvidia-smi does not print a card's default ECC mode. It is on for these.
_DATA_CENTRE = r"\b(Tesla|G?[ABHL]\d{1,3}[GS]?)\b"


def parse(text):
    """Return a state for each report in the text."""
    if refusal := re.search("Driver/library version mismatch|couldn't communicate with the NVIDIA driver", text):
        return [{"gpus": [{}], "errors": {"*": "LIB_RM_VERSION_MISMATCH" if "mismatch" in refusal[0] else "UNKNOWN"}}]
    trees = list(map(_xml_tree, re.findall(r"<nvidia_smi_log>.*?(?:</nvidia_smi_log>|\Z)", text, re.S)))
    trees += map(_tree, re.split(r"=+NVSMI LOG=+", text))
    states = [
        {"driver": tree.findtext("driver_version") or "580.178.04", "gpus": list(map(_gpu, tree.findall("gpu")))}
        for tree in trees
        if tree.find("gpu") is not None
    ]
    links = _nvlinks(text)
    lost = re.findall(rf"Unable to determine the device handle for (?:GPU|gpu)\s?(?:\d+: )?({_ADDRESS})", text)
    corrupt = set(map(normal_address, re.findall(rf"infoROM is corrupted at gpu ({_ADDRESS})", text)))
    if not states and (links or lost or corrupt):
        states = [{"gpus": [{"name": name} for name, _ in links]}]
    for state in states:
        for gpu, (_, own) in zip(state["gpus"], links, strict=False):
            gpu["nvlinks"] = own or None
        state["gpus"] += [{"pci": address, "errors": {"*": "GPU_IS_LOST"}} for address in dict.fromkeys(lost)]
        for address in sorted(corrupt):
            gpu = next((gpu for gpu in state["gpus"] if normal_address(gpu.get("pci")) == address), None)
            if gpu is None:
                state["gpus"].append(gpu := {"pci": address})
            gpu["errors"] = gpu.get("errors", {}) | _CORRUPT_INFOROM
    return states


def install(machine, state):
    """Put the GPUs on the machine's bus, in slots of unknown width."""
    for index, gpu in enumerate(state["gpus"]):
        address = normal_address(gpu.get("pci")) or gpu_address(index)
        machine.add_pci(address, 0x10DE, 0x2335, 0x030200, "nvidia", slot_width="").write(f"/dev/nvidia{index}")
    # Eight SXM GPUs of these generations are always joined by switches.
    if sum(bool(re.search("[AH][18]00.*(SXM|HBM3)", gpu.get("name", ""))) for gpu in state["gpus"]) >= 8:
        machine.add_pci("0000:ff:00.0", 0x10DE, 0x22A3, 0x068000, "nvidia-nvswitch")
    machine.write("/dev/nvidiactl").write("/dev/nvidia-uvm").write("/usr/lib64/libcuda.so.1").set_nvml(**state)


def _xml_tree(text):
    """A report that was cut off gives what it has so far."""
    parser = ElementTree.XMLPullParser(["start"])
    parser.feed(text)
    return next(parser.read_events())[1]


def _tree(text):
    root = ElementTree.Element("log")
    parents = [(-1, root)]
    for line in filter(str.strip, text.expandtabs(4).splitlines()):
        name, _, value = line.partition(" : ")
        depth = len(line) - len(line.lstrip())
        while parents[-1][0] >= depth:
            parents.pop()
        is_gpu = re.fullmatch(f"GPU {_ADDRESS}", line.strip())
        tag = "gpu" if is_gpu else re.sub(r"\W+", "_", name.strip().lower()).strip("_")
        element = ElementTree.SubElement(parents[-1][1], tag)
        element.text = value.strip()
        parents.append((depth, element))
    return root


def _all(element, path):
    found = [element]
    for step in path.split():
        found = [child for parent in found for name in step.split("|") for child in parent.findall(name)]
    return found


def _text(element, path):
    texts = ((one.text or "").strip() for one in _all(element, path))
    return next((text for text in texts if text not in ("", "N/A")), None)


def _number(element, path):
    """None for N/A, and for any other word that is no value."""
    text = _text(element, path) or ""
    return int(match[0]) if (match := re.match(r"\d+", text)) else _WORDS.get(text.lower())


def _total(element, paths):
    numbers = [number for path in paths if (number := _number(element, path)) is not None]
    return sum(numbers) if numbers else None


def _gpu(gpu):
    readings = {name: _number(gpu, path) for name, path in _NUMBERS.items()}
    readings |= {name: (watts := _number(gpu, path)) and watts * 1000 for name, path in _WATTS.items()}
    for name, (parent, *children) in _LISTS.items():
        values = [_number(gpu, f"{parent} {child}") for child in children]
        readings[name] = None if values[0] is None else [value or 0 for value in values]
    name, address = _text(gpu, "product_name") or "GPU", _text(gpu, "pci pci_bus_id|bus_id")
    # Captures often have their UUIDs masked, all alike.
    uuid = gpu_uuid(int(re.sub(r"\W", "", normal_address(address) or "0"), 16))
    instances = _all(gpu, "mig_devices/mig_device|mig_device")
    words = " ".join(gpu.itertext())
    return readings | {
        "name": name,
        "uuid": uuid,
        **({"pci": address} if normal_address(address) else {}),
        "serial": _text(gpu, "serial|serial_number"),
        "vbios": _text(gpu, "vbios_version"),
        "bus_width": None,
        "default_ecc_mode": 1 if re.search(_DATA_CENTRE, name) and "RTX" not in name else None,
        "ecc_corrected": _ecc_errors(gpu, "volatile", "correctable", "single_bit"),
        "ecc_uncorrected": _ecc_errors(gpu, "volatile", "uncorrectable", "double_bit"),
        "ecc_uncorrected_lifetime": _ecc_errors(gpu, "aggregate", "uncorrectable", "double_bit"),
        "retired_pages": _total(
            gpu,
            [
                "retired_pages multiple_single_bit_retirement/retired_count|single_bit_ecc",
                "retired_pages double_bit_retirement/retired_count|double_bit_ecc",
            ],
        ),
        "clock_events": _clock_events(gpu),
        "fabric": _fabric(gpu),
        "processes": _compute_processes(gpu),
        "slices": [
            {
                "uuid": f"MIG-{uuid[4:]}-{number}",
                "used_mib": _number(one, "fb_memory_usage|shared_fb_memory_usage used"),
            }
            for number, one in enumerate(instances)
        ],
        "errors": next((errors for refusal, errors in _REFUSALS.items() if refusal in words), {}),
    }


def _ecc_errors(gpu, period, kind, old_kind):
    names = [f"dram_{kind}", *(f"sram_{kind}{suffix}" for suffix in ("", "_parity", "_secded", "_sec_ded"))]
    return _total(gpu, [f"ecc_errors {period} {name}" for name in [*names, f"{old_kind}/total"]])


def _clock_events(gpu):
    sections = _all(gpu, "clocks_event_reasons|clocks_throttle_reasons")
    states = {re.sub(r"^clocks_\w+?_reason_(gpu_)?", "", one.tag): one.text for top in sections for one in top.iter()}
    if not {"Active", "Not Active"} & set(states.values()):
        return None
    return sum((states.get(name) == "Active") << bit for bit, name in enumerate(_EVENTS.split()))


def _fabric(gpu):
    state, status = _number(gpu, "fabric state"), (_text(gpu, "fabric status") or "success").lower()
    flags = [_number(gpu, f"fabric health {name}") for name in _FABRIC_HEALTH]
    mask = sum({None: 0, 1: 1, 0: 2}[flag] << 2 * place for place, flag in enumerate(flags))
    if configuration := _text(gpu, "fabric health incorrect_configuration"):
        reasons = {"none": 1, "false": 1, "guid": 2, "chassis": 3, "partition": 4, "nvlink": 5}
        mask |= next((code for word, code in reasons.items() if word in configuration.lower()), 15) << 8
    code = 0 if "success" in status else 3 if re.search("not.supported", status) else 999
    summary = _FABRIC_SUMMARIES.get(_text(gpu, "fabric health summary"), 0)
    return [state, code, mask, summary] if state else None


def _compute_processes(gpu):
    """The XML has an element for each process. The text has them in a row, each type after its process's id."""
    pids, pid = [], None
    for element in (one for section in _all(gpu, "processes") for one in section.iter()):
        if element.tag in ("pid", "process_id"):
            pid = int(element.text)
        elif element.tag == "type" and "C" in element.text:
            pids.append(pid)
    return pids


def _nvlinks(text):
    """Return the name and the states of the links of each GPU in `nvlink -s`."""
    gpus = {}
    for number, name, rest in re.findall(r"^GPU (\d+): (.+) \(UUID.*((?:\n(?!GPU \d|#).*)*)", text, re.MULTILINE):
        links = [int("inactive" not in state.lower()) for state in re.findall(r"Link \d+: (.*)", rest)]
        if "all links are inactive" in rest.lower():
            links = [0] * 18
        if links or number not in gpus:
            gpus[number] = name, links
    return list(gpus.values())
