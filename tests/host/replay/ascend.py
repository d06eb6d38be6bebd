"""Turns a capture from an Ascend node into a made-up machine, and looks at that as a run across nodes would.

It takes the output of `npu-smi info`, of its topics `health`, `ecc`, `hccs` and `board`, or of hccn_tool's `-link`,
`-link_stat` and `-net_health`. Several may follow each other, each under its command line. One with no command line
is taken to be about the first chip, and a capture with no table to be from a server with two healthy ones.
"""

import re

from pytest_accelsmoke.backends.ascend.npu_smi import parse_chips
from pytest_accelsmoke.host.survey import Survey
from tests.host.looking import open_monitor
from tests.simulators import ascend_tools
from tests.simulators.machine import npu_smi_table

COMMAND_LINE = re.compile(r"^([^|\n]*\b(?:npu-smi info|hccn_tool -)[^|\n]*)$", re.MULTILINE)
QUERIES = {
    "net health status": "hccn_tool -i {card} -net_health -g",
    "link status": "hccn_tool -i {card} -link -g",
    "link up count": "hccn_tool -i {card} -link_stat -g",
    "hccs health status": "npu-smi info -t hccs -i {card} -c {chip}",
    "Error Code": "npu-smi info -t health -i {card} -c {chip}",
    "Bit Error Count": "npu-smi info -t ecc -i {card}",
    "Board ID": "npu-smi info -t board -i {card}",
}


def recognises(text):
    return parse_chips(text) or any(re.search(rf"{mark}\s*:", text) for mark in QUERIES)


def replay(machine, text, name=""):
    """Return what was found on the node, and for each device its facts and what was found on it.

    Without a table, only the file's name can tell that the chip is a 310B.
    """
    _load(machine, text, "310B4" if "310b" in name.lower() else "910B3")
    monitor = open_monitor("npu")
    devices = monitor.devices()
    facts = [monitor.facts(device) for device in devices]
    surveys = [monitor.health(device).include(monitor.network_health(device)) for device in devices]
    whole = Survey()
    for device, survey in zip(devices, surveys, strict=True):
        whole.include(survey.include(monitor.health_under_load(device, [])))
    return whole, list(zip(facts, surveys, strict=True))


def _load(machine, text, model):
    parts = ["", *COMMAND_LINE.split(text)]
    answers = [(command, output) for command, output in zip(parts[::2], parts[1::2], strict=True) if output.strip()]
    word = re.search(r"Health(?: Status)?\s*: (\w+)", text)
    made_up = npu_smi_table([{"health": word[1] if word else "OK"}, {}], model)
    table = next((output for _, output in answers if parse_chips(output)), made_up)
    chips = parse_chips(table)
    machine.add_npus(len(chips)).set_npu_smi(table)
    for command, output in (answer for answer in answers if answer[1] != table):
        ids = dict(re.findall(r"-([ic]) (\d+)", command))
        card, chip = ids.get("i", chips[0].card), ids.get("c", 0)
        query = next((query for mark, query in QUERIES.items() if mark in output), None)
        assert query, f"not a known output of npu-smi or hccn_tool: {output[:80]!r}"
        ascend_tools.answer(machine, query.format(card=card, chip=chip), output)
        if newest := re.search(r"LINK (UP|DOWN)", output):
            ascend_tools.answer(machine, QUERIES["link status"].format(card=card), f"link status: {newest[1]}")
