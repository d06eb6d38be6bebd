"""Looks at the ports, and compares them with an earlier look: the node's last record, or the start of this run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.host import system
from pytest_accelsmoke.host.kernel_log import KernelLogError
from pytest_accelsmoke.host.network import counters, modules
from pytest_accelsmoke.host.network.ports import Port
from pytest_accelsmoke.host.network.rails import judge_port
from pytest_accelsmoke.host.readings import Needs
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Finding

_ACTIVE_METRIC = re.compile(r"ib_(.+)_(\d+)_active")


@dataclass(frozen=True)
class EarlierLook:
    """The metrics that `inspect_ports` gave, some seconds ago. Counters that stood at 0 are not among them."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    # All that it found is already in this run's record, so only changes are reported.
    is_of_this_run: bool = False

    @property
    def has_ports(self) -> bool:
        return any(map(_ACTIVE_METRIC.fullmatch, self.metrics))

    def was_active(self, port: Port) -> bool:
        return bool(self.metrics.get(port.metric("active")))

    def was_ever_active(self, port: Port) -> bool:
        return self.was_active(port) or port.metric("was_active") in self.metrics


def inspect_ports(ports: list[Port], needs: Needs, environ: Mapping[str, str], earlier: EarlierLook) -> Survey:
    survey = Survey()
    nccl_variables = environ if needs.infiniband else {}
    try:
        module_errors = modules.recent_errors() if ports and not earlier.is_of_this_run else {}
    except KernelLogError as error:
        module_errors = {}
        survey.not_checked.append(f"the network's cable modules: {error}")
    for port in ports:
        is_needed = (needs.basics or needs.infiniband) and port.is_allowed(nccl_variables)
        survey.metrics[port.metric("active")] = int(port.is_active)
        # Kept from record to record, or a dead rail would fail only the first run after its death.
        if is_needed and not port.is_active and earlier.was_ever_active(port):
            survey.metrics[port.metric("was_active")] = 1
        found = Survey()
        if not earlier.is_of_this_run or (earlier.was_active(port) and not port.is_active):
            found.report(judge_port(port, ports, port.is_named(nccl_variables), earlier.was_ever_active(port)))
        if port.is_active:
            found.include(_inspect_counters(port, earlier))
        # A bad module in a port that nobody uses harms no job.
        if port.address in module_errors and (port.is_active or found.findings):
            found.report(modules.judge_module(port, module_errors[port.address]))
        if not is_needed:
            found.findings = [replace(finding, severity="note") for finding in found.findings]
        survey.include(found)
    return survey.report(_judge_missing(survey.metrics, earlier, needs))


def _inspect_counters(port: Port, earlier: EarlierLook) -> Survey:
    try:
        totals = counters.read_counters(port)
    except OSError as error:
        return Survey(not_checked=[f"the error counters of {port}: {error.strerror}"])
    survey = Survey(metrics={port.metric(name): count for name, count in totals.items() if count})
    # A boot starts the counters again, and may itself take a link down and up.
    is_same_boot = earlier.seconds < int(system.search("/proc/uptime", r"^(\d+)") or 0)
    if earlier.was_active(port) and (earlier.is_of_this_run or is_same_boot):
        rises = {name: count - int(earlier.metrics.get(port.metric(name), 0)) for name, count in totals.items()}
        when = (
            "during the run" if earlier.is_of_this_run else f"since the last record, {earlier.seconds / 60:.0f} min ago"
        )
        survey.report(counters.judge_rises(port, rises, earlier.seconds, when))
    return survey if survey.findings or earlier.is_of_this_run else survey.report(counters.judge_totals(port, totals))


def _judge_missing(metrics: Mapping[str, float], earlier: EarlierLook, needs: Needs) -> Finding | None:
    """Report the adapters that have gone from the machine. A container may be given other ones each time."""
    gone = [name for name, value in earlier.metrics.items() if value and name not in metrics]
    adapters = sorted({match[1] for name in gone if (match := _ACTIVE_METRIC.fullmatch(name))})
    if not adapters or (system.in_container() and not earlier.is_of_this_run):
        return None
    message = f"an InfiniBand adapter is gone: {', '.join(adapters)} was active before, and is no longer listed"
    fix = "Read the kernel log (dmesg), and look for the adapter with lspci."
    is_needed = needs.basics or needs.infiniband
    return reported("ib-port-down", "warn" if is_needed else "note", "system", message, fix, "inspect")
