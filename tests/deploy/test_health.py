import json
import subprocess
import sys

import pytest

from pytest_accelsmoke.cli.main import main
from tests.fleet.records import record

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from pytest_accelsmoke.cli.main import main; sys.exit(main())"
IN_USE = {"processes": [42], "compute_mode": 3}


def health(*options):
    command = [sys.executable, "-c", WITHOUT_TORCH, "health", "--accel=cuda", "--accel-host=n1", *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_beside_a_job_it_sees_no_fault_and_never_says_ready(machine, tmp_path):
    machine.set_nvml(gpus=[IN_USE, {}])
    done = health(f"--accel-json={tmp_path}/record.json", f"--accel-prometheus={tmp_path}/node.prom")
    assert (done.returncode, "READY" in done.stdout) == (0, False), done.stdout
    assert done.stdout.splitlines()[-1].startswith(
        "accelsmoke: INCONCLUSIVE  no fault seen  n1  cuda 2 devices  passive"
    )
    kept = json.loads((tmp_path / "record.json").read_text())
    assert [each["device"] for each in kept["findings"] if each["blame"] == "busy"] == ["cuda:0"]
    assert 'level="passive"' in (tmp_path / "node.prom").read_text()


@pytest.mark.parametrize(
    ("gpu", "options", "status", "code"),
    [
        ({"remapped_rows": [0, 1, 0, 1]}, [], 1, "row-remap-failed"),
        ({}, ["--accel-expect=3"], 1, "too-few-devices"),
        ({"power_limit_mw": 300_000}, [], 0, "power-limit-lowered"),
        ({"power_limit_mw": 300_000}, ["--accel-strict"], 1, "power-limit-lowered"),
    ],
)
def test_a_fault_that_the_driver_reports(machine, gpu, options, status, code):
    machine.set_nvml(gpus=[IN_USE, gpu])
    done = health("--json", *options)
    assert (done.returncode, code in [each["code"] for each in json.loads(done.stdout)["findings"]]) == (status, True)


def test_a_periodic_hook_drains_for_it_without_touching_the_busy_devices(machine, site):
    machine.set_nvml(gpus=[IN_USE, {"remapped_rows": [0, 1, 0, 1]}])
    (site.folder / "sitecustomize.py").write_text(
        (site.folder / "sitecustomize.py").read_text().replace('"health"]', '"the real one runs"]')
    )
    site.configure("ACCELSMOKE_OPTIONS='-q -k matmul --accel cuda'", "ACCELSMOKE_ACTIVATE=")
    variables = machine.variables()
    site.run(
        "slurm/health-check", record("n1"), **variables | {"PYTHONPATH": f"{site.folder}:{variables['PYTHONPATH']}"}
    )
    assert site.reason.startswith("row-remap-failed@cuda:1 accelsmoke: NOT READY")
    assert site.call is None


@pytest.mark.parametrize("option", ["--accel=gpu", "--acel-expect=8", "stray"])
def test_a_wrong_option_exits_4(option):
    assert main(["health", option]) == 4
