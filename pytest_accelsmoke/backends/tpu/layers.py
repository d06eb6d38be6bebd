"""Where TPU chips go missing, and who holds them."""

import os
from collections.abc import Mapping

from pytest_accelsmoke.backends import missing
from pytest_accelsmoke.backends.tpu.chips import TpuChip, tpu_chips
from pytest_accelsmoke.host import pci, system
from pytest_accelsmoke.host.installed import package_folder
from pytest_accelsmoke.host.readings import DeviceFacts, Monitor
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.host.visibility import Selection, select
from pytest_accelsmoke.results import Device, Finding
from pytest_accelsmoke.text import one_line

_NOUN = "TPU chip"
_LOCK_FILE = "/tmp/libtpu_lockfile"
_IMAGES = {"v6e": "v2-alpha-tpuv6e", "v5p": "v2-alpha-tpuv5", "v5e": "v2-alpha-tpuv5-lite"}


class TpuMonitor(Monitor):
    def facts(self, device: Device) -> DeviceFacts:
        """A process takes all visible chips at once, so whoever holds any of them keeps us from every device."""
        chips = tpu_chips()
        return DeviceFacts(holders=system.holders_of(_nodes(chips, _selection(chips, os.environ))), exclusive=True)


def inspect_layers(environ: Mapping[str, str], torch_count: int | None) -> Survey:
    chips = tpu_chips()
    usable = _usable(chips)
    survey = Survey(metrics={"bus_devices": len(chips), "node_devices": len(usable)})
    if not chips:
        return survey.report(missing.no_accelerator("tpu", _NOUN))
    survey.stack["tpu"] = chips[0].generation
    survey.report(_judge_nodes(chips, usable))
    if not usable:
        return survey

    selection = _selection(chips, environ)
    survey.report(selection.finding())
    if not torch_count:
        survey.report(_busy(_nodes(chips, selection)) or _locked(environ))
    if torch_count == 0:
        survey.report(_other_runtime(environ))
    # On v2 and v3 a chip is one device or two, by the runtime's settings, so only the chips are expected.
    offered = 1 if "TPU_CHIPS_PER_PROCESS_BOUNDS" in environ else len(selection.chosen)
    return survey.report(missing.torch_sees_fewer(_NOUN, offered, torch_count))


def _usable(chips: list[TpuChip]) -> list[TpuChip]:
    return [chip for chip in chips if chip.nodes and all(map(system.can_open, chip.nodes))]


def _selection(chips: list[TpuChip], environ: Mapping[str, str]) -> Selection:
    variable = "TPU_VISIBLE_CHIPS" if environ.get("TPU_VISIBLE_CHIPS") else "TPU_VISIBLE_DEVICES"
    count = len(_usable(chips))
    # Where only some chips were given, it is not known how libtpu numbers them, so the list is not judged.
    return select(variable, environ if environ.get(variable) and count == len(chips) else {}, [()] * count)


def _nodes(chips: list[TpuChip], selection: Selection) -> list[str]:
    usable = _usable(chips)
    return [node for position in selection.chosen for node in usable[position].nodes]


def _judge_nodes(chips: list[TpuChip], usable: list[TpuChip]) -> Finding | None:
    if len(usable) == len(chips):
        return None
    unbound = [chip.pci for chip in chips if not chip.nodes and not system.exists(f"{pci.DEVICES}/{chip.pci}/driver")]
    if len(unbound) == len(chips):
        image = _IMAGES.get(chips[0].generation, "tpu-ubuntu2204-base")
        return missing.no_driver(_NOUN, len(chips), f"Create the VM from a TPU image, such as {image}.")
    if unbound:
        return missing.lost(_NOUN, len(chips), len(chips) - len(unbound), f"no driver is bound to {', '.join(unbound)}")
    if usable:
        return missing.withheld(_NOUN, len(chips), len(usable))
    if nodes := [node for chip in chips for node in chip.nodes]:
        return missing.all_denied(_NOUN, nodes, "Give this user or container read and write access to them.")
    if system.in_container():
        return missing.none_given(
            _NOUN, len(chips), "Start it with --privileged --net host, or request google.com/tpu."
        )
    return missing.no_driver(_NOUN, len(chips), "Reboot the VM, so that the chips' device nodes are made again.")


def _busy(paths: list[str]) -> Finding | None:
    holders = system.holders_of(paths)
    if not holders:
        return None
    names = ", ".join(f"{holder.name or 'a process'} (PID {holder.pid})" for holder in holders)
    message = f"the TPU is held by PID {holders[0].pid}: it has one owner at a time, and is in use by {names}"
    fix = f"Wait for it to end, or stop it: kill {' '.join(str(holder.pid) for holder in holders)}"
    return Finding("device-busy", "fail", "busy", message, fix, "retry")


def _locked(environ: Mapping[str, str]) -> Finding | None:
    # torch_xla tells libtpu to skip the lock, unless the user says otherwise.
    skips_lock = environ.get("ALLOW_MULTIPLE_LIBTPU_LOAD", "1" if package_folder("torch_xla") else "0")
    if skips_lock.lower() in ("1", "true") or not system.exists(_LOCK_FILE):
        return None
    if busy := _busy([_LOCK_FILE]):
        return busy
    if system.can_open(_LOCK_FILE):
        return None
    message = f"another user's lock file blocks the TPU: {_LOCK_FILE} cannot be opened for writing"
    return Finding(
        "tpu-lock-file", "fail", "busy", message, f"If that user's job has ended: sudo rm {_LOCK_FILE}", "retry"
    )


def _other_runtime(environ: Mapping[str, str]) -> Finding | None:
    runtime = environ.get("PJRT_DEVICE", "TPU")
    if runtime == "TPU":
        return None
    message = f"PJRT_DEVICE hides every TPU chip: it is {one_line(repr(runtime), 40)}, expected TPU"
    return Finding("devices-hidden", "fail", "environment", message, "export PJRT_DEVICE=TPU", "configure")
