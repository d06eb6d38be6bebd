"""The health of Ascend chips, through npu-smi and hccn_tool."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

from pytest_accelsmoke.backends.ascend import details, layers, rules
from pytest_accelsmoke.backends.ascend.npu_smi import Chip, read_chips
from pytest_accelsmoke.backends.ascend.tools import ToolError, run_tool
from pytest_accelsmoke.host import numa
from pytest_accelsmoke.host.pci import normal_address
from pytest_accelsmoke.host.readings import DeviceFacts, Monitor, Sample, load_metrics
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Device

T = TypeVar("T")
# A call to npu-smi takes up to a second, so what it has said counts as current for this long.
_CURRENT_SECONDS = 1.0
# The queries of single chips run side by side, and their time counts from when they are queued. So all of one look
# end within this limit, however many chips there are. One that is given up is no stuck device.
_QUERIES_AT_ONCE, _QUERY_SECONDS = 16, 5.0


@dataclass(frozen=True)
class _Reading:
    ecc: details.Ecc | None = None
    hccs: details.Hccs | None = None
    # The code and the severity of each finding.
    findings: frozenset[tuple[str, str]] = frozenset()


class AscendMonitor(Monitor):
    def __init__(self) -> None:
        self._chips: list[Chip] = []
        self._problem: ToolError | None = None
        self._read_at: float | None = None
        # When the look before the checks ended. None before that, and once the look after them has begun.
        self._checks_began: float | None = None
        self._starts: dict[str, _Reading] = {}
        self._threads = ThreadPoolExecutor(_QUERIES_AT_ONCE)
        self._answers: dict[tuple[str, ...], Future[str]] = {}

    def devices(self) -> list[Device]:
        count = len(layers.selection(len(layers.usable_nodes()), os.environ).chosen)
        devices = [Device(f"npu:{index}", "Ascend NPU") for index in range(count)]
        for device in devices:
            with contextlib.suppress(ToolError):
                chip = self._chip(device)
                device.name = f"Ascend{chip.name.removeprefix('Ascend')}"
                device.memory_bytes = chip.memory_mib[1] * 2**20 if chip.memory_mib else None
        return devices

    def facts(self, device: Device) -> DeviceFacts:
        is_virtual = "vir" in device.name or layers.has_only_virtual_nodes()
        try:
            chip = self._current_chip(device)
        except ToolError:
            return DeviceFacts(is_slice=is_virtual)
        self._ask_ahead("health", "ecc", "hccs", "board")
        facts = DeviceFacts(self._physical_index(chip), chip.pci, holders=chip.holders)
        facts.is_slice = is_virtual or chip.is_slice
        with contextlib.suppress(ToolError):
            facts.serial, facts.firmware = details.parse_board(self._query(chip, "board").result())
        return numa.with_socket(facts)

    def health(self, device: Device) -> Survey:
        try:
            chip = self._chip(device)
            survey, self._starts[device.id] = self._inspect(chip, _Reading())
        except ToolError as error:
            return Survey(not_checked=[f"NPU health: {error}"])
        finally:
            self._checks_began = time.monotonic()
        survey.report(rules.judge_memory(chip))
        if chip.memory_mib:
            survey.metrics["memory_used_bytes"] = chip.memory_mib[0] * 2**20
        return survey.about(device)

    def network_health(self, device: Device) -> Survey:
        try:
            port = self._physical_index(self._chip(device))
            if port is None:
                raise ToolError("the chip's physical id is unknown")
            others = {self._physical_index(chip) for chip in self._chips} - {port, None}
            links = {each: self._ask("hccn_tool", "-i", str(each), "-link", "-g") for each in (port, *others)}
            probes = {each: self._ask("hccn_tool", "-i", str(each), "-net_health", "-g") for each in links}
            if details.parse_link(links.pop(port).result()):
                answer = probes[port].result()
                return Survey().report(rules.judge_net_health(details.parse_net_health(answer), port)).about(device)
        except ToolError as error:
            return Survey(not_checked=[f"the NPU's network port: {error}"])
        times_up = _parsed(self._ask("hccn_tool", "-i", str(port), "-link_stat", "-g"), details.parse_times_up)
        twins_up = sum(bool(_parsed(link, details.parse_link)) for link in links.values())
        return Survey([rules.judge_port_down(times_up or 0, twins_up)]).about(device)

    def sample(self, device: Device) -> Sample | None:
        try:
            chip = self._current_chip(device)
        except ToolError:
            return None
        return Sample(temperature_c=chip.temperature_c, power_w=chip.power_w)

    def health_under_load(self, device: Device, samples: list[Sample]) -> Survey:
        began, self._checks_began = self._checks_began, None
        # A passive check has run nothing in between, and needs no second look.
        if began is not None and time.monotonic() - began >= _CURRENT_SECONDS:
            self._read_at, self._answers = None, {}
            self._ask_ahead("ecc", "hccs")
        try:
            chip = self._chip(device)
        except ToolError as error:
            return Survey(not_checked=[f"NPU health after the checks: {error}"], metrics=load_metrics(samples))
        start = self._starts.get(device.id, _Reading())
        survey, _ = self._inspect(chip, start)
        survey.findings = [one for one in survey.findings if (one.code, one.severity) not in start.findings]
        survey.metrics |= load_metrics([*samples, Sample(chip.temperature_c, power_w=chip.power_w)])
        if "temperature_c" in survey.metrics:
            survey.report(rules.judge_temperature(survey.metrics["temperature_c"]))
        else:
            survey.not_checked.append("NPU temperature: npu-smi gives none")
        return survey.about(device)

    def _inspect(self, chip: Chip, before: _Reading) -> tuple[Survey, _Reading]:
        self._ask_ahead("health", "ecc", "hccs")
        survey = Survey()

        def read(subject: str, topic: str, parse: Callable[[str], T]) -> T | None:
            try:
                return parse(self._query(chip, topic).result())
            except ToolError as error:
                survey.not_checked.append(f"{subject}: {error}")
                return None

        if chip.health.lower() != "ok":
            survey.report(rules.judge_health(chip, read("NPU fault codes", "health", details.parse_codes) or []))
        if ecc := read("ECC errors", "ecc", lambda text: details.parse_ecc(text, chip.number)):
            survey.report(rules.judge_ecc(ecc, before.ecc))
            survey.metrics |= {
                "ecc_corrected_errors": ecc.corrected,
                "ecc_uncorrected_errors": ecc.uncorrected,
                "retired_pages": ecc.isolated_pages,
            }
        if hccs := read("HCCS links", "hccs", details.parse_hccs):
            survey.report(rules.judge_hccs(hccs, before.hccs, hccs.is_ok or self._has_hccs(before)))
            survey.metrics |= {"hccs_errors": hccs.errors, "hccs_replays": hccs.retries}
        return survey, _Reading(ecc, hccs, frozenset((one.code, one.severity) for one in survey.findings))

    def _has_hccs(self, before: _Reading) -> bool:
        answers = [self._query(chip, "hccs") for chip in self._chips]
        readings = [before.hccs, *(_parsed(answer, details.parse_hccs) for answer in answers)]
        return any(any(links.lanes) for links in readings if links)

    def _ask_ahead(self, *topics: str) -> None:
        """Queue the topics for every visible chip, the most important first."""
        chips = [self._chips[position] for position in layers.selection(len(self._chips), os.environ).chosen]
        for topic, chip in product(topics, chips):
            if topic != "health" or chip.health.lower() != "ok":
                self._query(chip, topic)

    def _query(self, chip: Chip, topic: str) -> Future[str]:
        of_card = topic in ("board", "ecc")
        return self._ask("npu-smi", "info", "-t", topic, *(chip.arguments[:2] if of_card else chip.arguments))

    def _ask(self, *command: str) -> Future[str]:
        if command not in self._answers:
            self._answers[command] = self._threads.submit(_run_by, time.monotonic() + _QUERY_SECONDS, *command)
        return self._answers[command]

    def _physical_index(self, chip: Chip) -> int | None:
        """Only the table of an A3 has it. Elsewhere it is the number of the chip's device node."""
        nodes = layers.usable_nodes()
        if chip.physical_index is None and len(nodes) == len(self._chips):
            return layers.node_number(nodes[self._chips.index(chip)])
        return chip.physical_index

    def _current_chip(self, device: Device) -> Chip:
        """As `_chip`, but while the checks run, from a table that is still current."""
        if self._checks_began is not None and time.monotonic() - (self._read_at or 0) > _CURRENT_SECONDS:
            self._read_at = None
        return self._chip(device)

    def _chip(self, device: Device) -> Chip:
        """One table serves the whole of a look, since it has every chip."""
        if self._read_at is None:
            try:
                self._chips, self._problem = read_chips(), None
            except ToolError as error:
                self._problem = error
            self._read_at = time.monotonic()
        if self._problem:
            raise self._problem
        if chip := _find(device, self._chips):
            return chip
        raise ToolError("npu-smi lists no chip that is certain to be this device")


def _run_by(deadline: float, name: str, *arguments: str) -> str:
    with contextlib.suppress(subprocess.TimeoutExpired):
        if (seconds := deadline - time.monotonic()) > 0:
            return run_tool(name, *arguments, seconds=seconds)
    raise ToolError(f"{name} gave no answer within {_QUERY_SECONDS:g} s")


def _parsed(answer: Future[str], parse: Callable[[str], T]) -> T | None:
    try:
        return parse(answer.result())
    except ToolError:
        return None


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
