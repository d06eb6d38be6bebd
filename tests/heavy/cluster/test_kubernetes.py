"""The manifests and the chart against a real API server. With no kubelet, the containers' commands run beside it."""

import itertools
import json
import re
import subprocess
import sys

import pytest
import yaml

from tests.deploy.site import DEPLOY
from tests.heavy.rig import Rig, wait_until
from tests.heavy.rig.kubernetes import apply, get, kubectl, pod_command, start_api_server

MANIFESTS = DEPLOY / "kubernetes"
CHART = DEPLOY / "helm/accelsmoke"
# The rig has no accelerator, so its vendor is the CPU.
CPU_VALUES = {
    "image": "image",
    "python": sys.executable,
    "vendor": "cpu",
    "vendors": {"cpu": {"accel": "cpu", "resource": "example.com/cpu", "labels": {"example.com/cpu": ""}}},
    "monitor": {"intervalSeconds": 3600},
    "nightly": {"level": "quick", "resultsClaim": "results"},
}
DRILL = "--accel-inject=wrong-value@cpu:1"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("kubernetes"), []) as rig:
        start_api_server(rig, {"nightly": "system:serviceaccount:default:accelsmoke-nightly,2"})
        yield rig


def run_container(container, tmp_path, *site_options):
    """Run a container's command, with its volumes at folders of the test."""
    log = tmp_path / "termination-log"
    log.touch()
    options = " ".join(["--accel=cpu", *site_options])
    (tmp_path / "site.conf").write_text(f"ACCELSMOKE_PYTHON={sys.executable}\nACCELSMOKE_OPTIONS='{options}'\n")
    command = [
        word.replace("/accelsmoke/", f"{DEPLOY}/").replace("/results/", f"{tmp_path}/").replace("$(NODE_NAME)", "gpu1")
        for word in container["command"] + container.get("args", [])
    ]
    env = {"ACCELSMOKE_SITE": str(tmp_path / "site.conf"), "ACCELSMOKE_TERMINATION_LOG": str(log)}
    env["ACCELSMOKE_STATE"] = str(tmp_path / "state")
    return subprocess.run(command, env=env, timeout=600).returncode, log.read_text()


@pytest.mark.parametrize("manifest", ["init-container.yaml", "nightly.yaml"])
def test_the_server_accepts(rig, manifest):
    assert kubectl(rig, "apply", "--dry-run=server", "--validate=strict", "-f", MANIFESTS / manifest).stderr == ""


def test_the_server_would_notice_a_mistake(rig, tmp_path):
    (tmp_path / "bad.yaml").write_text((MANIFESTS / "init-container.yaml").read_text().replace("FailJob", "Fail"))
    assert (
        "Unsupported value"
        in kubectl(rig, "apply", "--dry-run=server", "-f", tmp_path / "bad.yaml", check=False).stderr
    )


def test_the_init_containers_termination_message_is_the_verdict_line(tmp_path):
    job = yaml.safe_load((MANIFESTS / "init-container.yaml").read_text())
    container = job["spec"]["template"]["spec"]["initContainers"][0]
    status, message = run_container(container, tmp_path, "--accel-inject=wrong-value@cpu:1")
    assert (status, message.count("\n")) == (1, 1)
    assert message.startswith("accelsmoke: NOT READY")
    assert " gpu1 " in message


def test_the_nightly_launcher_makes_a_job_for_each_accelerator_node_with_its_own_rights(rig, tmp_path):
    gpu = {"nvidia.com/gpu.present": "true"}
    labels = {"gpu1": gpu, "gpu2.example": gpu, "login": {}}
    nodes = [
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels[name]}} for name in labels
    ]
    (tmp_path / "nodes.yaml").write_text(yaml.safe_dump_all(nodes))
    kubectl(rig, "apply", "-f", tmp_path / "nodes.yaml", "-f", MANIFESTS / "nightly.yaml")
    cron_job, config_map, *_ = yaml.safe_load_all((MANIFESTS / "nightly.yaml").read_text())
    for name, text in config_map["data"].items():
        (tmp_path / name).write_text(text)
    launcher = cron_job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"][0]
    env = {"KUBECONFIG": str(rig.folder / "nightly"), **{each["name"]: each["value"] for each in launcher["env"]}}
    rig.run("ctl", [word.replace("/nightly/", f"{tmp_path}/") for word in launcher["command"]], env=env, check=True)

    jobs = get(rig, "jobs")["items"]
    pods = {}
    for pod in (job["spec"]["template"]["spec"] for job in jobs):
        terms = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        pods[terms[0]["matchFields"][0]["values"][0]] = pod
    assert sorted(pods) == ["gpu1", "gpu2.example"]
    assert run_container(pods["gpu1"]["containers"][0], tmp_path)[0] == 0
    record = json.loads((tmp_path / "gpu1.json").read_text())
    assert (record["host"], record["level"]) == ("gpu1", "standard")


def helm(rig, *arguments, check=True):
    return rig.run("ctl", ["helm", *arguments], check=check)


@pytest.mark.parametrize(
    ("vendor", "resource"),
    [
        ("nvidia", "nvidia.com/gpu"),
        ("amd", "amd.com/gpu"),
        ("tpu", "google.com/tpu"),
        ("ascend", "huawei.com/Ascend910"),
    ],
)
def test_the_server_accepts_the_chart_for_each_vendor(rig, vendor, resource):
    helm(rig, "install", vendor, CHART, f"--set=image=image,vendor={vendor}")
    monitor = get(rig, "daemonset", f"{vendor}-monitor")["spec"]["template"]["spec"]
    assert resource in [toleration["key"] for toleration in monitor["tolerations"]]
    assert resource not in json.dumps(monitor["containers"][0]["resources"])
    assert get(rig, "priorityclass", monitor["priorityClassName"])["preemptionPolicy"] == "Never"
    job = re.sub("@[A-Z]+[^@]*@", "8", launcher_of(rig, vendor)["spec"]["containers"][0]["args"][2])
    (rig.folder / "job.json").write_text(job)
    made = kubectl(rig, "create", "--dry-run=server", "--validate=strict", "-f", "job.json", "--output=json")
    assert json.loads(made.stdout)["spec"]["template"]["spec"]["containers"][0]["resources"] == {
        "limits": {resource: "8"}
    }
    account = f"--as=system:serviceaccount:default:{vendor}-node"
    assert kubectl(rig, "auth", "can-i", "patch", "nodes", account, check=False).stdout == "no\n"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("vendor=amd", "set image"),
        ("image=i,vendor=intel", "must be one of"),
        ("image=i,policy.reportonly=true", "reportonly"),
    ],
)
def test_helm_refuses_wrong_values(rig, values, cause):
    assert cause in helm(rig, "template", CHART, f"--set={values}", check=False).stderr


def launcher_of(rig, release):
    return get(rig, "cronjob", f"{release}-nightly")["spec"]["jobTemplate"]["spec"]["template"]


class Release:
    """The chart on three nodes, with a way to run each of its containers."""

    def __init__(self, rig):
        self.rig, self.names = rig, (f"pod{number}" for number in itertools.count())
        for node in ("cpu1", "cpu2", "cpu3"):
            metadata = {"name": node, "labels": {"example.com/cpu": "yes"}}
            spec = {"taints": [{"key": "site", "effect": "NoSchedule"}]}
            status = {"allocatable": {"example.com/cpu": "0" if node == "cpu3" else "2"}}
            apply(rig, {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status})

    def upgrade(self, *options, **policy):
        (self.rig.folder / "values.json").write_text(json.dumps({**CPU_VALUES, "options": options, "policy": policy}))
        helm(self.rig, "upgrade", "--install", "cpu", CHART, "--values=values.json")

    def night(self, *nodes):
        """Run the launcher, and then the Jobs that it made for `nodes`."""
        kubectl(self.rig, "delete", "jobs", "--selector=app.kubernetes.io/instance=cpu", "--wait=false")
        launched = self.rig.run("ctl", pod_command(self.rig, next(self.names), launcher_of(self.rig, "cpu"), "cpu1"))
        assert launched.stderr == "accelsmoke: cpu3 offers no example.com/cpu, so it is not checked\n"
        jobs = get(self.rig, "jobs", "--selector=app.kubernetes.io/instance=cpu")["items"]
        for node in nodes:
            (template,) = [job["spec"]["template"] for job in jobs if f'["{node}"]' in json.dumps(job["spec"])]
            self.rig.run("ctl", pod_command(self.rig, next(self.names), template, node), timeout=600)

    def monitor(self, node):
        """Let the monitor make one round."""
        name, template = next(self.names), get(self.rig, "daemonset", "cpu-monitor")["spec"]["template"]
        self.rig.start("ctl", pod_command(self.rig, name, template, node), log=self.rig.folder / f"{name}.log")
        before = len(list(self.rig.folder.glob(f"state/{node}/records/*-periodic*")))
        wait_until(lambda: len(list(self.rig.folder.glob(f"state/{node}/records/*-periodic*"))) > before, name)
        return name

    def state(self, node):
        """The condition's status and reason, and whether the node has our taint."""
        found = get(self.rig, "node", node)
        (condition,) = [each for each in found["status"]["conditions"] if each["type"] == "AcceleratorProblem"]
        taints = [taint["key"] for taint in found["spec"]["taints"]]
        assert "site" in taints
        return condition["status"], condition["reason"], "accelsmoke/drained" in taints


@pytest.fixture(scope="module")
def release(rig):
    return Release(rig)


def test_the_chart_reports_then_enforces_under_the_cap_and_lets_a_healthy_node_back(rig, release):
    release.upgrade(DRILL)
    release.monitor("cpu1")
    assert release.state("cpu1") == ("False", "NoAcceleratorFault", False)
    release.night("cpu1")
    assert release.state("cpu1") == ("Unknown", "ReportOnly", False)
    assert [path.name for path in rig.folder.glob("results/2*/*")] == ["cpu1.json"]

    release.upgrade(DRILL, reportOnly=False, taint=True)
    release.night("cpu1", "cpu2")
    assert release.state("cpu2") == ("Unknown", "CapReached", False)
    release.monitor("cpu1")
    assert release.state("cpu1") == ("True", "AccelsmokeNotReady", True), "a passive check cannot clear it"

    release.upgrade(reportOnly=False, taint=True)
    release.night("cpu1")
    assert release.state("cpu1") == ("False", "NoAcceleratorFault", False)


def test_a_person_drains_and_resumes_with_the_label(rig, release):
    release.upgrade(reportOnly=False, taint=True)
    for change, state in (
        ("=true", ("True", "AccelsmokeNotReady", True)),
        ("-", ("False", "NoAcceleratorFault", False)),
    ):
        kubectl(rig, "label", "node", "cpu3", f"accelsmoke/drained{change}")
        release.monitor("cpu3")
        assert release.state("cpu3") == state


def test_a_pod_may_change_only_the_charts_own_marks_on_its_own_node(rig, release):
    release.upgrade(taint=True)
    token = (rig.folder / "accounts" / release.monitor("cpu3") / "token").read_text().strip()

    def refusal(*arguments):
        return kubectl(rig, f"--token={token}", *arguments, "--dry-run=server", check=False).stderr

    wait_until(
        lambda: "only the node that its pod is on" in refusal("label", "node", "cpu2", "accelsmoke/drained=true"),
        "the policy",
    )
    assert refusal("label", "node", "cpu3", "accelsmoke/drained=true") == ""
    assert "only its own label" in refusal("label", "node", "cpu3", "example.com/cpu-")
    assert "only its own taint" in refusal("taint", "node", "cpu3", "site-")
    assert "may not cordon" in refusal("cordon", "cpu3")
