"""The health of NVIDIA GPUs, through NVML and the kernel log."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pytest_accelsmoke.backends.nvidia import bus, counters, fabric, identity, load, rules
from pytest_accelsmoke.backends.nvidia.facts import best_link, read_facts
from pytest_accelsmoke.backends.nvidia.kernel_log import KernelLog
from pytest_accelsmoke.backends.nvidia.nvlink import NvLinks
from pytest_accelsmoke.backends.nvidia.nvml import GPU_IS_LOST, RESET_REQUIRED, Gpu, Nvml, NvmlError
from pytest_accelsmoke.backends.nvidia.recovery import Recovery
from pytest_accelsmoke.host import pci
from pytest_accelsmoke.host.readings import DeviceFacts, Monitor, Sample, load_metrics
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Device, Finding

_UNMATCHED = "GPU health: NVML has no GPU that is certain to be this device"
# The hardware's slowdown is also set for a moment while a healthy GPU changes its clocks.
_LASTING_SECONDS = 0.25


@dataclass(frozen=True)
class _Start:
    """How a GPU stood before the checks."""

    time: float
    counters: dict[str, int]
    sample: Sample
    failures: frozenset[str]


class NvidiaMonitor(Monitor):
    def __init__(self) -> None:
        """Raises NvmlError if NVML does not start."""
        self._nvml = Nvml()
        self._gpus = self._nvml.gpus()
        identity.locate_lost(self._gpus)
        self._recovery, self._nvlinks = Recovery(self._nvml), NvLinks(self._nvml, self._gpus)
        self._log = KernelLog()
        self._listed: dict[str, Gpu] = {}
        self._starts: dict[str, _Start] = {}
        self._last_samples: dict[int, Sample] = {}

    def devices(self) -> list[Device]:
        """Lost GPUs are listed too, and those of other jobs are not."""
        self._listed = {f"cuda:{gpu.index}": gpu for gpu in self._gpus if not gpu.error or _is_broken(gpu)}
        return [Device(name, gpu.name or "GPU", pci=gpu.pci, uuid=gpu.uuid) for name, gpu in self._listed.items()]

    def facts(self, device: Device) -> DeviceFacts:
        gpu = self._find(device)
        return read_facts(self._nvml, gpu, device) if gpu else super().facts(device)

    def health(self, device: Device) -> Survey:
        gpu = self._find(device)
        if gpu is None:
            return Survey(not_checked=[_UNMATCHED])
        if gpu.error and _is_broken(gpu):
            survey = Survey([rules.unreachable(gpu, gpu.error, is_lost=gpu.error.code != RESET_REQUIRED)])
            return self._with_kernel_log(survey, gpu, device, may_have_recovered=True)
        survey = self._apply_rules(gpu, {"NVLink state": partial(self._nvlinks.judge, gpu)})
        totals = self._counters(gpu)
        survey.metrics |= totals
        if self._nvlinks.active(gpu) and not any(name.startswith("nvlink") for name in totals):
            survey.not_checked.append("NVLink errors: Not Supported")
        failures = frozenset(finding.code for finding in survey.findings if finding.severity == "fail")
        self._starts[device.id] = _Start(time.monotonic(), totals, load.read_sample(self._nvml, gpu), failures)
        return self._with_kernel_log(survey, gpu, device, may_have_recovered=True)

    def sample(self, device: Device) -> Sample | None:
        gpu = self._find(device)
        if gpu is None or _is_broken(gpu):
            return None
        self._last_samples[gpu.index] = load.read_sample(self._nvml, gpu)
        return self._last_samples[gpu.index]

    def health_under_load(self, device: Device, samples: list[Sample]) -> Survey:
        gpu = self._find(device)
        if gpu is None or _is_broken(gpu):
            return Survey(not_checked=[] if gpu else [_UNMATCHED])
        start = self._starts.get(device.id)
        survey = Survey(metrics=load_metrics(samples))
        known = start.failures if start else frozenset()
        again = self._apply_rules(gpu, {}).findings
        survey.findings += [each for each in again if each.severity == "fail" and each.code not in known]
        survey.report(self._nvlinks.judge_change(gpu))
        survey.include(self._judge_clocks(gpu, start, samples))

        link = best_link(self._nvml, gpu)
        if link and any(sample.link_width for sample in samples):
            is_slot_known = bool(gpu.pci and pci.slot_width(gpu.pci)) and not self._nvml.is_guest(gpu)
            survey.report(load.judge_link(samples, link, is_slot_known, self._samples_of_twins(gpu)))
        else:
            survey.not_checked.append(f"PCIe link: {'no reading under load' if link else 'Not Supported'}")
        if start:
            totals, seconds = self._counters(gpu), time.monotonic() - start.time
            survey.metrics |= totals
            survey.include(counters.judge_rises(gpu, start.counters, totals, seconds, link.width if link else 16))
        return self._with_kernel_log(survey, gpu, device, may_have_recovered=False)

    def _find(self, device: Device) -> Gpu | None:
        gpu = self._listed.get(device.id) or identity.find_gpu(device, self._gpus, os.environ)
        return gpu if gpu and (gpu.handle is not None or _is_broken(gpu)) else None

    def _apply_rules(self, gpu: Gpu, further: dict[str, Callable[[], Finding | None]]) -> Survey:
        survey, has_peers = Survey(), len(self._gpus) > 1

        def judge_fabric() -> Finding | None:
            state = self._nvml.fabric(gpu)
            found = filter(None, [fabric.judge_registration(state, has_peers), fabric.judge_health(state)])
            return min(found, key=lambda finding: finding.severity != "fail", default=None)

        everything: dict[str, Callable[[], Finding | None]] = {
            "recovery action": partial(self._recovery.judge, gpu),
            **{subject: partial(rule, self._nvml, gpu) for subject, rule in rules.RULES.items()},
            "fabric state": judge_fabric,
            **further,
        }
        for subject, rule in everything.items():
            try:
                survey.report(rule())
            except NvmlError as error:
                if error.code in (GPU_IS_LOST, RESET_REQUIRED):
                    return Survey([rules.unreachable(gpu, error, is_lost=error.code == GPU_IS_LOST)])
                survey.not_checked.append(f"{subject}: {error}")
        return survey

    def _with_kernel_log(self, survey: Survey, gpu: Gpu, device: Device, may_have_recovered: bool) -> Survey:
        """Add the GPU's Xids, and the faults of the NVSwitches, which belong to no one device."""

        def are_recovered(*gpus: Gpu) -> bool:
            return may_have_recovered and all(map(self._recovery.needs_none, gpus))

        own, of_switches = self._log.inspect(gpu.pci, partial(are_recovered, gpu), partial(are_recovered, *self._gpus))
        survey.include(own).about(device).findings += of_switches
        return survey

    def _judge_clocks(self, gpu: Gpu, start: _Start | None, samples: list[Sample]) -> Survey:
        survey = Survey()
        try:
            self._nvml.clock_events(gpu)
        except NvmlError as error:
            survey.not_checked.append(f"slowdowns: {error}")
        highest = self._nvml.maybe("nvmlDeviceGetMaxClockInfo", gpu.handle, load.SM_CLOCK)
        default = self._nvml.maybe("nvmlDeviceGetDefaultApplicationsClock", gpu.handle, load.GRAPHICS_CLOCK)
        # The readings at rest count too, so that a lasting slowdown shows in a run that has no load.
        readings = [*([start.sample] if start else []), *samples, load.read_sample(self._nvml, gpu)]
        if start and load.is_crippled(readings, highest):
            time.sleep(max(0.0, start.time + _LASTING_SECONDS - time.monotonic()))
            readings.append(load.read_sample(self._nvml, gpu))
        survey.findings += load.judge_slowdowns(readings, highest)
        return survey.report(load.judge_clock(samples, highest, default))

    def _samples_of_twins(self, gpu: Gpu) -> list[Sample]:
        twins = (other for other in self._gpus if other is not gpu and other.name == gpu.name and not other.error)
        return [self._last_samples.get(twin.index) or load.read_sample(self._nvml, twin) for twin in twins]

    def _counters(self, gpu: Gpu) -> dict[str, int]:
        return counters.read_counters(self._nvml, gpu, self._nvlinks.active(gpu))


def _is_broken(gpu: Gpu) -> bool:
    return gpu.error is not None and gpu.is_broken(has_real_bus=bool(bus.bound_addresses()))
