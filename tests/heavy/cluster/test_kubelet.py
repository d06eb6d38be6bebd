"""The chart on a real kubelet, with the real check in its containers."""

import json

import pytest

from tests.heavy.cluster.test_kubernetes import CHART, CPU_VALUES, DRILL, helm
from tests.heavy.rig import Rig, wait_until
from tests.heavy.rig.kubelet import IMAGE, start_kubelet
from tests.heavy.rig.kubernetes import get, kubectl, start_api_server


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path, [], user_namespace=True) as rig:
        start_api_server(rig, {})
        start_kubelet(rig)
        kubectl(rig, "label", "node", "ctl", "example.com/cpu=yes")
        devices = json.dumps({"status": {"capacity": {"example.com/cpu": "2"}}})
        kubectl(rig, "patch", "node", "ctl", "--subresource=status", f"--patch={devices}")
        yield rig
        print(kubectl(rig, "describe", "pods").stdout)


def state(rig):
    """The condition's status, and whether the node has our taint."""
    node = get(rig, "node", "ctl")
    conditions = {condition["type"]: condition["status"] for condition in node["status"]["conditions"]}
    return conditions.get("AcceleratorProblem"), "accelsmoke/drained" in json.dumps(node["spec"])


def test_the_monitor_keeps_the_condition_and_the_nightly_job_taints_a_faulty_node(rig):
    policy = {"reportOnly": False, "taint": True}
    values = {**CPU_VALUES, "image": IMAGE, "options": [DRILL], "policy": policy}
    values |= {"monitor": {"intervalSeconds": 5}, "nightly": {"level": "quick"}}
    (rig.folder / "values.json").write_text(json.dumps(values))
    helm(rig, "install", "cpu", CHART, "--values=values.json")
    wait_until(lambda: state(rig) == ("False", False), "the monitor", 180)

    wait_until(lambda: "example.com/cpu" in get(rig, "node", "ctl")["status"]["allocatable"], "the devices")
    kubectl(rig, "create", "job", "tonight", "--from=cronjob/cpu-nightly")
    wait_until(lambda: state(rig) == ("True", True), "the nightly Job", 300)
    assert get(rig, "node", "ctl")["metadata"]["annotations"]["accelsmoke/reason"].startswith(
        "drill wrong-result@cpu:1"
    )
    assert " nightly accelsmoke: drained the node" in rig.run("ctl", "cat /var/lib/accelsmoke/ctl/hook.log").stdout

    kubectl(rig, "label", "node", "ctl", "accelsmoke/drained-")
    wait_until(lambda: state(rig) == ("Unknown", False), "the monitor to follow the label", 120)
