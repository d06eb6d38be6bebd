"""Where TPU chips go missing, and who holds them."""

from collections.abc import Mapping

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends import missing
from pytest_accelsmoke.backends.tpu.chips import TpuChip
from pytest_accelsmoke.backends.tpu.share import SHAPES, Share, bounds_size, job_share
from pytest_accelsmoke.host import pci, system
from pytest_accelsmoke.host.installed import package_folder
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.host.variables import INVALID, variable_finding
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted, one_line

_NOUN = "TPU chip"
_LOCK_FILE = "/tmp/libtpu_lockfile"
_HUGEPAGES = "/sys/kernel/mm/transparent_hugepage/enabled"
_IMAGES = {"v6e": "v2-alpha-tpuv6e", "v5p": "v2-alpha-tpuv5", "v5e": "v2-alpha-tpuv5-lite"}


def inspect_layers(environ: Mapping[str, str], torch_count: int | None) -> Survey:
    share = job_share(environ)
    survey = Survey(metrics={"bus_devices": len(share.on_bus), "node_devices": len(share.usable)})
    if not share.on_bus:
        return survey.report(missing.no_accelerator("tpu", _NOUN))
    survey.stack["tpu"] = share.generation
    survey.report(_judge_bus(share, environ)).report(_judge_nodes(share.on_bus, share.usable))
    if not share.usable:
        return survey

    survey.report(share.selection.finding()).report(_judge_hugepages(share.generation))
    if not torch_count:
        survey.report(_busy([slot.node for slot in share.slots]) or _locked(environ))
    if torch_count == 0:
        survey.report(_other_runtime(environ))
    # On v2 and v3 a chip is one device or two, by the runtime's settings, so only the chips are expected.
    return survey.report(missing.torch_sees_fewer(_NOUN, share.chip_count, torch_count))


def reason_not_to_start(share: Share, environ: Mapping[str, str]) -> Finding | None:
    """Say why these chips cannot form a slice. A runtime that was started on them would wait for the others."""
    if not share.slots or {share.chip_count, len(share.slots)} <= set(SHAPES):
        return None
    faults = (_judge_bus(share, environ), _judge_nodes(share.on_bus, share.usable))
    message = f"{counted(len(share.slots), 'TPU device')} cannot form a slice: libtpu takes 1, 2, 4 or 8"
    fix = f"Give the job one of those numbers, in {share.selection.variable} or in its request for chips."
    odd = Finding("tpu-chip-count", "fail", "environment", message, fix, "configure")
    return next((fault for fault in faults if fault and fault.severity == "fail"), odd)


def _judge_bus(share: Share, environ: Mapping[str, str]) -> Finding | None:
    """Find the chips that have left the bus. Only a variable, or their odd number, says that there were more."""
    count, name = len(share.on_bus), "TPU_CHIPS_PER_HOST_BOUNDS"
    promised = bounds_size(environ.get(name, ""), 3) or 0
    most_functions = max(chip.functions for chip in share.on_bus)
    if promised > count and (promised not in SHAPES or promised > _chips_in_slice(environ)):
        # No host is like that, or the type of the slice says otherwise: the variable is wrong, and on every node.
        return variable_finding(INVALID, name, environ, f"names {promised} chips, and this host has {count}")
    if promised > count:
        seen = f"{count} of {promised} TPU chips found: the PCI bus has no more, and {name} is {environ[name]}"
    elif count < max(SHAPES) and count not in SHAPES:
        seen = f"a TPU chip is lost: the PCI bus has {count}, and a host has 1, 2, 4 or 8"
    elif halved := [chip.pci for chip in share.on_bus if chip.functions < most_functions]:
        seen = f"half of a TPU chip is lost: {', '.join(halved)} has one PCI function, and the other chips have two"
    else:
        return None
    fix = "Read the kernel log (dmesg), then reboot. If the chip stays away, report the host to the cloud provider."
    return reported("device-lost", "fail", "hardware", seen, fix, "reboot")


def _chips_in_slice(environ: Mapping[str, str]) -> float:
    """By a type such as `v6e-8`. The others count cores, two to a chip."""
    family, _, units = environ.get("TPU_ACCELERATOR_TYPE", "").rpartition("-")
    if not units.isdecimal():
        return float("inf")
    return float(units) / (1 if family.startswith(("v5lite", "v5e", "v6e")) else 2)


def _judge_hugepages(generation: str) -> Finding | None:
    mode = system.search(_HUGEPAGES, r"\[(\w+)\]")
    if generation in ("v2", "v3", "v4") or mode in (None, "always"):
        return None
    message = f"the TPU runtime starts and stops slowly: transparent hugepages are set to {mode}, expected always"
    return Finding("tpu-hugepages", "note", "environment", message, f"echo always | sudo tee {_HUGEPAGES}", "none")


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
