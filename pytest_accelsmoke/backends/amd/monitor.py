"""The health of AMD GPUs, from sysfs and the kernel log, and under load from amd-smi. None of it opens a GPU."""

import os
import time
from dataclasses import dataclass
from functools import cached_property

from pytest_accelsmoke.backends.amd import amd_smi, bus, kernel_log, rules, sysfs, topology
from pytest_accelsmoke.host import numa, pci, system
from pytest_accelsmoke.host.kernel_log import KernelLogError
from pytest_accelsmoke.host.readings import DeviceFacts, Monitor, Sample, load_metrics
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import SEVERITY_ORDER, Device, Finding

_UNMATCHED = "GPU health: the amdgpu driver has no GPU that is certain to be this device"


@dataclass(frozen=True)
class _Start:
    """How a GPU stood before the checks."""

    time: float
    counters: sysfs.Counters
    findings: frozenset[tuple[str, str]]
    # The sequence number of the driver's last event in the kernel log.
    logged: int


class AmdMonitor(Monitor):
    def __init__(self) -> None:
        self._gpus = {gpu.address: gpu for gpu in bus.amd_gpus() if gpu.driver == bus.DRIVER}
        known = topology.read_topology()
        self._agents = known.agents
        self._visible, _ = topology.apply_masks(known.usable, os.environ)
        self._starts: dict[str, _Start] = {}
        self._before_load: dict[str, amd_smi.Metrics] | str | None = None

    def devices(self) -> list[Device]:
        listed = ((index, self._gpus.get(agent.pci)) for index, agent in enumerate(self._visible))
        return [
            Device(f"cuda:{index}", sysfs.text_of(gpu, "product_name") or "AMD GPU", pci=gpu.address)
            for index, gpu in listed
            if gpu
        ]

    def facts(self, device: Device) -> DeviceFacts:
        gpu = self._find(device)
        if gpu is None:
            return DeviceFacts()
        parts = [agent for agent in self._agents if agent.pci == gpu.address]
        own = [agent for agent in self._visible[device.index :][:1] if agent in parts] or parts
        is_whole = len(parts) == 1 and not bus.is_partitioned(gpu)
        facts = DeviceFacts(
            physical_index=list(self._gpus).index(gpu.address) if is_whole else None,
            pci=gpu.address,
            # The partitions of a GPU may share its id.
            uuid=parts[0].uuid if is_whole else None,
            serial=sysfs.text_of(gpu, "serial_number"),
            firmware=sysfs.text_of(gpu, "vbios_version"),
            holders=topology.holders_of(own),
        )
        return numa.with_socket(facts)

    def health(self, device: Device) -> Survey:
        gpu = self._find(device)
        if gpu is None:
            return Survey(not_checked=[_UNMATCHED])
        counters = sysfs.read_counters(gpu)
        survey = Survey(metrics=counters.metrics())
        if driver := system.read("/sys/module/amdgpu/version"):
            survey.stack["driver"] = driver
        if counters.errors is None:
            survey.not_checked.append("ECC errors: the driver has no RAS counters for this GPU")
        else:
            survey.report(rules.judge_errors(counters.errors, gpu.address))
        if counters.bad_pages is None:
            survey.not_checked.append("bad pages: the driver has no list for this GPU")
        else:
            survey.report(rules.judge_bad_pages(counters.bad_pages, gpu.address))
        self._judge_xgmi(gpu, survey)

        events = _read_log(survey)
        survey.findings = _worst_of_each_code([*survey.findings, *kernel_log.judge_events(events, gpu.address)])
        survey.about(device)
        if not self._starts:
            survey.findings += kernel_log.judge_events(events, None)
        known = frozenset((finding.code, finding.severity) for finding in survey.findings)
        self._starts[device.id] = _Start(time.monotonic(), counters, known, events[-1].entry.sequence if events else -1)
        return survey

    def sample(self, device: Device) -> Sample | None:
        gpu = self._find(device)
        if gpu and self._before_load is None:
            # Not sooner, since amd-smi is slow to start, and a run without load has no use for it.
            self._before_load = _ask_amd_smi()
        return sysfs.read_sample(gpu) if gpu else None

    def health_under_load(self, device: Device, samples: list[Sample]) -> Survey:
        gpu, start = self._find(device), self._starts.get(device.id)
        if gpu is None or start is None:
            return Survey(not_checked=[_UNMATCHED])
        before, after = start.counters, sysfs.read_counters(gpu)
        survey = Survey(metrics=after.metrics() | load_metrics([*samples, sysfs.read_sample(gpu)]))
        if before.errors and after.errors:
            survey.report(rules.judge_new_errors(before.errors, after.errors, gpu.address))
        elif before.errors:
            survey.not_checked.append("new ECC errors: the RAS counters no longer answer")
        if after.bad_pages:
            survey.report(rules.judge_bad_pages(after.bad_pages, gpu.address))
        if before.pcie_replays is None or after.pcie_replays is None:
            survey.not_checked.append("PCIe replays: the driver has no counter for this GPU")
        else:
            survey.report(rules.judge_replays(after.pcie_replays - before.pcie_replays, time.monotonic() - start.time))
        if critical := sysfs.critical_temperature(gpu):
            survey.report(rules.judge_temperature(samples, critical))
        self._judge_load(gpu, survey)

        events = _read_log(survey)
        findings = [*survey.findings, *kernel_log.judge_events(events, gpu.address, start.logged)]
        survey.findings = [
            one for one in _worst_of_each_code(findings) if (one.code, one.severity) not in start.findings
        ]
        survey.about(device)
        if device.id == next(iter(self._starts)):
            survey.findings += kernel_log.judge_events(events, None, start.logged)
        return survey

    def _find(self, device: Device) -> pci.Function | None:
        if address := pci.normal_address(device.pci):
            return self._gpus.get(f"{address[:-1]}0")
        return self._gpus.get(self._visible[device.index].pci) if device.index < len(self._visible) else None

    def _twins(self, gpu: pci.Function) -> list[pci.Function]:
        return [other for other in self._gpus.values() if other.model == gpu.model and other != gpu]

    def _judge_xgmi(self, gpu: pci.Function, survey: Survey) -> None:
        family = [gpu, *self._twins(gpu)]
        hives = list(map(sysfs.hive_of, family))
        if not any(hives):
            survey.not_checked.append("XGMI links: the driver shows none")
            return
        if len(family) == 1:
            survey.not_checked.append("XGMI links: no other GPU of this model to compare with")
            return
        peers = [hives.count(hive) - 1 if hive else 0 for hive in hives]
        # From the MI300 on, each GPU is wired to every other. Before that, healthy ones differ in their links.
        is_meshed = gpu.base_class == pci.ACCELERATOR_CLASS
        if is_meshed:
            direct = map(sysfs.linked_peers, family)
            peers = [count if links is None else min(count, links) for count, links in zip(peers, direct, strict=True)]
        survey.report(rules.judge_xgmi(peers[0], peers[1:], may_lack_bridge=not bus.is_module(gpu)))

    @cached_property
    def _after_load(self) -> dict[str, amd_smi.Metrics] | str:
        return _ask_amd_smi()

    def _judge_load(self, gpu: pci.Function, survey: Survey) -> None:
        first = self._before_load or "no reading under load"
        last = first if isinstance(first, str) else self._after_load
        if isinstance(first, str) or isinstance(last, str):
            survey.not_checked.append(f"slowdowns and the PCIe link: {last}")
            return
        before, after = first.get(gpu.address), last.get(gpu.address)
        if before and after and before.ticks is not None and after.ticks is not None:
            survey.findings += rules.judge_throttling(before, after)
        else:
            survey.not_checked.append("slowdowns: amd-smi has no counters for this GPU")
        # Cards may sit in slots of different widths, which the bridges inside an AMD GPU hide.
        widths = [last[twin.address].pcie_width or 0 for twin in self._twins(gpu) if twin.address in last]
        if after and after.pcie_width and any(widths) and bus.is_module(gpu):
            survey.report(rules.judge_width(after.pcie_width, widths))
        else:
            survey.not_checked.append("PCIe link: no other GPU on the same board to compare with")


def _ask_amd_smi() -> dict[str, amd_smi.Metrics] | str:
    """Return the metrics, or the reason why there are none."""
    try:
        return amd_smi.read_metrics() or "amd-smi lists no GPU"
    except amd_smi.AmdSmiError as error:
        return str(error)


def _read_log(survey: Survey) -> list[kernel_log.Event]:
    try:
        return kernel_log.read_events()
    except KernelLogError as error:
        survey.not_checked.append(f"the GPU driver's messages: {error}")
        return []


def _worst_of_each_code(findings: list[Finding]) -> list[Finding]:
    """A counter and the kernel log tell of the same error."""
    worst: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda finding: SEVERITY_ORDER[finding.severity]):
        worst.setdefault(finding.code, finding)
    return list(worst.values())
