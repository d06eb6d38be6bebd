"""The health of NVIDIA GPUs, through NVML and the kernel log."""

import os
import time
from dataclasses import dataclass
from functools import cached_property

from pytest_accelsmoke.backends.nvidia import identity, load, rules
from pytest_accelsmoke.backends.nvidia.kernel_log import KernelLog
from pytest_accelsmoke.backends.nvidia.nvml import GPU_IS_LOST, RESET_REQUIRED, Gpu, Nvml, NvmlError
from pytest_accelsmoke.host import pci, system
from pytest_accelsmoke.host.readings import DeviceFacts, Holder, Monitor, Sample, load_metrics
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Device

_SM_CLOCK, _MEMORY_CLOCK = 1, 2
_CORE_SENSOR = 0
_UNMATCHED = "GPU health: NVML has no GPU that is certain to be this device"


@dataclass(frozen=True)
class _Start:
    """How a GPU stood before the checks."""

    time: float
    uncorrected: int | None
    replays: int | None
    sample: Sample
    failures: frozenset[str]


class NvidiaMonitor(Monitor):
    def __init__(self) -> None:
        """Raises NvmlError if NVML does not start."""
        self._nvml = Nvml()
        self._gpus = self._nvml.gpus()
        self._log = KernelLog()
        self._starts: dict[str, _Start] = {}

    def devices(self) -> list[Device]:
        return [
            Device(f"cuda:{gpu.index}", gpu.name or "GPU", pci=gpu.pci, uuid=gpu.uuid)
            for gpu in self._gpus
            if not gpu.error
        ]

    def facts(self, device: Device) -> DeviceFacts:
        gpu = self._find(device)
        if gpu is None:
            return DeviceFacts(is_slice="MIG" in device.name)
        facts = DeviceFacts(identity.physical_index(gpu), gpu.pci, gpu.uuid, is_slice=gpu.has_mig)
        if gpu.has_mig:
            # The processes of the whole GPU would include those on other instances.
            instance = identity.find_slice(device, gpu, os.environ)
            facts.holders = self._holders(gpu.slices[instance]) if instance else []
            return facts
        facts.holders = self._holders(gpu.handle)
        # In exclusive mode an MPS server owns the GPU, and shares it out.
        has_mps = any((holder.name or "").startswith("nvidia-cuda-mps") for holder in facts.holders)
        mode = self._nvml.maybe("nvmlDeviceGetComputeMode", gpu.handle)
        facts.exclusive = mode == rules.COMPUTE_EXCLUSIVE and not has_mps
        bits = self._nvml.maybe("nvmlDeviceGetMemoryBusWidth", gpu.handle)
        megahertz = self._nvml.maybe("nvmlDeviceGetMaxClockInfo", gpu.handle, _MEMORY_CLOCK)
        if bits and megahertz:
            facts.memory_peak_gbps = bits / 8 * megahertz * 2 / 1000  # Two transfers in each cycle.
        if link := self._best_link(gpu):
            facts.link_peak_gbps = link.gbps
        return facts

    def health(self, device: Device) -> Survey:
        gpu = self._find(device)
        if gpu is None:
            return Survey(not_checked=[_UNMATCHED])
        survey = self._apply_rules(gpu)
        self._judge_nvlinks(gpu, survey)
        survey.include(self._log.inspect(gpu.pci, is_recovered=self._is_recovered(gpu)))
        failures = frozenset(finding.code for finding in survey.findings if finding.severity == "fail")
        self._starts[device.id] = _Start(time.monotonic(), *self._counters(gpu), self._sample(gpu), failures)
        return survey.about(device)

    def sample(self, device: Device) -> Sample | None:
        gpu = self._find(device)
        return self._sample(gpu) if gpu else None

    def health_under_load(self, device: Device, samples: list[Sample]) -> Survey:
        gpu = self._find(device)
        if gpu is None:
            return Survey(not_checked=[_UNMATCHED])
        start = self._starts.get(device.id)
        survey = Survey(metrics=load_metrics(samples))
        known = start.failures if start else frozenset()
        again = self._apply_rules(gpu).findings
        survey.findings += [each for each in again if each.severity == "fail" and each.code not in known]
        survey.include(self._log.inspect(gpu.pci, is_recovered=False))

        try:
            self._nvml.clock_events(gpu)
        except NvmlError as error:
            survey.not_checked.append(f"slowdowns: {error}")
        # The readings at rest count too, so that a lasting slowdown shows in a run that has no load.
        survey.findings += load.judge_slowdowns([*([start.sample] if start else []), *samples, self._sample(gpu)])

        survey.report(load.judge_clock(samples, self._nvml.maybe("nvmlDeviceGetMaxClockInfo", gpu.handle, _SM_CLOCK)))

        link = self._best_link(gpu)
        if link and any(sample.link_width for sample in samples):
            survey.report(load.judge_link(samples, link))
        else:
            survey.not_checked.append(f"PCIe link: {'no reading under load' if link else 'Not Supported'}")
        if start:
            self._judge_counters(gpu, start, link.width if link else 16, survey)
        return survey.about(device)

    def _find(self, device: Device) -> Gpu | None:
        gpu = identity.find_gpu(device, self._gpus, os.environ)
        return gpu if gpu and gpu.handle is not None else None

    def _apply_rules(self, gpu: Gpu) -> Survey:
        survey = Survey()
        for subject, rule in rules.RULES.items():
            try:
                survey.report(rule(self._nvml, gpu))
            except NvmlError as error:
                if error.code in (GPU_IS_LOST, RESET_REQUIRED):
                    return Survey([rules.unreachable(gpu, error, is_lost=error.code == GPU_IS_LOST)])
                survey.not_checked.append(f"{subject}: {error}")
        return survey

    def _is_recovered(self, gpu: Gpu) -> bool:
        try:
            return self._nvml.recovery_action(gpu) == 0
        except NvmlError:
            return False

    @cached_property
    def _nvlinks(self) -> dict[int, int]:
        """The active links of each GPU that has any to report. MIG turns them off."""
        whole = (gpu for gpu in self._gpus if not gpu.error and not gpu.has_mig)
        return {gpu.index: count for gpu in whole if (count := self._nvml.active_nvlinks(gpu)) is not None}

    def _judge_nvlinks(self, gpu: Gpu, survey: Survey) -> None:
        others = (other for other in self._gpus if other is not gpu and other.name == gpu.name)
        twins = [self._nvlinks.get(other.index, 0) for other in others if not other.error and not other.has_mig]
        if gpu.has_mig or not (gpu.index in self._nvlinks or any(twins)):
            survey.not_checked.append("NVLink state: Not Supported")
        elif not twins:
            survey.not_checked.append("NVLink state: no other GPU of this model to compare with")
        else:
            survey.report(rules.nvlinks(self._nvlinks.get(gpu.index, 0), twins))

    def _counters(self, gpu: Gpu) -> tuple[int | None, int | None]:
        return (
            self._nvml.maybe("nvmlDeviceGetTotalEccErrors", gpu.handle, rules.UNCORRECTED, rules.VOLATILE),
            self._nvml.maybe("nvmlDeviceGetPcieReplayCounter", gpu.handle),
        )

    def _judge_counters(self, gpu: Gpu, start: _Start, lanes: int, survey: Survey) -> None:
        uncorrected, replays = self._counters(gpu)
        if uncorrected is not None and start.uncorrected is not None:
            survey.report(load.judge_new_ecc_errors(uncorrected - start.uncorrected, rules.reset_fix(gpu)))
        if replays is not None and start.replays is not None:
            survey.report(load.judge_replays(replays - start.replays, time.monotonic() - start.time, lanes))
        else:
            survey.not_checked.append("PCIe replays: Not Supported")

    def _sample(self, gpu: Gpu) -> Sample:
        try:
            events = self._nvml.clock_events(gpu)
        except NvmlError:
            events = None
        ask = self._nvml.maybe
        milliwatts = ask("nvmlDeviceGetPowerUsage", gpu.handle)
        return Sample(
            temperature_c=ask("nvmlDeviceGetTemperature", gpu.handle, _CORE_SENSOR),
            clock_mhz=ask("nvmlDeviceGetClockInfo", gpu.handle, _SM_CLOCK),
            power_w=None if milliwatts is None else milliwatts / 1000,
            slowdowns=load.slowdowns_in(events or 0),
            runs_freely=events is not None and not events & load.HELD_BACK,
            # An idle link drops to generation 1.
            link_generation=None
            if (events or 0) & load.IDLE
            else ask("nvmlDeviceGetCurrPcieLinkGeneration", gpu.handle),
            link_width=ask("nvmlDeviceGetCurrPcieLinkWidth", gpu.handle),
        )

    def _best_link(self, gpu: Gpu) -> load.Link | None:
        """None also for a Grace superchip, whose data goes over its chip-to-chip link."""
        chip_to_chip = self._nvml.maybe("nvmlDeviceGetC2cModeInfoV1", gpu.handle)
        generation = self._nvml.maybe("nvmlDeviceGetMaxPcieLinkGeneration", gpu.handle)
        width = self._nvml.maybe("nvmlDeviceGetMaxPcieLinkWidth", gpu.handle)
        if not generation or not width or (chip_to_chip and chip_to_chip.isC2cEnabled):
            return None
        # NVML's widest link is the card's, also in a slot with fewer lanes.
        return load.Link(generation, min(width, (gpu.pci and pci.slot_width(gpu.pci)) or width))

    def _holders(self, handle: object) -> list[Holder]:
        processes = self._nvml.maybe("nvmlDeviceGetComputeRunningProcesses", handle) or []
        return [Holder(pid, _holder_name(pid)) for pid in dict.fromkeys(process.pid for process in processes)]


def _holder_name(pid: int) -> str | None:
    """NVML may give the host's PIDs, which inside a container are those of other processes."""
    if system.in_container() and not any(path.startswith("/dev/nvidia") for path in system.open_files(pid)):
        return None
    return system.process_name(pid)
