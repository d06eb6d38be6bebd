"""The health of Ascend chips, through npu-smi."""

import os
import time

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends.ascend import layers
from pytest_accelsmoke.backends.ascend.npu_smi import Chip, NpuSmiError, read_chips
from pytest_accelsmoke.host.pci import normal_address
from pytest_accelsmoke.host.readings import CHECK_COOLING, DeviceFacts, Monitor, Sample, load_metrics
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Device, Finding, Severity
from pytest_accelsmoke.text import size_text

# npu-smi is slow and reports on all chips at once, so one table serves the calls that come close together.
_TABLE_SECONDS = 1.0
_HOT_C = 95
_SEVERITIES: dict[str, Severity] = {"warning": "warn", "alarm": "fail", "critical": "fail"}


class AscendMonitor(Monitor):
    def __init__(self) -> None:
        self._chips: list[Chip] = []
        self._problem: NpuSmiError | None = None
        self._read_at: float | None = None
        self._checks_are_running = False
        self._health_at_start: dict[str, str] = {}

    def devices(self) -> list[Device]:
        count = len(layers.selection(len(layers.usable_nodes()), os.environ).chosen)
        return [Device(f"npu:{index}", "Ascend NPU") for index in range(count)]

    def facts(self, device: Device) -> DeviceFacts:
        try:
            chip = self._chip(device)
        except NpuSmiError:
            return DeviceFacts()
        return DeviceFacts(chip.physical_index, chip.pci, holders=chip.holders)

    def health(self, device: Device) -> Survey:
        self._checks_are_running = True
        try:
            chip = self._chip(device)
        except NpuSmiError as error:
            return Survey(not_checked=[f"NPU health: {error}"])
        self._health_at_start[device.id] = chip.health
        survey = Survey().report(_judge_health(chip)).report(_judge_memory(chip))
        if chip.memory_mib:
            survey.metrics["memory_used_bytes"] = chip.memory_mib[0] * 2**20
        return survey.about(device)

    def sample(self, device: Device) -> Sample | None:
        try:
            chip = self._chip(device)
        except NpuSmiError:
            return None
        return Sample(temperature_c=chip.temperature_c, power_w=chip.power_w)

    def health_under_load(self, device: Device, samples: list[Sample]) -> Survey:
        if self._checks_are_running:
            # The last table may be from before the load ended.
            self._checks_are_running, self._read_at = False, None
        try:
            chip = self._chip(device)
        except NpuSmiError as error:
            return Survey(not_checked=[f"NPU health after the checks: {error}"], metrics=load_metrics(samples))
        survey = Survey(metrics=load_metrics([*samples, Sample(chip.temperature_c, power_w=chip.power_w)]))
        if chip.health != self._health_at_start.get(device.id):
            survey.report(_judge_health(chip))
        if "temperature_c" in survey.metrics:
            survey.report(_judge_temperature(survey.metrics["temperature_c"]))
        else:
            survey.not_checked.append("NPU temperature: npu-smi gives none")
        return survey.about(device)

    def _chip(self, device: Device) -> Chip:
        if self._read_at is None or time.monotonic() - self._read_at > _TABLE_SECONDS:
            try:
                self._chips, self._problem = read_chips(), None
            except NpuSmiError as error:
                self._problem = error
            self._read_at = time.monotonic()
        if self._problem:
            raise self._problem
        if chip := _find(device, self._chips):
            return chip
        raise NpuSmiError("npu-smi lists no chip that is certain to be this device")


def _find(device: Device, chips: list[Chip]) -> Chip | None:
    address = normal_address(device.pci)
    # The two chips of a 310P Duo share an address.
    if address and len(matches := [chip for chip in chips if chip.pci == address]) == 1:
        return matches[0]
    # The runtime numbers the chips that it may open, which are npu-smi's only if there are as many.
    if len(layers.usable_nodes()) not in (0, len(chips)):
        return None
    chosen = layers.selection(len(chips), os.environ).chosen
    return chips[chosen[device.index]] if device.index < len(chosen) else None


def _judge_health(chip: Chip) -> Finding | None:
    if chip.health.lower() == "ok":
        return None
    message = f"the NPU's health is {chip.health}: npu-smi says so of card {chip.card}, expected OK"
    fix = f"Read the error code: npu-smi info -t health -i {chip.card}"
    if chip.number is not None:
        fix += f" -c {chip.number}"
    if severity := _SEVERITIES.get(chip.health.lower()):
        return reported("npu-health", severity, "hardware", message, fix, "inspect")
    return Finding("npu-health", "warn", "unknown", message, fix, "inspect")


def _judge_memory(chip: Chip) -> Finding | None:
    if chip.holders or chip.memory_mib is None or chip.memory_mib[0] * 2 < chip.memory_mib[1]:
        return None
    used, total = (size_text(mebibytes * 2**20) for mebibytes in chip.memory_mib)
    message = f"the NPU's memory is taken: {used} of {total} in use, by no process that is visible here"
    return Finding(
        "npu-memory-taken", "note", "busy", message, "Run npu-smi info on the host to find the owner.", "retry"
    )


def _judge_temperature(degrees: float) -> Finding | None:
    if degrees < _HOT_C:
        return None
    message = f"the NPU is hot: {degrees:.0f} C, expected under {_HOT_C} C"
    return reported("npu-hot", "warn", "hardware", message, CHECK_COOLING, "inspect")
