"""The metrics and the alert rules against the real promtool and node-exporter, and the units against systemd."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from pytest_accelsmoke.record_file import parse_record
from pytest_accelsmoke.reports.prometheus import prometheus_text
from tests.deploy.site import DEPLOY
from tests.fleet.records import finding, record
from tests.heavy.rig import Rig, wait_until

RULES = DEPLOY / "prometheus/alerts.yml"
SCRAPE = """
from http.client import HTTPConnection
connection = HTTPConnection("127.0.0.1", 9100)
connection.request("GET", "/metrics")
print(connection.getresponse().read().decode())
"""


def metrics(*arguments, **fields):
    return prometheus_text(parse_record(json.dumps(record(*arguments, **fields)), "it"))


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_rules_and_the_metrics_of_an_awkward_record():
    promtool("check", "rules", RULES)
    promtool("check", "metrics", text=metrics('a"b\\\n', "not_ready", model="é{}", findings=[finding(), finding()]))


@pytest.mark.parametrize(
    ("fields", "minutes_checked", "alerts"),
    [
        ({}, 180, []),
        ({"verdict": "not_ready", "findings": [finding()]}, 180, ["NodeFault"]),
        ({"verdict": "not_ready", "findings": [finding()], "drill": True}, 180, []),
        ({"verdict": "not_ready", "findings": [finding(blame="environment")]}, 180, ["EnvironmentBroken"]),
        ({"verdict": "degraded"}, 180, ["Degraded"]),
        ({"verdict": "inconclusive"}, 180, ["Inconclusive"]),
        ({"verdict": "inconclusive", "findings": [finding("busy", "busy")]}, 180, []),
        ({"verdict": "inconclusive", "level": "passive"}, 180, []),
        ({}, 60, ["Stale"]),
        (None, 60, ["ResultGone"]),
    ],
)
def test_which_alerts_fire_after_three_hours(tmp_path, fields, minutes_checked, alerts):
    """With no `fields`, the file vanishes after the last check."""
    minutes_served = minutes_checked if fields is None else 180
    series = []
    for name, labels, value in re.findall(r"^(\w+)(?:\{(.*)\})? (\S+)$", metrics("n1", **fields or {}), re.MULTILINE):
        values = [
            min(minute, minutes_checked) * 60 if "timestamp" in name else value for minute in range(minutes_served)
        ]
        series.append({"series": f'{name}{{instance="n1",{labels}}}', "values": " ".join(map(str, values))})
    firing = [{"labels": f'{{alertname="Accelsmoke{alert}"}}', "value": 1} for alert in alerts]
    query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "3h", "exp_samples": firing}
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [query]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [case]}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_node_exporter_serves_what_the_services_command_wrote(tmp_path):
    start = re.search("^ExecStart=(.*)$", (DEPLOY / "systemd/accelsmoke.service").read_text(), re.MULTILINE)[1]
    command = start.replace("/opt/accelsmoke", str(DEPLOY)).replace(
        "/var/lib/prometheus/node-exporter", "/run/textfile"
    )
    (tmp_path / "site.conf").write_text(
        f"ACCELSMOKE_PYTHON={sys.executable}\nACCELSMOKE_OPTIONS=--accel=cpu\nACCELSMOKE_STATE=/run/accelsmoke\n"
    )
    with Rig(tmp_path, []) as rig:
        rig.run("ctl", shlex.split(command), env={"ACCELSMOKE_SITE": str(tmp_path / "site.conf")}, check=True)
        promtool("check", "metrics", text=rig.run("ctl", "cat /run/textfile/accelsmoke.prom", check=True).stdout)
        as_nobody = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        textfile = [
            "--collector.disable-defaults",
            "--collector.textfile",
            "--collector.textfile.directory=/run/textfile",
        ]
        rig.start("ctl", [*as_nobody, "prometheus-node-exporter", *textfile], cwd="/", log=tmp_path / "exporter.log")
        served = wait_until(lambda: rig.run("ctl", [sys.executable, "-c", SCRAPE]).stdout, "node-exporter").splitlines()
    assert "node_textfile_scrape_error 0" in served
    assert 'accelsmoke_verdict{verdict="ready"} 1' in served
    assert 'accelsmoke_check_passed{check="matmul-fp32",device="cpu:1"} 1' in served


def test_systemd_accepts_the_units(tmp_path):
    for unit in (DEPLOY / "systemd").iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/accelsmoke", str(DEPLOY)))
    done = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
