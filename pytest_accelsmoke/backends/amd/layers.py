"""Where AMD GPUs go missing. ROCm builds of torch call them "cuda", but none of NVIDIA's rules hold for them."""

from collections.abc import Mapping
from dataclasses import replace

from pytest_accelsmoke.backends import missing
from pytest_accelsmoke.backends.amd import bus, kernel_log
from pytest_accelsmoke.backends.amd.topology import COMPUTE_NODE, Topology, apply_masks, read_topology
from pytest_accelsmoke.host import pci, system
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import one_line

_NOUN = "AMD GPU"
_VISIBILITY_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_DOCKER_FIX = "Start it with --device /dev/kfd --device /dev/dri."
_GROUPS_FIX = "Ask the scheduler for one, or: sudo usermod -aG render,video $USER"


def inspect_layers(environ: Mapping[str, str], torch_count: int | None) -> Survey:
    on_bus = bus.amd_gpus()
    survey = Survey(metrics={"bus_devices": len(on_bus)})
    if passed := list(filter(bus.is_set_aside, on_bus)):
        survey.report(missing.passed_through(_NOUN, passed, len(on_bus)))
    gpus = [gpu for gpu in on_bus if gpu not in passed]
    if not system.can_open(COMPUTE_NODE) and not system.exists("/dev/dxg"):
        return survey.report(_judge_compute_node(gpus))

    topology = read_topology()
    survey.report(_judge_lost(gpus, topology))
    if not topology.agents and topology.withheld:
        return survey.report(missing.all_denied(_NOUN, ["/dev/dri/renderD*"], _GROUPS_FIX))
    if not topology.agents:
        # WSL and sandboxes have no topology, so only having no device at all can be judged.
        if torch_count == 0:
            survey.report(_hidden(environ) or missing.torch_sees_fewer(_NOUN, len(gpus) or 1, torch_count))
        return survey

    usable = topology.usable
    survey.metrics["node_devices"] = len(usable)
    if not usable:
        nodes = [agent.render_node for agent in topology.agents if system.exists(agent.render_node)]
        denied = missing.all_denied(_NOUN, nodes, _GROUPS_FIX)
        return survey.report(denied if nodes else missing.none_given(_NOUN, len(gpus), _DOCKER_FIX))
    if topology.withheld or len(usable) < len(topology.agents):
        survey.report(missing.withheld(_NOUN, len(gpus), len({agent.pci for agent in usable})))
    visible, selections = apply_masks(usable, environ)
    for position, selection in enumerate(selections):
        finding = selection.finding()
        if finding and position and selection.flaw and selections[0].value is not None:
            message = f"{finding.message}; it counts from 0 within {selections[0].setting}"
            finding = replace(finding, message=message, fix=f"unset {selection.variable}")
        survey.report(finding)
    if torch_count == 0:
        return survey.report(missing.torch_sees_fewer(_NOUN, len(visible), torch_count))
    # The runtime leaves out a Radeon that it does not support, such as a processor's own graphics.
    instincts = {gpu.address for gpu in gpus if bus.is_instinct(gpu)}
    return survey.report(missing.torch_sees_fewer(_NOUN, sum(one.pci in instincts for one in visible), torch_count))


def _judge_compute_node(gpus: list[pci.Function]) -> Finding:
    if system.exists(COMPUTE_NODE) and gpus:
        return missing.all_denied(_NOUN, [COMPUTE_NODE], _GROUPS_FIX)
    if not gpus:
        return missing.no_accelerator("rocm", _NOUN)
    if any(gpu.driver == bus.DRIVER for gpu in gpus) and system.in_container():
        return missing.none_given(_NOUN, len(gpus), _DOCKER_FIX)
    finding = missing.no_driver(_NOUN, len(gpus), "sudo modprobe amdgpu")
    # A Radeon counts only because the job brought a ROCm build of torch. The node may never have been meant for it.
    return finding if any(map(bus.is_instinct, gpus)) else replace(finding, blame="unknown", evidence=None)


def _judge_lost(gpus: list[pci.Function], topology: Topology) -> Finding | None:
    """Find the GPUs that are meant to compute, and do not answer or that the driver could not start."""
    offered = {agent.pci for agent in topology.agents}
    working_models = {gpu.model for gpu in gpus if gpu.address in offered}
    meant = [gpu for gpu in gpus if bus.is_instinct(gpu) or gpu.model in working_models]
    if meant and all(gpu.driver is None for gpu in meant):
        return missing.no_driver(_NOUN, len(meant), "Read `dmesg | grep amdgpu`, then reinstall amdgpu-dkms or reboot.")

    def fault(gpu: pci.Function) -> str | None:
        if gpu.driver is None:
            return f"no driver is bound to {gpu.address}"
        # A GPU is also silent for some seconds of a reset, which a job's own kernel can cause.
        if bus.is_silent(gpu) and not kernel_log.is_resetting(gpu.address):
            return f"{gpu.address} does not answer on the bus"
        if not topology.withheld and gpu.model in working_models and gpu.address not in offered:
            return f"the driver does not offer {gpu.address} for computing"
        return None

    faults = list(filter(None, map(fault, meant)))
    return missing.lost(_NOUN, len(meant), len(meant) - len(faults), ", ".join(faults)) if faults else None


def _hidden(environ: Mapping[str, str]) -> Finding | None:
    names = [name for name in _VISIBILITY_VARIABLES if name in environ]
    if not names:
        return None
    settings = one_line(" ".join(f"{name}={environ[name]}" for name in names), 160)
    message = f"{names[0]} hides every device: torch counts 0 with {settings}"
    return Finding("devices-hidden", "fail", "environment", message, f"unset {' '.join(names)}", "configure")
