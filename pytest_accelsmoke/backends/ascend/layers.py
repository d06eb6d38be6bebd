"""Where Ascend chips go missing."""

from collections.abc import Mapping

from pytest_accelsmoke.analysis.blame import reported
from pytest_accelsmoke.backends import missing
from pytest_accelsmoke.host import pci, system
from pytest_accelsmoke.host.survey import Survey
from pytest_accelsmoke.host.visibility import Selection, select
from pytest_accelsmoke.results import Finding

_NOUN = "NPU"
_HUAWEI = 0x19E5
_310P, _910A = 0xD500, 0xD801
_FIRST_VIRTUAL_NODE = 100
_MANAGER_NODE = "/dev/davinci_manager"
_DOCKER_FIX = (
    "Start it with --device /dev/davinci0 (one for each chip) --device /dev/davinci_manager --device /dev/devmm_svm "
    "--device /dev/hisi_hdc -v /usr/local/Ascend/driver:/usr/local/Ascend/driver."
)


def ascend_chips() -> list[pci.Function]:
    """Without the virtual functions into which a host splits them."""
    chips = (function for function in pci.functions(_HUAWEI) if function.base_class == pci.ACCELERATOR_CLASS)
    return [chip for chip in chips if not system.exists(f"{chip.folder}/physfn")]


def has_310p() -> bool:
    return any(chip.model == _310P for chip in ascend_chips())


def has_first_generation() -> bool:
    return any(chip.model in (_310P, _910A) for chip in ascend_chips())


def count_on_bus() -> int | None:
    """Return None where a function of the bus may stand for several devices: on a 300I Duo, or with virtual NPUs."""
    count, nodes = len(ascend_chips()), system.device_nodes("davinci")
    may_be_more = has_only_virtual_nodes() or (has_310p() and system.in_container())
    return None if may_be_more or count < len(nodes) else count


def node_number(node: str) -> int:
    return int(node.removeprefix("/dev/davinci"))


def has_only_virtual_nodes() -> bool:
    return min(map(node_number, usable_nodes()), default=0) >= _FIRST_VIRTUAL_NODE


def selection(count: int, environ: Mapping[str, str]) -> Selection:
    return select("ASCEND_RT_VISIBLE_DEVICES", environ, [()] * count, strict=True)


def usable_nodes() -> list[str]:
    return list(filter(system.can_open, system.device_nodes("davinci")))


def inspect_layers(environ: Mapping[str, str], torch_count: int | None) -> Survey:
    chips = ascend_chips()
    nodes = system.device_nodes("davinci")
    usable = usable_nodes()
    survey = Survey(metrics={"bus_devices": len(chips), "node_devices": len(usable)})
    if not chips and not nodes:
        return survey.report(missing.no_accelerator("npu", "Ascend NPU"))
    if passed := [chip for chip in chips if chip.passed_through]:
        survey.report(missing.passed_through(_NOUN, passed, len(chips)))
    survey.report(_judge_nodes([chip for chip in chips if not chip.passed_through], nodes, usable))
    if not usable:
        return survey

    visible = selection(len(usable), environ)
    survey.report(visible.finding())
    if not torch_count:
        survey.report(_judge_manager())
    elif torch_count < len(usable) and visible.value is None and _counts_every_chip():
        return survey.report(missing.lost(_NOUN, len(usable), torch_count))
    return survey.report(missing.torch_sees_fewer(_NOUN, len(visible.chosen), torch_count))


def _counts_every_chip() -> bool:
    """torch_npu's count is the driver's own, which may leave out a chip that is split into virtual ones."""
    return not (system.in_container() or system.device_nodes("vdavinci"))


def _judge_nodes(chips: list[pci.Function], nodes: list[str], usable: list[str]) -> Finding | None:
    bound = sum(chip.driver is not None for chip in chips)
    is_container = system.in_container()
    if not nodes:
        if bound and is_container:
            return missing.none_given(_NOUN, len(chips), _DOCKER_FIX)
        return missing.no_driver(_NOUN, len(chips), "Install the Ascend driver for this kernel, then reboot.")
    if not usable:
        return missing.all_denied(_NOUN, nodes, "Ask the scheduler for one, or: sudo usermod -aG HwHiAiUser $USER")
    if 0 < bound < len(chips):
        unbound = ", ".join(chip.address for chip in chips if chip.driver is None)
        return missing.lost(_NOUN, len(chips), bound, f"no driver is bound to {unbound}")
    if len(nodes) < len(chips) and not is_container:
        return missing.lost(_NOUN, len(chips), len(nodes), "expected a /dev/davinciN for each")
    return missing.withheld(_NOUN, len(chips), len(usable)) if len(usable) < len(chips) else None


def _judge_manager() -> Finding | None:
    if system.exists(_MANAGER_NODE):
        return None
    message = f"the NPU's control node is missing: {_MANAGER_NODE} is needed beside /dev/davinciN"
    if system.in_container():
        return Finding("driver-incomplete", "fail", "environment", message, _DOCKER_FIX, "configure")
    return reported(
        "driver-incomplete", "fail", "system", message, "Reinstall the Ascend driver, then reboot.", "reboot"
    )
